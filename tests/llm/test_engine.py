"""What requests, signals and callers' habits do to each other: nothing."""

import asyncio
import dataclasses
import gc
import itertools
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Finish, Sampling
from jaxkv.engine import device_queue, processors
from jaxkv.engine.thread import _Command, _name_command
from jaxkv.llm.texts import Texts
from tests.generation import toy
from tests.llm.engines import after_turns, assert_holds_nothing, caches_of, held
from tests.marks import exhaustive

LONG = "the quick brown fox jumps over the lazy dog and "  # 50 tokens: three blocks.
ENDLESS = {"stop_tokens": ()}


def make_llm(checkpoint, shape=(), kind=jax.sharding.AxisType.Auto, **options):
    """With four slots on each replica, and a pool that they outgrow."""
    names, devices = ("data", "model")[: len(shape)], jax.devices("cpu")[: int(np.prod(shape))]
    mesh = (
        jax.sharding.Mesh(np.reshape(devices, shape), names, (kind,) * len(shape))
        if shape
        else None
    )
    sizes = {"memory": 2**17 * (shape or [1])[0], "max_seqs": 4, "max_seq_len": 160}
    return jaxkv.LLM(checkpoint, mesh=mesh, data_axis=names[:1], **sizes | options)


@pytest.fixture
def llm(checkpoint):
    with make_llm(checkpoint) as llm:
        yield llm
        assert_holds_nothing(llm)


def test_a_request_ends_while_its_caller_only_polls(llm):
    request = llm.submit("hi", 4, **ENDLESS)
    for _ in itertools.takewhile(lambda _: not request.done, range(60_000)):
        time.sleep(0.01)
    assert request.done and request.usage.new_tokens == 4


@pytest.mark.slow
def test_thousands_of_requests_are_awaited_and_a_cancelled_task_cancels_its_request(llm):
    prompts = [[token] for token in range(260, 270)]
    expected = llm.generate(prompts, 3, **ENDLESS)

    async def read(request):
        return "".join([piece async for piece in request])

    async def main():
        with held(llm):
            waiting = llm.submit("hi", 100, **ENDLESS)
            task = asyncio.create_task(read(waiting))
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        assert (await waiting).finish == Finish.RUNNING
        assert await read(llm.submit(prompts[0], 3, **ENDLESS)) == expected[0]
        return await asyncio.gather(*(llm.submit(p, 3, **ENDLESS) for p in prompts * 200))

    assert [text.tokens for text in asyncio.run(main())] == [t.tokens for t in expected] * 200


def test_a_lower_priority_starts_sooner_even_if_the_queue_is_full(llm, monkeypatch):
    ended, late = [], []

    def submit(name, priority):
        request = llm.submit([260], 4, priority=priority, **ENDLESS)
        request._notify_when_done(lambda: ended.append(name))
        return request

    with held(llm):
        requests = [submit(n, n % 2) for n in range(600)]
        # It comes when the queue on the device has more than enough of the others.
        urgent = threading.Thread(target=lambda: late.append(submit("urgent", -1)))
        after_turns(monkeypatch, 1, lambda: (urgent.start(), urgent.join()))
    assert len({tuple(request.result().tokens) for request in [*requests, *late]}) == 1
    assert ended.index("urgent") < 80
    ended.remove("urgent")
    assert ended == [*range(0, 600, 2), *range(1, 600, 2)]


def test_scores_and_other_processors_join_a_running_batch(llm):
    pairs = [(LONG, "runs far " * 8), ("hi", "there")]
    banning = [jax.tree_util.Partial(toy.ban, token) for token in llm.generate("hi", 1).tokens]
    options = [{}, {"processor": toy.HASHER}, {"processor": banning[0]}]
    alone = [llm.generate("hi", 6, **ENDLESS, **each) for each in options], llm.score(pairs)
    long = llm.stream("f", 150, processor=toy.HASHER, **ENDLESS)
    next(long)
    usage = llm.usage
    with held(llm):
        requests = [llm.submit("hi", 6, **ENDLESS, **each) for each in options]
    scores, texts = llm.score(pairs), [request.result() for request in requests]
    assert usage.new_tokens < 150
    assert [(t.tokens, t.processor_state) for t in texts] == [
        (t.tokens, t.processor_state) for t in alone[0]
    ]
    for score, expected in zip(scores, alone[1], strict=True):
        np.testing.assert_allclose(score.logprobs, expected.logprobs, atol=1e-4)
    long.close()


def test_a_processor_that_fails_takes_only_its_own_request(llm):
    calls, expected = itertools.count(), llm.generate(LONG, 12, **ENDLESS)

    def on_host(logits):
        if next(calls) > 2:
            raise RuntimeError("the tool is down")
        return logits

    def processor(logits, _):
        return jax.pure_callback(on_host, logits, logits, vmap_method="broadcast_all")

    with held(llm):
        bad, good = llm.submit("hi", 12, processor=processor), llm.submit(LONG, 12, **ENDLESS)
    with pytest.raises(Exception, match="the tool is down"):
        bad.result()
    assert good.result().tokens == expected.tokens and llm.generate(LONG, 1).cached_tokens == 48


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="only Linux lists mappings")
def test_the_programs_of_old_processors_are_freed(llm):
    def mappings_after(scales):
        for scale in scales:
            llm.generate("hi", 2, processor=lambda logits, _, s=scale: jnp.tanh(logits) * s)
        gc.collect()
        return Path("/proc/self/maps").read_bytes().count(b"\n")

    kept = processors._KEPT_PROCESSORS
    full = mappings_after(range(2, 3 + kept))
    assert mappings_after(range(100, 120)) - full < 20


