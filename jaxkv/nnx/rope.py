"""Rotary position embeddings."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxkv.checks import positive_number, set_whole_numbers

_BLENDS = "llama3", "yarn", "yarn_untruncated"


@dataclasses.dataclass(frozen=True)
class Rope:
    """Rotary embeddings that pair feature i with feature i + head_dim / 2, as transformers does.

    Attributes:
      theta: The base of the wavelengths.
      factor: How many times the wavelengths are stretched, for a longer context.
      ramp: None stretches all of them (linear scaling). `(short, long)`, in tokens, leaves those
        below `short` alone, stretches those above `long`, and blends between.
      blend: Along the ramp. "llama3" is linear in the frequency. "yarn" is linear in the pair's
        index, and rounds the ramp's ends outwards to whole pairs; "yarn_untruncated" does not.
      amplitude: Multiplies the rotated features: YaRN's attention factor.
      head_fraction: Partial RoPE: this first part of a head is rotated, as if it were a whole head.
      pair_fraction: Proportional RoPE: of the whole head's pairs, only this fastest part turns.
      interleaved: Whether feature 2i is paired with 2i + 1 instead.
      pair_factors: LongRoPE: how many times each pair's wavelength is stretched, beside `factor`.
      max_positions: The longest sequence that it is right for, if it is wrong for longer ones. A
        `Decoder` refuses those, and a position past it gives NaN.
    """

    theta: float = 10_000.0
    factor: float = 1.0
    ramp: tuple[float, float] | None = None
    _: dataclasses.KW_ONLY
    blend: str = "llama3"
    amplitude: float = 1.0
    head_fraction: float = 1.0
    pair_fraction: float = 1.0
    interleaved: bool = False
    pair_factors: tuple[float, ...] | None = None
    max_positions: int | None = None

    def __post_init__(self) -> None:
        for name in ("theta", "factor", "amplitude", "head_fraction", "pair_fraction"):
            object.__setattr__(self, name, positive_number(name, getattr(self, name)))
        for name in ("head_fraction", "pair_fraction"):
            if getattr(self, name) > 1:
                raise ValueError(f"{name} must be at most 1, got {getattr(self, name)}")
        if self.ramp is not None:
            ramp = tuple(positive_number("ramp", end) for end in self.ramp)
            may_be_step = self.blend != "llama3"
            if len(ramp) != 2 or ramp[0] > ramp[1] or (ramp[0] == ramp[1] and not may_be_step):
                raise ValueError(f"ramp must be (short, long) with short < long, got {self.ramp}")
            object.__setattr__(self, "ramp", ramp)
        if self.pair_factors is not None:
            factors = tuple(positive_number("pair_factors", each) for each in self.pair_factors)
            object.__setattr__(self, "pair_factors", factors)
        if self.max_positions is not None:
            set_whole_numbers(self, max_positions=1)
        if self.blend not in _BLENDS:
            raise ValueError(f"blend must be one of {', '.join(_BLENDS)}, got {self.blend!r}")
        if self.blend != "llama3" and (self.ramp is None or self.theta <= 1):
            raise ValueError(f"YaRN needs a ramp and a theta above 1, got {self}")

    def __call__(self, x: jax.Array, positions: ArrayLike) -> jax.Array:
        """Rotates `x[..., heads, head_dim]` to `positions[...]`, in float32. Keeps the dtype."""
        positions = jnp.asarray(positions, jnp.float32)
        if self.max_positions is not None:  # Only a compacted sequence gets so far.
            positions = jnp.where(positions < self.max_positions, positions, jnp.nan)
        width = _rotated_width(self, x.shape[-1])
        if positions.shape != x.shape[:-2] or width % 2:
            raise ValueError(
                f"x must be positions.shape + (heads, an even head_dim), "
                f"got {x.shape} for positions of {positions.shape}"
            )
        angles = positions[..., None, None] * self._frequencies(width)[(None,) * (x.ndim - 1)]
        cos, sin = self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)
        turned = x[..., :width].astype(jnp.float32)
        if self.interleaved:
            a, b = jnp.unstack(turned.reshape(*x.shape[:-1], -1, 2), axis=-1)
            pairs = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=-1)
            parts = [pairs.reshape(turned.shape)]
        else:
            a, b = jnp.split(turned, 2, axis=-1)
            parts = [a * cos - b * sin, b * cos + a * sin]
        return jnp.concatenate([*parts, x[..., width:]], axis=-1, dtype=x.dtype)

    def _frequencies(self, width: int) -> np.ndarray:
        frequencies = self.theta ** -(np.arange(0, width, 2) / width)
        stretched = self._find_stretch(frequencies)
        frequencies *= 1 - stretched + stretched / self.factor
        frequencies /= self.pair_factors or 1
        frequencies[int(self.pair_fraction * width // 2) :] = 0
        return frequencies.astype(np.float32)

    def _find_stretch(self, frequencies: np.ndarray) -> np.ndarray:
        """For each pair: 0 where it is left alone, and 1 where it is stretched in full."""
        if self.ramp is None:
            return np.ones_like(frequencies)
        fast, slow = 2 * np.pi / np.array(self.ramp)
        if self.blend == "llama3":
            return np.interp(frequencies, [slow, fast], [1.0, 0.0])
        pairs = len(frequencies)
        first, last = -pairs * np.log([fast, slow]) / np.log(self.theta)
        if self.blend == "yarn":
            first, last = np.floor(first), np.ceil(last)
        # YaRN's reference code bounds the end by the number of features, not by that of pairs.
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return ((np.arange(pairs) - first) / (last - first or 1e-3)).clip(0, 1)


def check_rope(rope: Rope | None, name: str, width: int) -> None:
    """Refuses what is no rotary embedding, and a `width` of features that it cannot pair."""
    if rope is None:
        return
    if not isinstance(rope, Rope):
        raise TypeError(f"rope must be a jaxkv.nnx.Rope or None, got {rope!r}")
    if (rotated := _rotated_width(rope, width)) % 2:
        what = name if rotated == width else f"the rotated part of {name}"
        raise ValueError(f"{what} must be even for rotary embeddings, got {rotated}")
    if rope.pair_factors is not None and len(rope.pair_factors) != rotated // 2:
        raise ValueError(
            f"RoPE needs a factor for each of {rotated // 2} pairs, got {len(rope.pair_factors)}"
        )
    if width and not rotated:
        raise ValueError(f"the rotated part of {name} must not be empty, got {rope}")


def _rotated_width(rope: Rope, width: int) -> int:
    return int(width * rope.head_fraction)
