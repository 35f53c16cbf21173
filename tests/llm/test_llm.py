"""`LLM`. A batch of 1, one of 2 to 4 and a larger one each compile for seconds."""

import itertools
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Finish, Sampling
from jaxkv.engine import compiler
from jaxkv.llm.weights import Weights
from jaxkv.replicas import Replicas
from tests.generation import toy
from tests.llm import tiny
from tests.llm.engines import after_turns, held
from tests.llm.tiny import user
from tests.models.checkpoints import FIXTURES
from tests.platforms import pretend_to_be_on

LONG = "the quick brown fox jumps over the lazy dog and "  # 50 tokens: three blocks.
PROMPTS = [LONG + "runs", "hi", LONG + "sleeps"]


def used_blocks(llm):
    return int(jaxkv.stats(llm.cache).used_blocks)


def test_generate_equals_forward_passes(llm, checkpoint):
    texts = llm.generate(PROMPTS, 12)
    for prompt, text in zip(PROMPTS, texts, strict=True):
        tokens, logprobs = tiny.greedy(checkpoint, llm.encode(prompt), 12)
        assert text.tokens == tokens and text == tiny.text_of(llm._tokenizer, tokens, is_cut=True)
        np.testing.assert_allclose(text.logprobs, logprobs, atol=1e-4)
    assert [text.prompt_tokens for text in texts] == [54, 4, 56]
    assert [text.cached_tokens for text in texts] == [0, 0, 48]
    usage = llm.usage
    assert (usage.prompt_tokens, usage.cached_tokens, usage.new_tokens) == (114, 48, 36)
    assert usage.computed_tokens == 114 - 48 + 3 * 11
    assert 0 < usage.first_token_seconds < usage.seconds and usage.peak_blocks >= 7


def test_a_string_gives_a_string_and_the_cache_is_kept(llm):
    cold, warm = llm.generate(LONG, 8), llm.generate(LONG, 8)
    assert isinstance(cold, str) and cold == warm
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 48)
    assert llm.generate(LONG, 8, salt="tenant").cached_tokens == 0
    assert llm.generate(LONG, 8, salt="tenant").cached_tokens == 48
    assert pickle.loads(pickle.dumps(cold)).tokens == cold.tokens
    assert llm.generate([]) == llm.chat([]) == []


def test_a_whole_chat_compiles_once(llm, checkpoint):
    messages = [user("hello there")]
    reply = llm.chat(messages, 6)
    ids = llm.encode("<s>user: hello there<end>assistant:")
    assert reply.tokens == tiny.greedy(checkpoint, ids, 6)[0]
    for turn in (1, 2, 3):
        messages += [{"role": "assistant", "content": reply}, user(LONG * turn)]
        before = llm.usage.prompt_tokens
        reply = "".join(llm.stream(messages, 10 * turn, sampling=Sampling(0.1 * turn)))
        assert llm.usage.compile_seconds == 0 and llm.usage.cached_tokens >= before // 16 * 16


def test_several_conversations(llm):
    chats = [[user("one")], [user("two")]]
    assert [r.tokens for r in llm.chat(chats, 6)] == [llm.chat(c, 6).tokens for c in chats]


def test_stop_tokens_end_the_text_and_stay_out_of_it(llm, checkpoint, tmp_path):
    free = llm.generate("hi", 12, stop_tokens=())
    assert free.finish == Finish.LENGTH and len(free.tokens) == 12
    stop = free.tokens[5]
    length = free.tokens.index(stop)
    tiny.write_json(
        tiny.write_checkpoint(tmp_path) / "generation_config.json", {"eos_token_id": stop}
    )
    stopping = jaxkv.LLM(tmp_path, memory=tiny.MEMORY)
    text = stopping.generate("hi", 12)
    assert text.finish == Finish.STOP and text.tokens == free.tokens[: length + 1]
    assert text == llm.generate("hi", length) == "".join(stopping.stream("hi", 12))


def test_output_ends_at_max_seq_len(llm):
    text = llm.generate("a" * 1019, 50, stop_tokens=())
    assert (text.prompt_tokens, len(text.tokens), text.finish) == (1021, 3, Finish.LENGTH)


