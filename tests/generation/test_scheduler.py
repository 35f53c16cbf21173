"""`jaxkv.scheduler`, as a program keeps it. All tests of one kind of model share one `advance`."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Finish, Sampling, scheduler
from tests.generation import toy
from tests.marks import exhaustive, slow, slow_but

T, NEW, SIZE, SLOTS, CAPACITY, LONGEST = 40, 16, 4, 4, 10, 56
KINDS = {
    "all": [toy.STATE, toy.LATENT, toy.FULL, toy.WINDOW, toy.CHUNKED],
    "full": [toy.FULL],
    "window": [toy.WINDOW],
    "attention": [toy.LATENT, toy.WINDOW, toy.CHUNKED],
    "recurrent": [toy.STATE],
}
SHAPED = Sampling(repetition_penalty=1.3, frequency_penalty=0.2, min_tokens=2)
OPTIONS = {"sampling": SHAPED, "logprobs": "sampling", "top_logprobs": 2, "processor": toy.HASHER}


@dataclasses.dataclass
class Program:
    """A cache, a queue and weights. Its pool holds one longest sequence and little more."""

    kind: str = "all"
    speculate: object = None

    def __post_init__(self):
        self.layers = KINDS[self.kind]
        config = jaxkv.CacheConfig(self.layers, 1000, SLOTS, LONGEST, SIZE)
        self.config = dataclasses.replace(config, num_blocks=config.peak_blocks(LONGEST) + 4)
        self.cache, self.version = jaxkv.init(self.config), 0
        sizes = {"token_capacity": 4 * T, "token_budget": 8}
        self.queue = scheduler.init(
            self.config, CAPACITY, speculate=self.speculate, **sizes, **OPTIONS
        )

    def submit(self, *prompts, new=NEW, sampling=Sampling(0), seed=0, **options):  # noqa: B008
        """At most two prompts. Returns their ids, `[prompts, 2]`."""
        rows = np.zeros((2, T), np.int32)
        for row, prompt in zip(rows, prompts, strict=False):
            row[: len(prompt)] = prompt
        lengths, key = [*map(len, prompts), -1][:2], jax.random.key(seed)
        options |= {"n": 2, "sampling": sampling, "key": key}
        self.queue, ids = scheduler.submit(self.queue, rows, lengths, new, **options)
        return np.asarray(ids)[: len(prompts)]

    def submit_one(self, prompt, index=0, **options):
        ids = self.submit(prompt, **options)[0]
        self.remove(ids[1 - index])
        return int(ids[index])

    def advance(self, steps=None):
        model = toy.model(weights_of(self.kind, self.version))
        self.cache, self.queue = scheduler.advance(model, self.cache, self.queue, steps)

    def read(self, id):
        return jax.device_get(scheduler.read(self.queue, id))

    def remove(self, *ids):
        for id in ids:
            self.cache, self.queue = scheduler.remove(self.cache, self.queue, id)

    def use_weights(self, version):
        self.cache = jaxkv.invalidate(self.cache) if version % 3 == 0 else self.cache
        self.version = version

    def assert_holds_nothing(self):
        jaxkv.check(self.cache)
        assert jaxkv.stats(self.cache).used_blocks == 0
        assert (np.asarray(jaxkv.seq_lengths(self.cache)) < 0).all()

    def assert_greedy(self, prompt, out, versions=None):
        new = out.tokens[: out.lengths].tolist()
        for place, version in enumerate(versions or [self.version] * len(new)):
            row = toy.logprobs(weights_of(self.kind, version), self.layers, [*prompt, *new[:place]])
            assert new[place] == row[-1].argmax()
            np.testing.assert_allclose(out.logprobs[place], row[-1].max(), atol=1e-4)


@functools.cache
def weights_of(kind, version):
    return toy.weights(version, len(KINDS[kind]))


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(toy.VOCAB, size=length).tolist()


def random_request(rng, stems, grows):
    """One that `grows` starts small and ends large, so that several outgrow the pool together."""
    stem = stems[rng.integers(len(stems)), : 0 if grows else rng.integers(T - 12)]
    options = {
        "new": NEW if grows else int(rng.integers(1, NEW + 1)),
        "sampling": [Sampling(0), Sampling(1.5, top_k=5, top_p=0.95), SHAPED][rng.integers(3)],
        "seed": int(rng.integers(1000)),
        "stop_tokens": rng.integers(toy.VOCAB, size=rng.integers(2)),
        "logprobs": ["model", "sampling"][rng.integers(2)],
        "salt": jaxkv.make_salt(int(rng.random() < 0.2)),
        "processor": [None, toy.HASHER][rng.integers(2)],
        "priority": int(rng.integers(-1, 2)),
    }
    return [*stem, *rng.integers(toy.VOCAB, size=rng.integers(9 if grows else 1, 13))], options


def run_alone(kind, prompt, options, index, versions):
    """One sample in a cache of its own, as far as `versions` says which weights made each token."""
    alone = Program(kind)
    id = alone.submit_one(prompt, index, **options)
    for place, version in enumerate(versions):
        if version != alone.version:
            alone.use_weights(version)
        while alone.read(id).lengths == place:
            assert alone.read(id).finish == Finish.RUNNING
            alone.advance(1)
    return alone.read(id)


@pytest.mark.parametrize("kind", slow_but(["all"], KINDS))
@pytest.mark.parametrize("seed", [0, slow(1), *(exhaustive(n) for n in range(2, 24))])
def test_each_sample_equals_its_run_alone_whatever_comes_and_goes(kind, seed):
    """Odd seeds speculate. Their requests often repeat, so that many guesses are right."""
    drafter = toy.Liar(jaxkv.SuffixDrafter(3, memory=2**10)) if seed % 2 else None
    program, rng = Program(kind, drafter), np.random.default_rng(seed)
    stems, live, ended, request = rng.integers(toy.VOCAB, size=(2, T)), {}, [], None
    must_preempt = toy.FULL in program.layers  # The other kinds seldom outgrow their pool.
    for turn in range(1000):
        are_arriving = turn < 50 or must_preempt
        if are_arriving and rng.random() < 0.7:
            if request is None or drafter is None or rng.random() < 0.4:
                request = random_request(rng, stems, grows=turn // 20 % 2 == 0)
            prompt, options = request
            for index, id in enumerate(program.submit(prompt, **options)[0].tolist()):
                live |= {id: (prompt, options, index, [])} if id >= 0 else {}
        if rng.random() < 0.06:
            program.use_weights(program.version + 1)
        for _ in range(2):
            program.advance(int(rng.integers(4)))
            must_preempt &= not program.queue.has_preempted
        for id, (*_, versions) in list(live.items()):
            out = program.read(id)
            versions += [program.version] * (out.lengths - len(versions))
            if rng.random() < (0.02 if out.finish == Finish.RUNNING else 0.5):
                program.remove(id)
                ended.append((live.pop(id), out))
        if turn % 8 == 0:
            jaxkv.check(program.cache)
        if not (are_arriving or live):
            break
    assert not live and not must_preempt and len(ended) > CAPACITY
    program.assert_holds_nothing()
    drafted, accepted = np.sum([(out.drafted, out.accepted) for _, out in ended], axis=0)
    assert drafted == 0 if drafter is None else 0 < accepted < drafted

    for request, out in ended:
        alone = run_alone(kind, *request)
        for field in "tokens", "finish", "top_tokens", "processor_state":
            chex.assert_trees_all_equal(getattr(out, field), getattr(alone, field))
        np.testing.assert_allclose(out.logprobs, alone.logprobs, atol=1e-3)


def test_a_preempted_sample_keeps_its_processors_state():
    program, options = Program(), {"sampling": Sampling(2.0), "processor": toy.HASHER}
    prompts = [[token] for token in range(SLOTS)]
    ids = [program.submit_one(prompt, **options) for prompt in prompts]
    program.advance()
    outs = list(map(program.read, ids))
    assert max(out.computed for out in outs) > NEW  # Some tokens were computed twice.
    for out in outs:
        assert out.lengths == NEW and out.processor_state == toy.hash_of(0, out.tokens[:NEW])


def test_advance_calls_the_model_at_most_so_often_and_a_request_joins_at_once():
    program = Program()
    first = program.submit_one([1, 2, 3])
    program.advance(0)
    assert (program.read(first).lengths, program.read(first).finish) == (0, Finish.RUNNING)
    program.advance(3)
    second = program.submit_one([4, 5], new=2)
    program.advance(2)
    assert [program.read(id).lengths for id in (first, second)] == [5, 2]
    assert [program.read(id).finish for id in (first, second)] == [Finish.RUNNING, Finish.LENGTH]
    program.advance()
    program.assert_greedy([1, 2, 3], program.read(first))
    program.assert_holds_nothing()


def test_a_lower_priority_starts_sooner_and_is_preempted_later():
    program = Program()
    ids = [program.submit_one([n], priority=-n) for n in range(SLOTS + 2)]
    program.advance(1)
    assert [program.read(id).lengths for id in ids] == [0, 0, 1, 1, 1, 1]
    program.advance()
    repeats = [program.read(id).computed - NEW for id in ids]
    assert repeats[-1] == 0 and repeats[2] > 0
    for n, id in enumerate(ids):
        program.assert_greedy([n], program.read(id))


def test_a_request_that_waits_for_a_prefix_holds_up_no_other():
    program, stem = Program(), random_tokens(28)
    ids = [program.submit_one(prompt, new=1) for prompt in ([*stem, 1], [*stem, 2], [3, 4])]
    program.advance(1)
    assert [program.read(id).lengths for id in ids] == [0, 0, 1]
    assert program.read(ids[1]).computed == 0


def test_a_tools_answer_continues_a_rollout_without_computing_its_history_again():
    program, history = Program(), [1, 2, 3]
    for turn in range(4):
        id = program.submit_one(history, new=7)
        program.advance()
        out = program.read(id)
        program.remove(id)
        program.assert_greedy(history, out)
        # All but the answer, the token before it, and what is left of a block.
        assert out.cached == (turn > 0) * (len(history) - 3) // SIZE * SIZE
        history += [*out.tokens[:7].tolist(), 5, 6]


def test_after_new_weights_a_sample_goes_on_under_them_and_hits_no_stale_prefix():
    program, prompt = Program(), random_tokens(13)
    running = program.submit_one(prompt)
    program.advance(6)
    before = int(program.read(running).lengths)
    program.use_weights(1)
    program.advance(0)
    assert jaxkv.lookup(program.cache, [prompt], [13]) == 0
    later = program.submit_one(prompt)
    program.advance()
    assert 0 < before < NEW
    program.assert_greedy(prompt, program.read(running), [0] * before + [1] * (NEW - before))
    program.assert_greedy(prompt, program.read(later))


@pytest.mark.slow
def test_a_slot_that_the_caller_has_taken_over_is_neither_read_nor_released():
    program = Program()
    id = program.submit_one([1, 2, 3])
    program.advance(3)
    slot = np.flatnonzero(np.asarray(jaxkv.seq_lengths(program.cache)) >= 0)
    cache, _ = jaxkv.admit(jaxkv.release(program.cache, slot), slot, [[7] * 5], [5])
    program.cache = jaxkv.commit(*jaxkv.allocate(cache, slot, [[7] * 5], [5]))
    program.advance()
    program.assert_greedy([1, 2, 3], program.read(id))
    assert jaxkv.seq_lengths(program.cache)[slot[0]] == 5


def test_a_full_queue_refuses_until_samples_are_removed_and_gives_no_id_twice():
    program = Program()
    ids = np.concatenate([program.submit([1], [2], new=2) for _ in range(3)])
    assert ids.ravel().tolist() == [*range(CAPACITY), -1, -1]
    program.advance()
    kept = program.read(9)
    program.remove(0, 1, 4, 4, 77, -1)
    assert program.submit([3], [4], new=2).tolist() == [[10, 11], [-1, -1]]
    chex.assert_trees_all_equal(program.read(9), kept)
    for gone in map(program.read, (0, 4, 77, -1)):
        assert (gone.finish, gone.lengths, gone.tokens.max()) == (Finish.REJECTED, 0, -1)


def test_room_is_counted_in_real_tokens():
    program, long = Program(), [1] * T
    assert (
        program.submit(long, long, new=1).min() >= 0 and program.submit(long, [1], new=1).min() > 0
    )
    assert program.submit(long, [1], new=1).max() == -1
    assert program.submit([1] * (T - 1), new=1).min() > 0


def test_requests_with_nothing_to_do_end_before_any_step():
    program = Program()
    ids = program.submit([], [1], new=0)
    assert [program.read(id).finish for id in ids[:, 0]] == [Finish.REJECTED, Finish.LENGTH]


def test_nan_logits_end_their_sample_alone():
    program = Program()
    params = dict(weights_of("all", 0))
    params["position"] = np.where(np.arange(128)[:, None] == 12, np.nan, params["position"])
    ids = [program.submit_one(random_tokens(length), new=6) for length in (10, 2)]
    model = toy.model(jax.tree.map(np.float32, params))
    program.cache, program.queue = scheduler.advance(model, program.cache, program.queue)
    failed, other = map(program.read, ids)
    assert (failed.finish, failed.lengths, failed.tokens[3]) == (Finish.ERROR, 3, -1)
    assert np.isfinite(failed.logprobs).all() and other.lengths == 6
    program.assert_greedy(random_tokens(2), other)
    program.assert_holds_nothing()


def test_all_of_it_can_be_the_body_of_a_scan():
    program = Program("full")

    def turn(carry, prompt):
        cache, queue = carry
        options = OPTIONS | {"key": jax.random.key(0)}
        queue, ids = scheduler.submit(queue, prompt[None], [3], prompt[0], **options)
        cache, queue = scheduler.advance(toy.model(weights_of("full", 0)), cache, queue, prompt[1])
        return scheduler.remove(cache, queue, ids), scheduler.read(queue, ids, width=4)

    start = program.cache, program.queue
    _, out = jax.eval_shape(lambda: jax.lax.scan(turn, start, jnp.ones((5, 3), jnp.int32)))
    assert out.top_tokens.shape == (5, 1, 4, 2) and out.processor_state.shape == (5, 1)


def test_init_makes_room_for_a_penalty_that_is_off_at_first_and_traced_later():
    sampling = Sampling(0.6, repetition_penalty=1.0, min_tokens=0)
    queue = scheduler.init(Program().config, sampling=sampling)

    def submit(sampling):
        return scheduler.submit(queue, [[1]], [1], sampling=sampling, key=jax.random.key(0))[0]

    chex.assert_trees_all_equal_shapes(jax.eval_shape(submit, sampling), queue)


@pytest.mark.slow
def test_a_queue_leaves_the_slots_beyond_its_max_seqs_to_others():
    program = Program("full")
    program.queue = scheduler.init(program.config, CAPACITY, max_seqs=3)
    program.submit([1], [2])
    program.advance(3)
    assert (np.asarray(jaxkv.seq_lengths(program.cache)) >= 0).sum() == 3


def test_a_queue_takes_other_arrays_for_its_processor_only_when_none_are_in_use():
    def banning(token):
        return jax.tree_util.Partial(toy.ban, jnp.int32(token))

    program = Program()
    queue = scheduler.init(program.config)
    queue, first = scheduler.submit(queue, [[1]], [1], processor=banning(3))
    assert scheduler.submit(queue, [[1]], [1], processor=banning(3))[1] == 1
    assert scheduler.submit(queue, [[1]], [1], processor=banning(4))[1] == -1
    _, queue = scheduler.remove(program.cache, queue, first)
    assert scheduler.submit(queue, [[1]], [1], processor=banning(4))[1] == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: scheduler.init(p.cache), TypeError, "must be a CacheConfig, got Cache"),
        (lambda p: scheduler.init(p.config, 0), ValueError, "capacity must be at least 1"),
        (lambda p: scheduler.init(p.config, key=0), TypeError, "unexpected keyword argument 'key'"),
        (lambda p: scheduler.read((p.queue, 0), [0]), TypeError, "must be a Queue .* got tuple"),
        (lambda p: scheduler.read(p.queue, [0.5]), TypeError, "ids must"),
        (lambda p: scheduler.submit(p.queue, [[1]], [1], n=11), ValueError, "capacity of 10"),
        (lambda p: p.submit([1], new=-1), ValueError, "max_new_tokens must be at least 0"),
        (lambda p: p.submit([1], processor=lambda x, _: x), ValueError, "has one processor"),
        (lambda p: scheduler.remove(Program("full").cache, p.queue, 0), ValueError, "another conf"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(Program())
