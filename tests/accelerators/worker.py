"""One of two processes: `python -m tests.accelerators.worker PORT RANK WORK`."""

import functools
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import tokenizers
from jaxlib import _jax

import jaxkv


def main(port, rank, work):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    # Gloo would otherwise listen on whatever address the host's name has.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    from tests.accelerators import tiny  # Only now may a backend start.

    print(json.dumps(globals()[work](tiny, int(rank))))


def generate(tiny, _):
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))
    cache, out = tiny.generate(
        tiny.sharded(tiny.decoder(), mesh), jaxkv.init(tiny.CONFIG, mesh=mesh)
    )
    jaxkv.check(cache)
    held = sum(shard.data.nbytes for shard in cache.pages.values.addressable_shards)

    def key_of(**options):
        return jaxkv.init(tiny.CONFIG, **options).block_state.key

    traced = jax.jit(lambda: key_of(mesh=mesh))()
    mapped = jax.jit(jax.shard_map(key_of, mesh=mesh, in_specs=(), out_specs=jax.P()))()
    keys = [key.addressable_data(0).tolist() for key in (cache.block_state.key, traced, mapped)]
    return {"tokens": out.tokens.tolist(), "held": held, "keys": keys}


def serve_threads(tiny, rank):
    """Each process has a replica, and makes the same calls as the other but in reverse order."""
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    sizes = {"memory": "64KiB", "max_seqs": 2, "max_seq_len": 24, "block_size": 4}
    llm = jaxkv.LLM(tiny.sharded(tiny.decoder(), mesh), tokenizer=words, mesh=mesh, **sizes)
    calls = [functools.partial(llm.generate, [prompt], 8) for prompt in tiny.PROMPTS]
    calls.append(functools.partial(llm.generate, [[1]], 8, sampling=jaxkv.Sampling(2.0)))
    direction = -1 if rank else 1
    with ThreadPoolExecutor(len(calls)) as pool:
        *greedy, unseeded = [*pool.map(lambda call: call()[0].tokens, calls[::direction])][
            ::direction
        ]
    jaxkv.check(llm.cache)
    llm.submit([2], 8)  # The interpreter exits with it running.
    return {"served": [[tokens] for tokens in greedy], "unseeded": unseeded}


if __name__ == "__main__":
    main(*sys.argv[1:])
