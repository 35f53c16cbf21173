"""Which model the cache finds and publishes prefixes for.

A model is known by its *identity*, a hash of its weights and settings. That is added to every
digest, as a salt is, so each model has prefixes of its own and a change of model evicts nothing.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.blocks.digest import LANES


class LatestModel(struct.PyTreeNode):
    """The latest model. Zeros stand for one that is unknown, as in a loop of the user's own.

    Files of formats 1 and 2 name no model, so the first one that uses such a cache *adopts* its
    prefixes. Their digests include no identity, so the adopter's is taken off every model's.
    """

    identity: jax.Array  # uint32[LANES]
    adopter: jax.Array  # uint32[LANES] Zeros if there is none.
    awaits_adoption: jax.Array  # bool[]

    @classmethod
    def unknown(cls) -> Self:
        return cls(jnp.zeros(LANES, jnp.uint32), jnp.zeros(LANES, jnp.uint32), jnp.zeros((), bool))

    @property
    def offset(self) -> jax.Array:
        """`uint32[LANES]`: what the model adds to its digests."""
        return self.identity - self.adopter

    @jax.jit
    def switch_to(self, identity: jax.Array) -> Self:
        # Each new array comes from the old one, and so keeps its devices and its `shard_map` type.
        return self.replace(
            identity=self.identity * 0 + identity,
            adopter=jnp.where(self.awaits_adoption, identity, self.adopter),
            awaits_adoption=self.awaits_adoption & False,
        )
