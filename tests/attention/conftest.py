"""These tests run on the default device, so they check an accelerator where there is one."""

import jax
import pytest


def pytest_report_header():
    return f"attention runs on: {jax.devices()[0].device_kind}"


@pytest.fixture(autouse=True)
def exact_products():
    """By default, an accelerator rounds the operands of a float32 product."""
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        yield
