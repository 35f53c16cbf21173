"""`SuffixDrafter`: a hash table from the last tokens of a text to the token that followed them."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv._xla.loops import Items, branch, for_items, iota, short_loop
from jaxkv._xla.masked import NONE, after_reading, at, gather_clipped
from jaxkv.blocks.digest import scramble
from jaxkv.checks import whole_number
from jaxkv.drafting.drafter import MOST_GUESSES, Texts

# For each length of suffix that is looked up: how often the token that followed it follows again,
# if no longer one matches. They are from SmolLM2's edits, stories and rollouts.
_CHANCES = {1: 0.2, 2: 0.42, 3: 0.55, 4: 0.68, 8: 0.8, 16: 0.88, 32: 0.96}
_LONGEST = max(_CHANCES)
_SLOTS_PER_TOKEN = 16  # A token fills one slot for each length, whatever that held.
_CHECK, _TOKEN = range(2)
_TOKEN_BITS = 28
_TOKEN_MASK = 2**_TOKEN_BITS - 1


class _Keys(NamedTuple):
    """Where some suffixes belong, as `int32[n, lengths]`."""

    slots: jax.Array
    checks: jax.Array  # A second hash, which tells a suffix from the others of its slot.


@jax.tree_util.register_pytree_node_class
class SuffixDrafter:
    """Guesses what followed the longest match of a sample's last tokens, up to 32 of them.

    It remembers the prompts and outputs of all samples, running or finished, and matches only
    those with the same salt. Like a cache, it is an immutable pytree of a fixed size, in which new
    text slowly displaces old. It is not saved with the cache.

    Args:
      max_tokens: The most guesses for one sample in one step, up to 15.
      memory: About how many of the latest tokens it remembers. Each takes 128 bytes. For an epoch
        to draft from the last, it should be an epoch's tokens or more.
    """

    def __init__(self, max_tokens: int = 7, *, memory: int = 2**16) -> None:
        self.max_tokens = whole_number("max_tokens", max_tokens, most=MOST_GUESSES)
        slots = whole_number("memory", memory, most=2**25) * _SLOTS_PER_TOKEN
        self._table = jnp.full((slots, 2), NONE, jnp.int32)

    def __repr__(self) -> str:
        return f"SuffixDrafter(max_tokens={self.max_tokens})"

    def tree_flatten(self) -> tuple[tuple[jax.Array], int]:
        return (self._table,), self.max_tokens

    @classmethod
    def tree_unflatten(cls, max_tokens: int, leaves: Any) -> Self:
        drafter = object.__new__(cls)
        drafter.max_tokens, (drafter._table,) = max_tokens, leaves
        return drafter

    def propose(self, texts: Texts) -> tuple[Self, jax.Array, jax.Array]:
        table = _remember(self._table, texts)
        return self.tree_unflatten(self.max_tokens, [table]), *_guess(table, texts, self.max_tokens)


def _remember(table: jax.Array, texts: Texts) -> jax.Array:
    """Lists each token that is new under the suffixes before it."""
    most = len(table) // _SLOTS_PER_TOKEN
    counts = jnp.minimum(texts.lengths - texts.seen, most)

    def visit(table: jax.Array, items: Items) -> jax.Array:
        position = gather_clipped(texts.lengths - counts, items.row) + items.nth
        window = _window(texts, items.row, position + 1, _LONGEST + 1)
        slots, checks = _keys(window[:, 1:], gather_clipped(texts.salt, items.row), len(table))
        # The last item wins a slot that several want. A plain write could differ between devices.
        rank, mask = iota(slots.size).reshape(slots.shape), items.mask[:, None]
        table = at(at(table, (slots, _TOKEN), mask).set(NONE), (slots, _TOKEN), mask).max(rank)
        winners = gather_clipped(table, (slots, _TOKEN))
        entries = jnp.stack(jnp.broadcast_arrays(checks, window[:, :1]), axis=2)
        return at(table, slots, after_reading(winners, mask & (winners == rank))).set(entries)

    usual = max(2 * len(counts), 16)
    return for_items(counts, visit, table, platform=texts.platform, most=most, usual=usual)


def _guess(table: jax.Array, texts: Texts, count: int) -> tuple[jax.Array, jax.Array]:
    """Looks up one token after another, each after the text and the guesses so far.

    A guess has the rank of its match in its high bits, so one maximum finds both.
    """
    rank = iota(len(_CHANCES))[None] << _TOKEN_BITS

    def extend(nth: jax.Array, latest_first: jax.Array) -> jax.Array:
        window = lax.dynamic_slice_in_dim(latest_first, count - nth, _LONGEST, axis=1)
        slots, checks = _keys(window, texts.salt, len(table))
        entries = gather_clipped(table, slots)
        is_found = (entries[..., _CHECK] == checks) & (window[:, :1] != NONE)
        guess = jnp.where(is_found, rank | entries[..., _TOKEN], NONE).max(axis=1)
        return lax.dynamic_update_index_in_dim(latest_first, guess, count - 1 - nth, axis=1)

    def go_on(latest_first: jax.Array) -> jax.Array:
        steps = texts.wanted.max() - 1
        return short_loop(
            steps, lambda n, x: extend(n + 1, x), latest_first, count - 1, texts.platform
        )

    start = _window(texts, iota(len(texts.lengths)), texts.lengths + count, count + _LONGEST)
    first = extend(jnp.int32(0), start)
    has_match = ((first[:, count - 1] != NONE) & (texts.wanted > 1)).any()
    guesses = branch(has_match, go_on, first, texts.platform)[:, :count][:, ::-1]
    chances = gather_clipped(jnp.array([*_CHANCES.values()], jnp.float32), guesses >> _TOKEN_BITS)
    return jnp.where(guesses == NONE, NONE, guesses & _TOKEN_MASK), chances


def _window(texts: Texts, rows: jax.Array, ends: jax.Array, width: int) -> jax.Array:
    """`int32[n, width]`: the tokens before `ends[n]`, the nearest first."""
    return texts.tokens_at(rows[:, None], ends[:, None] - 1 - iota(width)[None])


def _keys(window: jax.Array, salt: jax.Array, size: int) -> _Keys:
    """The keys of each length of suffix in `window[n, _LONGEST]`, in a table of that size."""
    within = np.arange(_LONGEST)[None] < np.array([*_CHANCES])[:, None]

    def hashed(first_place: int) -> jax.Array:
        terms = scramble(window & _TOKEN_MASK, first_place + iota(_LONGEST)[None])
        sums = jnp.where(within[None], terms[:, None], 0).sum(axis=2, dtype=jnp.uint32)
        seeds = scramble(salt, first_place + _LONGEST + iota(salt.shape[1])[None])
        return sums + seeds.sum(axis=1, keepdims=True, dtype=jnp.uint32)

    slots, checks = hashed(0) % np.uint32(size), hashed(2 * _LONGEST)
    return _Keys(slots.astype(jnp.int32), checks.view(jnp.int32))
