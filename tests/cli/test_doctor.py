"""`jaxkv doctor`, on fewer and smaller cases."""

import re
from types import SimpleNamespace

import pytest

from jaxkv.attention.gpu import kernels as triton_kernels
from jaxkv.doctor import results, speed
from tests import platforms


@pytest.fixture
def kernel_alone(monkeypatch):
    monkeypatch.setitem(platforms.DEVICES, "h100", platforms.gpu("NVIDIA small", "9.0", 2))
    platforms.pretend_to_be_on("h100", monkeypatch)
    platforms.interpret_gpu_kernels(monkeypatch)
    monkeypatch.setattr(results, "bookkeeping_is_right", lambda: True)
    monkeypatch.setattr(speed, "workloads", lambda _: [])


@pytest.mark.slow
def test_it_reports_errors_and_speed(command, monkeypatch):
    monkeypatch.setattr(results, "CASES", results.CASES[3:4])
    small = [speed.Workload(2, 64), speed.Workload(1, 32, is_prefill=True)]
    monkeypatch.setattr(speed, "workloads", lambda _: small)
    code, out, _ = command("doctor")
    assert code == 0 and out.endswith("All is well.\n")
    assert re.search(r"Device: .+, JAX .+\nBackend: p", out)
    assert re.search(r"Chunks and lse, head_dim 64 +\d\.\de-0\d .*\nBookkeeping +right", out)
    assert re.search(r"Decode, 2 x 64 +[\d.]+ ms +[\d.]+x +\d+% of [\d,]+ GB/s", out)


@pytest.mark.slow
@pytest.mark.usefixtures("kernel_alone")
def test_a_kernel_that_is_a_little_wrong_fails(command, monkeypatch):
    monkeypatch.setattr(results, "CASES", results.CASES[2:3])
    monkeypatch.setattr(triton_kernels, "_exp", lambda x, exp=triton_kernels._exp: exp(1.001 * x))
    code, out, _ = command("doctor")
    assert code == 1 and "1 of 2 checks FAILED" in out
    assert re.search(
        r"float32, head_dim 128 +\d\.\de-0[5-7] +\d\.\de-0[34] +1.0e-04 +MISMATCH", out
    )


@pytest.mark.usefixtures("kernel_alone")
def test_an_error_of_the_compiler_is_reported_and_the_rest_still_runs(command, monkeypatch):
    def refuse(case):
        raise NotImplementedError("no such instruction")

    monkeypatch.setattr(results, "errors_of", refuse)
    code, out, _ = command("doctor")
    assert code == 1 and "FAILED with NotImplementedError: no such instruction" in out
    assert re.search("Bookkeeping +right", out)


def test_a_large_pool_is_checked_only_where_there_is_room(monkeypatch):
    def names_with(stats):
        device = SimpleNamespace(memory_stats=lambda: stats)
        monkeypatch.setattr(results, "device_of", lambda _: device)
        return [case.name for case in results.cases() if case.pool_bytes]

    assert names_with(None) == []
    assert names_with({"bytes_limit": 11 << 30, "bytes_in_use": 0}) == ["int8 pool past 2 GiB"]
    assert len(names_with({"bytes_limit": 16 << 30, "bytes_in_use": 0})) == 2
