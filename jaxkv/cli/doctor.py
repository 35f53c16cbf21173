"""`jaxkv doctor`: whether the cache is right and fast on the device that is here."""

import argparse
import functools
import textwrap
from collections.abc import Callable
from typing import Any

import jax

import jaxkv
from jaxkv.cli.options import add_command
from jaxkv.doctor import results, speed
from jaxkv.doctor.scene import narrow_dtype
from jaxkv.placement import Placement, device_of

_NAME_WIDTH, _CELL_WIDTH = 36, 20
_NOTES = """\
It needs no network, and on an accelerator about 4 GiB that no other process holds. The exit code
is 1 if an error is above its limit or a check raises. Speed alone never fails it."""

# A row of the report: its cells, and whether they are as they should be.
Finding = tuple[list[str], bool]


def add_parser(subparsers: Any) -> None:
    summary = "check the results and the speed of attention on this device"
    add_command(subparsers, "doctor", summary, run, _NOTES)


def run(_: argparse.Namespace) -> int:
    placement = Placement.of()
    _describe(placement)

    _print_row("\nLargest error", "Portable on dense", "Kernel on portable", "Allowed")
    passed = [_report(case.name, functools.partial(_errors, case)) for case in results.cases()]
    passed.append(_report("Bookkeeping", _bookkeeping))

    dense = f"Speed-up on {speed.dense_implementation(placement)}"
    _print_row("\nOne layer of Llama 3 8B", "Time", dense, "Share of bandwidth")
    for workload in speed.workloads(placement):
        passed.append(_report(str(workload), functools.partial(_times, workload)))
    print("\nBandwidth is that of reading the same K and V once, as measured here.")

    failed = passed.count(False)
    print(f"{failed} of {len(passed)} checks FAILED." if failed else "All is well.")
    return 1 if failed else 0


def _describe(placement: Placement) -> None:
    device, capability = device_of(None), ".".join(map(str, placement.chip.capability))
    details = [device.device_kind, capability and f"compute capability {capability}"]
    print(f"Device:  {', '.join(filter(None, details))}, JAX {jax.__version__}")
    config = jaxkv.CacheConfig([jaxkv.FullAttention(8, 128)], 1, 1, 16, 16, narrow_dtype(placement))
    why = jaxkv.explain_backend(jax.eval_shape(lambda: jaxkv.init(config)))
    print(textwrap.fill(f"Backend: {why}", 100, subsequent_indent=" " * 9), flush=True)


def _errors(case: results.Case) -> Finding:
    errors = results.errors_of(case)
    cells = ["not served" if x is None else f"{x:.1e}" for x in (*errors, case.tolerance)]
    return cells, all(x <= case.tolerance for x in errors if x is not None)


def _bookkeeping() -> Finding:
    is_right = results.bookkeeping_is_right()
    return ["right" if is_right else "wrong"], is_right


def _times(workload: speed.Workload) -> Finding:
    times = speed.times_of(workload)
    cells = [f"{times.paged * 1e3:,.3f} ms", f"{times.dense / times.paged:.2f}x"]
    if not workload.is_prefill:  # A prefill is bound by its products.
        cells.append(
            f"{times.read / times.paged:.0%} of {times.kv_bytes / times.read / 1e9:,.0f} GB/s"
        )
    return cells, True


def _report(name: str, check: Callable[[], Finding]) -> bool:
    try:
        cells, passed = check()
    except Exception as error:  # Whatever a compiler or a driver raises is a finding too.
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 500)
        print(f"{name}: FAILED with {cause}", flush=True)
        return False
    _print_row(name, *cells, *[] if passed else ["MISMATCH"])
    return passed


def _print_row(name: str, *cells: str) -> None:
    padding = " " * (_NAME_WIDTH - len(name.strip()))
    print(name + padding + "".join(cell.rjust(_CELL_WIDTH) for cell in cells), flush=True)
