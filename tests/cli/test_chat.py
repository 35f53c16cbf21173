"""`jaxkv chat`, from a pipe and at a terminal."""

import io
import json
import re
import sys

import pytest

from jaxkv.cli import main
from jaxkv.engine.runner import Runner
from jaxkv.llm.llm import LLM
from jaxkv.llm.requests import Request
from tests.llm import tiny
from tests.llm.tiny import user


def reuse(err):
    return [tuple(map(int, found)) for found in re.findall(r"(\d+) of (\d+) tokens reused", err)]


def test_each_turn_reuses_the_turns_before(on_tiny, llm):
    messages, replies = [{"role": "system", "content": "be brief"}], ""
    for line in ("hello there", "and then"):
        messages.append(user(line))
        messages.append({"role": "assistant", "content": llm.chat(messages, 8)})
        replies += messages[-1]["content"] + "\n"
    first = messages[2]["content"]

    stdin = b"\xef\xbb\xbfhello there\r\n\r\nand then\r\n/new\r\nhello there"
    code, out, err = on_tiny("chat", "--system", "be brief", stdin=stdin)
    assert (code, out) == (0, f"{replies}{first}\n")
    assert reuse(err) == [(0, 46), (32, llm.usage.prompt_tokens), (32, 46)]


def test_stop_strings_and_template_arguments(on_tiny, llm):
    args = {"add_generation_prompt": False}
    reply = llm.chat([user("hi")], 8, template_args=args)
    flags = "--stop", reply[2:4], "--template-args", json.dumps(args)
    _, out, err = on_tiny("chat", *flags, stdin=b"hi")
    assert (out, reuse(err)) == (reply.partition(reply[2:4])[0] + "\n", [(0, len("Suser: hiE"))])


def test_a_conversation_that_outgrows_the_model_loses_no_turn(on_tiny):
    code, _, err = on_tiny("chat", stdin=b"a" * 600 + b"\n" + b"b" * 600)
    assert code == 1 and re.search("shorter than max_seq_len.* /new starts", err)
    code, _, err = on_tiny("chat", stdin=b"a" * 600 + b"\n/new\n" + b"b" * 600)
    assert code == 0 and [total for _, total in reuse(err)] == [618, 618]


def test_a_typed_control_token_is_text(on_tiny):
    assert reuse(on_tiny("chat", stdin=b"<end>")[2]) == [(0, len("Suser: <end>Eassistant:"))]


def test_a_terminal_outlives_ctrl_c_and_a_long_message(checkpoint, monkeypatch, capsys):
    def interrupted(*_, **__):
        monkeypatch.setattr(Request, "_read_pieces", pieces)
        yield "par"
        raise KeyboardInterrupt

    pieces, terminal = Request._read_pieces, io.StringIO(f"hi\n{'a' * 2000}\nagain\n")
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)
    monkeypatch.setattr(Request, "_read_pieces", interrupted)
    assert main(["chat", str(checkpoint), "--memory", tiny.MEMORY, "--max-new-tokens", "4"]) == 0
    out, err = capsys.readouterr()
    assert "par\n" in out and "not sent" in err
    assert reuse(err)[-1][1] == len("Suser: hiEassistant: parEuser: againEassistant:")


@pytest.mark.parametrize(("failure", "is_saved"), [(KeyboardInterrupt, True), (MemoryError, False)])
def test_a_reply_that_breaks_off_costs_the_cache_file_nothing(
    on_tiny, monkeypatch, tmp_path, failure, is_saved
):
    """Ctrl-C strikes before the second reply's first step, or memory runs out after it."""

    def failing(runner, _):
        (handle,) = runner.handles
        if len(handle.prompts[0]) > 30 and is_saved:
            runner.end(handle, failure)
        elif len(handle.prompts[0]) > 30 and handle.usage.computed_tokens:
            raise failure
        else:
            turn(runner, 1)

    turn, saved = Runner.turn, []
    monkeypatch.setattr(Runner, "turn", failing)
    monkeypatch.setattr(LLM, "save_cache", lambda _, path: saved.append(path))
    code, _, _ = on_tiny("chat", "--cache", tmp_path / "cache", stdin=b"hi\nand then")
    assert (code, bool(saved)) == (130 if is_saved else 1, is_saved)


def test_a_model_without_a_template_is_refused_at_once(command, tmp_path):
    code, _, err = command("chat", tiny.write_checkpoint(tmp_path, chat_template=None))
    assert code == 1 and "has no chat template" in err
