"""Every platform's products with plain and quantised weights, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding

from jaxkv.products import quantized, ragged
from jaxkv.products.dense import project
from jaxkv.products.quantizing import dequantize_on_host, quantize, quantize_on_host
from jaxkv.products.tiles import accelerator_tile_rows, cut_tiles
from jaxkv.products.weights import Quantized
from tests.marks import exhaustive_but, slow_but
from tests.platforms import interpret_gpu_kernels, pretend_to_be_on

FORMATS = "int8", "int4", "fp8", "whole fp8", "mxfp4"
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FLOAT32 = np.dtype(np.float32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def weight_of(format, *shape):
    """A random weight, and the floats that it stands for."""
    random, (*rows, inputs) = np.random.default_rng(0), shape
    if format == "plain":
        return normal(*shape), normal(*shape)
    groups = 1 if format in ("int8", "whole fp8") else inputs // 32
    scales = factors = random.uniform(0.1, 0.3, (*rows, groups)).astype(np.float32)
    if format == "int8":
        codes, scales = random.integers(-127, 128, shape, np.int8), scales / 16
        values, factors = codes, scales
    elif "fp8" in format:
        values = codes = (3 * normal(*shape)).astype(jnp.float8_e4m3fn)
    else:
        codes = random.integers(0, 256, (*rows, inputs // 2), np.uint8)
        halves = np.stack([codes % 16, codes // 16], axis=-1).reshape(shape).astype(int)
        values = halves - 8 if format == "int4" else FP4[halves]
    if format == "mxfp4":
        scales = random.integers(122, 127, scales.shape, np.uint8)
        factors = 2.0 ** (scales.astype(int) - 127)
    weight = Quantized(codes, scales, format.split()[-1], FLOAT32)
    return weight, np.float32(values.astype(np.float32) * factors.repeat(inputs // groups, -1))


def assert_close(actual, desired, tolerance=1e-5):
    np.testing.assert_allclose(actual, desired, atol=tolerance * np.nanmax(np.abs(desired)))


@pytest.fixture
def on(monkeypatch):
    """Takes a device's path here. Pallas's interpreter must see no index out of bounds."""
    strays = []

    def take_path(device):
        nonlocal strays
        strays = interpret_gpu_kernels(monkeypatch) if device == "h100" else []
        platform = {"gpu": "cuda", "h100": "cuda"}.get(device, device)

        def choose(*arguments, default, **branches):
            return branches.get(platform, default)(*arguments)

        pretend_to_be_on(device, monkeypatch)
        monkeypatch.setattr(jax.lax, "platform_dependent", choose)
        # Its `jit` would keep the path that an earlier test took.
        monkeypatch.setattr(ragged, "_contract", ragged._contract.__wrapped__)

    yield take_path
    jax.effects_barrier()
    assert not strays


@pytest.mark.parametrize("format", FORMATS)
def test_codes_stand_for_the_floats_of_their_format(format):
    weight, floats = weight_of(format, 2, 5, 64)
    np.testing.assert_allclose(dequantize_on_host(weight), floats, rtol=1e-6)


@pytest.mark.parametrize("format", slow_but(["int8", "int4"], FORMATS))
@pytest.mark.parametrize(
    ("device", "rows"), [("cpu", 1), ("cpu", 40), ("gpu", 2), ("gpu", 9), ("h100", 3), ("tpu", 3)]
)
def test_a_dense_product(format, device, rows, on, monkeypatch):
    on(device)
    for limit in "CPU_WIDENED_NUMBERS", "GPU_WIDENED_NUMBERS":
        monkeypatch.setattr(quantized, limit, 30_000)
    (weight, floats), x = weight_of(format, 70, 2080), normal(rows, 2080)
    x[1:2, 5] = np.nan
    y, backward = jax.vjp(jax.jit(lambda x: project(x, weight)), x)
    assert_close(y, x @ floats.T, 1e-4)
    assert_close(backward(normal(rows, 70))[0], normal(rows, 70) @ floats)


def test_a_cpus_integers_keep_small_inputs_beside_a_huge_one_and_hide_nothing():
    (weight, floats), x = weight_of("int8", 8, 256), normal(4, 256)
    weight.codes[:, 0] = floats[:, 0] = 0
    x[0, 0], x[1], x[2, 9], x[3] = 1000, 0, np.inf, x[3] * 1e30
    y = np.asarray(jax.jit(project)(x, weight))
    assert_close(y[0], x[0] @ floats.T, 0.02)
    assert_close(y[3], x[3] @ floats.T, 1e-4)
    assert not y[1].any() and not np.isfinite(y[2]).any()


@pytest.mark.parametrize("format", exhaustive_but(["plain", "mxfp4"], ["plain", *FORMATS]))
@pytest.mark.parametrize("device", ["cpu", "gpu", "h100", "tpu"])
@pytest.mark.parametrize(("sizes", "rows"), [([1, 0, 2, 0, 0], 4), ([35, 0, 1, 16, 0], 60)])
def test_a_product_with_experts(format, device, sizes, rows, on):
    on(device)
    assert_experts_multiply(weight_of(format, 5, 70, 96), sizes, rows)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["plain", "int8", "mxfp4"])
@pytest.mark.parametrize("device", ["gpu", "h100", "tpu"])
@pytest.mark.parametrize("split", [ragged.OUTPUTS, ragged.INPUTS])
def test_an_accelerators_mesh_multiplies_each_share_by_itself(format, device, split, on):
    on(device)
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))
    weight, floats = weight_of(format, 5, 70, 128)
    places = jax.tree.map(
        lambda x: NamedSharding(mesh, ragged.split_spec(x, split, "model")), weight
    )
    assert_experts_multiply((jax.device_put(weight, places), floats), [20, 0, 1, 3, 0], 30, split)


def assert_experts_multiply(weights, sizes, rows, split=ragged.OUTPUTS):
    (stack, floats), layout = weights, ragged.Layout(max(sizes), split)
    own = np.zeros((rows, *floats.shape[1:]), np.float32)  # The last rows have no expert.
    own[: sum(sizes)] = floats.repeat(sizes, axis=0)
    x, cotangent = normal(rows, floats.shape[2]), normal(rows, floats.shape[1])
    x[1] = np.nan

    @jax.jit
    def both_ways(x, stack, sizes):
        y, backward = jax.vjp(lambda x: ragged.multiply(layout, x, stack, sizes), x)
        return y, backward(jnp.asarray(cotangent))[0]

    y, slope = both_ways(x, stack, np.int32(sizes))
    assert_close(y, np.einsum("ri,roi->ro", x, own))
    assert_close(slope, np.einsum("ro,roi->ri", cotangent, own))


@pytest.mark.parametrize(("rows", "experts"), [(8192, 128), (4096, 32), (8192, 256), (2**16, 8)])
def test_an_accelerator_pads_a_prefills_rows_by_half_at_most(rows, experts):
    size = accelerator_tile_rows(rows, experts)
    cut = functools.partial(cut_tiles, num_rows=rows, tile_rows=size)
    assert len(jax.eval_shape(cut, np.zeros(experts, np.int32)).start) * size <= 1.5 * rows


@pytest.mark.parametrize(("format", "error"), [("int8", 0.011), ("int4", 0.1)])
def test_rounding_is_close_whatever_a_rows_size_and_hides_no_nan(format, error, monkeypatch):
    monkeypatch.setattr("jaxkv.products.quantizing._NUMBERS_AT_ONCE", 3 * 1024)
    matrix = normal(11, 1024) * np.float32(10.0 ** np.arange(-5, 6))[:, None]
    matrix[2], matrix[4, 7] = 0, np.nan
    weight = quantize_on_host(matrix, format, FLOAT32)
    np.testing.assert_array_equal(weight.codes, quantize(matrix, format, FLOAT32).codes)
    misses = np.linalg.norm(dequantize_on_host(weight) - matrix, axis=1)
    assert (misses <= error * np.linalg.norm(matrix, axis=1)).tolist() == [
        row != 4 for row in range(11)
    ]
    assert np.isnan(misses[4])