def test_sampling_is_fresh_unless_seeded(llm):
    def draw(seed):
        return llm.generate("hi", 12, sampling=Sampling(), seed=seed, stop_tokens=()).tokens

    assert draw(1) == draw(1)
    assert len({tuple(draw(seed)) for seed in (1, 2, 2**32 + 1, None, None)}) == 5
    cold, hot, _ = llm.generate(["hi"] * 3, 12, sampling=Sampling([0, 1, 0]), seed=0)
    assert cold.tokens == llm.generate("hi", 12).tokens != hot.tokens


def test_n_samples_share_a_prefill(llm):
    samples = llm.generate(LONG, 8, n=2, sampling=Sampling(), seed=0, stop_tokens=())
    assert len(samples) == 2 and samples[0].tokens != samples[1].tokens
    assert llm.usage.computed_tokens == 49 + 2 * 8
    assert llm.generate([LONG], 8, n=1) == [[llm.generate(LONG, 8)]]


def test_each_llm_draws_its_own_hash_key(llm, checkpoint):
    keys = [each.cache.block_state.key for each in (llm, jaxkv.LLM(checkpoint, memory=tiny.MEMORY))]
    assert keys[0].any() and (keys[0] != keys[1]).any()


def test_a_stream_comes_in_pieces_and_adds_up(llm):
    options = {"sampling": Sampling(), "seed": 3, "stop_tokens": ()}
    stream = llm.stream(LONG, 60, **options)
    first = next(stream)
    assert 0 < llm.usage.new_tokens < 60
    assert first + "".join(stream) == llm.generate(LONG, 60, **options)


def test_a_dropped_stream_holds_nothing(llm):
    stream = llm.stream(LONG, 60, stop_tokens=())
    next(stream)
    assert used_blocks(llm) > 0
    del stream
    assert used_blocks(llm) == 0
    assert llm.generate(LONG, 4).cached_tokens == 48


def test_paused_streams_give_way_and_resume(llm):
    """Three of these are more than the pool holds."""
    prompts = [letter * 900 for letter in "fgh"]  # After these, the model writes text.
    expected = [llm.generate(prompt, 60, stop_tokens=()) for prompt in prompts]
    streams = [llm.stream(prompt, 60, stop_tokens=()) for prompt in prompts[:2]]
    starts = [next(stream) for stream in streams]
    assert used_blocks(llm) >= 57
    assert llm.generate(prompts[2], 60, stop_tokens=()) == expected[2]
    assert [a + "".join(b) for a, b in zip(starts, streams, strict=True)] == expected[:2]


def test_threads_get_what_they_would_alone(llm):
    expected = [llm.generate(prompt, 20) for prompt in PROMPTS]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: llm.generate(prompt, 20), PROMPTS)) == expected


def test_interleaved_streams_share_each_step(llm):
    prompts = [letter * 9 for letter in "fghi"]
    expected = llm.generate(prompts, 20, stop_tokens=())
    with held(llm):
        streams = [llm.stream(prompt, 20, stop_tokens=()) for prompt in prompts]
    columns = zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)
    assert list(map("".join, columns)) == expected and llm.usage.steps == 20


def test_a_stream_that_nobody_reads_stops_and_later_goes_on(llm):
    expected = llm.generate("f" * 9, 90, stop_tokens=())
    stream = llm.stream("f" * 9, 90, stop_tokens=())
    start, usage = next(stream), llm.usage
    llm.generate("hi", 90, stop_tokens=())
    assert usage.new_tokens < 40 and used_blocks(llm) == 0
    assert start + "".join(stream) == expected


def test_submitted_requests_join_the_batch_and_can_be_cancelled(llm, monkeypatch):
    expected = llm.generate(PROMPTS, 20, stop_tokens=())
    with held(llm):
        first, cancelled = (llm.submit(prompt, 20, stop_tokens=()) for prompt in PROMPTS[:2])
        assert not first.done and first.usage.new_tokens == 0
        after_turns(monkeypatch, 5, cancelled.cancel)
    assert llm.submit(PROMPTS[2], 5, stop_tokens=()).result().tokens == expected[2].tokens[:5]
    assert "".join(first) == first.result() == expected[0] and first.done and cancelled.done
    partial = cancelled.result()
    assert (partial.tokens, partial.finish) == (expected[1].tokens[:5], Finish.RUNNING)
    llm.submit(LONG, 500)  # Dropping it cancels it.


