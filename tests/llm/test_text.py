"""`LLM`'s token ids, stop strings and scores."""

import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokenizers

import jaxkv
from jaxkv import Finish, Sampling
from jaxkv._xla.tuning import tuning_for
from jaxkv.engine import device_queue, programs
from jaxkv.engine.compiler import Compiler
from jaxkv.scheduler import shapes
from tests.llm import tiny
from tests.llm.tiny import ids, user

LONG = "the quick brown fox jumps over the lazy dog and "  # 50 tokens: three blocks.


def reciting(*tokens):
    """A processor that makes every sample these tokens, and then the last one for ever."""
    script = jnp.array([*tokens, *tokens[-1:] * (16 - len(tokens))], np.int32)
    return jax.tree_util.Partial(_recite, script)


def _recite(script, logits, sample):
    return logits.at[script[jnp.minimum(sample.length, len(script) - 1)]].add(1e4)


def test_token_ids_run_as_given(llm, checkpoint):
    given = ids("h", "i")  # With no BOS.
    texts = llm.generate([given, np.array(given), jnp.array(given), llm.encode("hi")], 6)
    assert [text.prompt_tokens for text in texts] == [2, 2, 2, 4]
    assert texts[0].tokens == texts[2].tokens == tiny.greedy(checkpoint, given, 6)[0]
    assert texts[3] == llm.generate("hi", 6) == "".join(llm.stream(llm.encode("hi"), 6))
    assert llm.generate(np.array([given] * 2), 6) == texts[:2]
    assert isinstance(texts[0], jaxkv.Completion) and isinstance(llm.usage, jaxkv.Usage)


def test_encode_and_decode(llm):
    encoded = llm.encode([user("hé")], {"add_generation_prompt": False})
    assert llm.decode(encoded) == "user: hé"
    assert (
        llm.decode(jnp.array([*encoded, -1, -1]), skip_special_tokens=False) == "<s>user: hé<end>"
    )
    assert llm.encode("a b", after=encoded) == llm.encode("a b", after=[]) == ids("a", "▁", "b")
    assert (llm.decode([]), llm.decode(ids("a")[0])) == ("", "a")


def test_template_arguments_may_differ_by_prompt(llm):
    texts = llm.chat([[user("a")]] * 2, 1, template_args=[None, {"add_generation_prompt": False}])
    assert texts[0].prompt_tokens - texts[1].prompt_tokens == len("assistant:")


def test_a_stop_string_ends_the_text_and_the_work(llm):
    options = {"stop": ["xyz", "bcd"], "processor": reciting(*ids(*"abcbcdef")), "top_logprobs": 1}
    text = llm.generate("hi", 200, **options)
    assert (text, text.finish, text.stop_string) == ("abc", Finish.STOP, "bcd")
    assert text.tokens == ids(*"abcbcd") and len(text.logprobs) == len(text.top_tokens) == 6
    assert llm.usage.new_tokens == 6 and llm.usage.computed_tokens == 4 + 5
    del options["top_logprobs"]
    assert list(llm.stream("hi", 200, **options)) == ["a", "bc"]
    at_the_limit, cut = llm.generate(["hi"] * 2, [6, 5], **options)
    assert (at_the_limit, at_the_limit.finish) == ("abc", Finish.STOP)
    assert (cut, cut.finish, cut.stop_string) == ("abcbc", Finish.LENGTH, None)


def test_special_tokens_can_be_kept_but_for_the_stop_token(llm):
    processor = reciting(*ids("a", "<end>", "b", "</s>"))
    assert llm.generate("hi", processor=processor) == "ab"
    assert llm.generate("hi", processor=processor, skip_special_tokens=False) == "a<end>b"
    ended = llm.generate("hi", processor=processor, stop="<end>")
    assert (ended, ended.stop_string, len(ended.tokens)) == ("a", "<end>", 2)


def test_each_sample_stops_at_its_own_prompts_string_and_leaves_the_others_alone(llm):
    """There are more samples than rows, so some start after their siblings were stopped."""
    options = {"n": 20, "sampling": Sampling(), "seed": 0, "stop_tokens": ()}
    stops = [list("abcdefghijklm"), None, list("ABCDEFGHIJKLM")]
    free = llm.generate([LONG, "hi", LONG], 24, **options)
    stopped = llm.generate([LONG, "hi", LONG], 24, stop=stops, **options)
    for strings, texts, whole_texts in zip(stops, stopped, free, strict=True):
        for text, whole in zip(texts, whole_texts, strict=True):
            end = min((whole.index(s) for s in strings or () if s in whole), default=None)
            assert text == whole[:end] and text.tokens == whole.tokens[: len(text.tokens)]
            assert text.finish == (Finish.LENGTH if end is None else Finish.STOP)
    assert 20 < sum(text.finish == Finish.STOP for texts in stopped for text in texts) <= 40


