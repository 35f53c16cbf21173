"""Thoughts and calls in each family's format: reading them, holding to them, and the next turn."""

import copy
import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest
import transformers
from flax import nnx

import jaxkv
from jaxkv.llm.constraints import Matchers
from jaxkv.llm.grammars import checked_tool_choice, write_grammar
from jaxkv.llm.replies import Reply
from jaxkv.llm.results import Completion
from jaxkv.llm.tokenizer import Tokenizer
from tests.llm import tiny
from tests.llm.tiny import user

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}, "n": {"type": "integer", "const": 1}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": PARAMETERS | {"required": ["city", "n"], "additionalProperties": False},
        },
    }
    for name in ("get", "get_all")
]
CALL = {"type": "function", "function": {"name": "get", "arguments": {"city": "Oslo", "n": 1}}}
ARGUMENTS = json.dumps(CALL["function"]["arguments"])
JSON_CALL = json.dumps(CALL["function"])
HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
XML_ARGUMENTS = "<parameter=city>\nOslo\n</parameter>\n<parameter=n>\n1\n</parameter>\n"
XML_CALL = f"<tool_call>\n<function=get>\n{XML_ARGUMENTS}</function>\n</tool_call>"
THINK = "<think>\nHm.\n</think>\n\n"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# By family: its special tokens, other signs in its template, thoughts, an answer's start, a call.
FORMATS = {
    "gpt-oss": (
        HARMONY,
        "",
        ANALYSIS,
        FINAL,
        f"<|channel|>commentary to=functions.get json<|message|>{ARGUMENTS}",
    ),
    "gemma4": (
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'],
        "",
        "<|channel>thought\nHm.\n<channel|>",
        "",
        '<|tool_call>call:get{city:<|"|>Oslo<|"|>,n:1}<tool_call|>',
    ),
    "qwen3": (TAGS, "", THINK, "", f"<tool_call>\n{JSON_CALL}\n</tool_call>"),
    "tags_of_text": ([], "".join(TAGS), THINK, "", f"<tool_call>\n{JSON_CALL}\n</tool_call>"),
    "qwen3.5": (TAGS, "<tool_call><function=", THINK, "", XML_CALL),
    "lfm2": (
        ["<|tool_call_start|>", "<|tool_call_end|>"],
        "",
        "",
        "",
        "<|tool_call_start|>[get(city='Oslo', n=1)]<|tool_call_end|>",
    ),
    "ministral3": (
        ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"],
        "",
        "[THINK]Hm.[/THINK]",
        "",
        f"[TOOL_CALLS]get[ARGS]{ARGUMENTS}",
    ),
    "granite": (["<|tool_call|>"], "", "", "", f"<|tool_call|>[{JSON_CALL}]"),
    "llama3": ([], '"parameters": ', "", "", JSON_CALL.replace("arguments", "parameters")),
}
# It has the last thoughts before a call, under gpt-oss's name for them.
HARMONY_TEMPLATE = """{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}
{%- if m.role != 'assistant' %}<|message|>{{ m.content }}<|end|>
{%- elif m.tool_calls %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant
{%- set f = m.tool_calls[0].function -%}
<|channel|>commentary to=functions.{{ f.name }} json<|message|>{{ f.arguments | tojson }}</s>
{%- else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"""


def with_signs(checkpoint, special, template):
    pretrained = Tokenizer.load(checkpoint).pretrained
    pretrained.add_tokens(special, special_tokens=True)
    pretrained.chat_template = template
    return pretrained


@pytest.fixture(params=FORMATS)
def family(request, checkpoint):
    special, signs, *texts = FORMATS[request.param]
    return Tokenizer(with_signs(checkpoint, special, tiny.TEMPLATE + f"{{# {signs} #}}")), *texts


def reply_of(tokenizer, prompt="a", tool_choice=None, **options):
    ids, choice = np.array(tokenizer.encode(prompt)), checked_tool_choice(tool_choice, TOOLS)
    return Reply(tokenizer, ids, True, {"tools": TOOLS}, tool_choice=choice, **options)


def ids_of(tokenizer, text):
    return tokenizer.encode_after([tiny.END], text)


