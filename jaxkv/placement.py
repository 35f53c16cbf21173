"""Where a cache lives. The platform is decided here, once, and everything else reads it."""

import contextlib
import dataclasses
import functools
import importlib
import math
import os
import re
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxkv._xla.cpu_threads import fill_zeros_in_background
from jaxkv._xla.tuning import Tuning, tuning_for


def device_of(mesh: Mesh | None) -> Any:
    """One of the mesh's devices, a local one if there is any, or else where new arrays go."""
    if mesh is not None:
        return min(mesh.devices.flat, key=lambda d: d.process_index != jax.process_index())
    default = jax.default_device.value  # A device, the name of a platform, or None.
    return default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]


def free_bytes(device: Any) -> int | None:
    """The memory that JAX can still allocate on a device, or None if the device does not say."""
    stats = device.memory_stats() or {}
    if not stats.get("bytes_limit"):
        return None
    return stats["bytes_limit"] - stats.get("bytes_in_use", 0)


def host_bytes() -> int:
    """The machine's RAM."""
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows does not say.
        return 2**40


def from_first_process(value: np.ndarray | np.generic, mesh: Mesh | None) -> np.ndarray:
    """The first process's value, where a mesh spans several and each would pick its own."""
    if mesh is None or not mesh.is_multi_process:
        return np.asarray(value)

    def broadcast() -> np.ndarray:
        line = Mesh(mesh.devices.ravel(), "devices")
        split, whole = NamedSharding(line, jax.P("devices")), NamedSharding(line, jax.P())
        copies = jax.make_array_from_callback(
            (line.size, *value.shape), split, lambda _: np.asarray(value)[None]
        )
        return np.asarray(_jitted(_first, 0, whole)(copies))

    # JAX traces thread by thread, so on another one this runs at once, also under the caller's jit.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(broadcast).result()


def draw_secret(words: int, mesh: Mesh | None) -> np.ndarray:
    """`uint32[words]` of the system's randomness, the same in all processes of the mesh."""
    if mesh is None and jax.sharding.get_abstract_mesh().size == jax.device_count():
        mesh = Mesh(jax.devices(), "devices")  # In a `shard_map`, all must compile one program.
    return from_first_process(np.frombuffer(secrets.token_bytes(4 * words), np.uint32), mesh)


_THREAD_LOCAL: tuple[Any, ...] = (
    jax.default_matmul_precision,
    jax.enable_x64,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
)


class ThreadSettings(NamedTuple):
    """What a `with` block may have told JAX. Another thread that works for it must say so too."""

    device: Any
    mesh: Mesh | None
    values: tuple[Any, ...]

    @classmethod
    def now(cls, mesh: Mesh | None) -> Self:
        """`jax.set_mesh` counts only if it named this mesh, as no program could run on another."""
        is_set = mesh is not None and jax.sharding.get_abstract_mesh() == mesh.abstract_mesh
        values = tuple(setting.value for setting in _THREAD_LOCAL)
        return cls(jax.default_device.value, mesh if is_set else None, values)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        pairs = zip((jax.default_device, *_THREAD_LOCAL), (self.device, *self.values), strict=True)
        with contextlib.ExitStack() as stack:
            for setting, value in pairs:
                if setting.value != value:
                    stack.enter_context(setting(value))
            if self.mesh is not None:
                stack.enter_context(jax.set_mesh(self.mesh))
            yield


def is_tpu_machine() -> bool:
    """What JAX found on import. Asking a device would keep `jax.distributed` from starting."""
    return (jax.config.values["jax_platforms"] or "").startswith("tpu")


class Chip(NamedTuple):
    """What kernels need to know of an accelerator. All CPUs are the empty one."""

    kind: str = ""  # JAX's `device_kind`, such as "NVIDIA L4" or "TPU v6 lite".
    capability: tuple[int, ...] = ()  # CUDA's compute capability, such as (8, 9).
    multiprocessors: int = 0  # Of a CUDA device.

    @classmethod
    def of(cls, device: Any) -> Self:
        if device.platform == "cpu":
            return cls()
        # AMD's GPUs give a name such as "gfx942" here.
        version = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
        if version is None:
            return cls(device.device_kind)
        return cls(device.device_kind, tuple(map(int, version.groups())), device.core_count)

    @property
    def is_kernel_capable(self) -> bool:
        """Whether it is a GPU that our kernels are written for. Pallas tells a maker by name."""
        return self.capability >= (8, 0) and self.kind.startswith("NVIDIA")

    def kernel_obstacle(self) -> str | None:
        """What keeps this GPU from running our kernels, as a clause for a message."""
        if not self.is_kernel_capable:
            version = f" ({'.'.join(map(str, self.capability))})" if self.capability else ""
            return f"it needs NVIDIA's compute capability 8.0 or later, got {self.kind}{version}"
        try:
            importlib.import_module("jax.experimental.pallas.triton")
        except ImportError:
            return f"it needs Pallas's Triton backend, which JAX {jax.__version__} lacks"
        if jax.__version_info__[:3] in ((0, 11, 0), (0, 11, 1)):  # They have a list of cards.
            known = importlib.import_module("jax._src.pallas.triton.gpu_info")
            if known.gpu_version_from_device_kind(self.kind) is None:
                return f"JAX {jax.__version__} does not know the {self.kind}, as 0.11.2 does"
        return None


