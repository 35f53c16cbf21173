"""Each model uses only the prefixes that it made, in a shared cache and in a saved one."""

import equinox as eqx
import flax.serialization
import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import scheduler
from tests.generation import toy
from tests.marks import slow
from tests.saving.scene import as_version_2

LAYERS = [toy.STATE, toy.WINDOW, toy.FULL]
CONFIG = jaxkv.CacheConfig(LAYERS, 64, 2, 32, block_size=4, num_checkpoints=12)
POLICY, REFERENCE = toy.weights(0, 3), toy.weights(1, 3)
PROMPT = [n * n % toy.VOCAB for n in range(13)]


def assert_from(params, tokens, logprobs, prompt=PROMPT):
    tokens = np.ravel(tokens).tolist()
    table = toy.logprobs(params, LAYERS, [*prompt, *tokens])[len(prompt) - 1 : -1]
    np.testing.assert_allclose(np.ravel(logprobs), table[range(len(tokens)), tokens], atol=1e-4)


def generate(model, cache, **options):
    return jaxkv.generate(model, cache, [PROMPT], [len(PROMPT)], 3, **options)


def hit_of(params, cache, run=generate, **options):
    """Also checks that the sample is that of these weights."""
    cache, out = run(toy.model(params), cache, **options)
    assert_from(params, out.tokens, out.logprobs)
    return cache, int(out.cached[0])


def lookup(cache):
    return int(jaxkv.lookup(cache, [PROMPT], [len(PROMPT)])[0])


def prefill_by_hand(params, cache):
    cache, admitted = jaxkv.admit(cache, [0], [PROMPT], [len(PROMPT)])
    assert admitted.cached[0] == 0
    cache, step = jaxkv.allocate(cache, [0], [PROMPT], [12])
    return jaxkv.release(jaxkv.commit(jax.jit(toy.paged)(params, cache, step)[0], step), [0])


@pytest.mark.slow
@pytest.mark.parametrize("runs", [[generate] * 2, ([generate, jax.jit(generate)])])
def test_a_policy_and_its_reference_share_a_cache(runs):
    cache, hits = jaxkv.init(CONFIG), []
    for run in runs:
        for params in POLICY, REFERENCE:
            cache, hit = hit_of(params, cache, run)
            hits.append(hit)
    assert hits == [0, 0, 12, 12]


@pytest.mark.slow
def test_a_score_does_not_use_the_prefixes_of_other_weights():
    cache = hit_of(POLICY, jaxkv.init(CONFIG))[0]
    _, scores = jaxkv.score(toy.model(REFERENCE), cache, [[*PROMPT, 1, 2]], [15], 13)
    assert_from(REFERENCE, [1, 2], scores.logprobs[0, 13:])


def test_a_numpy_array_that_changes_in_place_is_another_model():
    params = jax.tree.map(np.copy, POLICY)
    cache = hit_of(params, jaxkv.init(CONFIG))[0]
    params["embed"][PROMPT[0], 0] += 1
    assert hit_of(params, cache)[1] == 0


def test_lookup_follows_the_latest_model_unless_the_check_is_skipped():
    cache = hit_of(POLICY, jaxkv.init(CONFIG))[0]
    assert lookup(cache) == hit_of(POLICY, cache, same_weights=True)[1] == 12
    assert generate(toy.model(REFERENCE), cache, same_weights=True)[1].cached[0] == 12
    assert lookup(jaxkv.generate(toy.model(REFERENCE), cache, [[1]], [1], 1)[0]) == 0
    with pytest.raises(TypeError, match="same_weights must be a Python bool"):
        generate(toy.model(POLICY), cache, same_weights="yes")


def test_what_a_loop_of_ones_own_computed_is_given_to_no_model_unasked():
    for cache in jaxkv.init(CONFIG), jaxkv.invalidate(hit_of(REFERENCE, jaxkv.init(CONFIG))[0]):
        cache = prefill_by_hand(POLICY, cache)
        assert hit_of(REFERENCE, cache)[1] == 0
        assert hit_of(POLICY, cache, same_weights=True)[1] == 12


def test_a_file_keeps_the_prefixes_of_each_model(tmp_path):
    cache = hit_of(REFERENCE, hit_of(POLICY, jaxkv.init(CONFIG))[0])[0]
    jaxkv.save(tmp_path / "cache", cache)
    cache = jaxkv.restore(tmp_path / "cache")
    assert lookup(cache) == 12
    hits = [hit_of(params, cache)[1] for params in (POLICY, REFERENCE, toy.weights(2, 3))]
    assert hits == [12, 12, 0]


def test_the_first_model_adopts_a_file_that_names_none_and_keeps_it(tmp_path):
    path = tmp_path / "cache"
    jaxkv.save(path, prefill_by_hand(POLICY, jaxkv.init(CONFIG)))
    as_version_2(path)
    jaxkv.save(path, jaxkv.restore(path))
    hits = []
    for params in POLICY, REFERENCE, POLICY, REFERENCE:
        cache, hit = hit_of(params, jaxkv.restore(path))
        jaxkv.save(path, cache)
        hits.append(hit)
    assert hits == [12, 0, 12, 12]


@pytest.mark.slow
def test_a_running_sample_starts_again_only_if_its_own_model_changes():
    queue, id = scheduler.submit(scheduler.init(CONFIG, 2, max_seqs=1), [PROMPT], [13], 6)
    cache, queue = scheduler.advance(toy.model(POLICY), jaxkv.init(CONFIG), queue, 3)
    cache, queue = scheduler.remove(hit_of(REFERENCE, cache)[0], queue, [-1])
    cache, queue = scheduler.advance(toy.model(POLICY), cache, queue, 1)
    out = jax.device_get(scheduler.read(queue, id[0], width=6))
    assert (out.lengths, out.computed) == (3, 15)

    cache, queue = scheduler.advance(toy.model(REFERENCE), cache, queue)
    out = jax.device_get(scheduler.read(queue, id[0], width=6))
    assert_from(POLICY, out.tokens[:3], out.logprobs[:3])
    assert_from(REFERENCE, out.tokens[3:], out.logprobs[3:], [*PROMPT, *out.tokens[:3]])


class Gated(eqx.Module):
    params: dict
    activation: object
    repeats: int

    def __call__(self, cache, step):
        embed = self.params["embed"]
        for _ in range(self.repeats):
            embed = self.activation(embed)
        return toy.paged(self.params | {"embed": embed}, cache, step)


@pytest.mark.parametrize("run", [generate, slow(eqx.filter_jit(generate))])
def test_an_equinox_model_runs_and_its_settings_tell_it_from_another(run):
    cache = hit_of(POLICY, jaxkv.init(CONFIG))[0]
    for hit in 0, 12:
        cache, out = run(Gated(POLICY, jax.numpy.tanh, 2), cache)
        assert_from(POLICY | {"embed": np.tanh(np.tanh(POLICY["embed"]))}, out.tokens, out.logprobs)
        assert out.cached[0] == hit


def test_a_generation_is_a_plain_pytree_of_all_its_fields():
    out = generate(toy.model(POLICY), jaxkv.init(CONFIG), top_logprobs=2)[1]
    blank = jax.tree.map(np.zeros_like, out)
    again = flax.serialization.from_bytes(blank, flax.serialization.to_bytes(out))
    for copy in again, jaxkv.Generation(**out._asdict()), out._replace(cached=None):
        np.testing.assert_array_equal(copy.top_tokens[..., 0], out.tokens)
