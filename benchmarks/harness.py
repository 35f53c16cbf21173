"""Timing, peers and tables for every benchmark."""

import contextlib
import functools
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEERS = Path(__file__).parent / "peers"
_compilers = ThreadPoolExecutor(os.cpu_count())


def seconds(work: Callable[[], Any], repeats: int = 7) -> float:
    """The median time of `work`, after one call that compiles and warms it."""
    jax.block_until_ready(work())
    return statistics.median(once(work) for _ in range(repeats))


def once(work: Callable[[], Any]) -> float:
    """The time of one call, until its results are ready."""
    start = time.perf_counter()
    jax.block_until_ready(work())
    return time.perf_counter() - start


def until_idle() -> None:
    """Waits for this process's other threads, in which an `LLM` compiles its next programs."""
    used = -1.0
    while time.process_time() - used > 0.05:
        used = time.process_time()
        time.sleep(0.5)


def compiled(lowered: jax.stages.Lowered) -> Future[jax.stages.Compiled]:
    """Compiles on another core."""
    return _compilers.submit(lowered.compile)


def on_a_gpu(part: Callable[[], None]) -> Callable[[], None]:
    """Makes a part be skipped aloud on any other device."""

    def skip() -> None:
        print(f"SKIPPED {part.__module__}.{part.__name__}: it needs a GPU.")

    return functools.wraps(part)(lambda: (part if jax.default_backend() == "gpu" else skip)())


def traces(*names: str) -> Iterator[tuple[str, str]]:
    """The name and the path of each of Mooncake's traces. One that is missing is skipped aloud."""
    for name in names or ("conversation", "synthetic"):
        path = os.path.join(os.environ.get("JAXKV_TRACES", ""), f"{name}_trace.jsonl")
        if os.path.exists(path):
            yield name, path
        else:
            print(f"SKIPPED the {name} trace: set JAXKV_TRACES to the folder of Mooncake's traces.")


def run_peer(script: str, variable: str = "JAXKV_PEER_PYTHON", **arguments: Any) -> Any:
    """Runs `peers/<script>.py` with JSON arguments, and returns the JSON of its last line.

    Peers pin their own packages, so they run in the Python that an environment `variable` names.
    A peer that cannot run is skipped aloud, and gives None.
    """
    python = os.environ.get(variable, sys.executable)
    command = [python, str(PEERS / f"{script}.py"), json.dumps(arguments, separators=(",", ":"))]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        skip_peer(script, getattr(error, "stderr", None) or str(error))
        return None
    return json.loads(done.stdout.splitlines()[-1])


class PeerError(Exception):
    """A peer is missing, or has failed."""


def skip_peer(name: str, log: str) -> None:
    cause = log.strip().splitlines()[-1]
    print(f"SKIPPED the peer {name}: {cause}. See docs/benchmarks.md to install it.")


@contextlib.contextmanager
def served_peer(script: str, variable: str) -> Iterator[Callable[..., Any]]:
    """Keeps `peers/<script>.py` running, and gives a function that sends it one line of JSON.

    The function returns the answer, or raises `PeerError`. See `peers/serving.py` for the peer.
    """
    command = [os.environ.get(variable, sys.executable), str(PEERS / f"{script}.py"), MODEL]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with tempfile.TemporaryFile("w+") as log:
        try:
            process = subprocess.Popen(command, stderr=log, **pipes)
        except OSError as error:
            raise PeerError(str(error)) from None

        def ask(**request: Any) -> Any:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(f"{json.dumps(request)}\n".encode())
            if answer := process.stdout.readline():
                return json.loads(answer)
            status = process.wait()
            log.seek(0)
            raise PeerError(log.read().strip() or f"it ended with status {status}")

        with process:
            yield ask


def ratio(slower: float | None, faster: float | None) -> str:
    """`slower / faster` for a table, or a dash where a peer was skipped."""
    return "-" if slower is None or faster is None else f"{slower / faster:.2f}x"


def _cpu() -> str:
    """Its name, and on x86 Linux the instructions that decide the speed of a matrix product."""
    cores, path = f"{os.cpu_count()} cores", Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", path.read_text() if path.exists() else "", re.M))
    if "model name" not in fields or "flags" not in fields:
        return f"{platform.machine()} CPU, {cores}"
    flags = set(fields["flags"].split())
    vectors = "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "no AVX2"
    bfloat16 = "with" if flags & {"avx512_bf16", "amx_bf16"} else "no"
    return f"{fields['model name']}, {cores}, {vectors}, {bfloat16} bfloat16 instructions"


def hardware() -> str:
    """The device and the JAX version that the figures belong to."""
    device = jax.devices()[0]
    name = device.device_kind
    if device.platform == "cpu":
        name = _cpu()
    return f"{name}, JAX {jax.__version__}"


def table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[Any]], note: str | None = None
) -> None:
    """Prints a Markdown table, a row at a time. By default, `note` names the hardware."""
    print(f"\n{title} ({note or hardware()})\n")
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
