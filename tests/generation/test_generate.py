"""Workloads through the loop of `generate`, compiled once for each kind of model.

A pool is made smaller, without a new compilation, by a bystander sequence that holds part of it.
"""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import struct

import jaxkv
from jaxkv import Finish
from jaxkv.blocks.pool import Pool
from jaxkv.identity.hashing import bind
from jaxkv.sampling.settings import USUAL_STAGES
from jaxkv.scheduler import loop
from jaxkv.scheduler.reading import read_entries
from jaxkv.scheduler.requests import checked_prompts, checked_requests
from jaxkv.scheduler.results import as_generation
from jaxkv.scheduler.whole import fill_queue
from tests.generation import toy
from tests.marks import slow, slow_but

R, T, NEW, SIZE, BUDGET, LONGEST, SLOTS = 8, 48, 12, 4, 16, 56, 4
MOST_STEPS = 1500
KINDS = {
    "full": [toy.FULL],
    "mixed": [toy.FULL, toy.WINDOW],
    "hybrid": [toy.STATE, toy.LATENT, toy.STATE, toy.WINDOW],
    "chunked": [toy.CHUNKED],
    "recurrent": [toy.STATE],
}


@jax.jit
def run_bounded(model, cache, prompts, samples):
    """The loop of `generate`, which here also counts its steps and cannot hang."""
    queue, entries = fill_queue(cache, prompts, samples, NEW, "prefix", BUDGET)
    cache, queue = loop.run(model, cache, queue, MOST_STEPS, forks=len(entries) > R)
    out = read_entries(queue, entries, entries >= 0, 0 * entries, NEW)
    out = jax.tree.map(lambda x: x.reshape(R, -1, *x.shape[1:]), out)
    return cache, as_generation(out, queue.steps, None), queue.steps


def padded(prompts):
    return np.array([list(p) + [0] * (T - len(p)) for p in prompts])


def whole_pools_of(cache):
    """The audit would miss the checkpoints that `Engine.cache` leaves out of a smaller pool."""
    state = cache.block_state
    pool = state.checkpoints and state.checkpoints.pool
    is_whole = not pool or pool.idle == pool.size
    assert not pool or not pool.refcount.any()
    return cache if is_whole else cache.replace(block_state=state.replace(checkpoints=None))


class Engine:
    def __init__(self, layers, n):
        self.layers, self.n, self.params = layers, n, toy.weights(0, len(layers))
        self.config = jaxkv.CacheConfig(
            layers, 120, SLOTS + 120, LONGEST, SIZE, num_checkpoints=2 * SLOTS
        )
        self.groups = self.config.blocks_needed(1)

    def cache(self, blocks=120, slots=SLOTS, usable_checkpoints=None):
        """A cache with `blocks` and `slots` left by its bystanders, and two checkpoints a slot."""
        seqs = np.arange(self.config.max_seqs)
        seqs = np.where(seqs < slots, -1, seqs)
        tokens, ones = np.zeros((len(seqs), 1), np.int32), np.ones_like(seqs)
        cache, _ = jaxkv.admit(jaxkv.init(self.config), seqs, tokens, ones)
        if checkpoints := cache.block_state.checkpoints:
            pool = Pool.all_blank(checkpoints.pool.size, "cpu", usable_checkpoints or 2 * slots)
            state = cache.block_state.replace(checkpoints=checkpoints.replace(pool=pool))
            cache = cache.replace(block_state=state)
        hold = (120 - blocks) // self.groups
        return jaxkv.allocate(cache, seqs, tokens, (np.arange(len(seqs))[::-1] < hold) * 1)[0]

    def run(self, cache, prompts, limits=None, lengths=None, **options):
        prompts = prompts + [[]] * (R - len(prompts))
        prompts, lengths = checked_prompts("", padded(prompts), lengths or [*map(len, prompts)])
        limits = np.int32(np.clip([NEW] * R if limits is None else limits, 0, NEW))
        requests = checked_requests(
            lengths, limits, key=jax.random.key(0), reserves=True, **options
        )
        settings = requests.settings.extend(USUAL_STAGES | requests.settings.stages)
        samples = requests.replace(settings=settings).to_samples(self.n, T)
        before = jaxkv.seq_lengths(cache), jaxkv.stats(cache).used_blocks
        cache, out, self.steps = run_bounded(toy.model(self.params), cache, prompts, samples)
        assert (out.finish != Finish.RUNNING).all()
        jaxkv.check(whole_pools_of(cache))
        after = jaxkv.seq_lengths(cache), jaxkv.stats(cache).used_blocks
        chex.assert_trees_all_equal(before, after)
        return cache, jax.device_get(out)

    def assert_from_the_model(self, prompts, out, greedy=True):
        for request, nth in np.ndindex(len(prompts), self.n):
            length, prompt = out.lengths[request, nth], list(prompts[request])
            new = out.tokens[request, nth, :length].tolist()
            assert (out.tokens[request, nth, length:] == -1).all()
            if new:
                table = toy.logprobs(self.params, self.layers, prompt + new)[len(prompt) - 1 : -1]
                chosen = table[np.arange(length), new]
                np.testing.assert_allclose(out.logprobs[request, nth, :length], chosen, atol=1e-4)
                assert not greedy or new == table.argmax(1).tolist()


