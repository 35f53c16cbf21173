"""Every test runs on the default device under strict promotion, with four CPU devices at hand."""

import ctypes
import gc
import os
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from tests.compiling import CHEAP_OPTIONS, OLD_EMITTERS, compile_cheaply
from tests.marks import REPEATED_SHARES, share_of

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")

if jax.default_backend() != "cpu":  # An accelerator would round the operands of a float32 product.
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile all programs as users do")
    parser.addoption("--commit", help="a hash, which picks some of the exhaustive cases to run too")
    parser.addoption("--repeat", help="a hash, which picks the only files whose plain tests run")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if commit := config.getoption("repeat"):
        files = share_of(sorted({item.path for item in items}), commit, REPEATED_SHARES)
        config.hook.pytest_deselected(items=[item for item in items if not _runs(item, files)])
        items[:] = [item for item in items if _runs(item, files)]
    if commit := config.getoption("commit"):
        cases = [item for item in items if item.get_closest_marker("exhaustive")]
        for item in share_of(cases, commit):
            item.own_markers = [mark for mark in item.own_markers if mark.name != "exhaustive"]


def _runs(item, files):
    return item.path in files or any(map(item.get_closest_marker, ["slow", "exhaustive"]))


def pytest_configure(config):
    if jax.default_backend() == "cpu" and not config.getoption("optimized"):
        # Compiling is nearly all that the tests cost. This flag leaves XLA's own passes, and so its
        # copies and buffers, as they are, and only spares LLVM its optimising.
        jax.config.update("jax_disable_most_optimizations", True)
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.
        compile_cheaply()
    # Otherwise xdist ends with the files of fewest tests, which are among the longest.
    config.option.loadscopereorder = False
    # Workers and the processes that tests start share a compilation cache, which starts empty.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="jaxkv-programs-")
        config.add_cleanup(folder.cleanup)
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder.name
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        jax.config.update("jax_compilation_cache_dir", folder.name)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_report_header():
    return f"JAX {jax.__version__} on {jax.devices()[0].device_kind}"


@pytest.fixture(autouse=True, scope="session")
def float32_checkpoints():
    """An accelerator would load bfloat16, but the expected values are those of float32."""
    with mock.patch("jaxkv.llm.loading.default_dtype", return_value=np.float32):
        yield


def drop_programs(past_mappings):
    """Each CPU kernel takes memory, and a few of the 65,530 mappings that Linux allows."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > past_mappings:
        jax.clear_caches()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise the C library keeps what was freed.


@pytest.fixture(autouse=True, scope="module")
def room_for_a_file():
    """Files share few programs, so between them is the cheapest time to drop them all."""
    drop_programs(past_mappings=8_000)


@pytest.fixture(autouse=True)
def room_for_a_test():
    drop_programs(past_mappings=20_000)


@pytest.fixture
def usual_buffers(monkeypatch):
    """Programs get the copies and buffers that they have for users."""
    monkeypatch.delitem(CHEAP_OPTIONS, OLD_EMITTERS, raising=False)


@pytest.fixture(scope="module")
def optimized():
    """Compiles as for users."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
