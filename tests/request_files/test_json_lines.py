"""What each kind of JSON line gives the tokenizer, and what is said of a bad one."""

import inspect
import json
from array import array

import pytest

from jaxkv.models.checkpoint.library import import_transformers
from jaxkv.request_files import Defaults, Hashes
from tests.llm.tiny import user

ASK, SYSTEM = user("hi"), {"role": "system", "content": "be brief"}
ANSWER, OTHER = ({"role": "assistant", "content": text} for text in ("yes", "no"))
HUMAN, GPT = {"from": "human", "value": "hi"}, {"from": "gpt", "value": "yes"}
IDS = array("i", [4, 5])
FUNCTION = {"name": "tide", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "tide", "arguments": {"port": "Oban"}}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": CALL}],
}
RESULT = {"role": "tool", "content": "noon"}
CONTINUED = {"continue_final_message": True}


def batch(endpoint="chat/completions", **body):
    return {"custom_id": "a", "method": "POST", "url": f"/v1/{endpoint}", "body": body}


@pytest.fixture(params=[False, True], ids=["typed", "trace"])
def prepare(request, read):
    """A line's prompt and template arguments, which both commands must read alike."""

    def prepare(line, **flags):
        (given,) = read("", json.dumps(line), name="a.jsonl", is_trace=request.param)
        try:
            return given.apply_defaults(Defaults(**flags))
        except ValueError as error:
            raise ValueError(f"{given.where}: {error}") from None

    return prepare


@pytest.mark.parametrize(
    ("line", "prompt"),
    [
        ("hi", "hi"),
        ({"text": "hi", "body": "of a mail", "images": [], "tools": None, "system": ""}, "hi"),
        ({"prompt": "hi", "tokens": 2, "text": "another", "completion": " there"}, "hi"),
        ({"prompt": "hi", "text": "!", "tokens": [7], "finish": "stop", "prompt_tokens": 2}, "hi"),
        ({"text": "<s>be brief</s>hi", "system": "be brief", "messages": []}, "<s>be brief</s>hi"),
        ({"chosen": "The sky is blue.", "rejected": "The sky is green."}, "The sky is"),
        (batch("completions", prompt="hi", suffix=None, add_special_tokens=True), "hi"),
        ([4, 5], IDS),
        ({"prompt": [4, 5]}, IDS),
        ({"prompt_token_ids": [4, 5], "token_ids": [6], "hash_ids": None}, IDS),
        ({"input_ids": [0, 4, 5], "attention_mask": [0, 1, 1]}, IDS),
        (batch("completions", prompt=[4, 5]), IDS),
        ([ASK], [ASK]),
        ({"messages": [ASK], "message_mode": "history", "tools": "[]"}, [ASK]),
        ({"messages": json.dumps([ASK])}, [ASK]),
        ({"prompt": [ASK], "chosen": [ANSWER], "rejected": [OTHER]}, [ASK]),
        ({"chosen": [ASK, ANSWER], "rejected": [ASK, OTHER]}, [ASK]),
        ({"prompt": "hi", "messages": [SYSTEM, ASK]}, [SYSTEM, ASK]),
        ({"prompt": "hi", "system": "be brief"}, [SYSTEM, ASK]),
        ({"messages": [SYSTEM, ASK], "system": "be brief"}, [SYSTEM, ASK]),
        ({"conversations": [HUMAN, GPT, HUMAN], "system": "be brief"}, [SYSTEM, ASK, ANSWER, ASK]),
        (batch(messages=[ASK, ANSWER]), [ASK, ANSWER]),
        (batch("responses", input="hi", instructions="be brief", text={"a": 1}), [SYSTEM, ASK]),
        (batch("responses", input=[ASK | {"type": "message"}]), [ASK]),
    ],
    ids=str,
)
def test_every_spelling_of_a_prompt(prepare, line, prompt):
    assert prepare(line) == (prompt, {})


@pytest.mark.parametrize(
    "line",
    [
        {"messages": [ASK, CALLING, RESULT], "tools": TOOLS},
        {"prompt": [ASK, CALLING, RESULT], "tools": json.dumps(TOOLS), "completion": [ANSWER]},
        batch(
            messages=[ASK, CALLING, RESULT], extra_body={"chat_template_kwargs": {"tools": TOOLS}}
        ),
        batch(messages=[ASK, CALLING, RESULT], functions=[FUNCTION]),
        {
            "conversations": [
                HUMAN,
                {"from": "function_call", "value": json.dumps(CALL)},
                {"from": "observation", "value": "noon"},
            ],
            "tools": json.dumps([FUNCTION]),
        },
    ],
    ids=["plain", "TRL", "extra_body", "functions", "ShareGPT"],
)
def test_every_spelling_of_a_tool_call(prepare, line):
    assert prepare(line) == ([ASK, CALLING, RESULT], {"tools": TOOLS})


