"""How attachments become part of a prefix's digest.

A row's inputs add a keyed 128-bit term to its seed. A vector adds one to the digest of its block,
or of the block where its run starts, since K and V depend on it from there on. Each term also
*marks* the tokens that it bears on: its first lane is added to them before they are stored. So a
block that was computed with other attachments than its digest claims is never found. That is what
remains of a step with other inputs than `admit` had, or of a rollback that cuts a vector away.

Saved caches hold digests, so these functions are part of the file format.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkv._xla.loops import Items, branch, for_items, iota, running_total
from jaxkv._xla.masked import NONE, at, gather_clipped, take_rows
from jaxkv._xla.tuning import HASH_CHUNK
from jaxkv.batch import Batch
from jaxkv.blocks import digest
from jaxkv.blocks.attachments import Attachments, Vectors, as_words, pick
from jaxkv.blocks.digest import LANES
from jaxkv.blocks.state import BlockState

BlockReader = Callable[[jax.Array, jax.Array], jax.Array]  # (row[C], logical_block[C]) -> [C, ...]


class StepVectors(NamedTuple):
    """The vectors of a step, by token."""

    values: jax.Array  # float[N, F] Zeros where there is none.
    mask: jax.Array  # bool[N]
    totals: Any  # uint32[N + 1, LANES] The sum of the terms before each token.

    def terms(self, batch: Batch, row: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        """`uint32[C, LANES]`: what each row's tokens from `low` to before `high` add."""
        offset, start, count = take_rows((batch.offsets, batch.starts, batch.counts), row)
        low, high = (offset + jnp.clip(position - start, 0, count) for position in (low, high))
        return gather_clipped(self.totals, high) - gather_clipped(self.totals, low)


def seed_of(state: BlockState, salt: jax.Array, inputs: Any) -> jax.Array:
    """`uint32[B, LANES]`: the digest of each row's empty prefix, under the latest model."""
    seed = digest.seed(state.key, salt) + state.model.offset[None]
    return seed if inputs is None else seed + _hash_inputs(state, inputs)


def mark_step(
    state: BlockState, batch: Batch, tokens: jax.Array, attached: Attachments
) -> tuple[jax.Array, Batch, StepVectors | None]:
    """The step's `tokens[N]` as they are stored, its batch with any runs, and its vectors."""
    marked = _mark_with_inputs(state, attached.inputs)(tokens, batch.rows)
    if (vectors := attached.vectors) is None:
        return marked, batch, None
    index = jnp.where(batch.mask, attached.find(batch.rows, batch.positions), NONE)
    own, mask = jax.tree.map(lambda column: pick(column, index), vectors), index != NONE

    def hash_all(_: jax.Array) -> jax.Array:
        return jnp.where(mask[:, None], _hash_vectors(state, own, batch.positions, tokens), 0)

    zeros = jnp.zeros((len(tokens), LANES), jnp.uint32)
    terms = branch(mask.any(), hash_all, zeros, state.pool.platform)
    by_start = at(zeros, iota(len(tokens)) - own.before, mask).add(terms)
    totals = jnp.pad(running_total(by_start, dtype=jnp.uint32), ((1, 0), (0, 0)))
    if vectors.has_runs and batch.width > 1:
        batch = batch.replace(last_visible=batch.positions + own.after)
    return marked + _as_mark(terms), batch, StepVectors(own.values, mask, totals)


def mark_prompts(
    state: BlockState, read: BlockReader, attached: Attachments, blocks: int
) -> tuple[BlockReader, jax.Array | None]:
    """A reader of the tokens as they are stored, and `uint32[B, blocks, LANES]` for the vectors."""
    size, with_inputs = state.config.block_size, _mark_with_inputs(state, attached.inputs)
    if (vectors := attached.vectors) is None:
        return lambda row, block: with_inputs(read(row, block), row[:, None]), None
    first = vectors.count_before(attached.origins)
    counts = vectors.count_before(attached.origins + jnp.maximum(attached.ends, 0)) - first

    def visit(carry: tuple[jax.Array, jax.Array], items: Items) -> tuple[jax.Array, jax.Array]:
        index = gather_clipped(first, items.row) + items.nth
        own = take_rows(vectors, index)
        position = own.place - gather_clipped(attached.origins, items.row)
        token = read(items.row, position // size)[iota(len(index)), position % size]
        terms = _hash_vectors(state, own, position, token)
        start = items.row, jax.lax.div(position - own.before, jnp.int32(size))
        marks = at(carry[0], index, items.mask).set(_as_mark(terms))
        return marks, at(carry[1], start, items.mask).add(terms)

    zeros = jnp.zeros_like(vectors.place), jnp.zeros((len(first), blocks, LANES), jnp.uint32)
    marks, terms = for_items(
        counts, visit, zeros, platform=state.pool.platform, most=len(vectors), usual=HASH_CHUNK
    )

    def read_marked(row: jax.Array, block: jax.Array) -> jax.Array:
        index = attached.find(row[:, None], block[:, None] * size + iota(size)[None])
        return with_inputs(read(row, block), row[:, None]) + pick(marks, index)

    return read_marked, terms


def _mark_with_inputs(state: BlockState, inputs: Any) -> Callable[..., jax.Array]:
    """A function of tokens and their rows."""
    if inputs is None:
        return lambda tokens, _: tokens
    marks = _as_mark(_hash_inputs(state, inputs))
    return lambda tokens, rows: tokens + gather_clipped(marks, rows)


def _hash_inputs(state: BlockState, inputs: Any) -> jax.Array:
    paths, leaves = zip(*jax.tree.leaves_with_path(inputs), strict=True)
    names = ["inputs", *map(jax.tree_util.keystr, paths)]
    return _hash(state, state.model.of_inputs, names, leaves, jnp.zeros(len(leaves[0]), jnp.int32))


def _hash_vectors(
    state: BlockState, vectors: Vectors, positions: jax.Array, tokens: jax.Array
) -> jax.Array:
    """The token counts too, as a model may look at it and the rest of a run would see that."""
    columns = vectors.values, tokens, vectors.before, vectors.after
    return _hash(state, state.model.of_vectors, ["vectors"], columns, positions)


def _hash(
    state: BlockState, reader: jax.Array, names: list[str], columns: Any, positions: jax.Array
) -> jax.Array:
    """`uint32[C, LANES]`: each row's term, under a key for this layout and this `reader` of it."""
    layout = digest.make_salt(*names, *(f"{x.dtype}{x.shape[1:]}" for x in columns))
    key = digest.seed(state.key, (reader + layout)[None])[0]
    words = jnp.concatenate([*map(as_words, (positions, *columns))], axis=1)
    return digest.term(key, positions, words)


def _as_mark(terms: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(terms[:, 0], jnp.int32)
