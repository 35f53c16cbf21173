"""How a checkpoint stores a weight: alone or fused with others, transposed, or expert by expert."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxkv.models.checkpoint.tensors import StoredTensor

EXPERT = "{expert}"

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class StoredForm:
    """The way from a checkpoint's tensors to one weight of a decoder, and back.

    A weight is `[outputs, inputs]` and a bias `[outputs]`, after any axis of experts.

    Attributes:
      name: The tensor's name. With `EXPERT` in it, each expert has a tensor of its own.
      offset: How much greater the weight is than the tensor.
      transposed: Whether a matrix is stored as `[inputs, outputs]`.
      depthwise: Whether a `[kernel, channels]` weight is stored as `[channels, 1, kernel]`.
      part, parts: The weight is this one of so many whose outputs one tensor holds.
      run_length: How many of its outputs lie together in that tensor. With 1, gate and up are
        stored as g0 u0 g1 u1. None is all of them: g0 g1 u0 u1.
      is_bias: Whether the outputs are the last axis.
    """

    name: str
    _: dataclasses.KW_ONLY
    offset: int = 0
    transposed: bool = False
    depthwise: bool = False
    part: int = 0
    parts: int = 1
    run_length: int | None = None
    is_bias: bool = False

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The tensors that hold a weight of this shape."""
        if EXPERT in self.name:
            return {self._name_for(expert): shape[1:] for expert in range(shape[0])}
        if self.depthwise and not self.is_bias:
            return {self.name: (shape[1], 1, shape[0])}
        sizes = list(shape)
        if self.parts > 1:
            sizes[self._outputs] *= self.parts
        if self._is_swapped:
            sizes[-2:] = sizes[-1], sizes[-2]
        return {self.name: tuple(sizes)}

    def read(
        self,
        tensors: Mapping[str, StoredTensor],
        shape: Shape,
        dtype: np.dtype,
        index: Sequence[slice],
    ) -> np.ndarray:
        """The part of the weight at `index`. It holds at most one other matrix in memory."""
        stored = self.stored_shapes(shape)
        if stored == {self.name: shape} and not self._is_swapped:
            values = tensors[self.name].read(dtype, tuple(index))
            return values + self.offset if self.offset else values
        if len(shape) < 3:
            return np.ascontiguousarray(self._decoded(tensors[self.name].read(dtype))[*index])

        def matrix(expert: int) -> np.ndarray:
            if EXPERT in self.name:
                return tensors[self._name_for(expert)].read(dtype, tuple(index[1:]))
            one = tensors[self.name].read(dtype, np.s_[expert : expert + 1, :, :])
            return self._decoded(one[0])[*index[1:]]

        experts, *rest = (range(size)[part] for size, part in zip(shape, index, strict=True))
        values = np.empty((len(experts), *map(len, rest)), dtype)
        for place, expert in enumerate(experts):
            values[place] = matrix(expert)
        return values

    def encoded(self, parts: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The tensors that store the weights with this name. The caller subtracts `offset`."""
        values, *others = parts
        if EXPERT in self.name:
            return {self._name_for(expert): matrix for expert, matrix in enumerate(values)}
        if others:
            axis = values.ndim + self._outputs
            runs = np.stack([self._in_runs(part, 1) for part in parts], axis=axis + 1)
            values = runs.reshape(*values.shape[:axis], -1, *values.shape[axis + 1 :])
        if self.depthwise and not self.is_bias:
            values = values.T[:, None]
        return {self.name: np.ascontiguousarray(values.mT if self._is_swapped else values)}

    @property
    def _outputs(self) -> int:
        return -1 if self.is_bias else -2

    @property
    def _is_swapped(self) -> bool:
        return self.transposed and not self.is_bias

    def _name_for(self, expert: int) -> str:
        return self.name.replace(EXPERT, str(expert))

    def _decoded(self, values: np.ndarray) -> np.ndarray:
        if self.depthwise:
            return values[:, 0].T
        values = values.mT if self._is_swapped else values
        axis = values.ndim + self._outputs
        own = self._in_runs(values, self.parts)[*[slice(None)] * axis, self.part :: self.parts]
        return own.reshape(*values.shape[:axis], -1, *values.shape[axis + 1 :])

    def _in_runs(self, values: np.ndarray, parts: int) -> np.ndarray:
        """Splits the axis of outputs, which holds so many parts, into `[runs, run]`."""
        axis = values.ndim + self._outputs
        run = self.run_length or values.shape[axis] // parts
        return values.reshape(*values.shape[:axis], -1, run, *values.shape[axis + 1 :])