@functools.cache
def engine(kind, n=3):
    return Engine(KINDS[kind], n)


every_kind = pytest.mark.parametrize("kind", slow_but(["full", "hybrid"], KINDS))
recurrent = pytest.mark.parametrize("kind", slow_but(["hybrid"], ["hybrid", "recurrent"]))
either = pytest.mark.parametrize("kind", ["full", slow("mixed")])


def random_prompts(rng):
    stems = rng.integers(toy.VOCAB, size=(2, T))
    return [
        [*stems[rng.integers(2), : rng.integers(30)], *rng.integers(toy.VOCAB, size=tail)]
        for tail in rng.integers(1, 15, R)
    ]


@every_kind
@pytest.mark.parametrize("seed", slow_but(range(6), range(12)))
def test_outputs_do_not_depend_on_the_pool_the_slots_or_the_neighbours(kind, seed):
    e, rng = engine(kind), np.random.default_rng(seed)
    prompts, limits = random_prompts(rng), rng.integers(1, NEW + 1, R)
    temperature = rng.choice([0.0, 1.0], R)
    options = {"sampling": jaxkv.Sampling(temperature), "stop_tokens": [rng.integers(toy.VOCAB)]}
    _, roomy = e.run(e.cache(), prompts, limits, **options)
    e.assert_from_the_model(prompts, roomy, greedy=False)
    assert (roomy.finish != Finish.REJECTED).all()

    peaks = [
        e.config.peak_blocks(len(p) + int(n) - 1) for p, n in zip(prompts, limits, strict=True)
    ]
    least = max(peaks) + -max(peaks) % e.groups
    for blocks, slots in (least, SLOTS), (least + 4, SLOTS), (least, 1), (2 * least, 2):
        cache = e.cache(blocks, slots)
        for _ in ("cold", "warm"):
            cache, out = e.run(cache, prompts, limits, **options)
            for field in "tokens", "lengths", "finish":
                np.testing.assert_array_equal(getattr(out, field), getattr(roomy, field))
            np.testing.assert_allclose(out.logprobs, roomy.logprobs, atol=1e-4)

    _, alone = e.run(e.cache(), [[]] * 5 + prompts[5:6], limits, **options)
    np.testing.assert_array_equal(alone.tokens[5], roomy.tokens[5])


