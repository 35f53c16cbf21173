"""How a checkpoint stores a weight: alone or fused with others, transposed, or expert by expert."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxkv.models.checkpoint.tensors import Index, Tensor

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
      part, shares: The weight is this one of several whose outputs one tensor holds, in these
        proportions.
      run_length: How many outputs of one share lie together in that tensor. With 1, gate and up
        are stored as g0 u0 g1 u1. None is all of them: g0 g1 u0 u1.
      is_bias: Whether the outputs are the last axis.
    """

    name: str
    _: dataclasses.KW_ONLY
    offset: int = 0
    transposed: bool = False
    depthwise: bool = False
    part: int = 0
    shares: tuple[int, ...] = (1,)
    run_length: int | None = None
    is_bias: bool = False

    def stored_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The tensors that hold a weight of this shape."""
        if EXPERT in self.name:
            return {self._name_for(expert): shape[1:] for expert in range(shape[0])}
        if self.depthwise and not self.is_bias:
            return {self.name: (shape[1], 1, shape[0])}
        sizes = list(shape)
        if len(self.shares) > 1:
            sizes[self._outputs] = shape[self._outputs] // self.shares[self.part] * sum(self.shares)
        if self._is_swapped:
            sizes[-2:] = sizes[-1], sizes[-2]
        return {self.name: tuple(sizes)}

    def sources(self, shape: Shape) -> list[tuple[str, int | None]]:
        """For each matrix of the weight: its tensor, and its place there if that is a stack."""
        if len(shape) < 3:
            return [(self.name, None)]
        return [(self._name_for(n), None if EXPERT in self.name else n) for n in range(shape[0])]

    def read(
        self, tensors: Mapping[str, Tensor], shape: Shape, dtype: np.dtype, index: Index
    ) -> np.ndarray:
        """The part of the weight at `index`. It holds at most one other matrix in memory."""
        if self.stored_shapes(shape) == {self.name: shape} and not self._is_swapped:
            values = tensors[self.name].read(dtype, index)
            return values + self.offset if self.offset else values
        if len(shape) < 3:
            return np.ascontiguousarray(self.decode(tensors[self.name].read(dtype))[index])

        sizes = [len(range(size)[part]) for size, part in zip(shape, index, strict=True)]
        values = np.empty(sizes, dtype)
        for place, (name, expert) in enumerate(self.sources(shape)[index[0]]):
            if expert is None:
                values[place] = tensors[name].read(dtype, index[1:])
            else:
                values[place] = self.decode(tensors[name].read_matrix(dtype, expert))[index[1:]]
        return values

    def decode(self, values: np.ndarray) -> np.ndarray:
        """The weight, or one expert's, from all that its tensor has of it."""
        if self.depthwise:
            return values[:, 0].T
        return self.own_outputs(values.mT if self._is_swapped else values)

    def own_outputs(self, values: np.ndarray) -> np.ndarray:
        """This part's outputs, from those of all parts."""
        axis, first = values.ndim + self._outputs, sum(self.shares[: self.part])
        runs = self._in_runs(values, sum(self.shares))
        own = runs[*[slice(None)] * (axis + 1), first : first + self.shares[self.part]]
        return own.reshape(*values.shape[:axis], -1, *values.shape[axis + 1 :])

    def encode(self, parts: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """The tensors that store the weights with this name. The caller subtracts `offset`."""
        values, *others = parts
        if EXPERT in self.name:
            return {self._name_for(expert): matrix for expert, matrix in enumerate(values)}
        if others:
            axis = values.ndim + self._outputs
            runs = np.concatenate(list(map(self._in_runs, parts, self.shares)), axis=axis + 1)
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

    def _in_runs(self, values: np.ndarray, shares: int) -> np.ndarray:
        """Splits the axis of outputs, which holds so many shares, into `[rounds, shares, run]`."""
        axis = values.ndim + self._outputs
        run = self.run_length or values.shape[axis] // shares
        return values.reshape(*values.shape[:axis], -1, shares, run, *values.shape[axis + 1 :])
