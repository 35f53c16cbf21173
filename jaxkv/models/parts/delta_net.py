"""Gated DeltaNet, the linear attention of Qwen3.5."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, struct
from jax.typing import DTypeLike

from jaxkv import RecurrentState
from jaxkv._xla.fusion import compute_if
from jaxkv._xla.loops import iota
from jaxkv.checks import set_whole_numbers, whole_number
from jaxkv.models.parts.convolution import CausalConv, slide
from jaxkv.models.parts.delta_rule import Tokens, delta_rule
from jaxkv.models.parts.recurrent_mixer import RecurrentMixer
from jaxkv.nnx.linear import Linear
from jaxkv.nnx.visibility import is_finite
from jaxkv.recurrent import SpanCell

_UNIT_EPS = 1e-6  # Trained models have this under the root of q's and k's squared lengths.


@dataclasses.dataclass(frozen=True)
class DeltaNetConfig:
    """The sizes of a Gated DeltaNet.

    Attributes:
      key_heads: Heads of q and k. Each serves an equal run of the value heads.
      key_dim, value_dim: The features of one head.
      kernel_size: The tokens that the convolution of q, k and v spans.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    kernel_size: int

    def __post_init__(self) -> None:
        set_whole_numbers(self, key_heads=1, value_heads=1, key_dim=1, value_dim=1, kernel_size=2)
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"value_heads must be a multiple of key_heads={self.key_heads}, "
                f"got {self.value_heads}"
            )

    @property
    def channels(self) -> int:
        """The features of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def spec(self) -> RecurrentState:
        past = jax.ShapeDtypeStruct((self.kernel_size - 1, self.channels), jnp.float32)
        memory = jax.ShapeDtypeStruct((self.value_heads, self.key_dim, self.value_dim), jnp.float32)
        return RecurrentState({"conv": past, "memory": memory})

    def build(
        self, features: int, *, norm_eps: float, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> "GatedDeltaNet":
        return GatedDeltaNet(features, self, norm_eps=norm_eps, dtype=dtype, rngs=rngs)


class GatedDeltaNet(RecurrentMixer):
    """Convolves q, k and v, applies the gated delta rule, and normalises and gates each head."""

    def __init__(
        self,
        features: int,
        config: DeltaNetConfig,
        *,
        norm_eps: float,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        self.features = whole_number("features", features)
        self.config, self.spec, self.reach = config, config.spec, None
        heads, values = config.value_heads, config.value_heads * config.value_dim
        linear = functools.partial(Linear, bias=False, dtype=dtype, rngs=rngs)
        self.qkv_proj = linear(features, config.channels)
        self.gate_proj = linear(features, values)
        self.beta_proj = linear(features, heads)
        self.decay_proj = linear(features, heads)
        self.o_proj = linear(values, features)
        self.conv = CausalConv(config.channels, config.kernel_size, bias=False, rngs=rngs)
        # At first the heads remember from about a thousand tokens down to a few.
        self.a_log = nnx.Param(jnp.linspace(-7, -1, heads, dtype=jnp.float32))
        self.dt_bias = nnx.Param(jnp.zeros(heads, jnp.float32))
        self.out_norm = nnx.RMSNorm(config.value_dim, epsilon=norm_eps, rngs=rngs)

    def _project_in(self, x: jax.Array) -> tuple[Any, jax.Array]:
        qkv, beta, decay = (
            projection(x).astype(jnp.float32)
            for projection in (self.qkv_proj, self.beta_proj, self.decay_proj)
        )
        a_log, dt_bias = (jnp.broadcast_to(p[...], decay.shape) for p in (self.a_log, self.dt_bias))
        log_decay = -jnp.exp(a_log) * jax.nn.softplus(decay + dt_bias)
        return (qkv, jax.nn.sigmoid(beta), log_decay), self.gate_proj(x)

    def _make_cell(self) -> SpanCell:
        return _DeltaNetCell(self.conv, self.config)

    def _project_out(self, y: jax.Array, gate: jax.Array) -> jax.Array:
        y = self.out_norm(y).reshape(gate.shape)
        return self.o_proj(y * jax.nn.silu(gate.astype(y.dtype)))


class _DeltaNetCell(struct.PyTreeNode):
    """The `SpanCell` that does everything between the input projections and the output norm."""

    conv: CausalConv
    config: DeltaNetConfig = struct.field(pytree_node=False)

    def __call__(self, state: Any, inputs: Any, count: jax.Array) -> tuple[Any, jax.Array]:
        qkv, beta, log_decay = inputs
        if len(qkv) == 1:
            return self._advance(state, inputs, count)
        # A token that is not finite, or whose square is not, would spoil those before it in its
        # chunk. So the span ends there, and the outputs from there on are NaN, as is the memory.
        token = iota(len(qkv))[:, None]
        is_usable = is_finite((qkv * qkv).sum(1, keepdims=True) + beta + jnp.exp(log_decay))
        end = jnp.where(is_usable, count, jnp.minimum(token, count)).min()
        inputs = jax.tree.map(lambda x: jnp.where(token < end, x, 0), inputs)
        state, y = self._advance(state, inputs, count)
        memory = jnp.where(end < count, jnp.nan, state["memory"])
        return {**state, "memory": memory}, jnp.where(token[..., None] < end, y, jnp.nan)

    def _advance(self, state: Any, inputs: Any, count: jax.Array) -> tuple[Any, jax.Array]:
        qkv, beta, log_decay = inputs
        window, past = slide(state["conv"], qkv, count)
        # Without the branches, a CPU would convolve anew for each element of the memory. An
        # accelerator's rows are under `vmap`, and do not branch.
        qkv = compute_if(count > 0, lambda: jax.nn.silu(self.conv(window)))
        tokens = compute_if(count > 0, lambda: self._by_head(qkv, beta, log_decay))
        memory, y = delta_rule(state["memory"], tokens)
        return {"conv": past, "memory": memory}, y.swapaxes(0, 1)

    def _by_head(self, qkv: jax.Array, beta: jax.Array, log_decay: jax.Array) -> Tokens:
        config = self.config
        keys = config.key_heads * config.key_dim
        q, k, v = jnp.split(qkv, [keys, 2 * keys], axis=1)

        def split(x: jax.Array, heads: int = config.value_heads) -> jax.Array:
            return x.reshape(len(x), heads, -1).swapaxes(0, 1)

        def unit(x: jax.Array) -> jax.Array:
            x = split(x, config.key_heads)
            x *= jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + _UNIT_EPS)
            return jnp.repeat(x, config.value_heads // config.key_heads, axis=0)

        return Tokens(unit(q) * config.key_dim**-0.5, unit(k), *map(split, (v, beta, log_decay)))
