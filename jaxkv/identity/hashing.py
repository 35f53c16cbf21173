"""A model's identity: a hash of its weights, and of all else that decides what it computes.

A plain `Decoder` gives that rest as text, which holds across releases. Any other model is traced,
which shows its settings, its code and the arrays that it closes over.
"""

import contextlib
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal
from jax.sharding import AbstractMesh, Mesh, Sharding

from jaxkv._xla.closures import is_tracing
from jaxkv.blocks.digest import make_salt
from jaxkv.blocks.latest_model import Identity
from jaxkv.cache.attachments import PLAIN, Form
from jaxkv.cache.state import Cache, abstract_cache, with_model
from jaxkv.cache.step import Step
from jaxkv.config import CacheConfig
from jaxkv.identity.asking import checking_attachments, open_steps
from jaxkv.identity.checksum import checksum_in_program, checksum_on_host
from jaxkv.identity.flat import FlatModel, Model, Skeleton
from jaxkv.placement import REFERENCE_PLACEMENT, Placement

COMPILES_ANEW = (
    "the model is not a pytree of arrays and settings, so it compiles anew. Use "
    "jax.tree_util.Partial(apply, params), or a module of NNX or Equinox"
)
_PROBE_LENGTH = 256  # The `max_seq_len` of the cache that models are traced on.

_described: weakref.WeakKeyDictionary[Any, tuple[bytes, list[Any]]] = weakref.WeakKeyDictionary()
# JAX remembers a trace, but not one that has failed.
_refused: weakref.WeakKeyDictionary[Skeleton, set[Any]] = weakref.WeakKeyDictionary()


class Description(NamedTuple):
    """Texts that stand for all of a model but its arrays. Such a model gives no extras."""

    architecture: str
    of_attachments: str  # What it does with them.


def bind(
    model: Model, cache: Cache, same_weights: bool, form: Form = PLAIN
) -> tuple[FlatModel, Cache]:
    """The model as programs take it, and the cache with that model's prefixes alone in view."""
    if not isinstance(same_weights, bool | np.bool_):
        raise TypeError(f"same_weights must be a Python bool, got {type(same_weights).__name__}")
    flat = FlatModel.of(model)
    if not flat.skeleton.keeps_programs and not is_tracing():
        warnings.warn(COMPILES_ANEW, stacklevel=4)  # The caller of one that `explains_slips`.
    if same_weights:
        return flat, cache
    with checking_attachments(flat, cache, form):
        return flat, with_model(cache, identify_for(form, flat, cache))


def identify_for(form: Form, model: FlatModel, cache: Cache) -> Identity:
    """The model's identity, with what it does with attachments of this form."""
    form, shapes = form.of_step, shapes_of(model)
    without_vectors = form._replace(vector=None)

    def hash_reader(*forms: Form) -> Any:
        if (description := ask_description(model.skeleton, shapes)) is not None:
            return make_salt(description.of_attachments)
        return hash_model(*_trace(model, cache, *forms), cache.placement)

    return Identity(
        identify(model, cache, without_vectors, form),
        None if form.inputs is None else hash_reader(without_vectors, form),
        None if form.vector is None else hash_reader(form),
    )


def identify(model: FlatModel, cache: Cache, *forms: Form) -> Any:
    """`uint32[4]`. Of the cache, which may be abstract, only what its layers store counts.

    A model that cannot do without attachments is traced with the first of `forms` that it takes.
    """
    if (description := ask_description(model.skeleton, shapes_of(model))) is not None:
        return hash_model(description.architecture, model.weights, cache.placement)
    program, constants = _trace(model, cache, PLAIN, *forms)
    return hash_model(program, [*model.weights, *constants], cache.placement)


def hash_model(architecture: str | bytes, arrays: list[Any], where: Placement | None = None) -> Any:
    """`uint32[4]`. Under `jit`, `where` says how to sum fastest, and does not change the result."""
    static = make_salt(architecture, *(f"{array.dtype}{array.shape}" for array in arrays))
    if where is not None and is_tracing():
        return static + checksum_in_program(arrays, where)
    return static + checksum_on_host(arrays)


def shapes_of(model: FlatModel) -> tuple[Any, ...]:
    return tuple(
        jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type)
        for x in model.weights
    )


