"""Reading a trace: every format, and what is said of a bad line."""

import json
import tracemalloc

import pytest

from jaxkv.replay.formats import read_requests
from jaxkv.replay.trace import spooled


def tokenize(prompt):
    return list((prompt if isinstance(prompt, str) else prompt[0]["content"]).encode())


@pytest.fixture
def prompts(tmp_path):
    """What the cache is fed for a file of these lines."""

    def prompts(*lines, tokenize=tokenize, plain_text=False, block_size=None):
        path = tmp_path / "trace"
        path.write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))
        with spooled(read_requests(path, tokenize, plain_text), block_size) as trace:
            return [
                batch.tokens[start : start + length].tolist()
                for batch in trace.batches()
                for start, length in zip(batch.starts, batch.lengths, strict=True)
            ]

    return prompts


@pytest.mark.parametrize(
    "line",
    [
        "104 105",
        " 104,\t105, ",
        "[104, 105]",
        "hi",
        '"hi"',
        {"token_ids": [104, 105], "prompt": "the same as text", "extra": {"a": [None]}},
        {"input_ids": [104, 105], "hash_ids": None},
        {"prompt": [104, 105]},
        {"prompt": "hi", "tokens": 2},
        {"text": "hi"},
        {"messages": [{"role": "user", "content": "hi"}]},
    ],
    ids=str,
)
def test_every_spelling_of_a_prompt(prompts, line):
    assert prompts("", line, "", line) == [[104, 105]] * 2


def test_the_first_line_decides_unless_all_is_text(prompts):
    assert prompts('"a" b', "12", "[1]") == [list(b'"a" b'), list(b"12"), list(b"[1]")]
    assert prompts("[1]", plain_text=True) == [list(b"[1]")]


@pytest.mark.parametrize(
    "data", [{"hash_ids": [1], "input_length": 9}, "1,2,3", [1, 2, 3]], ids=str
)
def test_a_heading_does_not_turn_data_into_text(prompts, data):
    with pytest.raises(ValueError, match=r"line 2: expected text, .* Remove any heading"):
        prompts("# exported today", data)
    assert len(prompts("# exported today", data, plain_text=True)) == 2


@pytest.mark.parametrize("first", ["[INST] hello", "2024"])
def test_text_that_starts_like_data_is_pointed_to_the_flag(prompts, first):
    with pytest.raises(ValueError, match="pass --text"):
        prompts(first, "hello")


def test_hashes_of_any_64_bits_stay_apart(prompts):
    ids = [0, 1, 2**28, 2**32, 2**32 + 1, 2**63, -1]
    fed = prompts(*({"hash_ids": [7, id], "input_length": 1024} for id in ids))
    assert {len(tokens) for tokens in fed} == {32}
    assert [len({tuple(tokens[n : n + 16]) for tokens in fed}) for n in (0, 16)] == [1, len(ids)]


def test_a_part_filled_last_block_is_fed_as_one_token(prompts):
    lines = [{"hash_ids": [1, 2], "input_length": length} for length in (65, 127, 128)]
    fed = prompts(*lines, block_size=64)
    assert fed == [fed[2][:17], fed[2][:17], fed[2][:32]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"token_ids": [1, 2', "expected one JSON value"),
        ({"id": 3}, r"expected one of the fields hash_ids, .* got \['id'\]"),
        ({"token_ids": []}, "token_ids must be a list of at least one id"),
        ({"token_ids": "1 2"}, "token_ids must be a list"),
        ({"token_ids": [1, -2]}, "token_ids must hold integers .* got -2 at index 1"),
        ({"token_ids": [2**31]}, "token_ids must hold integers in 0 .. 2147483647"),
        ({"input_ids": [1.5]}, "input_ids must hold integers .* got 1.5"),
        ([1, True], "the line must hold integers .* got True"),
        ({"prompt": ""}, "prompt must not be empty"),
        ({"messages": "hi"}, "messages must be a list"),
        ({"hash_ids": ["a"], "input_length": 1}, "hash_ids must hold integers"),
        ({"hash_ids": [1]}, "input_length must be a positive integer, got no such field"),
        ({"hash_ids": [1], "input_length": 0}, "input_length must be a positive integer, got 0"),
        ({"hash_ids": [1], "input_length": 9}, "expected tokens, as on the first line"),
    ],
    ids=str,
)
def test_a_bad_line_is_named_by_number_and_field(prompts, line, message):
    with pytest.raises(ValueError, match=f"trace, line 3: {message}"):
        prompts([1], "", line)


def test_other_mistakes(prompts):
    with pytest.raises(ValueError, match=r"line 2: the line must hold integers .* got '3x'"):
        prompts("1 2", "1 3x")
    with pytest.raises(ValueError, match=r"line 1: hash_ids must have 2 ids.*--block-size"):
        prompts({"hash_ids": [1], "input_length": 513})
    with pytest.raises(ValueError, match=r"line 1: prompt is text .* Pass --model"):
        prompts({"prompt": "hi"}, tokenize=None)
    with pytest.raises(ValueError, match="at least one request"):
        prompts("", " ")


def test_memory_does_not_grow_with_the_trace(tmp_path):
    def peak(lines):
        (tmp_path / "trace").write_text(f"{list(range(50))}\n" * lines)
        tracemalloc.start()
        try:
            with spooled(read_requests(tmp_path / "trace")) as trace:
                assert sum(len(batch.lengths) for batch in trace.batches()) == lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < 1.2 * peak(3_000)