@every_kind
def test_greedy_tokens_stops_and_limits(kind):
    e, prompts = engine(kind), random_prompts(np.random.default_rng(99))
    _, free = e.run(e.cache(), prompts)
    e.assert_from_the_model(prompts, free)
    assert (free.lengths == NEW).all() and (free.finish == Finish.LENGTH).all()

    stop, limits = int(free.tokens[0, 0, 3]), np.array([NEW, 0, 1, 2, 3, 99, -4, 7])
    _, out = e.run(e.cache(), prompts, limits, stop_tokens=[stop])
    for request, limit in enumerate(limits.clip(0, NEW)):
        tokens = free.tokens[request, 0, :limit].tolist()
        length = tokens.index(stop) + 1 if stop in tokens else limit
        assert (out.lengths[request] == length).all()
        assert (out.finish[request] == (Finish.STOP if stop in tokens else Finish.LENGTH)).all()


def test_a_preempted_sample_resumes_through_the_prefix_cache():
    e, options = engine("full"), {"sampling": jaxkv.Sampling(temperature=100)}
    _, roomy = e.run(e.cache(), [[1]], **options)
    assert len(np.unique(roomy.tokens[0, :, :3], axis=0)) == 3  # No blocks are duplicates.
    # Three samples reach 8 tokens in 6 blocks. Only two can have a third, so the youngest leaves.
    cache, tight = e.run(e.cache(blocks=7), [[1]], **options)
    np.testing.assert_array_equal(tight.tokens, roomy.tokens)
    # The others took one of its blocks; it finds the other again.
    assert jaxkv.stats(cache).hit_tokens == SIZE
    assert tight.computed_tokens == roomy.computed_tokens + SIZE
    assert tight.cached[0] == 0


@either
def test_a_prefix_shared_within_a_call_is_computed_once(kind):
    e, rng = engine(kind), np.random.default_rng(0)
    stems = rng.integers(toy.VOCAB, size=(2, 40))
    prompts = [[*stems[request % 2], request, 1, 2] for request in range(R)]
    cache, out = e.run(e.cache(), prompts, np.ones(R, int))
    assert out.cached.tolist() == [0, 0] + [40] * 6
    assert out.computed_tokens == 2 * 40 + R * 2 + R * e.n
    assert e.run(cache, prompts, np.ones(R, int))[1].cached.tolist() == [40] * R


@every_kind
def test_salts_keep_requests_apart(kind):
    e, prompts = engine(kind), [[1] * 9] * 3
    salts = np.stack([jaxkv.make_salt(part) for part in "ababcdef"])
    assert e.run(e.cache(), prompts, salt=salts)[1].cached[:3].tolist() == [0, 0, 8]


@pytest.mark.parametrize("slots", [1, 2, SLOTS])
@pytest.mark.parametrize("length", [1, 3, 16, 23])
def test_samples_share_one_prefill_even_if_they_outnumber_the_slots(slots, length):
    e, prompt = engine("full"), np.random.default_rng(length).integers(toy.VOCAB, size=length)
    _, out = e.run(e.cache(slots=slots), [prompt], sampling=jaxkv.Sampling())
    assert out.computed_tokens == length - 1 + e.n * NEW
    assert len({tuple(sample) for sample in out.tokens[0]}) == e.n


@recurrent
@pytest.mark.parametrize("length", [4, 5, 16, 23, 41])
def test_with_a_state_a_repeated_prompt_hits_up_to_its_last_whole_block(kind, length):
    e, prompts = engine(kind), [np.random.default_rng(length).integers(toy.VOCAB, size=length)]
    cache, _ = e.run(e.cache(), prompts, sampling=jaxkv.Sampling())
    cache, out = e.run(cache, prompts)
    assert out.cached[0] == (length - 1) // SIZE * SIZE
    e.assert_from_the_model(prompts, out)
    assert e.run(jaxkv.invalidate(cache), prompts)[1].cached[0] == 0


