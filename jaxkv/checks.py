"""Checks of static arguments, whose errors name the argument."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

# The most samples of one prompt. The host keeps a record of each, from before the first step.
MAX_SAMPLES = 2**16
_MAX_CALL_SAMPLES = 2**24

_BYTES = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def whole_number(name: str, value: Any, least: int = 1, most: float = math.inf) -> int:
    """`value` as a Python int, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, got {value}")
    return int(value)


def whole_number_or_none(name: str, value: Any) -> int | None:
    return None if value is None else whole_number(name, value)


def check_samples(prompts: int, n: int) -> None:
    """Refuses so many samples that their records alone would exhaust the host."""
    whole_number("n", n, most=MAX_SAMPLES)
    if n > 1 and prompts * n > _MAX_CALL_SAMPLES:
        raise ValueError(
            f"a call may have at most {_MAX_CALL_SAMPLES:,} samples, got n={n} for each of "
            f"{prompts:,} prompts"
        )


def set_whole_numbers(frozen: Any, **least: int) -> None:
    """Checks the named fields of a frozen dataclass, and stores them as Python ints."""
    for name, minimum in least.items():
        object.__setattr__(frozen, name, whole_number(name, getattr(frozen, name), minimum))


def checked_dtype(dtype: Any, names: Sequence[str]) -> np.dtype:
    """`dtype` as a NumPy dtype, if it is one of `names`."""
    expected = f"dtype must be one of {', '.join(names)}"
    try:
        checked = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(f"{expected}, got {dtype!r}") from None
    if checked.name not in names:
        raise ValueError(f"{expected}, got {checked.name}")
    return checked


def positive_number(name: str, value: Any) -> float:
    """`value` as a Python float, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def parse_bytes(size: int | float | str, name: str = "memory") -> int | float:
    """A number of bytes, from itself or from text such as "512MiB" or "1.5 GB"."""
    if not isinstance(size, str):
        return size
    if not (match := _BYTES.fullmatch(size)):
        raise ValueError(f"{name} must be a size such as 512MiB or 2GB, got {size!r}")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)
