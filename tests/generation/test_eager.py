"""`generate` and `score` called eagerly, where the host feeds programs of fixed shapes."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Finish, Sampling
from jaxkv.engine import programs
from jaxkv.engine.compiler import Compiler
from jaxkv.scheduler import shapes
from tests.compiling import compiles_nothing
from tests.generation import toy
from tests.marks import slow
from tests.platforms import pretend_to_be_on

LAYERS = [toy.FULL]
PARAMS = toy.weights(0, len(LAYERS))
MODEL = toy.model(PARAMS)
CONFIG = jaxkv.CacheConfig(LAYERS, num_blocks=40, max_seqs=4, max_seq_len=100, block_size=4)
KEY = jax.random.key(0)


def random_prompts(count, width, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(toy.VOCAB, size=(count, width)), rng.integers(1, width + 1, count)


def generate(prompts, lengths, *arguments, **options):
    cache, out = jaxkv.generate(MODEL, jaxkv.init(CONFIG), prompts, lengths, *arguments, **options)
    jaxkv.check(cache)
    assert jaxkv.stats(cache).used_blocks == 0
    return jax.device_get(out)


def assert_greedy(prompts, lengths, out):
    for prompt, length, tokens, count in zip(
        prompts, lengths, out.tokens, out.lengths, strict=True
    ):
        new = tokens[-1, : count[-1]].tolist()
        table = toy.logprobs(PARAMS, LAYERS, [*prompt[:length], *new])
        assert new and new == table[length - 1 : -1].argmax(1).tolist()


def test_no_shape_of_the_arguments_compiles_anything():
    generate(*random_prompts(2, 5), 3, n=2)
    for count, width, new, n, stops in (3, 9, 5, 1, 0), (7, 33, 2, 3, 4), (2, 90, 17, 1, 16):
        prompts, lengths = random_prompts(count, width)
        with compiles_nothing():
            out = generate(prompts, lengths, new, n, stop_tokens=np.arange(stops) + 100)
        assert out.tokens.shape == (count, n, new)
        assert_greedy(prompts, lengths, out)


@pytest.mark.slow
def test_more_requests_and_tokens_than_the_queue_holds():
    prompts, lengths = random_prompts(300, 12)
    out = generate(prompts, lengths, 2, n=2)
    assert (out.lengths == 2).all()
    assert_greedy(prompts, lengths, out)


@pytest.mark.slow
def test_a_large_models_steps_are_as_small_as_their_tokens_and_rows(monkeypatch):
    pretend_to_be_on("cpu", monkeypatch)
    layers, shapes_run, run = [toy.STATE, toy.FULL], [], Compiler.run
    params, config = toy.weights(0, 2), jaxkv.CacheConfig(layers, 100, 5, 128, block_size=4)

    def spy(compiler, program, *arguments, **static):
        if program is programs.forward:
            shapes_run.append(static["shape"])
        return run(compiler, program, *arguments, **static)

    def call(cache, prompts, lengths):
        shapes_run.clear()
        cache, out = jaxkv.generate(toy.model(params), cache, prompts, lengths, 2)
        for prompt, length, (new,), (logprobs,) in zip(prompts, lengths, *out[:2], strict=True):
            exact = toy.logprobs(params, layers, [*prompt[:length], *new])[length - 1 : -1]
            np.testing.assert_allclose(logprobs, exact.max(1), atol=1e-3)
        return cache, [
            (shape.rows, shape.tokens or (128 if shape.packed else 1)) for shape in shapes_run
        ]

    monkeypatch.setattr(Compiler, "run", spy)
    monkeypatch.setattr(shapes, "LARGE_MODEL", 0)
    prompts = random_prompts(3, 120)[0]
    prompts[:, :8] = prompts[0, :8]
    cache, cold = call(jaxkv.init(config), prompts[:1], [11])
    assert cold == [(1, 16), (1, 16), (1, 1)]  # Up to the prompt's checkpoint, and after it.
    assert call(cache, prompts[:1], [63])[1] == [(1, 16)] * 5 + [(1, 1)]
    assert call(cache, prompts[:1], [119])[1] == [(1, 128), (1, 16), (1, 1)]
    # The 38 tokens up to their checkpoints take three steps, and the longest's end a fourth.
    assert call(cache, prompts, [15, 43, 10])[1] == [(4, 16)] * 4 + [(4, 1)]

    # With no checkpoint to stop at, a first token waits for one shape alone.
    layers[0] = toy.FULL
    config = jaxkv.CacheConfig(layers, 100, 5, 128, block_size=4)
    assert call(jaxkv.init(config), prompts[:1], [11])[1] == [(1, 16), (1, 1)]
    assert call(jaxkv.init(config), prompts[:2], [80, 60])[1][:2] == [(4, 128)] * 2


def noting_widths(params, widths):
    """The toy model, which appends to `widths` the tokens, real or not, of each step that runs."""

    def model(params, cache, step):
        jax.debug.callback(lambda tokens: widths.append(tokens.size), step.tokens, ordered=True)
        return toy.model(params)(cache, step)

    return jax.tree_util.Partial(model, params)


@pytest.mark.slow
def test_a_compiled_loop_fits_a_large_models_steps_to_their_tokens(monkeypatch):
    pretend_to_be_on("cpu", monkeypatch)
    monkeypatch.setattr(shapes, "LARGE_MODEL", 0)
    layers, params, widths = [toy.FULL], toy.weights(0, 1), []
    params["position"] = np.resize(params["position"], (800, toy.DIM))
    cache = jaxkv.init(jaxkv.CacheConfig(layers, 60, 1, 800))
    prompts = random_prompts(1, 700)[0]

    @jax.jit
    def call(length):
        return jaxkv.generate(noting_widths(params, widths), cache, prompts, length[None], 2)[1]

    for length, steps in (600, [512, 128]), (540, [512, 16, 16]), (200, [128, 128]), (390, [512]):
        widths.clear()
        (new,), (logprobs,) = (column[0] for column in call(length)[:2])
        exact = toy.logprobs(params, layers, [*prompts[0, :length], *new])[length - 1 : -1]
        np.testing.assert_allclose(logprobs, exact.max(1), atol=1e-3)
        jax.effects_barrier()
        assert widths == [*steps, 1]


@pytest.mark.slow
def test_advance_splits_a_step_only_if_its_caller_does_not_count_them(monkeypatch):
    pretend_to_be_on("cpu", monkeypatch)
    monkeypatch.setattr(shapes, "LARGE_MODEL", 0)
    cache, widths = jaxkv.init(jaxkv.CacheConfig([toy.FULL], 20, 1, 128)), []
    model, prompts = noting_widths(toy.weights(0, 1), widths), random_prompts(1, 40)[0]

    def first_token(length, steps):
        widths.clear()
        queue = jaxkv.scheduler.init(cache.config, 1)
        queue, ids = jaxkv.scheduler.submit(queue, prompts, [length], 1)
        out = jaxkv.scheduler.read(jaxkv.scheduler.advance(model, cache, queue, steps)[1], ids)
        jax.effects_barrier()
        assert out.lengths.item() == 1
        return out.tokens[0, 0].item(), widths.copy()

    assert first_token(9, steps=1)[1] == [16]
    token, counted = first_token(40, steps=1)
    assert counted == [128]
    with compiles_nothing():
        assert first_token(40, steps=None) == (token, [16, 16, 16])


def test_the_callers_cache_is_not_consumed():
    cache = jaxkv.init(CONFIG)
    warm, _ = jaxkv.generate(MODEL, cache, [[1] * 9] * 2, [9, 9], 2)
    assert [jaxkv.lookup(each, [[1] * 9], [9]) for each in (cache, warm)] == [0, 8]


@pytest.mark.slow
def test_it_gives_what_the_compiled_loop_gives_with_every_option():
    prompts, lengths = random_prompts(5, 20)
    sampling = Sampling([0, 1, 1, 2, 0.6], top_p=0.9, repetition_penalty=1.2, min_tokens=3)
    options = {"logprobs": "sampling", "top_logprobs": 3, "processor": toy.HASHER}

    def call(cache):
        arguments = prompts, lengths, 8, 2, sampling, KEY, [1, 2]
        return jaxkv.generate(MODEL, cache, *arguments, **options)[1]

    eager, traced = (jax.device_get(f(jaxkv.init(CONFIG))) for f in (call, jax.jit(call)))
    chex.assert_trees_all_close(eager, traced, atol=1e-5)
    assert (eager.lengths >= 4).all() and (eager.finish == Finish.STOP).any()
    assert eager.top_tokens.shape == (5, 2, 8, 3)
    for request, nth in np.ndindex(5, 2):
        tokens = eager.tokens[request, nth, : eager.lengths[request, nth]]
        assert eager.processor_state[request, nth] == toy.hash_of(request, tokens)


def test_sampling_logprobs_give_a_trainer_ratios_of_one():
    prompts, lengths = random_prompts(4, 6)
    out = generate(prompts, lengths, 10, sampling=Sampling(0.6), key=KEY, logprobs="sampling")
    for prompt, length, (new,), (reported,) in zip(prompts, lengths, *out[:2], strict=True):
        table = toy.logprobs(PARAMS, LAYERS, [*prompt[:length], *new])[length - 1 : -1]
        trainers = jax.nn.log_softmax(np.float32(table / 0.6))[np.arange(10), new]
        np.testing.assert_allclose(reported, trainers, atol=1e-4)


def test_a_processor_sees_its_sample_and_the_arrays_that_it_closes_over_now():
    allowed = {}

    def count_up(logits, sample):
        first = allowed["first"][sample.request] + sample.index
        wanted = jnp.where(sample.length == 0, first, sample.tokens[sample.length - 1] + 1)
        return jnp.where(jnp.arange(toy.VOCAB) == wanted, logits, -jnp.inf)

    allowed["first"] = jnp.array([0, 4])
    out = generate([[5], [5]], [1, 1], 3, n=2, processor=count_up)
    assert out.tokens.tolist() == [[[0, 1, 2], [1, 2, 3]], [[4, 5, 6], [5, 6, 7]]]
    allowed["first"] = jnp.array([2, 10])
    with compiles_nothing():
        out = generate([[5], [5]], [1, 1], 3, processor=count_up)
    assert out.tokens[:, 0].tolist() == [[2, 3, 4], [10, 11, -1]]
    assert out.finish[:, 0].tolist() == [Finish.LENGTH, Finish.ERROR]  # No token was allowed.


@pytest.mark.slow
def test_a_processors_state_may_be_a_key():
    def drawn(key):
        return jax.random.randint(key, (), 0, toy.VOCAB)

    processor = jaxkv.Processor(
        apply=lambda logits, sample: logits.at[drawn(sample.state)].set(jnp.inf),
        init=lambda request: jax.random.fold_in(KEY, request),
        update=jax.random.fold_in,
    )
    _, out = jaxkv.generate(MODEL, jaxkv.init(CONFIG), [[5], [5]], [1, 1], 3, processor=processor)
    for request in range(2):
        key = processor.init(request)
        for token in out.tokens[request, 0]:
            assert token == drawn(key)
            key = processor.update(key, token)
        assert out.processor_state[request, 0] == key


@pytest.mark.parametrize("impl", ["threefry2x32", slow("rbg"), slow("unsafe_rbg")])
def test_a_request_with_a_key_of_its_own_draws_as_it_would_alone(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    prompts, lengths = random_prompts(3, 6)
    together = generate(prompts, lengths, 8, 2, Sampling(), keys)
    alone = generate(prompts[2:], lengths[2:], 8, 2, Sampling(), keys[2])
    np.testing.assert_array_equal(together.tokens[2:], alone.tokens)


def test_a_program_that_asks_for_no_option_has_nothing_of_them():
    def program(**options):
        def call(cache):
            return jaxkv.generate(MODEL, cache, [[1]] * 3, [1] * 3, 2, **options)

        return str(jax.make_jaxpr(call)(jaxkv.init(CONFIG)))

    marks = "random_bits", "top_k", f"i32[3,2,{toy.VOCAB}]"  # The last is the penalties' counts.
    plain = program()
    shaped = program(sampling=Sampling(presence_penalty=1), key=KEY, top_logprobs=2)
    assert all(mark in shaped and mark not in plain for mark in marks)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerator_runs_many_steps_in_each_program(platform, monkeypatch):
    prompts, lengths = random_prompts(6, 20)
    arguments = prompts, lengths, 40, 1, Sampling(top_k=4, top_p=0.9), KEY
    expected = generate(*arguments)
    pretend_to_be_on(platform, monkeypatch)
    chex.assert_trees_all_close(generate(*arguments)[:4], expected[:4], atol=1e-4)
