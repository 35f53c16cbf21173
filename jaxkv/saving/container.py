"""A safetensors file that is written and read in pieces, with a checksum over every byte.

The safetensors package wants all tensors in memory at once, which would double the pool.
"""

import itertools
import json
import math
import os
import reprlib
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkv.lines import parse_json
from jaxkv.status import CacheError

FORMAT, VERSION = "jaxkv", 4
MAX_HEADER = 2**20

_READ_BYTES = 2**18
_CHECKSUMS = "checksums"  # The last tensor: the CRC-32 of the header, then of each other tensor.
_DTYPES: dict[str, np.dtype] = {
    "U64": np.dtype(np.uint64),
    "U32": np.dtype(np.uint32),
    "I32": np.dtype(np.int32),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": np.dtype(jnp.float8_e4m3fn),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Tensor(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Piece(NamedTuple):
    """A part of a tensor: one row, or several that follow each other."""

    name: str
    first_row: int
    values: np.ndarray


def write(
    file: IO[bytes],
    metadata: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    pieces: Iterable[Piece],
) -> None:
    """Writes tensors from pieces that come in any order, and reads them back for the checksums."""
    # Wide types go first, so that every tensor of bookkeeping or K and V is aligned.
    layout = dict(sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize))
    sizes = [tensor.nbytes for tensor in layout.values()]
    layout[_CHECKSUMS] = Tensor(_DTYPES["U8"], (len(layout) + 1, 4))
    header = _encode_header({"format": FORMAT, "version": str(VERSION), **metadata}, layout)
    starts = dict(zip(layout, itertools.accumulate(sizes, initial=len(header)), strict=True))
    file.write(header)
    for name, first_row, values in pieces:
        dtype, (_, *row) = layout[name]
        file.seek(starts[name] + first_row * math.prod(row) * dtype.itemsize)
        file.write(_bytes_of(np.ascontiguousarray(values)))
    file.seek(0)
    checksums = []
    for size in (len(header), *sizes):
        checksums.append(0)
        for done in range(0, size, _READ_BYTES):
            checksums[-1] = zlib.crc32(file.read(min(_READ_BYTES, size - done)), checksums[-1])
    file.write(np.array(checksums, "<u4").tobytes())


class Reader:
    """An open file whose header is intact. A tensor is checked once it has been read to its end."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, size = file, os.fstat(file.fileno()).st_size
        header = _read_header(file, size)
        self.metadata, entries = _parse_header(header)
        self.tensors: dict[str, Tensor] = {}
        self._starts, end = {}, len(header)
        for name, entry in entries.items():
            self.tensors[name] = _parse_entry(name, entry, end - len(header))
            self._starts[name] = end
            end += self.tensors[name].nbytes
        if end != size:
            fault = "truncated" if end > size else "damaged"
            raise CacheError(f"it is {fault}: its header claims {end:,} bytes, but it has {size:,}")
        self.expect({_CHECKSUMS: Tensor(_DTYPES["U8"], (len(entries), 4))})
        file.seek(self._starts[_CHECKSUMS])
        of_header, *others = np.frombuffer(file.read(4 * len(entries)), "<u4").tolist()
        if of_header != zlib.crc32(header):
            raise damaged("its header does not match its checksum")
        self._checksums = dict(zip((n for n in entries if n != _CHECKSUMS), others, strict=True))

    def expect(self, layout: Mapping[str, Tensor]) -> None:
        """Raises unless the file has such tensors."""
        for name, tensor in layout.items():
            if (actual := self.tensors.get(name)) != tensor:
                raise damaged(f"{name} must be {tensor}, got {actual or 'no such tensor'}")

    def whole(self, name: str) -> np.ndarray:
        return next(self.chunks(name, max(self.tensors[name].shape[0], 1)))

    def chunks(self, name: str, most: int) -> Iterator[np.ndarray]:
        """A tensor, `most` rows at a time, in one array that each chunk overwrites.

        The last chunk comes only if the checksum agrees. Any rows of it past the tensor's end are
        left from the chunk before.
        """
        dtype, (count, *row) = self.tensors[name]
        position, checksum = self._starts[name], 0
        # JAX may hold on to an argument for many calls, so a new array for each would pile up.
        chunk = np.zeros((most if count else 0, *row), dtype)
        for done in range(0, max(count, 1), most):
            rows = chunk[: count - done]
            self._file.seek(position)
            if self._file.readinto(_bytes_of(rows)) != rows.nbytes:  # type: ignore[attr-defined]
                raise CacheError("it was truncated while it was being read")
            position, checksum = position + rows.nbytes, zlib.crc32(_bytes_of(rows), checksum)
            if done + most >= count and checksum != self._checksums[name]:
                raise damaged(f"{name} does not match its checksum")
            yield chunk


def damaged(cause: str) -> CacheError:
    return CacheError(f"it is damaged: {cause}")


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _encode_header(metadata: dict[str, str], layout: Mapping[str, Tensor]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name, tensor in layout.items():
        offsets, end = [end, end + tensor.nbytes], end + tensor.nbytes
        code = _CODES[tensor.dtype]
        entries[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ValueError(
            f"the fingerprint and the config must fit in a header of {MAX_HEADER:,} bytes, "
            f"got {len(text):,}"
        )
    return len(text).to_bytes(8, "little") + text


def _read_header(file: IO[bytes], size: int) -> bytes:
    start = file.read(9)
    if len(start) < 9:
        raise CacheError(f"it is truncated: it has only {size} bytes" if size else "it is empty")
    if not start.endswith(b"{"):
        raise CacheError(f"it is not a safetensors file: it starts with {start!r}")
    length = int.from_bytes(start[:8], "little")
    if 8 + length > size:
        raise CacheError(
            f"it is truncated: its header alone claims {8 + length:,} bytes, but it has {size:,}"
        )
    if not 2 <= length <= MAX_HEADER:
        raise damaged(f"its header must have 2 to {MAX_HEADER:,} bytes, got {length:,}")
    return start + file.read(length - 1)


def _parse_header(header: bytes) -> tuple[dict[str, str], dict[str, Any]]:
    """The metadata, if this release reads the format that it names, and the tensors' entries."""
    try:
        entries = parse_json(header[8:].decode(), "its header")
    except ValueError as error:
        raise damaged(str(error)) from None
    metadata = entries.pop("__metadata__", None)
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        raise CacheError(f"it is not a saved cache: its metadata lacks format={FORMAT!r}")
    if (version := metadata.get("version")) not in [str(n + 1) for n in range(VERSION)]:
        raise CacheError(
            f"its format has version {reprlib.repr(version)}, and this release reads versions "
            f"1 to {VERSION}. If a newer jaxkv wrote it, upgrade"
        )
    return metadata, entries


def _parse_entry(name: str, entry: Any, start: int) -> Tensor:
    """The tensor of a header's entry, which must begin at `start`, where the last one ended."""
    match entry:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": offsets} if (
            code in _DTYPES
            and 1 <= len(shape) <= 8
            and all(type(size) is int and 0 <= size < 2**31 for size in shape)
        ):
            tensor = Tensor(_DTYPES[code], tuple(shape))
            if offsets == [start, start + tensor.nbytes]:
                return tensor
            raise damaged(
                f"its header claims {tensor} for {reprlib.repr(name)}, which would lie at bytes "
                f"{[start, start + tensor.nbytes]}, not {reprlib.repr(offsets)}"
            )
    raise damaged(f"its header has no valid dtype and shape for {reprlib.repr(name)}")
