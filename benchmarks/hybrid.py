"""Qwen3.5-0.8B's shape with random weights, in float32, through `LLM` and in transformers."""

import itertools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxkv
from benchmarks.harness import once, ratio, run_peer, table, until_idle
from benchmarks.workload import random_tokens
from jaxkv.cli.random_model import write_tokenizer
from jaxkv.config import recurrent_layers, state_bytes
from jaxkv.models.checkpoint.loading import load_layers

PUBLISHED = Path(__file__).parents[1] / "tests" / "models" / "published"
PREFILL, BATCH, STEPS, HISTORY, TURN, CONTEXT = 512, 16, 8, 2048, 32, 32_768
REPEATS = 3
WARM_UP = 40  # A new `LLM` takes 32 decode steps to reach its usual programs.
_salts = itertools.count()


def write_checkpoint(folder: Path) -> None:
    config = json.loads((PUBLISHED / "Qwen3.5-0.8B.json").read_text())["text_config"]
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, "The prompts are token ids")
    model = jaxkv.models.Decoder(jaxkv.models.load_config(folder), rngs=nnx.Rngs(0))
    jaxkv.models.save(model, folder, like=folder)


def generate(llm: jaxkv.LLM, prompts: list[list[int]], new: int) -> dict[str, Any]:
    """What the peer's `generate` gives, with no prefix to reuse. One step takes all the prompts."""
    results: list[jaxkv.Completion] = []
    options: Any = {"salt": next(_salts), "stop_tokens": ()}
    total = once(lambda: results.extend(llm.generate(prompts, new, **options)))
    usage = llm.usage
    assert usage.cached_tokens == 0 and usage.new_tokens == len(prompts) * new
    decoding = usage.seconds - usage.first_token_seconds
    return {
        "first": total - decoding,
        "decode": decoding,
        "tokens": [result.tokens for result in results],
        "logprobs": [result.logprobs for result in results],
    }


def beside_transformers(llm: jaxkv.LLM, folder: Path) -> Iterator[tuple[str, ...]]:
    works = {
        f"Prefill {PREFILL} tokens": ("first", random_tokens(1, PREFILL), 1),
        f"Decode {STEPS} tokens at batch 1": ("decode", random_tokens(1, 8), STEPS + 1),
        f"Decode {STEPS} tokens at batch {BATCH}": ("decode", random_tokens(BATCH, 8), STEPS + 1),
    }
    asked = [{"prompts": prompts.tolist(), "new": new} for _, prompts, new in works.values()]
    peer = run_peer("transformers_hybrid", folder=str(folder), works=asked, repeats=REPEATS)
    in_one_step = jaxkv.LLM(llm.model, tokenizer=folder, token_budget=PREFILL, progress=False)
    first, *others = ((llm, nth, *work) for nth, work in enumerate(works.items()))
    again = in_one_step, 0, f"The same with token_budget={PREFILL}", first[-1]
    for engine, nth, name, (part, prompts, new) in first, again, *others:
        generate(engine, prompts[:, :8].tolist(), WARM_UP)
        until_idle()
        runs = [generate(engine, prompts.tolist(), new) for _ in range(REPEATS)]
        ours = min(run[part] for run in runs)
        if peer is None:
            yield name, f"{ours:.2f}", "-", "-", "-"
            continue
        theirs = min(run[part] for run in peer[nth])
        assert runs[0]["tokens"] == peer[nth][0]["tokens"]
        error = np.abs(np.subtract(runs[0]["logprobs"], peer[nth][0]["logprobs"])).max()
        assert error < 1e-3
        yield name, f"{ours:.2f}", f"{theirs:.2f}", ratio(theirs, ours), f"{error:.0e}"


def next_turn(llm: jaxkv.LLM) -> Iterator[tuple[str, ...]]:
    history = random_tokens(HISTORY).tolist()

    def first_token(turn: list[int], cached: int, salt: str) -> tuple[float, float]:
        results: list[jaxkv.Completion] = []
        seconds = once(lambda: results.extend(llm.generate([history + turn], 1, salt=salt)))
        assert results[0].cached_tokens == cached
        return seconds, results[0].logprobs[0]

    first_token(random_tokens(1).tolist(), 0, "kept")
    turns = random_tokens(REPEATS, TURN).tolist()
    warm = [first_token(turn, HISTORY, "kept") for turn in turns]
    (best, _), (cold, logprob) = min(warm), first_token(turns[0], 0, "not kept")
    error = abs(logprob - warm[0][1])
    assert error < 1e-3
    name = f"First token of {TURN} that follow {HISTORY:,} cached, against jaxkv without them"
    yield name, f"{best:.2f}", f"{cold:.2f}", ratio(cold, best), f"{error:.0e}"


def speed() -> None:
    header = "Work", "jaxkv, s", "Peer, s", "Ratio", "Logprobs differ by"
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(folder := Path(name))
        llm = jaxkv.LLM(folder, jnp.float32, progress=False)
        rows = itertools.chain(beside_transformers(llm, folder), next_turn(llm))
        table("Qwen3.5-0.8B's shape, beside transformers", header, rows)


def bytes_of(path: Path) -> tuple[str, ...]:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, Path(folder) / "config.json")
        config = jaxkv.CacheConfig(load_layers(folder), 1, 1, CONTEXT, dtype=jnp.bfloat16)
    blocks, state = config.blocks_needed(CONTEXT) * config.block_bytes, state_bytes(config)
    recurrent = len(recurrent_layers(config))
    sizes = (f"{size / 2**20:,.1f}" for size in (blocks, state, blocks + state))
    return path.stem, f"{len(config.layers) - recurrent} + {recurrent}", *sizes


def memory() -> None:
    header = "Model", "Paged + recurrent layers", "Blocks, MiB", "State, MiB", "In all, MiB"
    paths = sorted(PUBLISHED.glob("*.json"), key=lambda path: path.stem.lower())
    title = f"The cache of one sequence of {CONTEXT:,} tokens"
    table(title, header, map(bytes_of, paths), "bfloat16 K and V; GPT-2 itself stops at 1,024")


PARTS = speed, memory
