"""The cache's configuration, how its layers share blocks, and the sizes that follow."""

import dataclasses
import functools
import math
import numbers
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkv.checks import checked_dtype, set_whole_numbers, whole_number
from jaxkv.layers import KINDS, FullAttention, LayerSpec, MultiHeadLayer, PagedLayer, RecurrentState
from jaxkv.layers.base import MAX_POSITION, Position
from jaxkv.layers.lanes import KERNEL_DTYPES, MOST_PADDING, Lanes, most_head_dim
from jaxkv.placement import is_tpu_machine

MAX_INDEX = 2**31 - 1
INDEX_WAYS = 16  # Entries of the prefix index for each block of the pool.
SCALE_DTYPE = np.dtype(np.float32)
FLOAT_DTYPES = ("float32", "bfloat16", "float16")
KV_DTYPES = (*FLOAT_DTYPES, "int8", "float8_e4m3fn")

Config = TypeVar("Config", bound="CacheConfig")


@dataclasses.dataclass(frozen=True)
class CacheConfig:
    """The static shape of a cache. Frozen and hashable.

    Attributes:
      layers: One spec for each layer, such as `FullAttention` or `RecurrentState`, mixed freely.
      num_blocks: Blocks in the pool, all usable. If every layer is recurrent, blocks hold token
        ids alone, and this is raised to what all slots can hold at once.
      max_seqs: Slots for sequences that run at once.
      max_seq_len: The most tokens in one sequence.
      block_size: Tokens in a block.
      dtype: Of K and V: float32, float16, bfloat16, int8 or float8_e4m3fn.
      num_checkpoints: How many snapshots of the recurrent layers' states are kept for prefix hits,
        beside one live state a slot. A running sequence holds up to three. None becomes
        `2 * max_seqs`, enough for each slot's prompt and reply. Other layers ignore it.
    """

    layers: Sequence[LayerSpec]
    num_blocks: int
    max_seqs: int
    max_seq_len: int
    block_size: int = 16
    dtype: DTypeLike = jnp.float32
    num_checkpoints: int | None = None

    def __post_init__(self) -> None:
        settle = functools.partial(object.__setattr__, self)
        set_whole_numbers(self, num_blocks=1, max_seqs=1, max_seq_len=1, block_size=1)
        settle("layers", checked_layers(self.layers))
        settle("dtype", checked_dtype(self.dtype, KV_DTYPES))
        if self.num_checkpoints is not None:
            set_whole_numbers(self, num_checkpoints=0)
        elif recurrent_layers(self):
            settle("num_checkpoints", 2 * self.max_seqs)
        if not groups_of(self).size:
            settle("num_blocks", max(self.num_blocks, self.max_seqs * table_width(self)))
        _check_indexable(self)

    @classmethod
    def for_memory(
        cls,
        bytes: int | float,
        layers: Sequence[LayerSpec],
        max_seqs: int,
        max_seq_len: int,
        block_size: int = 16,
        dtype: DTypeLike = jnp.float32,
        num_checkpoints: int | None = None,
    ) -> Self:
        """The config with the largest pool whose `pool_bytes` is at most `bytes`."""
        one = cls(layers, 1, max_seqs, max_seq_len, block_size, dtype, num_checkpoints)
        return largest_within(bytes, one)

    @property
    def block_bytes(self) -> int:
        """The bytes of K and V in one block, with the scales of an 8-bit pool.

        A block holds one *group* of like attention layers, and has room for the widest keys and
        the widest values of any. A group's size is the greatest common divisor of the counts of
        each spec: 25 window layers and 5 full ones make six groups of five. On a machine with a
        TPU, the bytes include the zeros that its kernel pads heads with.
        """
        return block_bytes(self)

    @property
    def pool_bytes(self) -> int:
        """The bytes of K and V in the whole pool, and of all recurrent states and checkpoints.

        The bookkeeping comes on top: 124 bytes a block, 4 bytes and a bit a layer for each of its
        tokens, and 4 bytes for each entry of the block tables.
        """
        return self.num_blocks * self.block_bytes + _state_pool_bytes(self)

    def blocks_needed(self, length: Position) -> Position:
        """The blocks of all groups that a sequence of `length` tokens holds between two steps."""
        _check_length(length)
        size, held = self.block_size, length * 0
        for spec, groups in Counter(groups_of(self).specs).items():
            held = held + groups * (-(-length // size) - spec.first_visible(length) // size)
        return held

    def peak_blocks(self, length: Position, chunk: int = 1) -> Position:
        """The most blocks that one sequence holds on its way to `length` tokens.

        A layer is trimmed only after a step, so the peak grows with `chunk`, the most tokens
        fed at once. Size a pool by this, and not by `blocks_needed`.
        """
        _check_length(length)
        chunk = whole_number("chunk", chunk)
        touched: Any = -(-length // self.block_size)
        is_array = isinstance(length, np.ndarray | jax.Array)
        held = length * 0
        for spec, groups in Counter(groups_of(self).specs).items():
            most = min(spec.max_blocks_seen(chunk, self.block_size), MAX_POSITION)
            held = held + groups * (touched.clip(max=most) if is_array else min(touched, most))
        return held


@dataclasses.dataclass(frozen=True)
class Groups:
    """How attention layers share blocks: equal-sized groups of like layers, each with its table.

    A model that is recurrent alone has one group of no layers. Its blocks hold only token ids,
    from which prefixes are recognised as in any other model.
    """

    size: int  # Layers in each group, and so pages in each block.
    specs: tuple[PagedLayer, ...]  # By group.
    group_of: tuple[int | None, ...]  # By layer. None for a recurrent layer.
    rank_of: tuple[int | None, ...]  # By layer: its place within its group.

    def __len__(self) -> int:
        return len(self.specs)

    @property
    def distinct_specs(self) -> tuple[PagedLayer, ...]:
        """Each spec once, in the order in which the model first uses it."""
        return tuple(dict.fromkeys(self.specs))

    @property
    def layers(self) -> list[list[int]]:
        """Each group's layers, in the order of their ranks."""
        numbered = list(enumerate(self.group_of))
        return [[n for n, own in numbered if own == group] for group in range(len(self))]


def groups_of(config: CacheConfig) -> Groups:
    """The largest equal groups of like layers.

    For example, 4 full layers and 20 windows make one group of the former and five of the latter.
    """
    return _groups(tuple(config.layers))


@functools.cache
def _groups(layers: tuple[LayerSpec, ...]) -> Groups:
    size = math.gcd(*Counter(spec for spec in layers if isinstance(spec, PagedLayer)).values())
    group_ids: dict[tuple[PagedLayer, int], int] = {}
    seen: Counter[PagedLayer] = Counter()
    places: list[tuple[int | None, int | None]] = []
    for spec in layers:
        if isinstance(spec, PagedLayer):
            nth, rank = divmod(seen[spec], size)
            seen[spec] += 1
            places.append((group_ids.setdefault((spec, nth), len(group_ids)), rank))
        else:
            places.append((None, None))
    specs = tuple(spec for spec, _ in group_ids) or (FullAttention(1, 1),)
    return Groups(size, specs, *zip(*places, strict=True))


def block_bytes(config: CacheConfig, platform: str | None = None) -> int:
    """`config.block_bytes` on a platform, by default that of this machine."""
    groups = groups_of(config)
    shapes = [spec.page_shape for spec in groups.specs]
    features = max(s.heads * s.key_dim for s in shapes)
    features += max(s.heads * s.value_dim for s in shapes)
    on_tpu = is_tpu_machine() if platform is None else platform == "tpu"
    if on_tpu and (lanes := _padded_lanes(config)) is not None:
        features = 2 * lanes.rows * lanes.width
    token = features * jnp.dtype(config.dtype).itemsize
    if is_quantized(config):
        token += 2 * max(s.heads for s in shapes) * SCALE_DTYPE.itemsize
    return token * config.block_size * groups.size


def largest_within(bytes: int | float, one: Config, platform: str | None = None) -> Config:
    """The one-block config `one`, grown to as many as `bytes` hold on the platform."""
    if not isinstance(bytes, numbers.Real):
        raise TypeError(f"bytes must be a number, got {bytes!r}")
    block, states = block_bytes(one, platform), _state_pool_bytes(one)
    if not block + states <= bytes < math.inf:
        parts = [f"one block of {block} bytes"] if block else []
        if states:
            parts.append(
                f"the {states} bytes of {one.max_seqs} live states and {one.num_checkpoints} "
                "checkpoints"
            )
        raise ValueError(f"bytes must be finite and hold {' and '.join(parts)}, got {bytes}")
    if block:
        num_blocks = (int(bytes) - states) // block
    else:  # Blocks hold token ids alone. This many keep those of every slot and checkpoint.
        num_blocks = (one.max_seqs + checkpoint_count(one)) * table_width(one)
    return dataclasses.replace(one, num_blocks=min(num_blocks, most_blocks(one)))


def recurrent_layers(config: CacheConfig) -> dict[int, RecurrentState]:
    """The recurrent layers' specs, by layer."""
    return {n: spec for n, spec in enumerate(config.layers) if isinstance(spec, RecurrentState)}


def checkpoint_count(config: CacheConfig) -> int:
    """The checkpoints that the cache really has: none without a recurrent layer."""
    return (config.num_checkpoints or 0) if recurrent_layers(config) else 0


def state_bytes(config: CacheConfig) -> int:
    """The bytes of one live state or checkpoint, over all recurrent layers."""
    return sum(spec.nbytes for spec in recurrent_layers(config).values())


def table_width(config: CacheConfig) -> int:
    """The logical blocks of the longest sequence."""
    return -(-config.max_seq_len // config.block_size)


def gaps_shape(config: CacheConfig) -> tuple[int, int]:
    """Of a block's marks for what was never written: for each token, a bit for each layer."""
    return config.block_size, -(-groups_of(config).size // 8)


def is_quantized(config: CacheConfig) -> bool:
    """Whether K and V carry a scale for each token and head."""
    return jnp.dtype(config.dtype).itemsize == 1


def checked_layers(layers: Any) -> tuple[LayerSpec, ...]:
    """`layers` as a tuple of specs, or an error that names the first item that is not a spec."""
    kinds = ", ".join(kind.__name__ for kind in KINDS.values())
    expected = f"layers must be a sequence of layer specs ({kinds})"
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


def _padded_lanes(config: CacheConfig) -> Lanes | None:
    """How a TPU's kernel would store a token, or None if it would add no padding or is unused."""
    specs = groups_of(config).specs
    lanes = Lanes(*specs[0].page_shape[:2])
    is_served = (
        jnp.dtype(config.dtype).name in KERNEL_DTYPES
        and lanes.head_dim <= most_head_dim(config.dtype)
        and all(isinstance(spec, MultiHeadLayer) and spec.page_shape[:2] == lanes for spec in specs)
    )
    return lanes if is_served and 0 < lanes.padding <= MOST_PADDING else None


def _state_pool_bytes(config: CacheConfig) -> int:
    return (config.max_seqs + checkpoint_count(config)) * state_bytes(config)


def _check_length(length: Any) -> None:
    if not isinstance(length, np.ndarray | jax.Array):
        whole_number("length", length, least=0)


def most_blocks(config: CacheConfig) -> int:
    return MAX_INDEX // max(groups_of(config).size * config.block_size, INDEX_WAYS)


def _check_indexable(config: CacheConfig) -> None:
    entries = config.max_seqs * len(groups_of(config)) * table_width(config)
    if entries > MAX_INDEX or config.max_seq_len >= MAX_POSITION:
        raise ValueError(
            f"the block tables are too large to index with int32: expected at most "
            f"{MAX_INDEX} entries and max_seq_len at most {MAX_POSITION - 1}, got {entries} "
            f"entries for max_seqs={config.max_seqs} and max_seq_len={config.max_seq_len}"
        )
    if config.num_blocks > (most := most_blocks(config)):
        raise ValueError(
            f"the pool is too large to index with int32: num_blocks must be at most {most} "
            f"for these layers and this block_size, got {config.num_blocks}"
        )
    if (count := checkpoint_count(config)) > (
        most := MAX_INDEX // max(len(recurrent_layers(config)), INDEX_WAYS) - config.max_seqs
    ):
        raise ValueError(
            f"the checkpoints are too many to index with int32: num_checkpoints must be at most "
            f"{most}, got {count}"
        )
