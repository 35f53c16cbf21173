"""What the cache knows a model by."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.tree_util import Partial

import jaxkv
from jaxkv.identity import checksum
from jaxkv.identity.flat import FlatModel
from jaxkv.identity.hashing import identify
from jaxkv.models import Decoder, DecoderConfig
from jaxkv.models.sharding import weight_shardings
from jaxkv.nnx import Rope
from tests.generation import toy
from tests.platforms import placement_on, pretend_to_be_on

LAYERS = [toy.STATE, toy.FULL]
CONFIG = jaxkv.CacheConfig(LAYERS, 16, 2, 32, block_size=4)
PARAMS = jax.tree.map(jnp.array, toy.weights(0, 2))
ARCHITECTURE = DecoderConfig(
    vocab_size=8, hidden_size=8, mlp_size=8, num_heads=2, layers=[jaxkv.FullAttention(2, 4)]
)


def identity(model, cache=None):
    return tuple(identify(FlatModel.of(model), cache or jaxkv.init(CONFIG)).tolist())


def summed(*arrays):
    return tuple(checksum.checksum_on_host(list(map(jnp.asarray, arrays))).tolist())


def decoder(**changes):
    return Decoder(dataclasses.replace(ARCHITECTURE, **changes), rngs=nnx.Rngs(0))


def cache_of(model, **options):
    return jaxkv.init(model.cache_config(8, 2, 16), **options)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "int4", "bool"])
def test_any_one_changed_number_changes_the_checksum(dtype):
    ones = np.ones((3, 5), jnp.dtype(dtype))
    variants = [ones.copy() for _ in range(ones.size)]
    for place, variant in enumerate(variants):
        variant.flat[place] = 0
    assert len({summed(array) for array in (ones, *variants)}) == ones.size + 1


def test_changes_that_a_linear_sum_would_miss():
    a, b = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    variants = (a, b), (b, a), (-a, -b), (-a, b), (a[::-1], b), (a.T, b)
    assert len({summed(*arrays) for arrays in variants}) == len(variants)
    assert summed(np.float32([0.0])) != summed(np.float32([-0.0]))


def test_every_way_of_summing_gives_the_same(monkeypatch):
    monkeypatch.setattr(checksum, "SMALLEST_PANEL", 16)
    monkeypatch.setattr(checksum, "NUMPY_RUN", 24)
    monkeypatch.setattr(checksum, "STREAMS", 3)
    rng = np.random.default_rng(0)
    shapes = (37, 6), (4, 3, 5), (4, 3, 5), (7,), (), (0, 3)
    arrays = [jnp.asarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
    arrays += [arrays[0].astype(jnp.bfloat16), arrays[0].astype(jnp.complex64), jax.random.key(0)]
    for name in "cpu", "h100":
        lanes = checksum.checksum_in_program(arrays, placement_on(name))
        assert tuple(lanes.tolist()) == summed(*arrays)


def test_replicas_sum_their_weights_inside_a_shard_map(monkeypatch):
    monkeypatch.setattr(checksum, "SMALLEST_PANEL", 4)
    own, shared = jnp.arange(60.0).reshape(2, 5, 6), jnp.ones((9, 2))
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "data")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data"))
    def lanes(own, shared):
        return checksum.checksum_in_program([own[0], shared], placement_on("cpu"))[None]

    assert list(map(tuple, jax.jit(lanes)(own, shared).tolist())) == [
        summed(w, shared) for w in own
    ]


def test_an_array_is_read_once_and_is_not_kept_alive(monkeypatch):
    before, array = len(checksum._known), jnp.arange(5.0)
    first = summed(array)
    monkeypatch.setattr(checksum, "_checksum_eagerly", None)
    assert summed(array) == first
    del array
    assert len(checksum._known) <= before


def test_a_decoders_identity_is_that_of_earlier_releases():
    model = jax.tree.map(lambda w: jnp.arange(w.size, dtype=w.dtype).reshape(w.shape), decoder())
    assert identity(model, cache_of(model)) == (1743434669, 187628953, 1728319513, 722048552)


def test_a_decoders_settings_count_however_they_were_changed():
    models = [decoder(), decoder(rope=Rope(theta=5e5)), decoder(), decoder()]
    models[2].blocks[0].attention.rope = Rope(theta=2e4)
    models[3].blocks[0].attention.rope = Rope(theta=3e4)
    cache = cache_of(models[0])
    assert len({identity(model, cache) for model in models}) == 4
    assert identity(decoder(max_positions=99), cache) == identity(models[0], cache)


def scaled(factor, table=1.0):
    """A new function for each call, as a program that was edited or restarted would have."""

    def apply(params, cache, step):
        return toy.paged(params | {"embed": params["embed"] * factor * table}, cache, step)

    return Partial(apply, PARAMS)


def test_a_model_of_ones_own_is_known_by_what_it_computes():
    table = np.ones((toy.VOCAB, toy.DIM), np.float32)
    other = table.copy()
    other[3, 3] = np.nextafter(np.float32(1), np.float32(2))
    models = scaled(1.5), scaled(1.5000001), scaled(1.5, table), scaled(1.5, other)
    assert len(set(map(identity, models))) == 4
    assert identity(scaled(1.5, table.copy())) == identity(models[2])


def test_what_a_function_closes_over_counts_under_jit_too():
    @jax.jit
    def traced(params):
        return identify(FlatModel.of(lambda *both: toy.paged(params, *both)), jaxkv.init(CONFIG))

    assert traced(PARAMS).tolist() != traced(PARAMS | {"head": -PARAMS["head"]}).tolist()


def test_what_only_a_prefill_computes_counts():
    def scaled_prefill(factor):
        def apply(params, cache, step):
            cache, logits = toy.paged(params, cache, step)
            return cache, logits * factor if step.tokens.size > 1 else logits

        return Partial(apply, PARAMS)

    assert identity(scaled_prefill(2.0)) != identity(scaled_prefill(3.0))


@dataclasses.dataclass
class Options:
    scale: float = 1.0


class Module(nnx.Module):
    def __init__(self):
        self.gain, self.options = nnx.Param(jnp.ones(1)), Options()

    def __call__(self, cache, step, shift=0.0):
        cache, logits = toy.paged(PARAMS, cache, step)
        return cache, logits * self.gain[0] * self.options.scale + shift


@pytest.mark.parametrize("wrap", [Partial, lambda module: Partial(module.__call__, shift=1.0)])
def test_a_module_inside_a_partial_shows_its_weights(wrap):
    model = wrap(module := Module())
    before, skeleton = identity(model), FlatModel.of(model).skeleton
    module.gain[...] = jnp.zeros(1)
    assert identity(model) != before and FlatModel.of(model).skeleton is skeleton


def test_a_config_that_is_edited_in_place_gets_new_programs():
    module = Module()
    before, skeleton = identity(module), FlatModel.of(module).skeleton
    module.options.scale = 2.0
    assert identity(module) != before and FlatModel.of(module).skeleton is not skeleton


def test_an_array_that_is_closed_over_and_replaced_gets_new_programs_but_a_log_does_not():
    extra, log = {"head": PARAMS["head"]}, []

    def apply(params, cache, step):
        log.append((step.tokens.shape, step.tokens))
        return toy.paged(params | extra, cache, step)

    model = Partial(apply, PARAMS)
    skeleton, before = FlatModel.of(model).skeleton, identity(model)
    assert log and FlatModel.of(model).skeleton is skeleton
    extra["head"] = -extra["head"]
    assert identity(model) != before and FlatModel.of(model).skeleton is not skeleton


def test_a_model_that_needs_its_caches_own_sizes_is_known_too():
    def apply(bias, cache, step):
        cache, logits = toy.paged(PARAMS, cache, step)
        return cache, logits + (jaxkv.read(cache, step.seqs, 1)[0][0, :, 0, 0] * bias).sum()

    assert identity(Partial(apply, jnp.ones(32))) != identity(Partial(apply, jnp.zeros(32)))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: Partial(Decoder.__call__, m)])
def test_neither_jit_nor_sizes_nor_devices_count(wrap, axis_type, monkeypatch):
    model, mesh = (
        decoder(),
        jax.make_mesh((2,), ("model",), (axis_type,), devices=jax.devices("cpu")),
    )
    expected = identity(wrap(model), cache_of(model))
    traced = jax.jit(lambda model, cache: identify(FlatModel.of(model), cache))
    split = jax.device_put(model, weight_shardings(model, mesh))
    assert any(w.sharding != NamedSharding(mesh, jax.P()) for w in jax.tree.leaves(split))
    with jax.set_mesh(mesh):
        assert identity(wrap(split), cache_of(model, mesh=mesh)) == expected
        assert tuple(traced(wrap(split), cache_of(model, mesh=mesh)).tolist()) == expected
    pretend_to_be_on("gpu", monkeypatch)
    larger = jaxkv.init(model.cache_config(32, 4, 64))
    with jax.default_matmul_precision("highest"):
        assert tuple(traced(wrap(model), larger).tolist()) == expected


class Plain:
    """It is no pytree, so its array cannot be passed to a program."""

    scale = np.ones(1, np.float32)

    def apply(self, x):
        return self.scale * x


class Settings(eqx.Module):
    value: object

    def __call__(self, cache, step):
        return toy.paged(PARAMS, cache, step)


@pytest.mark.parametrize(
    ("value", "keeps_programs"),
    [
        *((f, True) for f in (jax.nn.relu, jax.nn.gelu, jnp.tanh, jnp.add, lambda x: x)),
        *((setting, True) for setting in ("silu", 3, 0.5, True, jnp.float32, Rope())),
        *((hiding, False) for hiding in (Plain(), Plain().apply, {1})),
    ],
)
def test_settings_are_static_and_objects_that_can_change_are_traced_anew(value, keeps_programs):
    one, other = FlatModel.of(Settings(value)), FlatModel.of(Settings(value))
    assert one.weights == [] and (one.skeleton is other.skeleton) == keeps_programs


def test_a_number_that_is_bound_to_a_function_is_traced():
    one, other = (FlatModel.of(Partial(toy.paged, number)) for number in (0.5, 0.7))
    assert one.skeleton is other.skeleton and len(one.weights) == 1
