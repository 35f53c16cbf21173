"""One case of `benchmarks.engine`, in a process of its own. It runs on any release of jaxkv."""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxkv
from jaxkv.cli import random_model

WORDS = [f"w{number}" for number in range(100)]
FOLDER = tempfile.TemporaryDirectory()
random = np.random.default_rng(0)


def toy():
    random_model.write_weights(Path(FOLDER.name))
    random_model.write_tokenizer(Path(FOLDER.name), " ".join(WORDS))
    return FOLDER.name


def medians(*works):
    """Of three runs of each, in turn, after one that warms it. Each run gets a new number."""

    def once(work, run):
        start = time.perf_counter()
        jax.block_until_ready(work(run))
        return time.perf_counter() - start

    runs = [[once(work, 10 * run + n) for n, work in enumerate(works)] for run in range(4)]
    return [statistics.median(times) for times in zip(*runs[1:], strict=True)]


def submits():
    llm = jaxkv.LLM(toy(), memory="8MiB", progress=False)
    prompts = [" ".join(random.choice(WORDS, 24)) for _ in range(4000)]

    def apart(salt):
        requests = [llm.submit(prompt, 16, salt=salt) for prompt in prompts]
        return [request.result() for request in requests]

    return medians(apart, lambda salt: llm.generate(prompts, 16, salt=salt))


def eager():
    model = jaxkv.models.load(toy(), progress=False)
    cache = jaxkv.init(model.cache_config(num_blocks=256, max_seqs=16, max_seq_len=128))
    prompts, lengths = random.integers(100, size=(500, 24)), np.full(500, 24)

    def generate(model, cache):
        return jaxkv.generate(model, cache, prompts, lengths, 16)

    jitted = jax.jit(generate)
    return medians(lambda _: generate(model, cache), lambda _: jitted(model, cache))


def first_tokens(name):
    llm = jaxkv.LLM(name, progress=False)
    start = time.perf_counter()
    stream = llm.stream("The capital of France is", 2)
    return [time.perf_counter() - start for _ in stream]


def throughput(name):
    llm, prompts = jaxkv.LLM(name, progress=False), random.integers(1000, size=(16, 64)).tolist()

    def generate(count):
        return lambda salt: llm.generate(prompts[:count], 32, salt=salt, stop_tokens=())

    return medians(generate(1), generate(16))


def replicas():
    """The steps for 16 groups of 16 requests: of 4 replicas, and of one device."""
    stems, tails = random.integers(100, size=(16, 128)), random.integers(100, size=(256, 8))
    prompts = random.permutation(np.hstack([np.repeat(stems, 16, axis=0), tails])).tolist()
    limits, steps = random.integers(8, 33, 256).tolist(), []
    for mesh in jax.make_mesh((4, 1), ("data", "model")), None:
        llm = jaxkv.LLM(toy(), memory="8MiB", mesh=mesh, progress=False)
        llm.generate(prompts, limits, stop_tokens=())
        steps.append(llm.usage.steps)
    return steps


arguments = json.loads(sys.argv[1])
jax.config.update("jax_enable_compilation_cache", False)
jax.config.update("jax_num_cpu_devices", arguments.pop("devices", 1))
print(json.dumps(globals()[arguments.pop("case")](**arguments)))
