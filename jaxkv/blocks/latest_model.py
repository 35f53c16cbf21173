"""Which model the cache finds and publishes prefixes for.

A model is known by its *identity*, a hash of its weights and settings. That is added to every
digest, as a salt is, so each model has prefixes of its own and a change of model evicts nothing.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct

from jaxkv.blocks.digest import LANES


class Identity(NamedTuple):
    """Hashes of a model, each `uint32[LANES]`.

    What it does with attachments is known only from a call that has some. That is hashed apart, so
    that the text before an image is found whether or not a call has images.
    """

    model: Any
    of_inputs: Any = None
    of_vectors: Any = None


class LatestModel(struct.PyTreeNode):
    """The latest model. Zeros stand for one that is unknown, as in a loop of the user's own.

    Files of formats 1 and 2 name no model, so the first one that uses such a cache *adopts* its
    prefixes. Their digests include no identity, so the adopter's is taken off every model's.
    """

    identity: jax.Array  # uint32[LANES]
    adopter: jax.Array  # uint32[LANES] Zeros if there is none.
    awaits_adoption: jax.Array  # bool[]
    of_inputs: jax.Array  # uint32[LANES] From the last call that had inputs.
    of_vectors: jax.Array  # uint32[LANES]

    @classmethod
    def unknown(cls) -> Self:
        hashes = "identity", "adopter", "of_inputs", "of_vectors"
        zeros = {name: jnp.zeros(LANES, jnp.uint32) for name in hashes}
        return cls(**zeros, awaits_adoption=jnp.zeros((), bool))

    @property
    def offset(self) -> jax.Array:
        """`uint32[LANES]`: what the model adds to its digests."""
        return self.identity - self.adopter

    def switch_to(self, identity: Identity) -> Self:
        hashes = zip(("identity", "of_inputs", "of_vectors"), identity, strict=True)
        return self.replace(**self._switch({name: x for name, x in hashes if x is not None}))

    @jax.jit
    def _switch(self, hashes: dict[str, jax.Array]) -> dict[str, jax.Array]:
        # Each new array comes from the old one, and so keeps its devices and its `shard_map` type.
        return {name: getattr(self, name) * 0 + new for name, new in hashes.items()} | {
            "adopter": jnp.where(self.awaits_adoption, hashes["identity"], self.adopter),
            "awaits_adoption": self.awaits_adoption & False,
        }