def test_limits_seeds_and_salts_may_differ_by_prompt(llm):
    options = {"sampling": Sampling(), "stop_tokens": ()}
    texts = llm.generate([LONG] * 3, [3, 9, 6], seed=[1, 2, 1], salt=["a", "b", "a"], **options)
    assert [len(text.tokens) for text in texts] == [3, 9, 6]
    assert [text.cached_tokens for text in texts] == [0, 0, 48]
    assert texts[1].tokens == llm.generate(LONG, 9, seed=2, **options).tokens
    assert texts[0].tokens == texts[2].tokens[:3] != texts[1].tokens[:3]


def test_a_shaped_request_joins_a_plain_one_and_leaves_it_alone(llm):
    expected = llm.generate("hi", 40, stop_tokens=())
    plain = llm.stream("hi", 40, stop_tokens=())
    start, banned = next(plain), expected.tokens[0]
    processor = jax.tree_util.Partial(toy.ban, banned)
    shaped = llm.generate("hi", 4, processor=processor, top_logprobs=2)
    assert shaped.top_tokens[0] == [banned, shaped.tokens[0]] and len(shaped.top_logprobs) == 4
    assert start + "".join(plain) == expected and expected.top_tokens is None
    with pytest.warns(UserWarning, match="no token was allowed, so 1 of 1 samples ended as"):
        failed = llm.generate("hi", 4, processor=lambda logits, _: logits - np.inf)
    assert (failed, failed.finish) == ("", Finish.ERROR)


def test_a_request_keeps_the_values_that_its_processor_read_when_it_was_submitted(llm):
    bias, requests = np.zeros(320, np.float32), []
    processor = jaxkv.Processor(
        apply=lambda logits, sample: (
            (logits + bias).at[sample.state].add(1e4 * jnp.float32(sample.length))
        ),
        init=lambda _: np.int32(token + 10),
    )
    for token in 270, 271:
        bias[:] = 1e3 * (np.arange(320) == token)
        requests.append(llm.submit("hi", 2, processor=processor))
    assert [request.result().tokens for request in requests] == [[270, 280], [271, 281]]


def test_threads_that_outgrow_the_pool_do_not_evict_each_other(llm):
    def streamed(prompt):
        return next(llm.stream(prompt, 4, stop_tokens=0))

    with ThreadPoolExecutor(4) as pool:
        prompts = [letter * 1000 for letter in "fghi"]
        results = list(pool.map(lambda prompt: llm.generate(prompt, 4), prompts))
        assert jaxkv.stats(llm.cache).prompt_tokens == 4 * 1002  # Each was admitted once.
        assert [*pool.map(streamed, prompts[:3])] == [text[0] for text in results[:3]]
        assert jaxkv.stats(llm.cache).prompt_tokens == 7 * 1002


