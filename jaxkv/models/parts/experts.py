"""The feed-forward that sends each token to a few of many MLPs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxkv._xla.shardings import shard_like
from jaxkv.checks import positive_number, set_whole_numbers, whole_number
from jaxkv.models.parts.grouped import GroupedLinear
from jaxkv.models.parts.mlp import ACTIVATIONS, MLP
from jaxkv.models.parts.routing import Routing, SigmoidRouting, take
from jaxkv.nnx.linear import Linear
from jaxkv.placement import replicated
from jaxkv.products import ragged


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
      gates_shared: Whether a sigmoid of the input multiplies the shared MLP's output.
      own_norms: Whether it has Gemma 4's norms and scales, in place of the block's norm before it.
    """

    num_experts: int
    top_k: int
    width: int
    routing: Routing
    bias: bool = False
    shared_width: int = 0
    clamped_swiglu: tuple[float, float] | None = None
    dense_blocks: tuple[int, ...] = ()
    gates_shared: bool = False
    own_norms: bool = False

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

        if (self.gates_shared or self.own_norms) and not self.shared_width:
            raise ValueError("gates_shared and own_norms need a shared_width, got 0")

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

    def build(self, features: int, *, norm_eps: float = 1e-6, **options: Any) -> "MixtureOfExperts":
        """The layer, with random weights."""
        if self.own_norms:
            return NormedExperts(self, features, norm_eps=norm_eps, **options)
        return MixtureOfExperts(self, features, **options)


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
        self.down_proj = linear(config.width, features, split=ragged.INPUTS)
        self.shared = (
            MLP(features, config.shared_width, activation=activation, dtype=dtype, rngs=rngs)
            if config.shared_width
            else None
        )
        self.shared_gate = (
            Linear(features, 1, bias=False, dtype=dtype, rngs=rngs) if config.gates_shared else None
        )

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        """`float32[..., features]`. Tokens where `mask[...]` is false go to no expert."""
        mask = jnp.ones(x.shape[:-1], bool) if mask is None else mask
        if mask.shape != x.shape[:-1]:
            raise ValueError(f"mask must have the shape {x.shape[:-1]}, got {mask.shape}")
        x = jnp.where(mask[..., None], x, 0)
        # Sorting by expert mixes the tokens of all rows.
        y = self._run_experts(replicated(x).reshape(-1, x.shape[-1]), replicated(mask).reshape(-1))
        return self._add_shared(x, shard_like(y.reshape(x.shape), x))

    def _add_shared(self, x: jax.Array, y: jax.Array) -> jax.Array:
        if self.shared is None:
            return y
        gate = 1 if self.shared_gate is None else jax.nn.sigmoid(self.shared_gate(x))
        return y + gate * self.shared(x)

    def _run_experts(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x, chosen, weights = self._route(x)
        experts = jnp.where(mask[:, None], chosen, self.config.num_experts).reshape(-1)
        order = jnp.argsort(experts)
        groups = _permute(experts, order), len(x)

        rows = _permute(jnp.repeat(x, self.config.top_k, axis=0), order)
        hidden = self._apply_gate(self.gate_proj(rows, *groups), self.up_proj(rows, *groups))
        rows = _permute(self.down_proj(hidden, *groups), jnp.argsort(order))
        return (rows.reshape(*weights.shape, -1) * weights[..., None]).sum(axis=1)

    def _route(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """What the experts are fed, and each token's experts and their weights."""
        routing, top_k = self.config.routing, self.config.top_k
        if isinstance(routing, SigmoidRouting):
            assert self.selection_bias is not None
            return x, *routing(self.router(x), top_k, self.selection_bias[...])
        return x, *routing(self.router(x), top_k)

    def _apply_gate(self, gate: jax.Array, up: jax.Array) -> jax.Array:
        if self.config.clamped_swiglu is None:
            return ACTIVATIONS[self.activation](gate) * up
        alpha, limit = self.config.clamped_swiglu
        gate = jnp.minimum(gate, limit)
        return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)


class NormedExperts(MixtureOfExperts):
    """Gemma 4's: the router, the experts and the shared MLP have norms of their own."""

    def __init__(
        self, config: ExpertsConfig, features: int, *, norm_eps: float, **options: Any
    ) -> None:
        super().__init__(config, features, **options)
        norm = functools.partial(nnx.RMSNorm, features, epsilon=norm_eps, rngs=options["rngs"])
        self.router_norm, self.routed_norm, self.routed_post_norm = norm(), norm(), norm()
        self.shared_norm, self.shared_post_norm = norm(), norm()
        self.expert_scales = nnx.Param(jnp.ones(config.num_experts, jnp.float32))

    def _add_shared(self, x: jax.Array, y: jax.Array) -> jax.Array:
        assert self.shared is not None
        return self.routed_post_norm(y) + self.shared_post_norm(self.shared(self.shared_norm(x)))

    def _route(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        _, chosen, weights = super()._route(self.router_norm(x) * x.shape[-1] ** -0.5)
        return self.routed_norm(x), chosen, weights * take(self.expert_scales[None], chosen)


def _permute(rows: jax.Array, order: jax.Array) -> jax.Array:
    """`rows[order]`. No index repeats, so the gradient has nothing to add up."""
    return rows.at[order].get(unique_indices=True, mode="promise_in_bounds")
