"""Reads one weight of a decoder from its tensors, plain or quantised, onto the devices."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxkv.models.checkpoint.forms import StoredForm
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.quantized import QuantizedTensor
from jaxkv.models.checkpoint.tensors import Index, Tensor
from jaxkv.products.quantizing import quantize_on_host
from jaxkv.products.weights import Format, Quantized, Weight

# These are small, and either steer a model so that rounding would show, or are read in slices.
_NEVER_QUANTIZED = {
    *("router", "shared_gate", "beta_proj", "decay_proj"),
    *("conv", "position_embedding", "kv_up_proj"),
}


def format_for(attributes: Sequence[str], wanted: Format | None) -> Format | None:
    """In int4, the tables of tokens alone would lose almost as much as all other matrices."""
    return "int8" if wanted and attributes[-2] in ("embedding", "head") else wanted


def may_be_quantized(attributes: Sequence[str]) -> bool:
    return attributes[-1] == "weight" and attributes[-2] not in _NEVER_QUANTIZED


def read_plain(tensors: Mapping[str, Tensor], form: StoredForm, like: Any, sharding: Any) -> Weight:
    """Each process reads only what its devices hold."""

    def read(index: Index | None = None) -> np.ndarray:
        return form.read(tensors, like.shape, like.dtype, index or (slice(None),) * like.ndim)

    if sharding is None:
        return jax.device_put(read(), may_alias=True)
    return jax.make_array_from_callback(like.shape, sharding, read)


def read_codes(
    tensors: Mapping[str, Tensor], form: StoredForm, like: Any, wanted: Format | None
) -> Quantized | None:
    """The weight on the host: as it was quantised, or else as `wanted`. None if it stays plain."""
    sources = [(tensors[name], expert) for name, expert in form.sources(like.shape)]
    is_stored_so = all(isinstance(tensor, QuantizedTensor) for tensor, _ in sources)
    if wanted is None and not is_stored_so:
        return None

    def matrices() -> Iterator[Quantized]:
        for tensor, expert in sources:
            if is_stored_so and isinstance(tensor, QuantizedTensor):
                whole = tensor.read_codes(expert, form.transposed, like.dtype)
                yield jax.tree.map(form.own_outputs, whole)
            elif wanted is not None:
                matrix = form.decode(tensor.read_matrix(tensor.stored_dtype, expert))
                yield quantize_on_host(matrix, wanted, like.dtype)

    parts = list(matrices())
    if len({(part.scales.shape, part.scales.dtype) for part in parts}) > 1:
        raise CheckpointError(f"all experts of {form.name} must have scales of one shape and dtype")
    return jax.tree.map(lambda *each: np.stack(each), *parts) if like.ndim == 3 else parts[0]


def put_codes(weight: Quantized, shardings: Any) -> Quantized:
    if shardings is None:
        return jax.device_put(weight, may_alias=True)
    return jax.tree.map(
        lambda x, sharding: jax.make_array_from_callback(x.shape, sharding, x.__getitem__),
        weight,
        shardings,
    )
