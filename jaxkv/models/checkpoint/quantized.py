"""Tensors that a checkpoint stores as codes and scales: MXFP4, and FP8 in tiles or whole."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.tensors import Index, StoredTensor, Tensor
from jaxkv.products.quantizing import dequantize_on_host
from jaxkv.products.weights import Format, Quantized

METHODS = "mxfp4", "fp8"  # As config.json's `quant_method` names them.

_MXFP4_BYTES = 16  # Of a block, which has 32 codes and one scale.
# Activations are never rounded to 8 bits, and an 8-bit pool finds its own scales.
_FOR_ACTIVATIONS = r".*([._](activation|input)|self_attn\.(k|v|kv))_scale"


@dataclasses.dataclass(frozen=True)
class QuantizedTensor(Tensor):
    """A matrix, or a stack of them. Its `shape` is that of the tensor that it stands for.

    Attributes:
      tile: The rows and columns that share a scale.
    """

    format: Format
    codes: StoredTensor
    scales: StoredTensor
    tile: tuple[int, int]

    def read(self, dtype: np.dtype, index: Index | None = None) -> np.ndarray:
        index = index or (slice(None),) * len(self.shape)
        is_transposed = self.format == "mxfp4"

        def matrix(expert: int | None) -> np.ndarray:
            values = dequantize_on_host(self.read_codes(expert, is_transposed, dtype))
            return self.converted((values.T if is_transposed else values)[index[-2:]], dtype)

        if len(self.shape) == 2:
            return matrix(None)
        return np.stack([matrix(expert) for expert in range(self.shape[0])[index[0]]])

    def read_codes(self, expert: int | None, is_transposed: bool, dtype: np.dtype) -> Quantized:
        """One matrix as `[outputs, inputs]`, given whether its `shape` has the inputs first."""
        codes: Any = self.codes.read_matrix(self.codes.stored_dtype, expert)
        if self.format == "mxfp4":  # Its blocks have the outputs first, unlike its `shape`.
            if not is_transposed:
                raise CheckpointError(
                    f"{self.name} is in MXFP4, which only gpt-oss's experts may be"
                )
            scales: Any = self.scales.read_matrix(np.dtype(np.uint8), expert)
            return Quantized(codes.reshape(len(codes), -1), scales, "mxfp4", dtype)
        scales, tile = self.scales.as_stored(), self.tile
        scales = scales.reshape(-1, *_grid(codes.shape, tile))[expert or 0]
        if is_transposed:
            codes, scales, tile = codes.T, scales.T, tile[::-1]
        # A last tile may be short, but all groups of a row must be alike.
        group = math.gcd(tile[1], codes.shape[1])
        rows, columns = np.arange(len(codes)), np.arange(0, codes.shape[1], group)
        return Quantized(codes, scales[np.ix_(rows // tile[0], columns // tile[1])], "fp8", dtype)


def join_scales(
    tensors: Mapping[str, StoredTensor], stated: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The tensors, with codes and their scales as one. `stated` is config.json."""
    sections = stated, stated.get("text_config") or {}
    schemes = (each.get("quantization_config") or {} for each in sections)
    tile = next((s["weight_block_size"] for s in schemes if s.get("weight_block_size")), None)
    joined: dict[str, Tensor] = dict(tensors)
    for name, codes in tensors.items():
        plain = name.removesuffix("_blocks")
        if plain != name and (scales := tensors.get(f"{plain}_scales")):
            joined[plain] = _join_mxfp4(plain, codes, scales)
            del joined[name], joined[scales.name]
        elif codes.dtype == "F8_E4M3" and (
            scales := tensors.get(f"{name}_scale_inv") or tensors.get(f"{name}_scale")
        ):
            joined[name] = _join_fp8(codes, scales, tile)
            del joined[scales.name]
        elif re.fullmatch(_FOR_ACTIVATIONS, name):
            del joined[name]
    return joined


def _join_mxfp4(name: str, blocks: StoredTensor, scales: StoredTensor) -> QuantizedTensor:
    is_bytes = blocks.dtype == scales.dtype == "U8"
    if not is_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MXFP4_BYTES):
        raise CheckpointError(
            f"{blocks.file}: {blocks.name} must be U8[experts, outputs, n, {_MXFP4_BYTES}] and its "
            f"scales U8[experts, outputs, n], got {blocks.dtype}{list(blocks.shape)} and "
            f"{scales.dtype}{list(scales.shape)}"
        )
    experts, outputs, groups = scales.shape
    shape, tile = (experts, groups * 2 * _MXFP4_BYTES, outputs), (2 * _MXFP4_BYTES, 1)
    return QuantizedTensor(blocks.file, name, shape, "F32", "mxfp4", blocks, scales, tile)


def _join_fp8(codes: StoredTensor, scales: StoredTensor, stated: Any) -> QuantizedTensor:
    """A matrix has a scale for each tile of the stated size, or one in all."""
    experts, matrix = codes.shape[:-2], codes.shape[-2:]
    is_tile = isinstance(stated, list) and [type(n) is int and n > 0 for n in stated] == [True] * 2
    tile: Any = None
    if len(matrix) == 2 and math.prod(scales.shape) == math.prod(experts):
        tile = matrix
    elif len(matrix) == 2 and is_tile and scales.shape == (*experts, *_grid(matrix, stated)):
        tile = tuple(stated)
    if tile is None or scales.dtype not in ("F32", "BF16", "F16", "U8"):
        raise CheckpointError(
            f"{scales.file}: {scales.name} must have one float for all of {list(matrix)}, or for "
            f"each tile of config.json's weight_block_size={stated}, got "
            f"{scales.dtype}{list(scales.shape)}"
        )
    return QuantizedTensor(codes.file, codes.name, codes.shape, "F32", "fp8", codes, scales, tile)


def _grid(shape: tuple[int, ...], tile: Any) -> tuple[int, ...]:
    return tuple(-(-size // side) for size, side in zip(shape, tile, strict=True))