def test_an_interrupt_keeps_the_prefixes_and_leaks_nothing(llm, monkeypatch):
    previous, main = signal.signal(signal.SIGINT, signal.default_int_handler), threading.get_ident()
    after_turns(monkeypatch, 4, lambda: signal.pthread_kill(main, signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        llm.generate(PROMPTS, 900, stop_tokens=())
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert used_blocks(llm) == 0
    assert llm.generate(LONG, 4).cached_tokens == 48


def test_a_thread_that_outlives_the_main_one_can_still_compile(llm, checkpoint, monkeypatch):
    expected, ended = llm.generate("hi", 4), ThreadPoolExecutor()
    ended.shutdown()  # Python does this to every pool when the main thread ends.
    monkeypatch.setattr(compiler, "_threads", lambda: ended)
    assert jaxkv.LLM(checkpoint, memory=tiny.MEMORY).generate("hi", 4) == expected


def test_a_failed_step_leaves_it_usable(llm, monkeypatch):
    expected = llm.generate(LONG, 8)
    after_turns(monkeypatch, 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.generate(LONG, 8)
    assert llm.generate(LONG, 8) == expected


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda llm: llm.generate(["a", "b" * 1022]), ValueError, "prompt 1: .*1024, got 1024"),
        (lambda llm: llm.generate("a\ud800"), ValueError, "character 2 is not valid Unicode"),
        (lambda llm: llm.generate(None), TypeError, "a string or a list of strings, got None"),
        (lambda llm: llm.generate([1, 2]), TypeError, "got 1 at index 0"),
        (lambda llm: llm.generate([user("a")]), TypeError, r"Pass a conversation to chat\(\)"),
        (lambda llm: llm.generate("a", 0), ValueError, "max_new_tokens must be at least 1"),
        (lambda llm: llm.generate("a", n=0), ValueError, "n must be at least 1"),
        (lambda llm: llm.generate(["a"], [1, 2]), ValueError, "each of the 1 prompts, got 2"),
        (lambda llm: llm.submit("a", top_logprobs=321), ValueError, "at most the vocabulary's"),
        (lambda llm: llm.submit(["a", "b"]), TypeError, "takes one prompt"),
        (lambda llm: llm.generate("a", priority=0.5), TypeError, "priority must be an integer"),
        (lambda llm: llm.generate("a", seed=-1), ValueError, "seed must be at least 0"),
        (lambda llm: llm.generate("a", stop_tokens=["."]), TypeError, "stop token must be an int"),
        (lambda llm: llm.generate("a", sampling=Sampling(top_p=2)), ValueError, "top_p must be"),
        (lambda llm: llm.chat("hi"), TypeError, "expected a list of messages"),
        (lambda llm: llm.chat([{"role": "user"}]), TypeError, "a message must be like"),
        (lambda llm: llm.stream(["a", "b"]), ValueError, r"several prompts to generate\(\)"),
        (lambda llm: llm.encode(["a", "b"]), TypeError, "takes one prompt"),
        (lambda llm: llm.generate([[1, 320]]), ValueError, "0 .. 319, got 320 at index 1"),
        (lambda llm: llm.generate([[1, 2], [1, -1]]), ValueError, "prompt 1: .*padding out"),
        (lambda llm: llm.generate([[1, 2.5]]), ValueError, "one list of integers"),
        (lambda llm: llm.generate([[1] * 1024]), ValueError, "shorter than max_seq_len"),
        (lambda llm: llm.decode([[1], [2]]), TypeError, "pass each row"),
        (lambda llm: llm.generate([[]]), ValueError, "at least one message or token id"),
        (lambda llm: llm.generate("a", key=0), TypeError, "Write seed="),
        (lambda llm: llm.encode("a", add_special_tokens=False), TypeError, "Write after="),
        (lambda llm: llm.score([("a", ["b", "c"])]), ValueError, r"for c in choices"),
        (lambda llm: llm.score([("a", [user("b")])]), ValueError, "a string or token ids"),
        (lambda llm: llm.generate("a", stop=""), ValueError, "must not be empty"),
        (lambda llm: llm.generate("a", stop=[2]), TypeError, "write stop_tokens="),
        (lambda llm: llm.generate("a", stop=[["."], []]), ValueError, "each of the 1 prompts"),
        (lambda llm: llm.generate("a", Sampling()), TypeError, "write sampling="),
        (lambda llm: llm.generate("a", temperature=0.7), TypeError, r"Sampling\(temperature=0.7"),
        (lambda llm: llm.chat([user("a")], tools=[]), TypeError, r'template_args=\{"tools": '),
        (lambda llm: llm.stream("a", max_tokens=5), TypeError, "Write max_new_tokens=5"),
        (lambda llm: llm.submit("a", sed=5), TypeError, r"Did you mean seed\?"),
        (lambda llm: jaxkv.LLM(model="a/b"), TypeError, r"LLM\(\) .*name_or_folder='a/b'"),
        (lambda llm: jaxkv.generate(seed=3), TypeError, r"key=jax.random.key\(3\)"),
        (lambda llm: llm.score(("a", "b")), TypeError, "expected a list of pairs"),
        (lambda llm: llm.score([("a", "b"), ("a", "b" * 1023)]), ValueError, "prompt 1: .*1026"),
        (lambda llm: llm.stream("b" * 2000), ValueError, "max_seq_len"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(llm, call, error, message):
    with pytest.raises(error, match=message):
        call(llm)
    assert jaxkv.stats(llm.cache).prompt_tokens == 0


def test_prompts_that_the_model_cannot_take(tmp_path):
    spec = tiny.tokenizer_json(before=())
    spec["model"]["vocab"] |= {chr(0x4E00 + id): id for id in range(len(tiny.VOCAB), 400)}
    llm = jaxkv.LLM(tiny.write_checkpoint(tmp_path, spec=spec), memory=tiny.MEMORY)
    with pytest.raises(ValueError, match="prompt 1: it is empty"):
        llm.generate(["a", ""])
    with pytest.raises(ValueError, match="ids below 320, its tokenizer gave 399"):
        llm.generate(chr(0x4E00 + 399))


def test_prefixes_survive_a_restart_but_not_new_weights(llm, checkpoint, tmp_path):
    path, cold = tmp_path / "cache.safetensors", llm.generate(LONG, 8)
    paused = llm.stream(LONG, 80, stop_tokens=())
    start = next(paused)
    llm.save_cache(path)
    assert start + "".join(paused) == llm.generate(LONG, 80, stop_tokens=())

    later = jaxkv.LLM(checkpoint, memory=tiny.MEMORY)
    later.restore_cache(path)
    warm = later.generate(LONG, 8)
    assert warm.tokens == cold.tokens and warm.cached_tokens == 48

    other = jaxkv.LLM(tiny.write_checkpoint(tmp_path, seed=1), memory=tiny.MEMORY)
    other.generate(LONG, 1)
    with pytest.raises(jaxkv.CacheError, match="fingerprint"):
        other.restore_cache(path)
    assert other.generate(LONG, 1).cached_tokens == 48


def test_a_file_that_llm_saved_in_version_1_of_the_format_keeps_hitting(llm, checkpoint):
    cold = llm.generate(LONG, 8)
    later = jaxkv.LLM(checkpoint, memory=tiny.MEMORY)
    later.restore_cache(Path(__file__).with_name("version1.safetensors"))
    warm = later.generate(LONG, 8)
    assert warm.tokens == cold.tokens and warm.cached_tokens == 48
    chex.assert_trees_all_close(warm.logprobs, cold.logprobs, atol=1e-4)


def test_the_fingerprint_that_users_files_hold_never_changes():
    weights = Weights(jaxkv.models.load(FIXTURES / "gemma3"), None, Replicas.of(None, None))
    first = "0f0cd00a3929c145a3b37ba15bfaf23f399081e030ef3ae84269884efe83622f"
    assert (weights.fingerprint(like=first), weights.fingerprint()) == (
        first,
        "2:bc4a5a4b42b9c0059e0ad5d975bf8406",
    )


def test_a_t4_gets_float16_and_the_block_size_that_is_asked_for(checkpoint, monkeypatch):
    monkeypatch.setattr("jaxkv.llm.loading.default_dtype", jaxkv.llm.sizing.default_dtype)
    pretend_to_be_on("gpu", monkeypatch)
    config = jaxkv.LLM(checkpoint, memory=tiny.MEMORY, block_size=32)._served.config
    assert (config.dtype, config.block_size) == (np.float16, 32)
    with pytest.raises(ValueError, match="block_size must be at least 1, got 0"):
        jaxkv.LLM("not/fetched", block_size=0)


def test_few_kv_heads_are_repeated_within_the_memory_unless_nothing_is_split(checkpoint):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("model",))
    pool = jaxkv.LLM(checkpoint, memory="1MiB", mesh=mesh).cache.pages.values
    assert pool.nbytes == 4 * pool.addressable_shards[0].data.nbytes == 2**20
    whole = jaxkv.LLM(checkpoint, memory=tiny.MEMORY, mesh=mesh, head_axis=None)
    assert whole.cache.pages.values.sharding.is_fully_replicated


@pytest.mark.slow
def test_a_mesh_gives_the_same_tokens_and_takes_a_saved_cache(llm, checkpoint, tmp_path):
    expected = llm.generate(LONG, 8)
    llm.save_cache(tmp_path / "cache")
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices("cpu"))
    sharded = jaxkv.LLM(checkpoint, memory=tiny.MEMORY, mesh=mesh)
    sharded.restore_cache(tmp_path / "cache")
    text = sharded.generate(LONG, 8)
    assert text.tokens == expected.tokens and text.cached_tokens == 48
    assert "".join(sharded.stream(LONG, 8)) == expected and sharded.usage.compile_seconds == 0
    chex.assert_trees_all_close(text.logprobs, expected.logprobs, atol=1e-4)
    pages = jax.tree.leaves(sharded.cache.pages)
    assert sum(page.addressable_shards[0].data.nbytes for page in pages) == 2**20 // 2
    sharded.model = llm.model  # From one device.
    text = sharded.generate(LONG, 8)
    assert sharded.usage.compile_seconds == 0
    assert text.tokens == expected.tokens and text.cached_tokens == 48