def test_a_tool_call_in_the_responses_api(prepare):
    call = {"type": "function_call", "call_id": "c1", **CALL}
    output = {"type": "function_call_output", "call_id": "c1", "output": "noon"}
    body = {"tools": [{"type": "function", **FUNCTION}], "reasoning": {"effort": "low"}}
    messages, args = prepare(batch("responses", input=[ASK, call, output], **body))
    calling = CALLING | {"tool_calls": [{"type": "function", "function": CALL, "id": "c1"}]}
    assert messages == [ASK, calling, RESULT | {"tool_call_id": "c1"}]
    assert args == {"tools": TOOLS, "reasoning_effort": "low"}


@pytest.mark.parametrize(
    "line", [{"conversations": [HUMAN, GPT]}, {"prompt": "hi", "messages": [ASK, ANSWER]}]
)
def test_a_data_sets_answer_is_left_out(prepare, line):
    with pytest.warns(UserWarning, match="taken as the answer"):
        assert prepare(line) == ([ASK], {})


@pytest.mark.parametrize("line", [{"messages": [ASK, ANSWER]}, {"conversations": [HUMAN, GPT]}])
def test_a_line_or_a_flag_may_say_what_a_final_answer_is(prepare, line):
    followed = {"add_generation_prompt": True}
    assert prepare(line | CONTINUED) == ([ASK, ANSWER], CONTINUED)
    assert prepare(line, template_args=CONTINUED) == ([ASK, ANSWER], CONTINUED)
    assert prepare(line | followed) == ([ASK, ANSWER], followed)


def test_a_prompt_that_ends_in_the_assistants_turn_is_continued(prepare):
    assert prepare({"prompt": [ASK, ANSWER]}) == ([ASK, ANSWER], CONTINUED)


def test_flags_give_what_a_line_lacks(prepare):
    flags = {"system": "be brief", "template_args": {"mood": "calm", "enable_thinking": True}}
    assert prepare("hi", **flags) == ([SYSTEM, ASK], flags["template_args"])
    assert prepare([4, 5], **flags) == (IDS, {})
    line = {
        "messages": [ASK],
        "system": "shout",
        "chat_template_kwargs": {"enable_thinking": False},
    }
    own = [SYSTEM | {"content": "shout"}, ASK], {"mood": "calm", "enable_thinking": False}
    assert prepare(line, **flags) == own
    assert prepare({"prompt": "hi", "tools": TOOLS}, chat=True) == ([ASK], {"tools": TOOLS})


def test_of_several_forms_a_trace_takes_what_the_server_saw(read):
    line = {"messages": [ASK], "tools": TOOLS}
    hashes = {"hash_ids": [9], "input_length": 2}, Hashes(array("Q", [9]), 2)
    for more, seen in [({"text": "<user>hi"}, "<user>hi"), ({"token_ids": [4, 5]}, IDS), hashes]:
        line |= more
        (typed,), (logged,) = read(line), read(line, is_trace=True)
        assert (typed.prompt, typed.template_args) == ([ASK], {"tools": TOOLS})
        assert (logged.prompt, logged.template_args) == (seen, {})


def test_sampling_fields_are_used_on_any_line_or_else_named(read):
    fields = {"max_tokens": 9, "seed": 0, "tool_choice": "auto", "best_of": 2, "novel": 1}
    inside, outside, nested = read(
        batch("completions", prompt="hi", model="m", cache_salt="s", **fields) | {"row": 7},
        {"prompt": "hi", **fields},
        {"text": "hi", "sampling_params": fields},
    )
    assert inside.settings == outside.settings == nested.settings
    assert inside.settings == {"max_new_tokens": 9, "seed": 0}
    assert inside.unsupported == nested.unsupported == ("best_of", "novel")
    assert (outside.unsupported, inside.custom_id, inside.salt) == (("best_of",), "a", "s")


def test_a_line_gives_the_template_only_variables(prepare):
    signature = inspect.signature(import_transformers().PreTrainedTokenizerBase.apply_chat_template)
    variables = {"tools", "documents", "add_generation_prompt", "continue_final_message"}
    for name in {*signature.parameters, "messages", "eos_token"} - {"self", "kwargs", *variables}:
        for kwargs in {name: "mine"}, json.dumps({"extra_body": {name: "mine"}}):
            with pytest.raises(ValueError, match=f'line 2: .* only variables .*, got "{name}"'):
                prepare(batch(messages=[ASK], chat_template_kwargs=kwargs))


def test_a_field_with_two_values_is_refused(read):
    assert read('{"prompt": "a", "prompt": "a"}')[0].prompt == "a"
    with pytest.raises(ValueError, match=r"line 1: .*the field 'content' has two values"):
        read('[{"role": "user", "content": "a", "content": "b"}]')


