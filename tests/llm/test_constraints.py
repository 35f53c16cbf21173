"""`schema`, `regex` and `choices`, on a model that by itself writes noise."""

import json
import re

import jax
import jax.numpy as jnp
import jsonschema
import pytest

import jaxkv
from jaxkv import Finish, Sampling
from jaxkv.llm import constraints
from tests.generation import toy
from tests.llm import tiny
from tests.llm.tiny import user

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "age": {"$ref": "#/$defs/age"}},
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"age": {"type": "integer", "minimum": 0, "maximum": 120}},
}
PATTERN, CHOICES = r"\d{3}/[a-c]{2}é", [" yes", "no", 'no "way"']
SAMPLING = {"sampling": Sampling(), "seed": 0}


class Person:
    @classmethod
    def model_json_schema(cls):
        return SCHEMA


def generate_each(llm, **options):
    constraints = {
        "schema": [Person, None, None, None],
        "regex": [None, PATTERN, None, None],
        "choices": [None, None, CHOICES, None],
    }
    return llm.generate(["a", "b", "c", "d"], 80, n=4, **constraints, **SAMPLING, **options)


def assert_each_follows(people, codes, answers, _):
    assert {text.finish for text in people + codes + answers} == {Finish.STOP}
    for text in people:
        jsonschema.validate(json.loads(text), SCHEMA)
    assert all(re.fullmatch(PATTERN, text) for text in codes) and len(set(codes)) > 1
    assert set(answers) <= set(CHOICES)


def test_each_request_follows_its_own_grammar_and_a_free_one_is_left_alone(llm, caplog):
    results = generate_each(llm)
    assert_each_follows(*results)
    assert results[3] == llm.generate(["a", "b", "c", "d"], 80, n=4, **SAMPLING)[3]
    with jax.log_compiles():
        texts = llm.generate(["a", "b", "c", "d"], 80, n=4, schema={"type": "boolean"}, **SAMPLING)
    assert {text for each in texts for text in each} == {"true", "false"}
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_grammars_hold_through_guesses_and_preemption(checkpoint, llm):
    options = {"memory": "64KiB", "speculate": toy.Liar(jaxkv.SuffixDrafter(3)), "max_seq_len": 96}
    with jaxkv.LLM(checkpoint, **options) as tight:
        assert generate_each(tight) == generate_each(llm) and tight.usage.drafted_tokens > 0


def test_no_other_option_gets_round_a_grammar(llm):
    def allow_all(logits, sample):
        return jnp.zeros_like(logits)

    quote, *_ = llm.encode('"', after=[50])
    options = {"processor": allow_all, "stop_tokens": [quote], "seed": 0, "choices": ['a"b']}
    assert llm.chat([user("hi")], sampling=Sampling(min_tokens=30), **options) == 'a"b'
    biased = Sampling(0, logit_bias={tiny.EOS: 100})
    assert "".join(llm.stream("hi", sampling=biased, choices=["abc"], stop_tokens=[])) == "abc"


def test_an_answer_may_spell_a_special_token_or_hold_any_character(llm):
    for text in "a</s>b", "a\x7f\0b":
        assert llm.generate("a", choices=[text]) == text
        assert json.loads(llm.generate("a", schema={"const": text[:2]})) == text[:2]


def test_a_reply_that_is_cut_says_so(llm):
    with pytest.warns(UserWarning, match="the token limit cut 1 of 1 replies"):
        reply = llm.generate("a", 5, schema=SCHEMA)
    assert (reply, reply.finish) == ('{"nam', Finish.LENGTH)


def test_a_matcher_that_gives_up_ends_its_sample_in_an_error(llm, monkeypatch):
    def start(matchers, grammar, start=constraints.Matchers.start):
        matcher = start(matchers, grammar)
        matcher.consume_token(tiny.BOS)
        return matcher

    monkeypatch.setattr(constraints.Matchers, "start", start)
    with pytest.warns(UserWarning, match="a constraint could not be followed"):
        results = llm.generate(["a", "b"], 4, regex=["a*", None])
    assert [result.finish for result in results] == [Finish.ERROR, Finish.LENGTH]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced: .*uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 5, "maximum": 1}}, "Unsatisfiable"),
        ({"schema": {"x-guidance": {"lenient": True}, "not": {}}}, "cannot be enforced"),
        ({"schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"schema": "{"}, "schema"),
        ({"schema": int}, "must be a JSON schema"),
        ({"regex": "(?=a)b"}, "look-around"),
        ({"regex": re.compile("a", re.IGNORECASE)}, "write the flags"),
        ({"regex": r"[^\s\S]"}, "no text can follow it"),
        ({"schema": {"name": "a", "schema": SCHEMA}}, "got one inside"),
        ({"choices": []}, "one string or more"),
        ({"choices": "ab"}, "one string or more"),
        ({"choices": ["a"], "regex": "a"}, "one of schema, regex and choices"),
        ({"regex": ["a", "b"]}, "one for each of the 1 prompts"),
        ({"tool_choice": "required"}, "has no tools"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        ({"sampling": Sampling(0, logit_bias={320: 1})}, r"must be in 0 \.\. 319"),
    ],
)
def test_what_cannot_be_enforced_is_refused_at_the_call(llm, options, error):
    with pytest.raises(ValueError, match=error) as caught:
        llm.submit("a", **options)
    assert "\n" not in str(caught.value)