def test_closing_or_dropping_an_llm_ends_its_work_and_frees_its_pool(checkpoint):
    def pool_of(llm):
        return weakref.ref(max(jax.tree.leaves(llm.cache), key=lambda leaf: leaf.nbytes))

    gc.disable()
    try:
        dropped = make_llm(checkpoint)
        ended = dropped.submit("hi", 2)
        ended.result()
        with (
            pytest.raises(ZeroDivisionError),
            mock.patch.object(Texts, "find_stop", lambda *_: 1 / 0),
        ):
            dropped.generate("hi", 5, stop="x")
        with pytest.raises(FileNotFoundError):
            dropped.restore_cache(checkpoint / "missing")
        pool = pool_of(dropped)
        del dropped
        assert pool() is None and ended.result().tokens
    finally:
        gc.enable()
    assert make_llm(checkpoint).submit("hi", 2).result() == ended.result()

    with make_llm(checkpoint) as closed:
        stream = closed.stream("f" * 9, 100, **ENDLESS)
        next(stream)
    with pytest.raises(RuntimeError, match="has been closed"):
        list(stream)
    for call in lambda: closed.generate("hi"), lambda: closed.cache:
        with pytest.raises(RuntimeError, match="has been closed"):
            call()


@pytest.mark.slow
def test_a_call_runs_under_its_callers_settings(checkpoint):
    seen = []

    def model(weights, cache, step):
        seen.append(jax.default_matmul_precision.value)
        return toy.model(weights)(cache, step)

    model = jax.tree_util.Partial(model, jax.tree.map(jnp.asarray, toy.weights(0, 1)))
    llm = jaxkv.LLM(model, tokenizer=checkpoint, layers=[toy.FULL], memory="64KiB", max_seq_len=32)
    with jax.default_matmul_precision("float32"):
        llm.generate([[1]], 1)
    assert seen[-1] == "float32"


SPOT_MACHINE = """
import os, signal, sys, jaxkv
llm = jaxkv.LLM(sys.argv[1], memory=2**17, max_seqs=4, max_seq_len=160)

def save_and_exit(*_):
    llm.save_cache(sys.argv[2])
    sys.exit(3)

signal.signal(signal.SIGTERM, save_and_exit)
llm.generate(sys.argv[3], 2)
running = [llm.submit(sys.argv[3], 100, stop_tokens=()) for _ in range(20)]
running[0]._notify_when_done(lambda: os.kill(os.getpid(), signal.SIGTERM))
llm.generate(["hi"] * 40, 150, stop_tokens=())
"""


@pytest.mark.slow
def test_a_handler_of_sigterm_saves_the_cache_and_exits_while_requests_run(
    llm, checkpoint, tmp_path
):
    command = [sys.executable, "-W", "ignore", "-c", SPOT_MACHINE, checkpoint, tmp_path / "c", LONG]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 3 and "Traceback" not in done.stderr
    llm.restore_cache(tmp_path / "c")
    assert llm.generate(LONG, 1).cached_tokens == 48


class Struck(BaseException):
    pass


def strike(*_):
    raise Struck


