"""Qwix's LoRA adapters: which weights have one or are quantised, and those as plain weights."""

import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import qwix
from flax import nnx


class Adapter(NamedTuple):
    """Adds `scale * einsum(equation, a, b)` to a weight."""

    weight: str  # Such as "layers/0/attn/q_proj/w". The factors add "_lora_a" and "_lora_b".
    equation: str
    scale: float

    def merge(self, weights: dict[str, jax.Array]) -> None:
        """Replaces the weight and its two factors with their float32 sum."""
        a, b = (weights.pop(f"{self.weight}_lora_{each}").astype(jnp.float32) for each in "ab")
        change = self.scale * jnp.einsum(self.equation, a, b, precision="highest")
        weights[self.weight] = weights[self.weight].astype(jnp.float32) + change


class QuantizedWeight(NamedTuple):
    """One that Qwix holds as codes, scales and perhaps zero points."""

    weight: str
    qtype: Any

    def merge(self, weights: dict[str, jax.Array]) -> None:
        """Replaces those arrays with the floats that they stand for."""
        names = "qvalue", "scale", "zero_point"
        parts: Any = (weights.pop(f"{self.weight}/array/{name}", None) for name in names)
        weights[self.weight] = qwix.dequantize(qwix.QArray(*parts, qtype=self.qtype))


def quantized_weights_of(actor: nnx.Module) -> tuple[QuantizedWeight, ...]:
    return tuple(
        QuantizedWeight("/".join(map(str, (*keys, name))), value.array.qtype)
        for keys, module in nnx.iter_modules(actor)
        for name, value in vars(module).items()
        if isinstance(getattr(value, "array", None), qwix.QArray)
    )


def adapters_of(actor: nnx.Module) -> tuple[Adapter, ...]:
    """The actor's LoRA adapters. Refuses an actor whose activations Qwix rounds."""
    provider = getattr(actor, "_qwix_provider", None)
    rules = [] if provider is None else provider._rules
    for rule in rules:
        if rule.act_qtype is not None:
            raise ValueError(
                "only weights may be quantised, since rollouts round no activations, got "
                f"act_qtype={rule.act_qtype!r} for the modules {rule.module_path!r}"
            )

    def scale(path: str, operation: str) -> float:
        """Qwix keeps alpha only in its rules, of which the first that matches applies."""
        rule = next(
            rule
            for rule in rules
            if re.fullmatch(rule.module_path, path) and operation in (rule.op_names or [operation])
        )
        return rule.alpha / rule.rank

    adapters = []
    for keys, module in nnx.iter_modules(actor):
        path = "/".join(map(str, keys))
        if hasattr(module, "kernel_lora_a"):
            adapters.append(Adapter(f"{path}/kernel", "ir,ro->io", scale(path, "dot_general")))
        elif hasattr(module, "w_lora_a"):
            # Gemma 4 multiplies one weight by `w_scale`, but not its adapter.
            own = scale(path, "einsum") / (getattr(module, "w_scale", None) or 1)
            adapters.append(Adapter(f"{path}/w", _equation(module), own))
    return tuple(adapters)


def _equation(einsum: Any) -> str:
    """For "BTD,DNH->BTNH", which Qwix adapts as "BTD,Dr,rNH->BTNH", this is "Dr,rNH->DNH"."""
    _, weight, _ = re.split(",|->", einsum.einsum_str)
    _, a, b, _ = re.split(",|->", einsum.w_lora_einsum_str)
    return f"{a},{b}->{weight}"
