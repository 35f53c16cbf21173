"""LFM2's token mixer: a short convolution between two gates."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.tree_util import Partial
from jax.typing import DTypeLike

from jaxkv import RecurrentState
from jaxkv._xla.shardings import unshard_rows
from jaxkv.checks import set_whole_numbers
from jaxkv.models.parts.convolution import CausalConv, slide
from jaxkv.models.parts.recurrent_mixer import RecurrentMixer
from jaxkv.nnx.linear import Linear
from jaxkv.recurrent import SpanCell


@dataclasses.dataclass(frozen=True)
class ShortConvConfig:
    """A gated convolution over `kernel_size` tokens. `bias` is for it and both projections."""

    features: int
    kernel_size: int
    bias: bool

    def __post_init__(self) -> None:
        set_whole_numbers(self, features=1, kernel_size=2)
        if not isinstance(self.bias, bool):
            raise TypeError(f"bias must be True or False, got {self.bias!r}")

    @property
    def spec(self) -> RecurrentState:
        past = jax.ShapeDtypeStruct((self.kernel_size - 1, self.features), jnp.float32)
        return RecurrentState({"conv": past})

    def build(
        self, features: int, *, norm_eps: float, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> "ShortConv":
        if features != self.features:
            raise ValueError(f"features must be the convolution's {self.features}, got {features}")
        return ShortConv(self, dtype=dtype, rngs=rngs)


class ShortConv(RecurrentMixer):
    """`o_proj(c * conv(b * u))`, where b, c and u are the thirds of `in_proj(x)`."""

    def __init__(self, config: ShortConvConfig, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        features, bias = config.features, config.bias
        self.features, self.spec, self.reach = features, config.spec, config.kernel_size
        self.in_proj = Linear(features, 3 * features, bias=bias, dtype=dtype, rngs=rngs)
        self.conv = CausalConv(features, config.kernel_size, bias=bias, rngs=rngs)
        self.o_proj = Linear(features, features, bias=bias, dtype=dtype, rngs=rngs)

    def _project_in(self, x: jax.Array) -> tuple[Any, jax.Array]:
        in_gate, out_gate, values = jnp.split(unshard_rows(self.in_proj(x)), 3, axis=-1)
        return (in_gate * values).astype(jnp.float32), out_gate

    def _make_cell(self) -> SpanCell:
        return Partial(_convolve, self.conv)

    def _project_out(self, y: jax.Array, gate: jax.Array) -> jax.Array:
        return self.o_proj(y * gate.astype(y.dtype))


def _convolve(conv: CausalConv, state: Any, x: jax.Array, count: jax.Array) -> tuple[Any, Any]:
    window, past = slide(state["conv"], x, count)
    return {"conv": past}, conv(window)
