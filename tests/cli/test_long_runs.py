"""`jaxkv generate` writes results as they end, and takes up an `--output` where it broke off."""

import json
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from jaxkv.cli.tasks import Task
from jaxkv.cli.window import Window
from tests.cli.test_generate import jsonl
from tests.llm import tiny


def samples_in(data):
    """Each sample's tokens, or else the error, in the order of the input."""
    records = map(json.loads, data.splitlines())
    return sorted((r["index"], r.get("sample"), r.get("tokens") or r["error"]) for r in records)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(on_tiny, output):
    words = "generate", "--file", "-", "--format", "jsonl", "--output", output
    return lambda lines, *flags: on_tiny(*words, *flags, stdin=jsonl(*lines))


def test_a_resumed_run_gives_what_a_whole_one_does(run, output):
    lines, flags = ["hi", "hi", {"prompt": "hi", "custom_id": 7}], ("-n", 2, "--seed", 0, "--stats")
    code, out, err = run(lines, *flags)
    whole = samples_in(output.read_text())
    new = sum(len(tokens) for *_, tokens in whole)
    assert (code, out) == (0, "") and err.startswith(f"12 prompt tokens, 0 reused; {new} new")
    assert len({tuple(tokens) for *_, tokens in whole}) == 6

    # The first request is missing, and a kill has cut the last sample of the last one short.
    kept = "".join(sorted(output.read_text().splitlines(keepends=True))[2:])[:-9]
    output.write_text(kept)
    output.chmod(0o640)
    assert run(lines, *flags)[2].startswith("8 prompt tokens")
    assert output.read_text().startswith(kept.rpartition("\n")[0])
    assert samples_in(output.read_text()) == whole and output.stat().st_mode & 0o777 == 0o640

    output.write_text(before := output.read_text().rstrip())
    assert run(lines, *flags) == (0, "", f"jaxkv: {output} already has every sample\n")
    assert output.read_text() == before + "\n"


def test_a_line_that_failed_is_tried_again(run, output):
    for _ in range(2):
        assert run([{"prompt": 3}, "hi"])[0] == 1
        (_, _, error), done = samples_in(output.read_text())
        assert error.startswith('standard input, line 1: "prompt" must be a string')
    assert run(["hi", "hi"])[0] == 0
    assert samples_in(output.read_text()) == [(0, 0, done[2]), done]


RESULT = json.dumps({"index": 1, "sample": 0, "prompt": "b", "text": "c"}) + '\n{"ind'


@pytest.mark.parametrize(
    ("content", "lines", "message"),
    [
        (RESULT, ["a", "B"], "is the output of another input: its request 2"),
        (RESULT, ["a", {"prompt": "b", "custom_id": 1}], "is the output of another input"),
        (RESULT, ["a"], "a result for request 2, but the input has only 1"),
        (RESULT + "\n", ["a", "b"], "line 2: expected a record"),
        ('{"index": 0, "prompt": "a"}', ["a"], "line 1: expected a record"),
        (RESULT.replace("\n", " "), ["a", "b"], "line 1: expected a record"),
        ("my notes", ["a"], "line 1: expected a record"),
    ],
)
def test_an_output_of_something_else_is_left_alone(run, output, content, lines, message):
    output.write_text(content)
    code, _, err = run(lines)
    assert code == 1 and message in err and output.read_text() == content


def request_of(callbacks, cancelled):
    return SimpleNamespace(_notify_when_done=callbacks.append, cancel=lambda: cancelled.append(1))


@pytest.mark.parametrize(("keeps_order", "expected"), [(True, [0, 1, 3]), (False, [3, 1, 0])])
def test_an_interrupt_loses_no_task_that_has_ended(keeps_order, expected):
    written, callbacks, cancelled = [], [], []
    window = Window(lambda task, _: written.append(task.index), 4, keeps_order)
    with pytest.raises(KeyboardInterrupt), window:
        for index in range(4):
            window.add(Task(index, {}), request_of(callbacks, cancelled))
        for index in (3, 1, 0):
            callbacks[index]()
        raise KeyboardInterrupt
    assert (written, cancelled) == (expected, [1])


def test_the_input_is_read_no_further_than_the_window_and_a_failed_write_ends_it():
    is_full, added = threading.Event(), []

    def write(*_):
        is_full.wait()
        raise BrokenPipeError

    with pytest.raises(BrokenPipeError), Window(write, 4, keeps_order=True) as window:
        for index in range(100):
            added.append(index)
            if index == 4:
                is_full.set()
            window.add(Task(index, {}), None)
    assert added == [0, 1, 2, 3, 4]


@pytest.mark.slow
def test_a_result_comes_while_a_pipe_is_silent_and_sigterm_saves_the_cache(checkpoint, tmp_path):
    words = [sys.executable, "-m", "jaxkv", "generate", checkpoint, "--file", "-", "--json"]
    words += ["--memory", tiny.MEMORY, "--max-new-tokens", "8", "--cache", tmp_path / "cache"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as child:
        (watchdog := threading.Timer(300, child.kill)).start()
        try:
            for index in range(2):
                child.stdin.write(b"hi\n")
                assert json.loads(child.stdout.readline())["index"] == index
            child.send_signal(signal.SIGTERM)
            assert child.wait() == 143 and (tmp_path / "cache").exists()
        finally:
            watchdog.cancel()
