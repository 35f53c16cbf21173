"""Layer specs, the cache's configuration, and the sizes that follow from them."""

import dataclasses
import functools
import math
import numbers
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Count = TypeVar("Count", int, np.ndarray, jax.Array)

MAX_INDEX = 2**31 - 1
INDEX_WAYS = 16  # Entries of the prefix index for each block of the pool.
SCALE_DTYPE = np.dtype(np.float32)
FLOAT_DTYPES = ("float32", "bfloat16", "float16")
KV_DTYPES = (*FLOAT_DTYPES, "int8", "float8_e4m3fn")


def whole_number(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python int, or an error that names the argument."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def _set_whole_numbers(frozen: Any, **least: int) -> None:
    for name, minimum in least.items():
        object.__setattr__(frozen, name, whole_number(name, getattr(frozen, name), minimum))


@dataclasses.dataclass(frozen=True)
class FullAttention:
    """A layer that sees every earlier token. Its K and V are `[num_kv_heads, head_dim]` a token."""

    num_kv_heads: int
    head_dim: int
    window: ClassVar[None] = None

    def __post_init__(self) -> None:
        _set_whole_numbers(self, num_kv_heads=1, head_dim=1)


@dataclasses.dataclass(frozen=True)
class SlidingWindow:
    """A layer whose query at position p sees positions p-window+1 .. p. `window` is at least 2."""

    num_kv_heads: int
    head_dim: int
    window: int

    def __post_init__(self) -> None:
        _set_whole_numbers(self, num_kv_heads=1, head_dim=1, window=2)


LayerSpec = FullAttention | SlidingWindow


def first_visible(position: Count, window: Any) -> Count:
    """The earliest position that a query at `position` sees.

    Masks, trimming, hits and rollbacks all follow from this one rule.
    """
    first: Any = position - window + 1
    clipped: Any = max(first, 0) if isinstance(first, int) else first.clip(0)
    return clipped


@dataclasses.dataclass(frozen=True)
class Groups:
    """How layers share blocks: equal-sized groups of like layers, each with its own block table."""

    size: int  # Layers in each group, and so in each block.
    specs: tuple[LayerSpec, ...]  # By group.
    windows: tuple[int, ...]  # By group. A full layer's reaches past the longest sequence.
    group_of: tuple[int, ...]  # By layer.
    rank_of: tuple[int, ...]  # By layer: its place within its group.

    def __len__(self) -> int:
        return len(self.specs)


@functools.cache
def groups_of(config: "CacheConfig") -> Groups:
    """The largest groups that leave no block part-empty."""
    size = math.gcd(*Counter(config.layers).values())
    numbers_by_key: dict[tuple[LayerSpec, int], int] = {}
    seen: Counter[LayerSpec] = Counter()
    group_of, rank_of = [], []
    for spec in config.layers:
        nth, rank = divmod(seen[spec], size)
        seen[spec] += 1
        group_of.append(numbers_by_key.setdefault((spec, nth), len(numbers_by_key)))
        rank_of.append(rank)
    specs = tuple(spec for spec, _ in numbers_by_key)
    everything = config.max_seq_len + 1
    windows = tuple(min(spec.window or everything, everything) for spec in specs)
    return Groups(size, specs, windows, tuple(group_of), tuple(rank_of))


def table_width(config: "CacheConfig") -> int:
    """The logical blocks of the longest sequence."""
    return -(-config.max_seq_len // config.block_size)


def is_quantized(config: "CacheConfig") -> bool:
    """Whether K and V carry a scale for each token and head."""
    return jnp.dtype(config.dtype).itemsize == 1


@dataclasses.dataclass(frozen=True)
class CacheConfig:
    """The static shape of a cache. Frozen and hashable.

    Attributes:
      layers: One `FullAttention` or `SlidingWindow` for each layer, mixed freely.
      num_blocks: Blocks in the pool, all usable.
      max_seqs: Slots for sequences that run at once.
      max_seq_len: The most tokens in one sequence.
      block_size: Tokens in a block.
      dtype: Of K and V: float32, float16, bfloat16, int8 or float8_e4m3fn.
    """

    layers: Sequence[LayerSpec]
    num_blocks: int
    max_seqs: int
    max_seq_len: int
    block_size: int = 16
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        _set_whole_numbers(self, num_blocks=1, max_seqs=1, max_seq_len=1, block_size=1)
        object.__setattr__(self, "layers", checked_layers(self.layers))
        object.__setattr__(self, "dtype", checked_dtype(self.dtype, KV_DTYPES))
        if self.num_blocks > (most := _most_blocks(self)):
            raise ValueError(
                f"the pool is too large to index with int32: num_blocks must be at most {most} "
                f"for these layers and this block_size, got {self.num_blocks}"
            )
        entries = self.max_seqs * len(groups_of(self)) * table_width(self)
        if entries > MAX_INDEX or self.max_seq_len > MAX_INDEX // 2:
            raise ValueError(
                f"the block tables are too large to index with int32: expected at most "
                f"{MAX_INDEX} entries and max_seq_len at most {MAX_INDEX // 2}, got {entries} "
                f"entries for max_seqs={self.max_seqs} and max_seq_len={self.max_seq_len}"
            )

    @classmethod
    def for_memory(
        cls,
        bytes: int | float,
        layers: Sequence[LayerSpec],
        max_seqs: int,
        max_seq_len: int,
        block_size: int = 16,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """The config with the largest pool whose `pool_bytes` is at most `bytes`."""
        one = cls(layers, 1, max_seqs, max_seq_len, block_size, dtype)
        if not isinstance(bytes, numbers.Real):
            raise TypeError(f"bytes must be a number, got {bytes!r}")
        if not one.block_bytes <= bytes < math.inf:
            raise ValueError(
                f"bytes must be finite and hold one block of {one.block_bytes} bytes, got {bytes}"
            )
        num_blocks = min(int(bytes) // one.block_bytes, _most_blocks(one))
        return dataclasses.replace(one, num_blocks=num_blocks)

    @property
    def block_bytes(self) -> int:
        """The bytes of K and V in one block, scales included. The widest layer sets the size."""
        token = max(s.num_kv_heads * s.head_dim for s in self.layers)
        token *= jnp.dtype(self.dtype).itemsize
        if is_quantized(self):
            token += max(s.num_kv_heads for s in self.layers) * SCALE_DTYPE.itemsize
        return 2 * token * self.block_size * groups_of(self).size

    @property
    def pool_bytes(self) -> int:
        """The bytes of K and V in the whole pool."""
        return self.num_blocks * self.block_bytes

    def blocks_needed(self, length: Count) -> Count:
        """The blocks that one sequence of `length` tokens holds after trimming."""
        _check_length(length)
        return self._blocks_between(length, length)

    def peak_blocks(self, length: Count, chunk: int = 1) -> Count:
        """The most blocks that one sequence holds on its way to `length` tokens.

        A window is trimmed only after a step, so the peak grows with `chunk`, the most tokens
        fed at once. A pool runs the sequence in such steps if it has this many blocks.
        """
        _check_length(length)
        # The worst step is the one that ends on the first token of the last block.
        end = (length - 1) // self.block_size * self.block_size + 1
        return self._blocks_between(end - whole_number("chunk", chunk), end)

    def _blocks_between(self, start: Count, end: Count) -> Count:
        """Blocks held during a step that takes a trimmed sequence from `start` to `end` tokens."""
        held = end * 0
        for window, groups in Counter(groups_of(self).windows).items():
            first = first_visible(start, window) // self.block_size
            held = held + groups * (-(-end // self.block_size) - first)
        return held


def _check_length(length: Any) -> None:
    if not isinstance(length, np.ndarray | jax.Array):
        whole_number("length", length, least=0)


def _most_blocks(config: CacheConfig) -> int:
    return MAX_INDEX // max(groups_of(config).size * config.block_size, INDEX_WAYS)


def checked_layers(layers: Any) -> tuple[LayerSpec, ...]:
    expected = "layers must be a sequence of FullAttention or SlidingWindow"
    try:
        layers = tuple(layers)
    except TypeError:
        raise TypeError(f"{expected}, got {layers!r}") from None
    if not layers:
        raise ValueError("layers must hold at least one layer, got none")
    for index, spec in enumerate(layers):
        if not isinstance(spec, LayerSpec):
            raise TypeError(f"{expected}, got {spec!r} at index {index}")
    return layers


def checked_dtype(dtype: Any, names: Sequence[str]) -> np.dtype:
    expected = f"dtype must be one of {', '.join(names)}"
    try:
        checked = jnp.dtype(dtype)
    except TypeError:
        raise TypeError(f"{expected}, got {dtype!r}") from None
    if checked.name not in names:
        raise ValueError(f"{expected}, got {checked.name}")
    return checked
