"""A call's `inputs` and `embeddings`: checking them, and the static form that they have."""

import numbers
import reprlib
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv._xla.masked import NONE
from jaxkv.blocks.attachments import NOTHING, NOWHERE, Attachments, Vectors, hint_of
from jaxkv.cache.arguments import array_module, int_array, is_key, on_host
from jaxkv.placement import replicated


class Embeddings(struct.PyTreeNode):
    """Vectors that stand for some of a prompt's tokens, such as an image's or a soft prompt's.

    The prompt has any token at their positions. `LLM` takes one of these for each prompt, without
    the axis R.

    Attributes:
      vectors: `float[R, S, F]`.
      positions: `int32[R, S]`: where each stands in its prompt, in any order. -1 is padding.
      bidirectional: Whether vectors at consecutive positions see each other. Static.
    """

    vectors: Any
    positions: Any
    bidirectional: bool = struct.field(pytree_node=False, default=False)


class Form(NamedTuple):
    """What programs must know of some requests' attachments. The default is that of none."""

    inputs: Any = None  # Their structure, and the shape and dtype of one row of each leaf.
    vector: jax.ShapeDtypeStruct | None = None
    run: int = 0  # No run is longer. It is 0 if the vectors are not bidirectional.

    @classmethod
    def of(cls, inputs: Any, vectors: Vectors | None) -> Self:
        leaves, treedef = jax.tree.flatten(inputs)
        rows = (treedef, tuple(map(one_row, leaves))) if leaves else None
        if vectors is None:
            return cls(rows)
        is_known = isinstance(vectors.after, np.ndarray)
        longest = vectors.after.max() + 1 if is_known else len(vectors)
        return cls(rows, one_row(vectors.values), int(longest) * vectors.has_runs)

    def __str__(self) -> str:
        def named(x: Any) -> str:
            return f"{x.dtype}{list(x.shape)}"

        inputs = self.inputs and self.inputs[0].unflatten(map(named, self.inputs[1]))
        vectors = "" if self.vector is None else f" and vectors of {named(self.vector)}"
        return (f"inputs of {inputs}" if inputs else "no inputs") + vectors

    def join(self, other: "Form") -> "Form | None":
        """The form of a step with requests of both, or None if no step can have both.

        A token with no vector is the same in any step. Inputs have no such neutral value.
        """
        if self.inputs != other.inputs or len({self.vector, other.vector} - {None}) > 1:
            return None
        vector = other.vector if self.vector is None else self.vector
        return Form(self.inputs, vector, max(self.run, other.run))

    @property
    def of_step(self) -> Self:
        """What a model can see of it. The runs' length sizes only the token budget."""
        return self._replace(run=0)

    def blank_inputs(self, rows: int) -> Any:
        if self.inputs is None:
            return None
        return self.inputs[0].unflatten(np.zeros((rows, *x.shape), x.dtype) for x in self.inputs[1])

    def blank_vectors(self, size: int, xp: Any = jnp) -> Vectors | None:
        return None if self.vector is None else Vectors.padding(size, self.vector, self.run > 0, xp)

    def example(self) -> dict[str, Any]:
        """The keywords of `allocate`, for one row."""
        if self.vector is None:
            return {"inputs": self.blank_inputs(1)}
        vectors = np.zeros((1, 1, *self.vector.shape), self.vector.dtype)
        return {"inputs": self.blank_inputs(1), "embeddings": Embeddings(vectors, [[0]], True)}


PLAIN = Form()


def checked_inputs(inputs: Any, rows: int) -> Any:
    """A pytree of `[rows, ...]`, NumPy's unless traced, or None. A scalar stands for all rows."""

    def column(path: Any, leaf: Any) -> Any:
        name = f"inputs{jax.tree_util.keystr(path)}"
        array = _numbers(name, leaf)
        if not array.ndim and path and isinstance(inputs, list | tuple):
            raise ValueError(
                f"{name} must have a leading axis of {rows}. If these are one value for each "
                "request, stack them into arrays"
            )
        if array.shape[:1] not in ((), (rows,)):
            raise ValueError(
                f"{name} must have a leading axis of {rows}, one for each request, got the shape "
                f"{list(array.shape)}"
            )
        return array if array.ndim else array_module(array).full(rows, array)

    columns = jax.tree.map_with_path(column, inputs, is_leaf=is_list_of_numbers)
    return columns if jax.tree.leaves(columns) else None


