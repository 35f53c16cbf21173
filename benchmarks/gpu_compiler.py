"""Runs XLA's GPU compiler for cards that need not be here, and reads the program that it makes.

It needs JAX's CUDA plugin, which `.ci/gpu` installs. Nothing is autotuned without a device, so a
real run may pick other kernels for a model's matrix products.
"""

import dataclasses
import math
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding

from jaxkv._xla.compiling import compiler_options

_CONTROL_FLOW = ("kCommandBuffer", "kConditional", "kSequential", "kWhile")


class Card(NamedTuple):
    """The figures of NVIDIA's data sheets that the compiler asks for."""

    kind: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int  # Of one multiprocessor.
    l2_mib: int
    gigabytes_per_second: int
    memory_gib: int

    @property
    def most_shared_bytes(self) -> int:
        """What one block of threads may use. From Ampere on, the driver keeps 1 KiB."""
        return (self.shared_kib - (self.capability >= (8, 0))) * 1024


CARDS = {
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 228, 50, 3352, 79),
    "A100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 164, 40, 1555, 39),
    "L4": Card("NVIDIA L4", (8, 9), 58, 100, 48, 300, 22),
    "T4": Card("Tesla T4", (7, 5), 40, 64, 4, 320, 15),
}


def mesh_of(card: Card, devices: int = 1) -> Mesh:
    """A mesh that can be compiled for, and that holds no data."""
    limits = {
        "core_count": card.multiprocessors,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.5,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        **{f"block_dim_limit_{a}": n for a, n in (("x", 2**31 - 1), ("y", 65_535), ("z", 65_535))},
        **{f"thread_dim_limit_{a}": n for a, n in (("x", 1024), ("y", 1024), ("z", 64))},
        "shared_memory_per_block": 48 * 1024,
        "shared_memory_per_block_optin": card.most_shared_bytes,
        "shared_memory_per_core": card.shared_kib * 1024,
        "l2_cache_size": card.l2_mib * 2**20,
        "memory_bandwidth": card.gigabytes_per_second * 10**9,
        "device_memory_size": card.memory_gib * 2**30,
        "cuda_compute_capability": "{{major: {} minor: {}}}".format(*card.capability),
        "driver_version": '"13.0.0"',
        "runtime_version": '"13.0.0"',
    }
    target = (
        f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in limits.items())}}} "
        f'platform_name: "CUDA" device_description_str: "{card.kind}" '
        "dnn_version_info {major: 9 minor: 10}"
    )
    jax.devices()  # Plugins are found when the first backend starts.
    topology = topologies.get_topology_desc(
        "cards", "cuda", target_config=target, topology=f"1x1x{devices}"
    )
    return Mesh(np.array(topology.devices), ("model",))


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled program, as one device runs it."""

    hlo: str
    thunks: str  # What XLA's runtime does, a step to a line. CUDA graphs are "command buffers".
    fresh_bytes: int  # Of temporaries, and of results that are not written over an argument.
    argument_bytes: int
    ptx: list[str]  # Each module's.

    @property
    def cloned_products(self) -> list[str]:
        """The products that XLA computes a second time, to save memory."""
        clones = re.findall(r"^ *(%\S*\.remat\S* = .*)$", self.hlo, re.MULTILINE)
        return [_origin(line) for line in clones if re.search(r"gemm|cublas|dot_general", line)]

    @property
    def spilled_bytes(self) -> int:
        """The most that a thread of one of our kernels keeps in memory for want of registers."""
        assembler = next(Path(jax.__file__).parents[1].glob("nvidia/**/ptxas"))
        spills = [0]
        for module in filter(lambda text: "jaxkv_" in text, self.ptx):
            target = re.findall(r"^\.target (\w+)", module, re.MULTILINE)[0]
            command = [assembler, "--verbose", "--gpu-name", target, "-o", os.devnull, "-"]
            log = subprocess.run(command, input=module, capture_output=True, text=True, check=True)
            spills += map(int, re.findall(r"(\d+) bytes stack frame", log.stderr))
        return max(spills)

    @property
    def open_loops(self) -> list[str]:
        """The loops whose count is unknown. The host waits for each test of their conditions."""
        loops = [line for line in self.hlo.splitlines() if " while(" in line]
        return [_origin(line) for line in loops if "known_trip_count" not in line]

    @property
    def branches_on_host(self) -> int:
        """The conditionals outside any CUDA graph. The host waits once for each."""
        count, graph_indent = 0, math.inf
        for indent, kind in self._steps():
            if indent <= graph_indent:
                graph_indent = indent if kind == "kCommandBuffer" else math.inf
                count += kind == "kConditional"
        return count

    @property
    def launches(self) -> int:
        """Every kernel and copy, once, in whichever branch or loop it is."""
        return sum(kind not in _CONTROL_FLOW for _, kind in self._steps())

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that any kernel asks for. JAX 0.10 does not tell."""
        return max(map(int, re.findall(r"shmem_bytes=(\d+)", self.thunks)), default=0)

    def most_gathered(self, page_shape: tuple[int, ...]) -> int:
        """The most numbers that any one gather takes from an array of such pages."""
        sizes = ",".join(map(str, page_shape))
        shapes = re.findall(rf"\[([\d,]+)\]\S* gather\(.*slice_sizes={{1,{sizes}}}", self.hlo)
        return max((math.prod(map(int, shape.split(","))) for shape in shapes), default=0)

    def _steps(self) -> list[tuple[int, str]]:
        steps = re.findall(r"^( *)\d+: (k\w+)", self.thunks, re.MULTILINE)
        return [(len(indent), kind) for indent, kind in steps]


def compile_for(
    mesh: Mesh, function: Callable[..., Any], *arguments: Any, as_engine: bool = False
) -> Program:
    """`function` of abstract arguments, the first donated. One with no sharding is replicated.

    With `as_engine` it gets the options of the programs of `LLM`, and otherwise a plain `jit`'s.
    """

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        spec = getattr(getattr(x, "sharding", None), "spec", jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        mock.patch("jaxkv.placement.device_of", return_value=mesh.devices.flat[0]),
        tempfile.TemporaryDirectory() as dump,
    ):
        lowered = jax.jit(function, donate_argnums=0).lower(*jax.tree.map(placed, arguments))
        compiled = lowered.compile(
            {"xla_dump_to": dump, "xla_dump_emitter_re": "ptx"}
            | (compiler_options("gpu", True) if as_engine else {})
        )
        # The second file, "..._after_thunk_passes.txt", is written only if there is a CUDA graph.
        thunks = max(Path(dump).glob("*.thunk_sequence*.txt")).read_text()
        ptx = [path.read_text() for path in Path(dump).glob("*.ptx")]
    memory: Any = compiled.memory_analysis()
    fresh = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Program(compiled.as_text() or "", thunks, fresh, memory.argument_size_in_bytes, ptx)


def _origin(instruction: str) -> str:
    found = re.search(r'op_name="([^"]*)"', instruction)
    return found[1] if found else instruction.split()[0]