@functools.lru_cache(maxsize=64)
def ask_description(skeleton: Skeleton, shapes: tuple[Any, ...]) -> Description | None:
    """That of a model which has one, and so need not be traced."""
    model = skeleton.fill(list(shapes))
    architecture = model._jaxkv_architecture() if hasattr(model, "_jaxkv_architecture") else None
    return None if architecture is None else Description(architecture, model._jaxkv_attachments())


def _trace(model: FlatModel, cache: Cache, *forms: Form) -> tuple[bytes, list[Any]]:
    """A hash of the model's program for the first form that it takes, and the arrays in that."""
    *simpler, fullest = dict.fromkeys(forms)
    refused = _refused.setdefault(model.skeleton, set())
    for form in simpler:
        if (key := (form, shapes_of(model), cache.config)) not in refused:
            with contextlib.suppress(Exception):  # If it is at fault, the fullest form shows that.
                return _trace_form(model, cache, form)
            refused.add(key)
    return _trace_form(model, cache, fullest)


def _trace_form(model: FlatModel, cache: Cache, form: Form) -> tuple[bytes, list[Any]]:
    sizes = {"num_blocks": 2, "max_seqs": 1, "max_seq_len": _PROBE_LENGTH, "num_checkpoints": 0}
    shapes = model.replace(weights=list(shapes_of(model)))
    # One and the same cache stands in for the caller's, so that its sizes and devices do not count.
    # A model that is written for those very sizes or that mesh cannot be traced there.
    with contextlib.suppress(Exception), _no_mesh(), jax.default_matmul_precision(None):
        probe = _make_probe(dataclasses.replace(cache.config, **sizes), form)  # type: ignore[arg-type]
        return _describe(jax.make_jaxpr(_call)(shapes, *probe))
    return _describe(jax.make_jaxpr(_call)(model, *open_steps.eval_shape(cache, form)))


def _no_mesh() -> contextlib.AbstractContextManager[Any]:
    return jax.sharding.use_abstract_mesh(AbstractMesh((), ()))


@functools.lru_cache(maxsize=64)
def _make_probe(config: CacheConfig, form: Form) -> tuple[Cache, list[Step]]:
    """The shapes of a cache and its steps for the portable path, as a CPU takes it."""
    return open_steps.eval_shape(abstract_cache(config, REFERENCE_PLACEMENT), form)


def _call(model: FlatModel, cache: Cache, steps: list[Step]) -> Any:
    return [model(cache, step) for step in steps]


def _describe(program: Any) -> tuple[bytes, list[Any]]:
    """A hash of a jaxpr, and the constants of it and of those inside it, which the hash lacks.

    The jaxpr's own text would not do: it rounds numbers, and shows addresses and shardings.
    """
    if program in _described:
        return _described[program]
    jaxpr, constants = getattr(program, "jaxpr", program), list(getattr(program, "consts", ()))
    numbers = {var: n for n, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def name(atom: Any) -> bytes | int:
        return np.asarray(atom.val).tobytes() if isinstance(atom, Literal) else numbers[atom]

    def describe_parameters(parameters: dict[str, Any]) -> Iterator[str | bytes]:
        for key, value in sorted(parameters.items()):
            for part in jax.tree.leaves(value):
                if hasattr(part, "eqns"):
                    inner, more = _describe(part)
                    constants.extend(more)
                    yield inner
                elif isinstance(part, frozenset):  # Its order differs from process to process.
                    yield f"{key}={sorted(map(repr, part))}"
                elif key == "callback" or not _is_irrelevant(part):
                    yield f"{key}={part!r}"

    parts: list[Any] = []
    for equation in filter(lambda equation: equation.outvars, jaxpr.eqns):
        parts += [equation.primitive.name, *describe_parameters(equation.params)]
        parts += map(name, equation.invars)
        for var in equation.outvars:
            numbers[var] = len(numbers)
            parts.append(f"{getattr(var.aval, 'dtype', '')}{getattr(var.aval, 'shape', '')}")
    digest = make_salt(*parts, *map(name, jaxpr.outvars)).tobytes()
    return _described.setdefault(program, (digest, constants))


def _is_irrelevant(parameter: Any) -> bool:
    """Whether it only places the work, or is a function such as a rule for derivatives."""
    is_function = callable(parameter) or hasattr(parameter, "call_wrapped")
    return is_function or isinstance(parameter, Mesh | AbstractMesh | Sharding)
