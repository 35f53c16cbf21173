"""What stays in an `LLM`: its host tier, kept prefixes, and checkpoints."""

import time

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.engine import hosting
from jaxkv.engine.runner import Runner
from jaxkv.host import chunks, store
from tests.compiling import compiles_nothing
from tests.generation import toy
from tests.llm import tiny
from tests.llm.engines import after_turns, assert_holds_nothing, held
from tests.marks import exhaustive

LAYERS = [toy.STATE, toy.FULL]
SIZES = {
    "max_seqs": 4,
    "max_seq_len": 128,
    "block_size": 4,
    "token_budget": 32,
    "num_checkpoints": 8,
}
MEMORY = 64 * 256 + 12 * 32  # 64 blocks, which hold two of the agents.
AGENTS = np.random.default_rng(0).integers(4, len(tiny.VOCAB), size=(6, 101)).tolist()
ENDLESS = {"stop_tokens": ()}


def make_llm(checkpoint, seed=0, replicas=1, **options):
    model = toy.model(jax.device_put(toy.weights(seed, 2, len(tiny.VOCAB))))
    if replicas > 1:
        options["mesh"] = jax.make_mesh((replicas,), ("data",), devices=jax.devices("cpu"))
    options = SIZES | {"memory": MEMORY * replicas, "host_memory": "1MiB"} | options
    return jaxkv.LLM(model, tokenizer=checkpoint, layers=LAYERS, **options)


def hits(llm, prompts=AGENTS, **options):
    return [text.cached_tokens for text in llm.generate(prompts, 6, **ENDLESS, **options)]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["phases", "loop", "replicas"])
def test_agents_that_outgrow_the_pool_keep_their_hits(checkpoint, how, monkeypatch):
    if how == "loop":  # As on an accelerator.
        monkeypatch.setattr(Runner, "_suits_loop", lambda *_: True)
    llm = make_llm(checkpoint, replicas=2 if how == "replicas" else 1)
    assert hits(llm, salt="other") == [0] * 6
    first = llm.generate(AGENTS, 6, **ENDLESS)
    assert llm.usage.cached_tokens == llm.usage.fetched_tokens == 0
    with compiles_nothing():
        again = llm.generate(AGENTS, 6, **ENDLESS)
    assert [text.tokens for text in again] == [text.tokens for text in first]
    np.testing.assert_allclose(*([t.logprobs for t in each] for each in (first, again)), atol=1e-5)
    usage = llm.usage
    assert usage.cached_tokens >= usage.fetched_tokens >= 200 and usage.host_blocks > 64
    assert usage.cached_tokens == 600 or how == "replicas"  # There, a request may move.
    assert_holds_nothing(llm)


@pytest.mark.slow
def test_other_requests_run_while_a_long_prefix_comes_back(checkpoint, monkeypatch):
    monkeypatch.setattr(hosting, "_BYTES_A_TURN", 4 * 256)
    llm = make_llm(checkpoint)
    hits(llm)
    steps = []
    for prompts in [AGENTS[0]], [[5], AGENTS[1]]:
        assert (
            llm.generate(prompts, 6, priority=list(range(len(prompts))), **ENDLESS)[
                -1
            ].cached_tokens
            == 100
        )
        steps.append(llm.usage.steps)
    assert steps == [6, 12]  # The short request takes a step after each 4 of the 25 blocks.


def test_a_request_may_be_cancelled_while_it_is_fetched(checkpoint, monkeypatch):
    monkeypatch.setattr(hosting, "_BYTES_A_TURN", 4 * 256)
    llm = make_llm(checkpoint)
    hits(llm)
    with held(llm):
        running, fetched = (llm.submit(prompt, 20, **ENDLESS) for prompt in ([5], AGENTS[0]))
        after_turns(monkeypatch, 2, fetched.cancel)
    assert len(running.result().tokens) == 20 and not fetched.result().tokens
    assert hits(llm) == [100] * 6
    assert_holds_nothing(llm)


def test_other_weights_find_nothing_there(checkpoint):
    llm = make_llm(checkpoint)
    hits(llm)
    old, llm.model = llm.model, make_llm(checkpoint, seed=1).model
    assert hits(llm) == [0] * 6
    llm.model = old
    assert hits(llm) == [100] * 6


@pytest.mark.parametrize("replicas", [1, exhaustive(2)])
def test_a_saved_cache_has_the_tier(checkpoint, replicas, tmp_path, monkeypatch):
    llm, path = make_llm(checkpoint, replicas=replicas), tmp_path / "cache"
    expected = [text.tokens for text in llm.generate(AGENTS, 6, **ENDLESS)]
    llm.save_cache(path)
    other = make_llm(checkpoint, replicas=replicas)
    with monkeypatch.context() as patch:  # The tier's thread falls many chunks behind the file.
        write = store._write
        patch.setattr(store, "_write", lambda *args: time.sleep(0.005) or write(*args))
        patch.setattr(chunks, "CHUNK_BYTES", 1)
        other.restore_cache(path)
    assert jaxkv.stats(other.cache).host_blocks == 6 * 26 - 64

    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(jaxkv.CacheError, match="checksum"):
        other.restore_cache(path)
    assert [text.tokens for text in other.generate(AGENTS, 6, **ENDLESS)] == expected
    assert other.usage.cached_tokens == 600


def test_keep_and_why_a_prompt_missed(checkpoint):
    llm = make_llm(checkpoint, host_memory=None)
    hits(llm, AGENTS[:2], keep=[True, False])
    for prompt in AGENTS[2:]:
        hits(llm, [prompt])
    assert (llm.usage.kept_blocks, llm.usage.host_blocks) == (26, 0)
    assert hits(llm, AGENTS[:2]) == [100, 0]
    assert hits(llm, [AGENTS[0][:50]]) == [0] and llm.usage.stateless_tokens == 48


def test_a_cancelled_prefill_resumes_where_it_was(checkpoint, monkeypatch):
    llm = make_llm(checkpoint, host_memory=None)
    with held(llm):  # Beside a row that decodes, the budget is no multiple of the block size.
        running, cancelled = (llm.submit(prompt, 20, **ENDLESS) for prompt in ([5], AGENTS[0]))
        after_turns(monkeypatch, 2, cancelled.cancel)
    running.result()
    assert hits(llm, AGENTS[:1]) == [3 * 28]


def test_a_tier_that_holds_nothing_is_refused(checkpoint):
    for size, message in (100, "host_memory must .* a block of 256 bytes"), ("lots", "host_memory"):
        with pytest.raises(ValueError, match=message):
            make_llm(checkpoint, host_memory=size)
