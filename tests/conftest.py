"""Every test runs on the default device under strict promotion, with four CPU devices at hand."""

import ctypes
import gc
import math
import mmap
import os
import random
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from tests.compiling import CHEAP_OPTIONS, OLD_EMITTERS, compile_cheaply
from tests.marks import share_of

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(100_000)  # Tracing makes many objects and few cycles.

if jax.default_backend() != "cpu":  # An accelerator would round the operands of a float32 product.
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption("--optimized", action="store_true", help="compile all programs as users do")
    parser.addoption("--commit", help="a hash, which orders the files and adds exhaustive cases")
    parser.addoption("--until", type=int, help="a Unix time, after which only the manual is run")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if commit := config.getoption("commit"):
        cases = [item for item in items if item.get_closest_marker("exhaustive")]
        for item in share_of(cases, commit):
            item.own_markers = [mark for mark in item.own_markers if mark.name != "exhaustive"]
        files = sorted({item.path for item in items})
        random.Random(commit).shuffle(files)
        items.sort(key=lambda item: (not _is_of_the_manual(item), files.index(item.path)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if time.time() > (item.config.getoption("until") or math.inf) and not _is_of_the_manual(item):
        pytest.skip("there is no time left for it at this commit")


def _is_of_the_manual(item):
    return item.path.parent.name == "examples"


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


def drop_programs(past_gib):
    """Each CPU kernel takes memory, and a few of the 65,530 mappings that Linux allows."""
    process = Path("/proc/self")
    if not process.exists():
        return
    resident = int((process / "statm").read_text().split()[1]) * mmap.PAGESIZE
    if resident > past_gib * 2**30 or (process / "maps").read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Otherwise the C library keeps what was freed.


@pytest.fixture(autouse=True, scope="module")
def room_for_a_file():
    """Files share few programs, so between them is the cheapest time to drop them all."""
    drop_programs(past_gib=1.9)


@pytest.fixture(autouse=True)
def room_for_a_test():
    drop_programs(past_gib=2.5)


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
