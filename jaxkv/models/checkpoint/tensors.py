"""Finds and reads tensors in safetensors files, holding little more than the result in memory."""

import dataclasses
import json
import math
from pathlib import Path, PurePath
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jaxkv.models.checkpoint.hub import CheckpointError, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
STORED_DTYPES = ("BF16", "F16", "F32", "F64")

Index = tuple[slice, ...]

_NUMPY_DTYPES: dict[str, Any] = {
    "BF16": jnp.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "F8_E4M3": jnp.float8_e4m3fn,
    "U8": np.uint8,
}
_CHUNK = 2**21  # Elements read at once.
_ALIGNMENT = 64  # XLA's CPU client adopts a buffer that is so aligned, and copies any other.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor of a checkpoint, not yet read. `dtype` is safetensors' name of its type."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    @property
    def stored_dtype(self) -> np.dtype:
        return np.dtype(_NUMPY_DTYPES[self.dtype])

    def read(self, dtype: np.dtype, index: Index | None = None) -> np.ndarray:
        """The tensor, or the part at `index`, in a new array."""
        raise NotImplementedError

    def read_matrix(self, dtype: np.dtype, expert: int | None) -> np.ndarray:
        """One expert of a stack, or with None the whole tensor."""
        if expert is None:
            return self.read(dtype)
        others = (slice(None),) * (len(self.shape) - 1)
        return self.read(dtype, (slice(expert, expert + 1), *others))[0]

    def as_stored(self) -> np.ndarray:
        return self.read(self.stored_dtype)

    def equals(self, other: "Tensor") -> bool:
        """Whether two matrices hold the same values."""
        if self.shape != other.shape or len(self.shape) != 2:
            return False
        stride, dtype = self._rows_at_once, np.dtype(np.float32)
        parts = (np.s_[row : row + stride, :] for row in range(0, self.shape[0], stride))
        return all(np.array_equal(self.read(dtype, at), other.read(dtype, at)) for at in parts)

    def converted(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return self._copy(values, _aligned_empty(values.shape, dtype))

    def _copy(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            out[...] = values
        if out.dtype == np.float16 and np.isinf(out).any():
            raise CheckpointError(f"{self.name} overflows float16: use bfloat16 or float32")
        return out

    @property
    def _rows_at_once(self) -> int:
        return max(1, _CHUNK // math.prod(self.shape[1:]))


@dataclasses.dataclass(frozen=True)
class StoredTensor(Tensor):
    """One that lies in its file as it is, from the byte `start` on."""

    start: int

    def read(self, dtype: np.dtype, index: Index | None = None) -> np.ndarray:
        """It converts some rows at a time."""
        shape = self.shape or (1,)
        index = index or (slice(None),) * len(shape)
        rows, *rest = (range(size)[part] for size, part in zip(shape, index, strict=True))
        out = _aligned_empty((len(rows), *map(len, rest)), dtype)
        for done in range(0, len(rows), stride := self._rows_at_once):
            part = rows[done : done + stride]
            # safetensors gives NumPy no float8. Mapped pages stay resident until it is dropped.
            mapped = np.memmap(self.file, self.stored_dtype, "r", self.start, shape)
            self._copy(mapped[part.start : part.stop, *index[1:]], out[done : done + stride])
        return out if self.shape else out.reshape(())

    def as_stored(self) -> np.ndarray:
        with _open(self.file) as file:
            return file.get_tensor(self.name)


def file_names(folder: Path) -> list[str]:
    """The names of the weight files. Only the index, where there is one, need be present."""
    if (folder / SINGLE_FILE).exists() or not (folder / INDEX_FILE).exists():
        return [SINGLE_FILE]
    places = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise CheckpointError(f"{folder / INDEX_FILE} must have a weight_map of tensors to files")
    for name in places.values():
        if not isinstance(name, str) or PurePath(name).name != name:
            raise CheckpointError(f"{folder / INDEX_FILE} must name files beside it, got {name!r}")
    return sorted(set(places.values()))


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Every tensor of the checkpoint, by name. Reads the files' headers alone."""
    tensors: dict[str, StoredTensor] = {}
    for file_name in file_names(folder):
        path = folder / file_name
        if not path.exists():
            raise CheckpointError(
                f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors are read: "
                "a pickle such as pytorch_model.bin can run code, so convert it first"
                if file_name == SINGLE_FILE
                else f"{folder} lacks {file_name}, which {INDEX_FILE} names"
            )
        for tensor in tensors_in(path):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise CheckpointError(f"{tensor.name} is in both {first.file} and {file_name}")
    return tensors


def tensors_in(path: Path) -> list[StoredTensor]:
    with _open(path), path.open("rb") as file:  # The first checks the header against the file.
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    return [
        StoredTensor(
            path, name, tuple(each["shape"]), each["dtype"], data + each["data_offsets"][0]
        )
        for name, each in sorted(header.items())
    ]


def _open(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if file.read(64).startswith(b"version https://git-lfs"):
                raise CheckpointError(f"{path} is a Git LFS pointer: run `git lfs pull`")
        return safetensors.safe_open(path, framework="numpy")
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated or is not a safetensors file; fetch it again ({error})"
        ) from error


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
