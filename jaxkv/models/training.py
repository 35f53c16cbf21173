"""Runs a decoder's blocks with no cache, for `forward` and `logprobs`."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import varying
from jaxkv._xla.tuning import STACKED_BYTES
from jaxkv.models.stack import call_jitted, group_like_blocks, own_input
from jaxkv.nnx.cache_free import ATTENDED
from jaxkv.nnx.groups import Groups
from jaxkv.placement import Placement


def run_without_cache(
    blocks: Sequence[Any],
    layers: Sequence[int],
    groups: Groups | None,
    x: jax.Array,
    block_inputs: jax.Array | None,
    **runs: jax.Array,
) -> jax.Array:
    """Feeds `x` through every block. Blocks with the same layer share the first one's K and V.

    For `groups`, the backward pass keeps only each block's input and its attention's output, and
    computes the rest again. On a CPU, a small model's like blocks then run in a loop over stacked
    copies of their weights, since its compiler is slow on unrolled ones.
    """

    def run(x: jax.Array, block: Any, layer: Any, options: dict[str, Any]) -> jax.Array:
        return call_jitted(block, None, groups, layer, x, **options, **runs)[1]

    kind: dict[int, Any] = {index: index for index in range(len(blocks))}
    if groups is not None:
        run = jax.checkpoint(run, policy=jax.checkpoint_policies.save_only_these_names(ATTENDED))
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(blocks))
        if Placement.of().tuning.compiles_kernels_slowly and size <= STACKED_BYTES:
            for members in group_like_blocks(blocks):
                kind |= {index: members for index in members if layers.count(layers[index]) == 1}

    shared: dict[int, Any] = {}  # By layer: the K and V that later blocks read.
    for _, alike in itertools.groupby(range(len(blocks)), kind.get):
        calls = []
        for index in alike:
            block, layer = blocks[index], layers[index]
            if layers.count(layer) > 1 and layer not in shared:
                shared[layer] = block.project_kv(x, None if groups is None else groups.positions)
            kv = {"kv": shared[layer]} if layer in shared else {}
            calls.append((block, jnp.int32(layer), kv | own_input(block_inputs, index)))
        if len(calls) == 1:
            x = run(x, *calls[0])
        else:
            stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *calls)
            x, _ = jax.lax.scan(lambda x, call: (varying(run(x, *call)), None), varying(x), stacked)
    return x
