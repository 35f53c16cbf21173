"""The questions that the rest of the package asks of a kind of layer."""

import dataclasses
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxkv.checks import set_whole_numbers

Position = TypeVar("Position", int, np.ndarray, jax.Array)

MAX_POSITION = 2**30  # No sequence is this long, so a wider window or chunk acts as one this wide.

KINDS: dict[str, type["LayerSpec"]] = {}  # By tag. A kind joins when its class is defined.


class LayerSpec:
    """One layer of a model, as the cache sees it. Frozen and hashable."""

    tag: ClassVar[str]  # Names the kind in saved files and on the command line.

    def __init_subclass__(cls, tag: str | None = None) -> None:
        if tag is not None:
            cls.tag, KINDS[tag] = tag, cls

    def to_json(self) -> dict[str, Any]:
        """The fields that a saved file holds beside the tag."""
        return dict(vars(self))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        """The spec whose `to_json` gave `fields`."""
        return cls(**fields)


class PageShape(NamedTuple):
    """What a page holds for one token: for each head, a key part and a value part.

    The pool keeps every value part finite. A token that was not finite is a NaN in its key part.
    """

    heads: int
    key_dim: int
    value_dim: int


class PagedLayer(LayerSpec):
    """An attention layer, which keeps something for each token in the pages of the pool.

    A subclass says what it stores. It sees every earlier token unless it also overrides
    `first_visible` and `max_blocks_seen`.
    """

    takes_values: ClassVar[bool] = True  # Whether the model passes v beside k.
    splits_heads: ClassVar[bool] = True  # If not, each device of a mesh holds a whole copy.

    @property
    def page_shape(self) -> PageShape:
        """What a page holds for one token."""
        raise NotImplementedError

    @property
    def query_dim(self) -> int:
        """The features in a head of q and of k, as the model passes them."""
        raise NotImplementedError

    def to_page(self, k: jax.Array, v: Any) -> tuple[jax.Array, Any]:
        """The key part and the value part to store, from what the model passes.

        Given q and None, it splits a query likewise: into what multiplies the key part, and what
        multiplies the value part, if anything does.
        """
        return k, v

    def from_page(self, key_part: jax.Array, value_part: jax.Array) -> tuple[jax.Array, jax.Array]:
        """K and V, from the two parts that were stored."""
        return key_part, value_part

    def first_visible(self, position: Position) -> Position:
        """The earliest position that the query at `position` sees. It never decreases.

        Masks, trimming, hits and rollbacks all follow from this one rule.
        """
        return position * 0

    def max_blocks_seen(self, queries: int, block_size: int) -> int:
        """The most blocks that so many consecutive queries see, wherever they stand."""
        return MAX_POSITION

    @property
    def label(self) -> str:
        """A word or two that name this layer's block table in a plot."""
        return self.tag


@dataclasses.dataclass(frozen=True)
class MultiHeadLayer(PagedLayer):
    """An attention layer that stores K and V, each `[num_kv_heads, head_dim]` a token."""

    num_kv_heads: int
    head_dim: int

    def __post_init__(self) -> None:
        set_whole_numbers(self, num_kv_heads=1, head_dim=1)

    @property
    def page_shape(self) -> PageShape:
        return PageShape(self.num_kv_heads, self.head_dim, self.head_dim)

    @property
    def query_dim(self) -> int:
        return self.head_dim
