"""A batch file's `response_format`, `tool_choice` and `logit_bias`, and messages in the output."""

import json

import pytest

from jaxkv.llm.llm import LLM
from tests.llm import tiny
from tests.llm.test_replies import (  # noqa: F401
    ANALYSIS,
    CALL,
    FINAL,
    HARMONY,
    HARMONY_TEMPLATE,
    TOOLS,
    scripted,
    serve,
)
from tests.llm.tiny import user

BOOLEAN = {"type": "boolean"}
TEMPLATE = "{{ tools | tojson if tools }}" + tiny.TEMPLATE


@pytest.fixture
def run_batch(command, tmp_path):
    def run(*bodies, url="/v1/chat/completions"):
        asked = {"input": "hi"} if "responses" in url else {"messages": [user("hi")]}
        lines = (json.dumps({"url": url, "body": asked | body}) for body in bodies)
        model = tiny.write_checkpoint(tmp_path, chat_template=TEMPLATE), "--memory", tiny.MEMORY
        code, out, _ = command(
            "generate", *model, "--json", "--file", "-", stdin="\n".join(lines).encode()
        )
        return code, list(map(json.loads, out.splitlines()))

    return run


@pytest.mark.slow
def test_each_line_gets_what_it_asks_for(run_batch):
    code, records = run_batch(
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "b", "schema": BOOLEAN},
            }
        },
        {"structured_outputs": {"choice": ["Six"], "json": None}},
        {"guided_regex": "a{3}", "response_format": {"type": "text"}, "tool_choice": "none"},
        {"logit_bias": {str(tiny.ids("x")[0]): 100}, "max_tokens": 3},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "get"}}},
        {
            "response_format": {"type": "json_object"},
            "logit_bias": {str(tiny.ids("<0x7D>")[0]): 99},
        },
    )
    truth, *rest = (record["message"]["content"] for record in records)
    assert code == 0 and truth in ("true", "false") and rest == ["Six", "aaa", "xxx", "", "{}"]
    assert records[4]["message"]["tool_calls"] == [CALL]
    assert "one string or more" in run_batch({"guided_choice": []})[1][0]["error"]
    format = {"type": "json_schema", "name": "b", "schema": BOOLEAN}
    assert run_batch({"text": {"format": format}}, url="/v1/responses")[1][0]["text"] == truth


def test_a_line_that_cannot_be_followed_fails_alone(run_batch):
    bad = {
        "uniqueItems": {"guided_json": {"type": "array", "uniqueItems": True}},
        "must have the type text": {"response_format": {"type": "json_schema"}},
        "must be token ids": {"logit_bias": {"x": 1}},
        "must be a number": {"logit_bias": {"5": "much"}},
        "0 .. 319": {"logit_bias": {"320": 1}},
        "has no tools": {"tool_choice": "required"},
        "must name one of": {"tools": TOOLS, "tool_choice": {"function": {"name": "put"}}},
        "cannot be a request's regex": {"guided_regex": ["a"]},
        '"grammar" in "structured_outputs"': {"structured_outputs": {"grammar": "root ::= a"}},
        "another regex": {"guided_regex": "a", "structured_outputs": {"regex": "b"}},
    }
    code, (*failed, last) = run_batch(*bad.values(), {"guided_choice": ["Six"]})
    assert code == 1 and last["text"] == "Six"
    for (cause, _), record in zip(bad.items(), failed, strict=True):
        assert cause in record["error"]


@pytest.mark.slow
def test_chat_shows_thoughts_apart_and_keeps_the_answer(command, serve, monkeypatch):  # noqa: F811
    llm, submit, asked = serve(HARMONY, HARMONY_TEMPLATE), LLM.submit, []

    def submit_scripted(llm, messages, **options):
        asked.append(messages)
        return submit(llm, messages, **options | scripted(llm, f"{ANALYSIS}{FINAL}Six."))

    monkeypatch.setattr(LLM, "submit", submit_scripted)
    monkeypatch.setattr("jaxkv.cli.options.loaded", lambda _: llm)
    code, out, err = command("chat", "any", stdin=b"hi\nagain")
    assert (code, out) == (0, "Six.\nSix.\n") and err.count("Hm.\n") == 2
    assert asked[1][1] == {"role": "assistant", "content": "Six.", "reasoning_content": "Hm."}
