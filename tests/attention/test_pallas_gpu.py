import functools

import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl

import jaxkv
from tests.attention.oracle import Bare


@pytest.fixture(autouse=True)
def interp(monkeypatch):
    monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, interpret=True))


@pytest.mark.parametrize(
    "dtype,atol", [(jnp.float32, 2e-5), (jnp.int8, 0.05), (jnp.float8_e4m3fn, 0.25)]
)
def test_a(dtype, atol):
    layers = [jaxkv.FullAttention(2, 24), jaxkv.SlidingWindow(2, 24, window=200)]
    b = Bare(jaxkv.CacheConfig(layers, 400, 3, 1024, dtype=dtype), "h100", group=3)
    b.poison()
    b.feed([300, 1, 20], (330,), backend="pallas", atol=atol)
    b.feed([200, 100, 1], (330,), backend="pallas", atol=atol)
    b.feed([1, 0, 1], (3, 1), backend="pallas", atol=atol)
