"""A small cache with what came with version 4: kept prefixes, priorities and a compaction."""

import dataclasses

import jax

import jaxkv
from tests.saving import hybrid_scene
from tests.saving.hybrid_scene import start

CONFIG = dataclasses.replace(hybrid_scene.CONFIG, layers=hybrid_scene.CONFIG.layers[:4])
KEPT, LONG, SHORT = list(range(10, 19)), list(range(30, 51)), list(range(60, 65))
COMPACTED, PLACES = list(range(70, 81)), [0, 4, 5, 9, 10]  # In slot 1.


def build():
    cache = jaxkv.init(CONFIG, key=jax.random.key(5))
    for tokens in KEPT, LONG, SHORT:
        cache = jaxkv.release(start(cache, 0, tokens)[0], [0], keep=tokens is KEPT)
    cache = jaxkv.compact(start(cache, 1, COMPACTED)[0], [1], [PLACES], [len(PLACES)])[0]
    # The checkpoint after this prompt's first block has been evicted.
    return jaxkv.release(start(cache, 0, [*LONG[:6], 1])[0], [0])