def read(reply, text, tokens=None):
    tokens = tokens or ids_of(reply.tokenizer, text)
    completion = Completion(reply.tokenizer.decode(tokens))
    completion.tokens, completion.finish = tokens, jaxkv.Finish.LENGTH
    return reply.read(completion, tokens)


def accepts(reply, text, choices=None):
    matchers = Matchers(reply.tokenizer, len(reply.tokenizer.pretrained), [tiny.EOS])
    matcher = matchers.start(write_grammar(reply, matchers.special, None, None, choices))
    return matcher.consume_tokens([*ids_of(reply.tokenizer, text), tiny.EOS])


def test_a_reply_is_split_into_its_parts(family):
    tokenizer, thoughts, answer, call = family
    reply, thought = reply_of(tokenizer), {"reasoning_content": "Hm."} if thoughts else {}
    assert (
        read(reply, f"{thoughts}{answer}Six.") == {"role": "assistant", "content": "Six."} | thought
    )
    assert (
        read(reply, thoughts + call)
        == {"role": "assistant", "content": "", "tool_calls": [CALL]} | thought
    )
    assert read(reply, "Six. \n") == {"role": "assistant", "content": "Six. \n"}
    cut = read(reply, thoughts + call[: call.index("Oslo")].replace("get", "ge\\"))
    assert cut.get("reasoning_content") == thought.get("reasoning_content")
    assert "tool_calls" not in cut


def test_a_grammar_starts_after_the_thoughts(family):
    tokenizer, thoughts, answer, _ = family
    reply = reply_of(tokenizer)
    assert accepts(reply, f"{thoughts}{answer}Six", ["Six"]) and accepts(
        reply, f"{answer}Six", ["Six"]
    )
    assert not accepts(reply, f"{thoughts}{answer}Ten", ["Six"]) and not accepts(
        reply, thoughts, ["Six"]
    )


def test_tool_choice_holds_a_reply_to_a_call_or_keeps_it_from_one(family):
    tokenizer, thoughts, answer, call = family
    other = {"type": "function", "function": {"name": "get_all"}}
    for choice, allows_call, allows_text in (
        ("required", True, False),
        (CALL, True, False),
        (other, False, False),
    ):
        reply = reply_of(tokenizer, tool_choice=choice)
        assert accepts(reply, thoughts + call) == allows_call
        assert accepts(reply, f"{thoughts}{answer}Six") == allows_text
    reply = reply_of(tokenizer, tool_choice="none")
    assert accepts(reply, f"{thoughts}{answer}Six") and "tool_calls" not in read(reply, call)
    assert not accepts(reply, call) or not reply.format.calls.signs


def test_thoughts_that_the_prompt_has_opened_or_closed(checkpoint):
    tokenizer = Tokenizer(with_signs(checkpoint, TAGS, tiny.TEMPLATE))
    opened, closed = (reply_of(tokenizer, f"a<think>\n{end}") for end in ("", "\n</think>\n\n"))
    assert read(opened, "Hm.</think>Six") == {
        "role": "assistant",
        "content": "Six",
        "reasoning_content": "Hm.",
    }
    assert read(opened, "Hm") == {"role": "assistant", "content": "", "reasoning_content": "Hm"}
    assert accepts(opened, "Hm.</think>\n\nSix", ["Six"]) and not accepts(opened, "Six", ["Six"])
    exact = read(dataclasses.replace(opened, is_exact=True), "Hm.</think>\n\n Six\n")
    assert exact["content"] == " Six\n"
    assert read(closed, "Six") == {"role": "assistant", "content": "Six"}
    assert accepts(closed, "Six", ["Six"]) and not accepts(closed, THINK + "Six", ["Six"])
    assert read(reply_of(tokenizer, prefill="It is "), "six")["content"] == "It is six"


def test_a_sign_that_is_only_spelled_stays_text(checkpoint):
    tokenizer = Tokenizer(with_signs(checkpoint, TAGS, tiny.TEMPLATE))
    text = f"<tool_call>{JSON_CALL}</tool_call>"
    spelled = [tiny.VOCAB.index(f"<0x{byte:02X}>") for byte in text.encode()]
    assert read(reply_of(tokenizer), "", spelled) == {"role": "assistant", "content": text}