def checked_embeddings(embeddings: Any, rows: int | None) -> Embeddings | None:
    """With arrays, NumPy's unless traced, or None if it has no vector.

    If `rows` is None, they are one prompt's, and gain the axis R.
    """
    if embeddings is None:
        return None
    if not isinstance(embeddings, Embeddings):
        raise TypeError(
            f"embeddings must be jaxkv.Embeddings(vectors, positions), got {embeddings!r:.60}"
        )
    if not isinstance(embeddings.bidirectional, bool | np.bool_):
        got = type(embeddings.bidirectional).__name__
        raise TypeError(f"bidirectional must be a Python bool, got {got}")
    vectors, lead = _numbers("vectors", embeddings.vectors), () if rows is None else (rows,)
    if vectors.shape[:-2] != lead or vectors.ndim < 2 or not vectors.shape[-1]:
        expected = ", ".join(map(str, (*lead, "S", "features")))
        raise ValueError(f"vectors must have shape [{expected}], got {list(vectors.shape)}")
    if not jnp.issubdtype(vectors.dtype, jnp.floating):
        raise TypeError(f"vectors must have a floating dtype, got {vectors.dtype}")
    if not vectors.size:
        return None
    positions = on_host(int_array("positions", embeddings.positions, vectors.shape[:-1]))
    if rows is None:
        vectors, positions = vectors[None], positions[None]
    return Embeddings(vectors, positions, bool(embeddings.bidirectional))


def list_vectors(embeddings: Embeddings, lengths: Any, stride: int) -> tuple[Vectors, Any]:
    """Checked embeddings as a list, in which the prompts lie `stride` apart.

    Also returns `bool[R]`: whether a row's positions are distinct and below its length, which is
    at most `stride`. The other rows' vectors are left out.
    """
    positions, (rows, width, features) = embeddings.positions, embeddings.vectors.shape
    if rows * (stride + 1) >= NOWHERE:
        raise ValueError(f"embeddings can be given for {NOWHERE // (stride + 1):,} rows at a time")
    # Known positions are worked on at once, also under `jit`, so that their runs are known too.
    xp, index = array_module(positions, lengths), np.arange(rows * width, dtype=np.int32)
    ordered = xp.sort(positions, axis=1)
    repeats = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] != NONE)
    is_inside = (positions == NONE) | ((positions >= 0) & (positions < lengths[:, None]))
    is_valid = is_inside.all(axis=1) & ~repeats.any(axis=1)

    # A gap between the rows keeps a run from going on into the next.
    spaced = positions.ravel() + index // width * (stride + 1)
    spaced = xp.where(((positions != NONE) & is_valid[:, None]).ravel(), spaced, NOWHERE)
    order = xp.argsort(spaced).astype(np.int32)
    is_real = spaced[order] != NOWHERE
    run = xp.where(is_real, spaced[order] - index, NOWHERE)  # It is equal along a run.
    before, after = (
        xp.where(is_real & embeddings.bidirectional, count, 0).astype(np.int32)
        for count in (
            index - xp.searchsorted(run, run),
            xp.searchsorted(run, run, "right") - 1 - index,
        )
    )
    place = xp.where(is_real, spaced[order] - order // width, NOWHERE)
    values = embeddings.vectors.reshape(-1, features)
    values = array_module(values, order).asarray(values)[order]
    hint = hint_of(values).astype(np.int32)
    return Vectors(place, values, before, after, hint, embeddings.bidirectional), is_valid


def checked_attachments(inputs: Any, embeddings: Any, rows: int, longest: int) -> Attachments:
    """Those of so many sequences, which have no more than `longest` tokens."""
    if inputs is None and embeddings is None:
        return NOTHING
    inputs, embeddings = checked_inputs(inputs, rows), checked_embeddings(embeddings, rows)
    if embeddings is None:
        return Attachments(inputs)
    vectors, is_valid = list_vectors(embeddings, np.full(rows, longest, np.int32), longest)
    ends = array_module(is_valid).where(is_valid, longest, NONE).astype(np.int32)
    return Attachments(inputs, vectors, np.arange(rows, dtype=np.int32) * longest, ends)


def _numbers(name: str, value: Any) -> Any:
    """`value` as JAX would hold it. One of NumPy's is copied, as the caller may change it."""
    if is_key(value):
        raise TypeError(f"{name} must hold numbers, got a PRNG key: pass jax.random.key_data(key)")
    if isinstance(value, jax.Array) and not isinstance(array := on_host(value), np.ndarray):
        return jnp.asarray(replicated(array), array.dtype)  # It is no longer weakly typed.
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array, got {reprlib.repr(value)}: {error}") from None
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.integer, jnp.floating, bool)):
        raise TypeError(f"{name} must hold real numbers, got {reprlib.repr(value)}")
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if jnp.issubdtype(dtype, jnp.integer) and (array.astype(dtype) != array).any():
        raise ValueError(f"{name} must fit in {dtype}, got {reprlib.repr(value)}")
    return array.astype(dtype)


def is_list_of_numbers(value: Any) -> bool:
    leaves = jax.tree.leaves(value, is_leaf=lambda x: not isinstance(x, list))
    return isinstance(value, list) and all(isinstance(x, numbers.Real | np.bool_) for x in leaves)


def one_row(column: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(column.shape[1:], column.dtype)
