"""What a drafter sees, and what it must give."""

import dataclasses
from collections.abc import Callable
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import all_leaves
from jax.typing import ArrayLike

from jaxkv.checks import whole_number

MOST_GUESSES = 15


@dataclasses.dataclass(frozen=True)
class Texts:
    """What a drafter sees of the samples. `Drafter.propose` describes the fields."""

    lengths: jax.Array
    seen: jax.Array
    wanted: jax.Array
    salt: jax.Array
    tokens_at: Callable[[jax.Array, jax.Array], jax.Array]
    platform: str


class Drafter(Protocol):
    """Guesses the tokens that come next. It is a pytree, with all that it remembers as leaves.

    No guess changes a sample: one is kept only if the model draws that very token.
    """

    @property
    def max_tokens(self) -> int:
        """The most guesses for one sample in one step, up to 15. Static."""

    def propose(self, texts: Texts) -> tuple[Self, jax.Array, ArrayLike]:
        """Is traced, and runs after each step.

        `texts` has the samples in the B rows of the batch, each as its prompt and its output:

          lengths: `int32[B]`, or 0 for a row that got no token in the last step.
          seen: `int32[B]`: the length that this row's sample had when it was last shown, or 0 if
            the sample is new to the row.
          wanted: `int32[B]`: how many guesses may be used. It is 0 for a sample that has ended.
          salt: `uint32[B, 4]`. Keep the texts of different salts apart.
          tokens_at: `(rows, positions) -> tokens`, on integer arrays that broadcast together. It
            gives -1 outside a text.
          platform: Where the queue runs: "cpu", "gpu" or "tpu".

        Returns:
          The drafter as it now is, with the same structure, shapes and dtypes; the guesses, as
          `int32[B, max_tokens]` with -1 where there are no more; and the chance that each is right
          if those before it are. The chances may be one rough number: they are scaled by how each
          sample's guesses have fared.
        """


def checked_drafter(drafter: Any) -> Any:
    """The drafter, with arrays for leaves, or None."""
    if drafter is None:
        return None
    if isinstance(drafter, type) or not callable(getattr(drafter, "propose", None)):
        raise TypeError(
            f"speculate must be a drafter such as SuffixDrafter(), or None, got {drafter!r:.60}"
        )
    if all_leaves([drafter]):
        raise TypeError(
            f"a drafter must be a pytree, and {type(drafter).__name__} is none: derive it from "
            "flax.struct.PyTreeNode"
        )
    drafter = jax.tree.map(_strongly_typed, drafter)
    if isinstance(drafter.max_tokens, jax.Array):
        raise TypeError(
            "a drafter's max_tokens must be static: use struct.field(pytree_node=False)"
        )
    whole_number("a drafter's max_tokens", drafter.max_tokens, most=MOST_GUESSES)
    return drafter


def call_drafter(drafter: Any, texts: Texts) -> tuple[Any, jax.Array, jax.Array]:
    """`propose`, checked. The chances are `float32[B, max_tokens]` from 0 to 1."""
    result, shape = drafter.propose(texts), (len(texts.lengths), drafter.max_tokens)
    if not isinstance(result, tuple) or len(result) != 3:
        got = f"{len(result)} values" if isinstance(result, tuple) else type(result).__name__
        raise TypeError(f"propose must return (drafter, tokens, chances), got {got}")
    after, tokens, chances = jax.tree.map(_strongly_typed, result[0]), *map(jnp.asarray, result[1:])
    if (got := _described(after)) != (expected := _described(drafter)):
        raise TypeError(f"propose must return a drafter like {expected!r:.400}, got {got!r:.400}")
    if tokens.shape != shape or not jnp.issubdtype(tokens.dtype, jnp.integer):
        got = f"{tokens.dtype}{list(tokens.shape)}"
        raise TypeError(f"propose must return tokens as int32{list(shape)}, got {got}")
    if chances.shape not in ((), shape):
        raise TypeError(
            f"propose must return chances as one number or {list(shape)}, got {list(chances.shape)}"
        )
    chances = jnp.broadcast_to(chances.astype(jnp.float32), shape)
    return after, tokens.astype(jnp.int32), jnp.where(chances > 0, jnp.minimum(chances, 1), 0)


def _strongly_typed(leaf: Any) -> jax.Array:
    """The carry of a loop must keep its type, which a Python number does not."""
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(
            f"a drafter's leaves must be arrays or numbers, got {leaf!r:.60}: make that field "
            "static, with struct.field(pytree_node=False)"
        )
    is_strong = isinstance(leaf, jax.Array) and not jax.typeof(leaf).weak_type
    return jnp.asarray(leaf) if is_strong else jnp.array(leaf, jnp.result_type(leaf))


def _described(drafter: Any) -> Any:
    leaves, treedef = jax.tree.flatten(drafter)
    return [f"{leaf.dtype}{list(leaf.shape)}" for leaf in leaves], treedef