@dataclasses.dataclass(frozen=True)
class Placement:
    """The platform that a cache's layout and loops are chosen for, and its mesh."""

    platform: str  # "cpu", "gpu" or "tpu".
    mesh: Mesh | None = None
    head_axis: str | None = None  # The axis of the mesh that heads are split along.
    chip: Chip = Chip()  # noqa: RUF009  # A tuple is immutable.

    @classmethod
    def of(cls, mesh: Mesh | None = None, head_axis: str | None = None) -> Self:
        """The placement of a cache that is made now."""
        if mesh is None:
            head_axis = None
        elif not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, got {mesh!r}")
        elif head_axis is not None and head_axis not in mesh.axis_names:
            raise ValueError(
                f"head_axis must be one of the mesh's axes {mesh.axis_names}, or None to give "
                f"every device the whole pool, got {head_axis!r}"
            )
        device = device_of(mesh)
        return cls(device.platform, mesh, head_axis, Chip.of(device))

    @property
    def tuning(self) -> Tuning:
        return tuning_for(self.platform)

    @property
    def is_host(self) -> bool:
        """Whether the devices are the machine's own cores, and their memory its RAM."""
        return self.platform == "cpu"

    @property
    def multiplies_bfloat16(self) -> bool:
        """Whether the hardware has fast products of bfloat16. NVIDIA's has from Ampere on."""
        return not self.is_host and (self.chip.capability or (8, 0)) >= (8, 0)

    @property
    def shards(self) -> int:
        """The number of ways that heads are split."""
        return 1 if self.mesh is None or self.head_axis is None else self.mesh.shape[self.head_axis]

    def split_at(self, axis: int | None) -> PartitionSpec:
        """Splits one axis of an array along `head_axis`. Replicates if either is None."""
        if axis is None or self.head_axis is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * axis, self.head_axis)

    def sharding(self, axis: int | None = None) -> NamedSharding | None:
        """`split_at(axis)` on the mesh, or None if there is no mesh."""
        return None if self.mesh is None else NamedSharding(self.mesh, self.split_at(axis))

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike, axis: int | None = None) -> jax.Array:
        """Zeros that are split at `axis`, and never whole on one device."""
        if self.mesh is None:
            is_slow_to_fill = self.is_host and math.prod(shape) > 2**24
            return (fill_zeros_in_background if is_slow_to_fill else jnp.zeros)(shape, dtype)
        return self.create(jnp.zeros, (shape, dtype), axis=axis)

    def create(
        self,
        make: Callable[..., Any],
        static: tuple[Any, ...],
        *arrays: Any,
        axis: int | None = None,
    ) -> Any:
        """`make(*static, *arrays)` as one program, whose results are split at `axis`."""
        outer = jax.sharding.get_abstract_mesh()
        if self.mesh is None or not outer.manual_axes:
            return _jitted(make, len(static), self.sharding(axis))(*static, *arrays)
        if self.head_axis in outer.manual_axes:
            raise ValueError(
                f"the axis {self.head_axis!r} is already mapped by shard_map, so the cache cannot "
                "split its heads along it. Leave it out of axis_names, or give no mesh"
            )
        # Inside a `shard_map`, JAX ignores a sharding on the whole mesh in silence.
        is_explicit = self.head_axis in outer.explicit_axes
        place = jax.reshard if is_explicit else jax.lax.with_sharding_constraint
        made = make(*static, *arrays)
        return made if self.split_at(axis) == jax.P() else place(made, self.split_at(axis))

    def storage_dtype(self, dtype: DTypeLike) -> DTypeLike:
        """The dtype of an array that holds `dtype` and is scattered into.

        Off a TPU, XLA may widen a whole array of narrow floats to scatter into it. It leaves
        unsigned integers alone, so such an array holds the floats' bits.
        """
        size = jnp.dtype(dtype).itemsize
        is_narrow = size < 4 and jnp.issubdtype(dtype, jnp.floating)
        return jnp.dtype(f"uint{8 * size}") if is_narrow and self.platform != "tpu" else dtype

    def on_each_shard(self, work: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
        """`work`, made to see one device's heads. Heads never meet, so nothing is communicated.

        As in `vmap`, `inputs` and `outputs` give the axis of the heads in each argument and
        result, or None where each device has the whole array.
        """
        if self.mesh is None:
            return work
        in_specs, out_specs = jax.tree.map(
            self.split_at, (inputs, outputs), is_leaf=lambda axis: axis is None
        )
        # Inside a caller's `shard_map`, over replicas say, only the other axes are left to map.
        outer = jax.sharding.get_abstract_mesh()
        over = outer if outer.manual_axes else self.mesh
        mapped = jax.shard_map(
            work,
            mesh=over,
            in_specs=in_specs,
            out_specs=out_specs,
            axis_names=set(over.axis_names) - set(over.manual_axes),
            check_vma=False,
        )
        if not over.explicit_axes:
            return mapped

        def placed(spec: PartitionSpec, tree: Any) -> Any:
            return jax.reshard(tree, NamedSharding(over, spec))

        # Along explicit axes, `shard_map` moves nothing by itself.
        return lambda *arguments: mapped(*jax.tree.map(placed, in_specs, arguments))


# Where a result must not depend on the machine, such as a model's identity, this stands in.
REFERENCE_PLACEMENT = Placement("cpu")


def lies_on_host(array: Any) -> bool:
    """Whether NumPy can read the whole of a concrete array without a copy."""
    return not isinstance(array, jax.Array) or [d.platform for d in array.devices()] == ["cpu"]


def replicated(array: jax.Array) -> jax.Array:
    """`array`, whole on every device if its type says that it is split over explicit axes."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, sharding.update(spec=jax.P())) if any(sharding.spec) else array


@functools.cache
def _jitted(function: Callable[..., Any], static: int, sharding: NamedSharding | None) -> Any:
    return jax.jit(function, static_argnums=range(static), out_shardings=sharding)


def _first(rows: jax.Array) -> jax.Array:
    return rows[0]