@pytest.mark.slow
def test_with_a_state_a_turn_hits_all_that_the_last_computed_and_its_repeat_all_of_it():
    """Every slot has a conversation, and there are only the default two checkpoints for each."""
    e, prompts = engine("hybrid", n=1), [[slot, 1, 2][: slot % 3 + 1] for slot in range(SLOTS)]
    cache, computed = e.cache(), [0] * SLOTS
    for turn in range(4):
        cache, out = e.run(cache, prompts, [7 + turn] * R)
        assert out.cached[:SLOTS].tolist() == [n // SIZE * SIZE for n in computed]
        e.assert_from_the_model(prompts, out)
        repeated = jaxkv.lookup(cache, padded(prompts), [len(p) for p in prompts])
        assert repeated.tolist() == [(len(p) - 1) // SIZE * SIZE for p in prompts]
        replies = out.tokens[:SLOTS, 0, : 7 + turn]
        prompts = [[*prompt, *reply, 3, 4] for prompt, reply in zip(prompts, replies, strict=True)]
        computed = [len(prompt) - 3 for prompt in prompts]


@recurrent
@pytest.mark.parametrize(("calls", "slots"), [(1, SLOTS), (R, SLOTS), (1, 1), (1, 2)])
def test_with_a_state_a_shared_prefix_is_computed_at_most_twice(kind, calls, slots):
    """Samples wait for slots, and there are only the default two checkpoints for each slot."""
    e, stem = engine(kind), np.random.default_rng(0).integers(toy.VOCAB, size=38)
    cache, cached, computed = e.cache(slots=slots), [], 0
    for some in np.split(np.arange(R), calls):
        prompts = [[*stem, *[request] * 5] for request in some]
        cache, out = e.run(cache, prompts, sampling=jaxkv.Sampling())
        e.assert_from_the_model(prompts, out, greedy=False)
        cached, computed = cached + out.cached[: len(some)].tolist(), computed + out.computed_tokens
    assert cached[2:] == [36] * (R - 2)
    assert computed <= 2 * 36 + R * (4 + e.n * (2 + NEW))


@recurrent
@pytest.mark.parametrize("slots", [1, 2, SLOTS])
@pytest.mark.parametrize("length", [1, 16, 23])
def test_with_a_state_samples_share_one_prefill_but_for_a_latecomers_last_block(
    kind, slots, length
):
    e, prompt = engine(kind), np.random.default_rng(length).integers(toy.VOCAB, size=length)
    _, out = e.run(e.cache(slots=slots), [prompt], sampling=jaxkv.Sampling())
    latecomers = max(e.n - slots, 0)
    assert out.computed_tokens == length - 1 + e.n * NEW + latecomers * ((length - 1) % SIZE)
    e.assert_from_the_model([prompt], out, greedy=False)


@recurrent
def test_checkpoints_are_evicted_in_lru_order(kind):
    e = engine(kind)
    cache, prompts = e.cache(), [[token] * 6 for token in range(2 * SLOTS + 2)]
    for prompt in [*prompts[:-2], prompts[0], *prompts[-2:]]:
        cache, _ = e.run(cache, [prompt], np.ones(R, int))
    assert jaxkv.lookup(cache, prompts, [6] * len(prompts)).tolist() == [4, 0, 0] + [4] * 7


@pytest.mark.slow
def test_a_checkpoint_that_a_longer_reply_passes_is_not_evicted_early():
    e, prompt = engine("hybrid", n=1), [1, 2, 3]
    cache, out = e.run(e.cache(usable_checkpoints=3), [prompt], np.full(R, 3))
    cache, _ = e.run(e.run(cache, [prompt])[0], [[7] * 3], np.full(R, 3))
    assert jaxkv.lookup(cache, [[*prompt, *out.tokens[0, 0, :3]]], [6]) == 4


@pytest.mark.parametrize(
    ("kind", "checkpoints"), [("hybrid", 1), slow("recurrent", 1), slow("recurrent", 0)]
)
def test_too_few_checkpoints_cost_hits_and_nothing_else(kind, checkpoints):
    e, prompts = engine(kind), random_prompts(np.random.default_rng(0))
    if not checkpoints:
        e = Engine([toy.STATE], 1)
        e.config = dataclasses.replace(e.config, num_checkpoints=0)
    cache, out = e.run(e.cache(usable_checkpoints=checkpoints), prompts)
    assert (out.lengths == NEW).all() and jaxkv.stats(cache).refusals == 0
    e.assert_from_the_model(prompts, out)


@pytest.mark.slow
def test_layers_that_hold_no_block_between_steps():
    e, prompts = Engine([jaxkv.ChunkedAttention(1, toy.DIM, 1)], 1), [[1, 2, 3]]
    config = dataclasses.replace(e.config, num_blocks=1, max_seqs=1, block_size=1)
    _, out = jaxkv.generate(toy.model(e.params), jaxkv.init(config), prompts, [3], NEW)
    assert (out.lengths == NEW).all()
    e.assert_from_the_model(prompts, jax.device_get(out))


@pytest.mark.slow
def test_a_model_that_returns_another_cache_cannot_make_it_hang():
    config = jaxkv.CacheConfig([toy.FULL], num_blocks=4, max_seqs=2, max_seq_len=8)

    def model(other, cache, step):
        return other, jnp.zeros((len(step.seqs), 1, toy.VOCAB))

    model = jax.tree_util.Partial(model, jaxkv.init(config))
    _, out = jaxkv.generate(model, jaxkv.init(config), [[1]] * 3, [1] * 3, 2)
    assert (out.finish == Finish.REJECTED).all() and not out.lengths.any()


def test_a_finished_row_is_refilled_at_once():
    e, limits = engine("full"), np.array([NEW, 1, 1, 1, 1, 0, 0, 0])
    e.run(e.cache(), [[token] for token in range(5)], limits)
    assert e.steps == NEW  # The twelve short requests pass through the one row that is left.


def test_hopeless_requests_end_at_once_and_the_rest_finish():
    e, prompts = engine("full"), [[1] * 30, [], [2, 3], [4] * 5, [5] * 5, [6] * 9]
    _, out = e.run(e.cache(blocks=5), prompts, lengths=[30, 0, 2, T + 1, -3, 9, 0, 0])
    assert (out.finish[:, 0] == Finish.REJECTED).tolist() == [1, 1, 0, 1, 1, 0, 1, 1]
    assert out.lengths[:, 0].tolist() == [0, 0, NEW, 0, 0, NEW, 0, 0]
    assert (e.run(e.cache(blocks=4), prompts[-1:])[1].finish == Finish.REJECTED).all()
    assert (e.run(e.cache(slots=0), prompts)[1].finish == Finish.REJECTED).all()


def test_prompt_and_output_stop_at_max_seq_len():
    e = engine("full")
    _, out = e.run(e.cache(), [[1] * T])
    assert (out.lengths[0] == LONGEST - T).all() and (out.finish[0] == Finish.LENGTH).all()


@pytest.mark.slow
def test_rollouts_between_weight_updates_compile_once_on_a_pool_shorter_than_the_prompt():
    layers, prompts = [toy.WINDOW], np.random.default_rng(0).integers(toy.VOCAB, size=(2, 40))
    config = jaxkv.CacheConfig(layers, num_blocks=3, max_seqs=2, max_seq_len=64, block_size=SIZE)

    @chex.assert_max_traces(1)
    def iteration(state, key):
        params, cache = state
        sampling = jaxkv.Sampling(temperature=jax.random.uniform(key, minval=0.5), top_p=0.9)
        cache, out = jaxkv.generate(
            toy.model(params), cache, prompts, [40, 33], 6, sampling=sampling, key=key
        )
        updated = jax.tree.map(lambda weight: 0.9 * weight, params)
        return (updated, jaxkv.invalidate(cache)), (params, out)

    start = jax.tree.map(jnp.asarray, toy.weights(1, 1)), jaxkv.init(config)
    (_, cache), history = jax.lax.scan(iteration, start, jax.random.split(jax.random.key(0), 3))
    jaxkv.check(cache)
    for index in range(3):
        e = Engine(layers, 1)
        e.params, out = jax.tree.map(lambda x, index=index: np.asarray(x)[index], history)
        assert (out.lengths == 6).all() and not out.cached.any()
        e.assert_from_the_model([prompts[0], prompts[1, :33]], out, greedy=False)


def test_a_traced_temperature_without_a_key_is_rejected():
    @jax.jit
    def finish(sampling):
        queue = jaxkv.scheduler.init(engine("full").config, 2)
        queue, ids = jaxkv.scheduler.submit(queue, [[1], [1]], [1, 1], 4, sampling=sampling)
        return jaxkv.scheduler.read(queue, ids).finish

    assert finish(jaxkv.Sampling(np.float32([0, 1]))).tolist() == [Finish.RUNNING, Finish.REJECTED]


def test_a_model_that_is_no_pytree_never_runs_on_stale_weights():
    e = engine("full")
    cache, weights = jaxkv.init(e.config), {}

    def closure(cache, step):
        return toy.paged(weights, cache, step)

    def program(model):
        return jax.make_jaxpr(lambda cache: jaxkv.generate(model, cache, [[1]], [1], 1))(cache)

    for vocab in 12, 7:
        weights.update(e.params, head=e.params["head"][:, :vocab])
        assert f"f32[1,1,{vocab}]" in str(program(closure))

    class Model(struct.PyTreeNode):
        params: dict

        def apply(self, cache, step):
            return toy.paged(self.params, cache, step)

    assert len(jax.tree.leaves(bind(Model(e.params).apply, cache, True)[0])) == len(e.params)
    with pytest.warns(UserWarning, match="compiles anew"):
        bind(closure, cache, True)


def test_a_model_that_drops_the_cache_is_warned():
    e = engine("full")
    model = jax.tree_util.Partial(lambda p, c, step: (c, toy.paged(p, c, step)[1]), e.params)
    with pytest.warns(UserWarning, match="wrote no K or V"):
        jax.eval_shape(lambda c: jaxkv.generate(model, c, [[1]], [1], 1), jaxkv.init(e.config))


@pytest.mark.filterwarnings("ignore:the model is not a pytree")
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prompts": [1, 2]}, ValueError, r"prompts must have shape \[R, T\], got \[2\]"),
        ({"lengths": [1, 2]}, ValueError, r"lengths must have shape \[1\], got \[2\]"),
        ({"n": 0}, ValueError, "n must be at least 1, got 0"),
        ({"order": "random"}, ValueError, "order must be one of .* got 'random'"),
        ({"sampling": 0.7}, TypeError, "must be a jaxkv.Sampling, got float"),
        ({"sampling": jaxkv.Sampling()}, ValueError, "needs a key"),
        ({"sampling": jaxkv.Sampling(-1.0)}, ValueError, "temperature must be .* got -1"),
        ({"sampling": jaxkv.Sampling(top_p=2)}, ValueError, "top_p must be between 0 and 1"),
        ({"sampling": jaxkv.Sampling(top_k=0.5)}, TypeError, "top_k must be an integer"),
        ({"sampling": jaxkv.Sampling(repetition_penalty=0)}, ValueError, "must be .* above 0"),
        ({"sampling": jaxkv.Sampling(min_tokens=1.5)}, TypeError, "min_tokens must be an integer"),
        ({"logprobs": True}, ValueError, "logprobs must be one of .* got True"),
        ({"top_logprobs": 13}, ValueError, "at most the vocabulary's 12, got 13"),
        ({"processor": 3}, TypeError, "apply must be callable, got 3"),
        ({"processor": lambda logits, _: logits > 0}, TypeError, r"return logits, .* got bool"),
        ({"key": 7}, TypeError, "key must be one PRNG key"),
        ({"model": lambda cache, step: step.tokens}, TypeError, r"must return \(cache, logits\)"),
        ({"model": lambda cache, step: (cache, step.tokens)}, ValueError, r"\[1, 1, vocab\]"),
    ],
)
def test_mistakes_are_named(arguments, error, message):
    e = engine("full")
    usual = {"model": toy.model(e.params), "prompts": [[1, 2]], "lengths": [2]}
    with pytest.raises(error, match=message):
        jaxkv.generate(cache=jaxkv.init(e.config), **usual | arguments)