def random_call(rng):
    stem = [LONG, LONG.upper(), ""][rng.integers(3)]
    return stem + "abcdefgh"[: rng.integers(1, 9)], {
        "max_new_tokens": int(rng.integers(1, 50)),
        "n": [None, 3][rng.integers(2)],
        "sampling": [Sampling(0), Sampling(1.5, 9, presence_penalty=1.0)][rng.integers(2)],
        "seed": int(rng.integers(1000)),
        "priority": int(rng.integers(-1, 2)),
        "processor": toy.HASHER if rng.random() < 0.15 else None,
        "stop": "e" if rng.random() < 0.15 else None,
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("shape", "platform", "seed"),
    [
        ((), "cpu", 0),
        ((2, 2), "cpu", 1),
        ((4,), "gpu", 2),
        *(exhaustive(shape, "cpu", 3) for shape in [(), (2, 2), (4,)]),
        *(exhaustive(shape, "gpu", 4) for shape in [(), (2, 2)]),
    ],
    ids=str,
)
def test_each_output_equals_its_run_alone_whatever_comes_and_goes(
    llm, checkpoint, shape, platform, seed, monkeypatch, tmp_path
):
    """Signals strike the caller wherever it is. An accelerator's habits run on the CPU here."""
    tuning = device_queue.tuning_for(platform)
    monkeypatch.setattr(device_queue, "tuning_for", lambda _: tuning)
    busy, rng, calls = make_llm(checkpoint, shape), np.random.default_rng(seed), []
    before = signal.signal(signal.SIGALRM, strike)
    try:
        for _ in range(12):
            for prompt, options in (random_call(rng) for _ in range(rng.integers(1, 9))):
                calls.append((prompt, options, busy.submit(prompt, **options)))
            if rng.random() < 0.5:
                calls[-rng.integers(1, 4) % len(calls)][2].cancel()
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 0.05))
                busy.generate([LONG] * 2, 100, **ENDLESS)
                signal.alarm(0)
            except Struck:
                pass
            if rng.random() < 0.2:
                busy.save_cache(tmp_path / "cache")
                busy.restore_cache(tmp_path / "cache")
            if rng.random() < 0.4:
                calls[rng.integers(len(calls))][2].result()
    finally:
        signal.signal(signal.SIGALRM, before)

    results = [request.result() for *_, request in calls]
    assert_holds_nothing(busy)
    for (prompt, options, request), result in zip(calls, results, strict=True):
        alone = llm.generate(prompt, **options)
        for got, expected in zip(result, alone, strict=True) if options["n"] else [(result, alone)]:
            if got.finish == Finish.RUNNING:
                assert (
                    not request._cancel.alive and got.tokens == expected.tokens[: len(got.tokens)]
                )
            else:
                assert (got, got.tokens, got.finish) == (expected, expected.tokens, expected.finish)
                assert got.processor_state == expected.processor_state
                np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "kind"),
    [((2, 2), jax.sharding.AxisType.Explicit), ((4, 1), jax.sharding.AxisType.Explicit)],
    ids=str,
)
def test_replicas_share_out_the_memory_and_the_work(llm, checkpoint, shape, kind, tmp_path):
    split, replicas = make_llm(checkpoint, shape, kind), shape[0]
    prompts = [letter * 31 + str(n) for letter in "abcd" for n in range(8)]
    texts, expected = split.generate(prompts, 8, **ENDLESS), llm.generate(prompts, 8, **ENDLESS)
    assert [text.tokens for text in texts] == [text.tokens for text in expected]
    assert split.usage.steps <= 1.2 * llm.usage.steps / replicas
    assert split.usage.computed_tokens == llm.usage.computed_tokens  # Each group met on one.
    assert len({int(jaxkv.stats(cache).prompt_tokens) for cache in caches_of(split)}) == 1
    pool = split._served.engine.worker.runner.device.cache.pages.values
    assert sum(shard.data.nbytes for shard in pool.addressable_shards) == 2**17 * replicas
    np.testing.assert_allclose(
        *(
            [score.total for score in each.score([(p, "so" * len(p)) for p in ("a", LONG)])]
            for each in (split, llm)
        ),
        atol=1e-3,
    )

    # These share a prefix and fit in one replica's slots, but not in its pool.
    before = [int(jaxkv.stats(cache).prompt_tokens) for cache in caches_of(split)]
    split.save_cache(tmp_path / "cache")
    split.generate([LONG + letter for letter in "abcd"], 100, **ENDLESS)
    after = [int(jaxkv.stats(cache).prompt_tokens) for cache in caches_of(split)]
    assert np.count_nonzero(np.subtract(after, before)) > 1

    roomy = make_llm(checkpoint, memory=2**19)
    roomy.restore_cache(tmp_path / "cache")
    assert [text.cached_tokens for text in roomy.generate(prompts[::8], 1)] == [32] * 4


@pytest.mark.exhaustive
def test_siblings_go_on_in_a_pool_of_another_size(llm, monkeypatch):
    expected, worker = llm.generate("hi", 6, n=9), llm._served.engine.worker
    larger = dataclasses.replace(worker.config, num_blocks=worker.config.num_blocks + 8)
    after_turns(
        monkeypatch, 2, lambda: worker.send(_Command("grow", lambda w: w.resize(larger, 128)))
    )
    assert llm.generate("hi", 6, n=9) == expected and llm.cache.config == larger


def test_processes_tell_calls_apart_by_all_that_they_ask(llm):
    def name(**options):
        handle, _ = llm._handles.to_generate(["hi"], 4, None, **options)
        return _name_command(_Command("add", print, handle))

    def calls():
        banning = [{"processor": lambda x, _, n=n: x.at[0].add(n)} for n in (1.0, 2.0)]
        tables = [{"processor": jax.tree_util.Partial(toy.ban, jnp.int32(n))} for n in (1, 2)]
        return [{}, {"stop": "x"}, {"stop": "y"}, {"top_logprobs": 1}, *banning, *tables]

    first, second = ([name(**options) for options in calls()] for _ in range(2))
    assert first == second and len(set(first)) == len(first)


def test_a_data_axis_must_be_the_meshs(checkpoint):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))
    for axis in "model", "rows":
        with pytest.raises(ValueError, match=rf"data_axis must be .*\('data',\), got '{axis}'"):
            jaxkv.LLM(checkpoint, mesh=mesh, data_axis=axis)
    line = jax.sharding.Mesh(jax.devices("cpu"), ("data",))
    assert jaxkv.LLM(checkpoint, mesh=line)._served.engine.worker.replicas.count == 4
