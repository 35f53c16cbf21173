"""The model that an `LLM` runs: a `Decoder`, or any other of the user's own."""

import dataclasses
import functools
import hashlib
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

import jaxkv
from jaxkv.cache.arguments import is_key
from jaxkv.config import FLOAT_DTYPES, CacheConfig, checked_layers
from jaxkv.generation.host import eager
from jaxkv.generation.host.device_queue import FlatModel, structure
from jaxkv.generation.whole import model_as_pytree
from jaxkv.layers import LayerSpec
from jaxkv.models import Decoder
from jaxkv.models.sharding import weight_shardings
from jaxkv.placement import Placement, device_of


class Weights:
    """A model's arrays as they are now, on the devices that will run it.

    Args:
      layers: The cache's layers. A `Decoder` knows its own.
      previous: The weights that these replace. Where the two have the same structure, each array
        goes where its predecessor was, so that no program is compiled again.

    Attributes:
      model: As it was given. NNX may change it in place, which does not reach `flat`.
    """

    def __init__(
        self,
        model: Any,
        layers: Sequence[LayerSpec] | None,
        placement: Placement,
        previous: "Weights | None" = None,
    ) -> None:
        pytree, is_reusable = model_as_pytree(model)
        if previous is not None and not is_reusable:
            warnings.warn(
                "the model is not a pytree, so it compiles anew. Assign "
                "jax.tree_util.Partial(apply, params) or an NNX module",
                stacklevel=3,
            )
        flat = FlatModel.of(pytree)
        self.model, self.layers, self._placement = model, _layers_of(model, layers), placement
        self._is_reshaped = previous is not None and structure(previous.flat) != structure(flat)
        if previous is not None and not self._is_reshaped:
            shardings = [weight.sharding for weight in previous.flat.weights]
        else:
            shardings = _shardings(model, flat.weights, placement)
        self.flat: FlatModel = flat.replace(weights=jax.device_put(flat.weights, shardings))

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the largest matrix."""
        floats = [w for w in self.flat.weights if w.dtype.name in FLOAT_DTYPES]
        return max(floats, key=np.size).dtype if floats else jnp.dtype(jnp.float32)

    def vocab_size(self, config: CacheConfig) -> int:
        """The width of its logits. It raises or warns if the model does not suit such a cache."""
        if isinstance(self.model, Decoder):
            sizes = config.num_blocks, config.max_seqs, config.max_seq_len, config.block_size
            self.model.cache_config(*sizes, config.dtype)
            # A replacement of another structure is traced, so that a faulty one is refused here.
            if not self._is_reshaped:
                return self.model.config.vocab_size
        mesh, head_axis = self._placement.mesh, self._placement.head_axis
        cache = jax.eval_shape(lambda: jaxkv.init(config, mesh=mesh, head_axis=head_axis))
        return eager.vocab_of(self.flat, cache)

    def check_alive(self) -> None:
        if any(weight.is_deleted() for weight in self.flat.weights):
            raise ValueError(
                "the weights were donated, as to a training step: write llm.model = the new ones"
            )

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the architecture and of every bit of the weights, however they are sharded.

        Users' files hold it, so it must not change. It leaves out the config's fields that have
        their defaults, so that new fields can be added.
        """
        self.check_alive()
        if not (weights := [weight for weight in self.flat.weights if not is_key(weight)]):
            raise ValueError(
                "a cache is saved with a fingerprint of the weights, but this model shows none. "
                "Give LLM jax.tree_util.Partial(apply, params) or an NNX module"
            )
        config = {}
        if isinstance(self.model, Decoder):
            config = {
                field.name: value
                for field in dataclasses.fields(self.model.config)
                if (value := getattr(self.model.config, field.name)) != field.default
                and field.name != "max_positions"  # It changes no K or V.
            }
        digest = hashlib.sha256(repr(sorted(config.items())).encode())
        for weight in weights:
            # A copy is gathered, as JAX would keep the host's view for as long as the array lives.
            values = multihost_utils.process_allgather(weight.copy(), tiled=True)
            digest.update(f"{weight.dtype}{weight.shape}".encode())
            digest.update(np.ascontiguousarray(values).view(np.uint8).data)
        return digest.hexdigest()


def _layers_of(model: Any, layers: Sequence[LayerSpec] | None) -> Sequence[LayerSpec]:
    if layers is None and not isinstance(model, Decoder):
        raise TypeError(
            "a model of your own needs the layers of its cache, as in "
            "layers=[jaxkv.FullAttention(num_kv_heads=8, head_dim=128)] * 24"
        )
    layers = model.config.layers if layers is None else checked_layers(layers)
    if isinstance(model, Decoder) and layers != model.config.layers:
        raise ValueError("the model's layers are not those of this LLM's cache: make a new LLM")
    return layers


def _shardings(model: Any, weights: list[jax.Array], placement: Placement) -> list[Any]:
    """Where each weight goes. All are committed, as a change in that would compile anew."""
    if (whole := placement.sharding()) is None:
        if any(len(weight.sharding.device_set) > 1 for weight in weights):
            raise ValueError("the weights lie on several devices: give LLM their mesh, as mesh=")
        committed = (device for w in weights if w.committed for device in w.sharding.device_set)
        return [next(committed, device_of(None))] * len(weights)
    defaults: Any = [whole] * len(weights)
    if isinstance(model, Decoder):
        defaults = jax.tree.leaves(weight_shardings(model, whole.mesh, placement.head_axis))  # type: ignore[arg-type]
    return [
        weight.sharding if getattr(weight.sharding, "mesh", None) == whole.mesh else sharding
        for weight, sharding in zip(weights, defaults, strict=True)
    ]
