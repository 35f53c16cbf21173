"""`compact`: dropping tokens from running sequences, and freeing their memory."""

import jax
import numpy as np

from jaxkv.attention import Pages, gather_tokens
from jaxkv.blocks import compaction
from jaxkv.blocks.state import BlockState
from jaxkv.cache.arguments import int_array
from jaxkv.cache.lifecycle import Ints
from jaxkv.cache.state import Cache, block_state_of
from jaxkv.config import CacheConfig, groups_of
from jaxkv.layers import PagedLayer
from jaxkv.layers.base import MAX_POSITION


def compact(cache: Cache, seqs: Ints, kept: Ints, counts: Ints) -> tuple[Cache, jax.Array]:
    """Drops all but some tokens of sequences, and returns `status: int32[B]`.

    The kept tokens move bit for bit to the first places of private blocks. The old blocks are
    released, so others that hold or hit them see no change. Recurrent states stay as they are.

    `step.positions` go on as before. Everything else counts the tokens that a sequence holds:
    `max_seq_len`, `seq_lengths`, `read`, `slot_info`, `rollback`, and the positions that a
    `score_mod` gets. A compacted sequence makes no block findable. It can be rolled back as far as
    its length after this call, or to 0, where its positions start again.

    Args:
      cache: Its attention layers must be full or latent.
      seqs: `int32[B]` live slots. A row needs idle blocks only in place of those that it shares.
      kept: `int32[B, K]`: ascending places among the tokens that each sequence holds. With
        `[B, layers, kv_heads, K]`, each KV head of each layer has its own. Either axis may be 1.
        The entries of a recurrent layer, and of heads that a layer lacks, are ignored.
      counts: `int32[B]`: how many of the K count. A row whose places do not ascend within its
        sequence is refused with `BAD_LENGTH`.
    """
    state, seqs = block_state_of(cache), int_array("seqs", seqs, ("B",))
    layers, heads = len(state.config.layers), _check_layers(state.config)
    by_head = dict.fromkeys((len(seqs), n, h, "K") for n in (layers, 1) for h in (heads, 1))
    kept = int_array("kept", kept, (len(seqs), "K"), *by_head)
    counts = int_array("counts", counts, seqs.shape)
    state, pages, status = _compact(state, cache.pages, seqs, kept, counts)
    return cache.replace(block_state=state, pages=pages), status


def _check_layers(config: CacheConfig) -> int:
    """Returns the most KV heads of any layer."""
    for layer, spec in enumerate(config.layers):
        if isinstance(spec, PagedLayer) and spec.first_visible(MAX_POSITION - 1) > 0:
            raise ValueError(
                f"compact serves full, latent and recurrent layers, got {spec} as layer {layer}. "
                "What such a layer sees depends on its tokens' positions, which compacting loses"
            )
    return max(spec.page_shape.heads for spec in groups_of(config).specs)


@jax.jit
def _compact(
    state: BlockState, pages: Pages | None, seqs: jax.Array, kept: jax.Array, counts: jax.Array
) -> tuple[BlockState, Pages | None, jax.Array]:
    groups = groups_of(state.config)
    kept = kept[:, None, None] if kept.ndim == 2 else kept
    by_group = [
        kept[:, np.array(layers if layers and kept.shape[1] > 1 else [0]), : spec.page_shape.heads]
        for layers, spec in zip(groups.layers, groups.specs, strict=True)
    ]
    state, status, moves = compaction.compact(state, seqs, by_group, counts)
    return state, None if pages is None else gather_tokens(pages, by_group, *moves), status
