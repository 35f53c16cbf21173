"""The model that an `LLM` runs: a `Decoder`, or any other of the user's own."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv import Cache
from jaxkv.cache.attachments import PLAIN, Form
from jaxkv.config import FLOAT_DTYPES, checked_layers
from jaxkv.engine.device_queue import structure
from jaxkv.engine.probing import outputs_of
from jaxkv.identity.flat import FlatModel
from jaxkv.layers import LayerSpec
from jaxkv.llm.fingerprints import fingerprint
from jaxkv.models import Decoder
from jaxkv.models.sharding import weight_shardings
from jaxkv.placement import device_of
from jaxkv.products.weights import is_quantized
from jaxkv.replicas import Replicas


class Weights:
    """A model's arrays as they are now, on the devices that will run it.

    Args:
      layers: The cache's layers. A `Decoder` knows its own.
      previous: The weights that these replace. Where the two have the same structure, each array
        goes where its predecessor was, so that no program is compiled again.

    Attributes:
      model: As it was given. An optimizer may change it in place, which does not reach `flat`.
    """

    def __init__(
        self,
        model: Any,
        layers: Sequence[LayerSpec] | None,
        replicas: Replicas,
        previous: "Weights | None" = None,
    ) -> None:
        flat = FlatModel.of(model)
        self._given = list(map(weakref.ref, flat.weights))
        self._vocab_sizes: dict[Form, int] = {}
        self.model, self.layers = model, _layers_of(model, layers)
        self.is_reshaped = previous is not None and structure(previous.flat) != structure(flat)
        before = [] if previous is None else previous.flat.weights
        if previous is not None and not self.is_reshaped:
            shardings = [weight.sharding for weight in before]
        else:
            shardings = _shardings(model, flat.weights, before, replicas)
        self.flat: FlatModel = flat.replace(weights=jax.device_put(flat.weights, shardings))

    @property
    def matrices(self) -> list[Any]:
        """Its weights of two axes or more. A quantised one comes whole, and also as its arrays."""
        quantized = filter(is_quantized, jax.tree.leaves(self.model, is_leaf=is_quantized))
        return [*quantized, *(weight for weight in self.flat.weights if weight.ndim > 1)]

    @functools.cached_property
    def dtype(self) -> np.dtype:
        """The dtype that the largest matrix is multiplied in."""
        floats = [w for w in self.matrices or self.flat.weights if w.dtype.name in FLOAT_DTYPES]
        return max(floats, key=lambda w: w.size).dtype if floats else jnp.dtype(jnp.float32)

    @property
    def is_current(self) -> bool:
        """Whether the model still has these very arrays. NumPy's may have changed unseen."""
        now = FlatModel.of(self.model)
        pairs = zip(now.weights, self._given, strict=True)
        return now.skeleton is self.flat.skeleton and all(own is given() for own, given in pairs)

    @property
    def is_donated(self) -> bool:
        return any(weight.is_deleted() for weight in self.flat.weights)

    def vocab_size(self, cache: Cache, form: Form = PLAIN) -> int:
        """The width of its logits. It raises if the model does not suit this cache or this form."""
        if form not in self._vocab_sizes:
            self._vocab_sizes[form] = self._find_vocab_size(cache, form)
        return self._vocab_sizes[form]

    def _find_vocab_size(self, cache: Cache, form: Form) -> int:
        if isinstance(self.model, Decoder):
            config = cache.config
            sizes = config.num_blocks, config.max_seqs, config.max_seq_len, config.block_size
            self.model.cache_config(*sizes, config.dtype)
            # A replacement of another structure is traced, so that a faulty one is refused here.
            if not self.is_reshaped and form == PLAIN and type(self.model) is Decoder:
                return self.model.config.vocab_size
        return outputs_of(self.flat, cache, form).vocab

    def check_alive(self) -> None:
        if self.is_donated:
            raise ValueError(
                "the weights were donated, as to a training step: write llm.model = the new ones"
            )

    def fingerprint(self, like: str = "2:") -> str:
        self.check_alive()
        return fingerprint(self.model, self.flat.weights, like)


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


def _shardings(
    model: Any, weights: list[jax.Array], before: list[jax.Array], replicas: Replicas
) -> list[Any]:
    """Where each weight goes. All are committed, as a change in that would compile anew."""
    placement = replicas.placement
    if (whole := placement.sharding()) is None:
        if any(len(weight.sharding.device_set) > 1 for weight in weights):
            raise ValueError("the weights lie on several devices: give LLM their mesh, as mesh=")
        # The cache lies with the first weights, and is laid out for the default device's platform.
        default: Any = device_of(None)
        homes: Any = (
            home for w in before or weights if w.committed for home in w.sharding.device_set
        )
        return [next((h for h in homes if h.platform == default.platform), default)] * len(weights)
    defaults: Any = [whole] * len(weights)
    if isinstance(model, Decoder):
        defaults = jax.tree.leaves(weight_shardings(model, whole.mesh, placement.head_axis))  # type: ignore[arg-type]
    return [
        replicas.whole_on_each(weight.sharding)
        if getattr(weight.sharding, "mesh", None) == whole.mesh
        else sharding
        for weight, sharding in zip(weights, defaults, strict=True)
    ]