@pytest.mark.slow
def test_steps_in_bulk_run_little_past_a_stop_string(checkpoint, monkeypatch):
    """An accelerator runs many steps in one program."""
    monkeypatch.setattr(device_queue, "tuning_for", lambda _: tuning_for("gpu"))
    llm = jaxkv.LLM(checkpoint, memory=tiny.MEMORY)
    whole = llm.generate("f" * 9, 40, stop_tokens=())
    text = llm.generate("f" * 9, 40, stop_tokens=(), stop=whole[2:4])
    assert text == whole[: whole.index(whole[2:4])] and len(text.tokens) < 12
    assert text.tokens == whole.tokens[: len(text.tokens)]
    assert llm.usage.computed_tokens <= text.prompt_tokens + len(text.tokens) - 1 + 3


@pytest.mark.slow
def test_a_large_model_decodes_in_its_first_shape_while_the_others_compile(
    llm, checkpoint, monkeypatch
):
    expected, packed, run = llm.generate("hi", 40, stop_tokens=()), [], Compiler.run

    def spy(compiler, program, *arguments, **static):
        packed.extend([static["shape"].packed] if program is programs.forward else [])
        return run(compiler, program, *arguments, **static)

    monkeypatch.setattr(Compiler, "run", spy)
    monkeypatch.setattr(shapes, "LARGE_MODEL", 0)
    large = jaxkv.LLM(checkpoint, memory=tiny.MEMORY)
    assert large.generate("hi", 40, stop_tokens=()).tokens == expected.tokens
    assert packed == [True] * 33 + [False] * 7


def test_scores_equal_a_forward_pass_and_share_their_context(llm, checkpoint):
    reply = llm.generate(LONG, 5, salt="apart")
    chat = [user("hi")]
    pairs = [(LONG + "he", "runs"), (LONG, reply.tokens), (chat, "so"), (ids("a"), "b"), (LONG, "")]
    wanted = [ids(*"runs"), reply.tokens, ids(*"so"), ids("b"), []]
    scores, model = llm.score(pairs), llm.model
    for (context, _), tokens, score in zip(pairs, wanted, scores, strict=True):
        context = context if context == ids("a") else llm.encode(context)
        text = np.pad(context + tokens, (0, 128 - len(context + tokens)))
        logprobs = np.asarray(jax.nn.log_softmax(model.forward(text[None].astype(np.int32))))[0]
        exact = [logprobs[len(context) - 1 + i, token] for i, token in enumerate(tokens)]
        assert score.tokens == tokens and score.total == pytest.approx(sum(exact), abs=1e-3)
        np.testing.assert_allclose(score.logprobs, exact, atol=1e-4)
    assert [score.is_greedy for score in scores] == [False, True, False, False, True]
    assert [score.cached_tokens for score in scores[:2]] == [0, 48]
    assert llm.usage.new_tokens == sum(map(len, wanted)) and llm.score([]) == []
    assert llm.generate(LONG, 5).cached_tokens == 48


def test_the_last_token_of_a_pair_needs_no_room(llm):
    (score,) = llm.score([(ids("a") * 1000, ids("b") * 25)])
    assert len(score.logprobs) == 25 and math.isfinite(score.total)


def test_scoring_takes_turns_with_samples_that_are_under_way(llm):
    expected, (alone,) = llm.generate("f" * 9, 50, stop_tokens=()), llm.score([(LONG, "runs")])
    stream = llm.stream("f" * 9, 50, stop_tokens=())
    start, (score,) = next(stream), llm.score([(LONG, "runs")])
    assert score.total == pytest.approx(alone.total, abs=1e-4) and score.cached_tokens == 48
    assert start + "".join(stream) == expected


def test_a_contexts_last_space_and_a_token_that_spans_a_pair_are_scored(checkpoint):
    spec = tiny.tokenizer_json()
    spec["model"]["vocab"]["▁A"] = spec["model"]["vocab"].pop("6")
    spec["model"]["vocab"]["so"] = spec["model"]["vocab"].pop("5")
    spec["model"]["merges"] = [["▁", "A"], ["s", "o"]]
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(spec))
    llm = jaxkv.LLM(checkpoint, tokenizer=tokenizer, memory=tiny.MEMORY)
    pairs = ("so ", "A"), ("so", " A"), ("so ", "B"), ("so", " B"), ("s", "o")
    wanted = [ids("6"), ids("6"), ids("▁", "B"), ids("▁", "B"), ids("5")]
    assert [score.tokens for score in llm.score(pairs)] == wanted


def test_nan_is_warned_of_on_every_path(llm):
    llm.model = jax.tree.map(lambda weight: weight * np.float32("nan"), llm.model)
    calls = (
        lambda: llm.generate("hi", 4),
        lambda: llm.chat([user("hi")], 4, stop="."),
        lambda: list(llm.stream("hi", 4)),
        lambda: llm.submit("hi", 4).result(),
        lambda: list(llm.submit("hi", 4)),
        lambda: llm.score([("hi", "ho")]),
    )
    for call in calls:
        with pytest.warns(UserWarning, match="NaN logits"):
            result = call()
    assert math.isnan(result[0].total) and len(result[0].logprobs) == 2 and not result[0].is_greedy
