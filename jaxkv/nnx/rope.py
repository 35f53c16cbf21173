"""Rotary position embeddings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv.checks import positive_number


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary embeddings that pair feature i with feature i + head_dim / 2, as transformers does.

    Attributes:
      theta: The base of the wavelengths.
      factor: How many times the wavelengths are stretched, for a longer context.
      ramp: None stretches all of them (linear scaling). `(short, long)`, in tokens, leaves those
        below `short` alone, stretches those above `long`, and blends between (Llama 3's scaling).
    """

    theta: float = 10_000.0
    factor: float = 1.0
    ramp: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        for name in ("theta", "factor"):
            object.__setattr__(self, name, positive_number(name, getattr(self, name)))
        if self.ramp is not None:
            ramp = tuple(positive_number("ramp", end) for end in self.ramp)
            if len(ramp) != 2 or ramp[0] >= ramp[1]:
                raise ValueError(f"ramp must be (short, long) with short < long, got {self.ramp}")
            object.__setattr__(self, "ramp", ramp)

    def __call__(self, x: jax.Array, positions: ArrayLike) -> jax.Array:
        """Rotates `x[..., heads, head_dim]` to `positions[...]`, in float32. Keeps the dtype."""
        positions = jnp.asarray(positions, jnp.float32)
        if positions.shape != x.shape[:-2] or x.shape[-1] % 2:
            raise ValueError(
                f"x must be positions.shape + (heads, an even head_dim), "
                f"got {x.shape} for positions of {positions.shape}"
            )
        frequencies = self._frequencies(x.shape[-1])
        angles = positions[..., None, None] * frequencies[(None,) * (x.ndim - 1)]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)

    def _frequencies(self, head_dim: int) -> np.ndarray:
        frequencies = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        kept = np.zeros_like(frequencies)
        if self.ramp is not None:
            short, long = self.ramp
            kept = np.interp(frequencies, [2 * np.pi / long, 2 * np.pi / short], [0.0, 1.0])
        return (frequencies * (kept + (1 - kept) / self.factor)).astype(np.float32)


def check_rope(rope: Rope | None, name: str, width: int) -> None:
    """Refuses what is no rotary embedding, and a `width` of features that it cannot pair."""
    if not isinstance(rope, Rope | None):
        raise TypeError(f"rope must be a jaxkv.nnx.Rope or None, got {rope!r}")
    if rope is not None and width % 2:
        raise ValueError(f"{name} must be even for rotary embeddings, got {width}")