def test_a_tokenizers_own_response_template_comes_first(checkpoint):
    pretrained = with_signs(checkpoint, ["<a>", "<b>"], tiny.TEMPLATE)
    fields = {"thinking": {"open": "<a>", "close": "<b>"}, "content": {"close": "</s>"}}
    pretrained.response_template = {"start_anchor": "assistant:", "fields": fields}
    reply = reply_of(Tokenizer(pretrained), [user("<a>")])
    assert read(reply, "<a>Hm.<b>Six") == {
        "role": "assistant",
        "content": "Six",
        "reasoning_content": "Hm.",
    }
    assert accepts(reply, "<a>Hm.<b>Six", ["Six"])


def test_an_old_transformers_leaves_the_reply_whole_and_says_so(checkpoint, monkeypatch):
    reply = reply_of(Tokenizer(with_signs(checkpoint, [], tiny.TEMPLATE + "{# <think></think> #}")))
    monkeypatch.setattr(transformers, "__version__", "5.12.1")
    with pytest.warns(UserWarning, match="transformers 5.25 or later"):
        assert read(reply, THINK + "Six")["content"] == THINK + "Six"


def scripted(llm, text):
    """The options that make the model write this, wherever a grammar lets it."""
    script = jnp.array([*llm.encode(text, after=[tiny.END]), tiny.EOS])

    def follow(logits, sample):
        return logits.at[script[jnp.minimum(sample.length, len(script) - 1)]].add(100)

    return {"processor": follow, "max_new_tokens": 200}


@pytest.fixture
def serve(checkpoint):
    def make(special, template):
        pretrained = with_signs(checkpoint, special, template)
        config = jaxkv.models.load_config(checkpoint)
        config = dataclasses.replace(config, vocab_size=len(pretrained))
        return jaxkv.LLM(
            jaxkv.models.Decoder(config, rngs=nnx.Rngs(0)),
            tokenizer=pretrained,
            memory="2MiB",
            block_size=1,
        )

    return make


def test_gpt_oss_gets_a_clean_next_turn_and_its_hit(serve):
    llm, args = serve(HARMONY, HARMONY_TEMPLATE), {"template_args": {"tools": TOOLS[:1]}}
    asked = [user("hi")]
    reply = llm.chat(asked, **scripted(llm, f"{ANALYSIS}{FINAL}Six."))
    assert copy.deepcopy(reply).message == {
        "role": "assistant",
        "content": "Six.",
        "reasoning_content": "Hm.",
    }
    for message in reply.message, {"role": "assistant", "content": reply}:
        text = llm.decode(llm.encode([*asked, message, user("?")]), skip_special_tokens=False)
        assert f"<|start|>assistant{FINAL}Six.<|end|>" in text

    call = llm.chat(
        asked, **scripted(llm, f"{ANALYSIS}{FINAL}Six."), tool_choice="required", **args
    )
    assert call.message["tool_calls"] == [CALL] and call.finish == jaxkv.Finish.STOP
    result = {"role": "tool", "content": "cold"}
    saved = json.loads(json.dumps(call.message))
    after = llm.chat([*asked, saved, result], 1, **args)
    assert after.cached_tokens >= call.prompt_tokens + len(llm.encode(ANALYSIS, after=[tiny.END]))


def test_a_template_with_no_field_for_thoughts_or_calls_gets_them_as_they_were_written(serve):
    llm, text = serve(TAGS, tiny.TEMPLATE), f"{THINK}One moment.<tool_call>{JSON_CALL}</tool_call>"
    reply = llm.chat([user("hi")], **scripted(llm, text))
    assert reply.message["content"] == "One moment." and reply.message["tool_calls"] == [CALL]
    turns = [user("hi"), reply.message, user("cold")]
    assert llm.decode(llm.encode(turns), skip_special_tokens=False).count(text) == 1
    turns[1]["tool_calls"] = [CALL, CALL]
    with pytest.raises(ValueError, match="no place for the call"):
        llm.encode(turns)
    assert llm.chat([user("hi")], **scripted(llm, text), stop="ment").message["content"] == "One mo"
