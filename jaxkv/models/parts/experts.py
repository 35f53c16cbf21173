"""The feed-forward that sends each token to a few of many MLPs."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxkv._xla.shardings import shard_like
from jaxkv.checks import positive_number, set_whole_numbers, whole_number
from jaxkv.models.parts.grouped import GroupedLinear
from jaxkv.models.parts.mlp import ACTIVATIONS, MLP
from jaxkv.models.parts.routing import Routing, SigmoidRouting
from jaxkv.nnx.linear import Linear
from jaxkv.placement import replicated


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExpertsConfig:
    """A mixture of experts. Frozen and hashable.

    Attributes:
      num_experts: How many gated MLPs there are to choose from.
      top_k: How many of them each token goes through.
      width: The width inside each of them.
      routing: A `SoftmaxRouting` or a `SigmoidRouting`.
      bias: Whether the router and the experts' projections have a bias.
      shared_width: That of one more MLP, which every token goes through, or 0 for none.
      clamped_swiglu: gpt-oss's `(alpha, limit)`, whose gate then replaces the activation.
      dense_blocks: The numbers of the blocks that have a plain MLP instead.
    """

    num_experts: int
    top_k: int
    width: int
    routing: Routing
    bias: bool = False
    shared_width: int = 0
    clamped_swiglu: tuple[float, float] | None = None
    dense_blocks: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        settle = functools.partial(object.__setattr__, self)
        set_whole_numbers(self, num_experts=1, top_k=1, width=1, shared_width=0)
        settle("dense_blocks", tuple(whole_number("dense_blocks", n, 0) for n in self.dense_blocks))
        if (swiglu := self.clamped_swiglu) is not None:
            if not isinstance(swiglu, tuple | list) or len(swiglu) != 2:
                raise TypeError(f"clamped_swiglu must be (alpha, limit) or None, got {swiglu!r}")
            settle("clamped_swiglu", tuple(positive_number("clamped_swiglu", x) for x in swiglu))
        if not isinstance(self.routing, Routing):
            raise TypeError(
                f"routing must be a SoftmaxRouting or a SigmoidRouting, got {self.routing!r}"
            )

        eligible = self.num_experts
        if isinstance(self.routing, SigmoidRouting):
            if self.num_experts % self.routing.num_groups:
                raise ValueError(
                    f"num_experts must be a multiple of num_groups={self.routing.num_groups}, "
                    f"got {self.num_experts}"
                )
            eligible = self.num_experts // self.routing.num_groups * self.routing.top_groups
        if self.top_k > eligible:
            raise ValueError(
                f"top_k must be at most the {eligible} experts that a token can choose from, "
                f"got {self.top_k}"
            )

    def build(
        self, features: int, *, activation: str, dtype: DTypeLike, rngs: nnx.Rngs
    ) -> "MixtureOfExperts":
        """The layer, with random weights."""
        return MixtureOfExperts(self, features, activation=activation, dtype=dtype, rngs=rngs)


class MixtureOfExperts(nnx.Module):
    """The weighted sum of each token's experts, plus the shared MLP if there is one."""

    def __init__(
        self,
        config: ExpertsConfig,
        features: int,
        *,
        activation: str,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
    ) -> None:
        experts, bias = config.num_experts, config.bias
        linear = functools.partial(GroupedLinear, experts, bias=bias, dtype=dtype, rngs=rngs)
        self.config = config
        self.activation = activation
        # Rounding the logits would change which experts are chosen.
        self.router = Linear(features, experts, bias=bias, dtype=jnp.float32, rngs=rngs)
        self.selection_bias = (
            nnx.Variable(jnp.zeros(experts, jnp.float32))  # No Param, or weight decay moves it.
            if isinstance(config.routing, SigmoidRouting)
            else None
        )
        self.gate_proj = linear(features, config.width)
        self.up_proj = linear(features, config.width)
        self.down_proj = linear(config.width, features)
        self.shared = (
            MLP(features, config.shared_width, activation=activation, dtype=dtype, rngs=rngs)
            if config.shared_width
            else None
        )

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """`float32[..., features]`. Tokens where `mask[...]` is false go to no expert."""
        mask = jnp.ones(x.shape[:-1], bool) if mask is None else mask
        if mask.shape != x.shape[:-1]:
            raise ValueError(f"mask must have the shape {x.shape[:-1]}, got {mask.shape}")
        x = jnp.where(mask[..., None], x, 0)
        # Sorting by expert mixes the tokens of all rows.
        y = self._run_experts(replicated(x).reshape(-1, x.shape[-1]), replicated(mask).reshape(-1))
        y = shard_like(y.reshape(x.shape), x)
        return y if self.shared is None else y + self.shared(x)

    def _run_experts(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        chosen, weights = self._route(x)
        experts = jnp.where(mask[:, None], chosen, self.config.num_experts).reshape(-1)
        order = jnp.argsort(experts)
        groups = _permute(experts, order), len(x)

        rows = _permute(jnp.repeat(x, self.config.top_k, axis=0), order)
        hidden = self._apply_gate(self.gate_proj(rows, *groups), self.up_proj(rows, *groups))
        rows = _permute(self.down_proj(hidden, *groups), jnp.argsort(order))
        return (rows.reshape(*weights.shape, -1) * weights[..., None]).sum(axis=1)

    def _route(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        routing, top_k = self.config.routing, self.config.top_k
        if isinstance(routing, SigmoidRouting):
            assert self.selection_bias is not None
            return routing(self.router(x), top_k, self.selection_bias[...])
        return routing(self.router(x), top_k)

    def _apply_gate(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if self.config.clamped_swiglu is None:
            return ACTIVATIONS[self.activation](gate) * up
        alpha, limit = self.config.clamped_swiglu
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)


def _permute(rows: jax.Array, order: jax.Array) -> jax.Array:
    """`rows[order]`. No index repeats, so the gradient has nothing to add up."""
    return rows.at[order].get(unique_indices=True, mode="promise_in_bounds")