def test_a_call_may_name_its_arguments_as_llama_does(prepare):
    call = {"from": "function_call", "value": {"name": "tide", "parameters": CALL["arguments"]}}
    assert prepare({"conversations": [HUMAN, call, HUMAN]})[0] == [ASK, CALLING, ASK]


@pytest.mark.parametrize(
    "field",
    [
        {"images": ["cat.png"]},
        {"suffix": "}"},
        {"message_mode": "delta"},
        {"assistant_responses": "live"},
        {"previous_response_id": "resp_1"},
        {"history": [["hi", "yes"]]},
        {"chat_template": "{{ messages }}"},
        {"truncate_prompt_tokens": 8},
        {"add_special_tokens": True},
    ],
    ids=str,
)
def test_a_field_that_cannot_be_used_is_refused_by_name(prepare, field):
    for line in ({"messages": [ASK]} | field, batch(messages=[ASK], **field)):
        with pytest.raises(ValueError, match=f'line 2: "{next(iter(field))}" changes the prompt'):
            prepare(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"question": "a"}, 'expected a field "prompt", .* got the fields question'),
        ({"prompt": None}, '"prompt" is null'),
        ({"prompt": 3}, '"prompt" must be a string or a list, got 3'),
        (["one", "two"], "expected one prompt in the line, got an array"),
        ([{"conversations": [HUMAN]}], "expected messages in the line, .* array of requests"),
        ({"prompt": "a", "messages": [ASK]}, 'expected either "prompt" or "messages"'),
        ({"messages": "hi"}, '"messages" must be a list'),
        ({"messages": [1, 2]}, '"messages" must be a list of objects'),
        ({"messages": []}, "a conversation must have at least one message"),
        ({"messages": [ASK, ANSWER]}, "the messages end in the assistant's turn. To have it"),
        ({"conversations": [GPT]}, "expected a turn before the assistant's"),
        ({"messages": [SYSTEM], "system": "shout"}, 'expected either "system" or a system message'),
        ({"messages": [ASK], "tools": "tide()"}, '"tools": expected one JSON value'),
        ({"messages": [ASK], "documents": ["a"]}, '"documents" must be a list of objects'),
        ({"messages": [ASK], "continue_final_message": "no"}, '"continue.* must be true or false'),
        ({"messages": [ASK], "cache_salt": 3}, '"cache_salt" must be a string'),
        ({"prompt": "a", "tools": TOOLS}, '"tools" is for the chat template, .* Pass --chat'),
        ({"token_ids": [1], "tools": TOOLS}, '"tools" cannot be added to token ids'),
        ({"token_ids": [1], "system": "a"}, '"system" cannot be added to token ids'),
        ({"conversations": [{"from": "Ann", "value": "a"}]}, "\"from\" must be .* got 'Ann'"),
        ({"chosen": [ANSWER], "rejected": [OTHER]}, '"chosen" and "rejected" must start with'),
        (batch("embeddings", input="a"), '"url" must be'),
        (batch("completions", prompt=["a", "b"]), 'expected one prompt in "prompt"'),
        (batch("responses", input="a", conversation="c1"), '"conversation" names text'),
        (batch("responses", input=[{"type": "item_reference"}]), '"input" must hold messages'),
        (batch("responses", input="a", tools=[{"type": "web_search"}]), '"tools" must hold func'),
        ({"token_ids": []}, '"token_ids" must be a list of at least one id'),
        ({"token_ids": "1 2"}, '"token_ids" must be a list'),
        ({"token_ids": [1, -2]}, '"token_ids" must hold integers .* got -2 at index 1'),
        ({"token_ids": [2**31]}, '"token_ids" must hold integers in 0 .. 2147483647'),
        ({"input_ids": [1.5]}, '"input_ids" must hold integers .* got 1.5'),
        ([1, True], "the line must hold integers .* got True"),
    ],
    ids=str,
)
def test_a_bad_line_is_named_by_number_and_field(prepare, line, message):
    with pytest.raises(ValueError, match=f"a.jsonl, line 2: {message}"):
        prepare(line)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"hash_ids": ["a"], "input_length": 1}, '"hash_ids" must hold integers'),
        ({"hash_ids": [1]}, '"input_length" must be a positive integer, got no such field'),
        ({"hash_ids": [1], "input_length": 0}, '"input_length" must be a positive integer, got 0'),
    ],
)
def test_hashes_are_checked_and_are_for_a_trace_alone(read, line, message):
    with pytest.raises(ValueError, match=f"line 1: {message}"):
        read(line, is_trace=True)
    with pytest.raises(ValueError, match="They are for `jaxkv replay`"):
        read(line)
