"""Multi-head latent attention, as DeepSeek's models decode it."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxkv.checks import set_whole_numbers
from jaxkv.layers.base import PagedLayer, PageShape


@dataclasses.dataclass(frozen=True)
class LatentAttention(PagedLayer, tag="latent"):
    """A layer that stores one vector a token, `latent_dim + rope_dim` wide, with no window.

    The vector is the key of every head, and its first `latent_dim` features are the value. It
    takes one more number if `rope_dim` is 0. In an 8-bit pool its two parts have a scale each. On
    a mesh, each device holds the whole vector and takes its share of the query heads.
    """

    latent_dim: int
    rope_dim: int

    takes_values: ClassVar[bool] = False
    splits_heads: ClassVar[bool] = False

    def __post_init__(self) -> None:
        set_whole_numbers(self, latent_dim=1, rope_dim=0)

    @property
    def page_shape(self) -> PageShape:
        # A token that was not finite is marked by a NaN in its key part, as values must stay
        # finite. That part is the rotary features, or one extra zero if the layer has none.
        return PageShape(heads=1, key_dim=max(self.rope_dim, 1), value_dim=self.latent_dim)

    @property
    def query_dim(self) -> int:
        return self.latent_dim + self.rope_dim

    def to_page(self, k: jax.Array, v: Any) -> tuple[jax.Array, jax.Array]:
        latent, rotary = jnp.split(k, [self.latent_dim], axis=-1)
        return rotary if self.rope_dim else jnp.zeros_like(latent[..., :1]), latent

    def from_page(self, key_part: jax.Array, value_part: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.concatenate([value_part, key_part[..., : self.rope_dim]], axis=-1), value_part
