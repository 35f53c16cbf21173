"""How a file is told to be text, JSON or token ids, and rows of ids."""

import gzip
from array import array

import pytest

from jaxkv.request_files import read_requests


def prompts(requests):
    return [request.prompt for request in requests]


@pytest.mark.parametrize("text", ["é one\ntwo\n", '{"prompt": "é one"}\n"two"\n'])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.rstrip().encode(),
        lambda text: text.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
        lambda text: f"\n{text}".encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_files_read_the_same_however_they_were_saved(tmp_path, text, save):
    (tmp_path / "prompts").write_bytes(save(text))
    assert prompts(read_requests(tmp_path / "prompts")) == ["é one", "two"]


@pytest.mark.parametrize(
    ("name", "text", "is_trace"),
    [("a.csv", "id,prompt\n1,hi", False), ("a", '[\n"hi"\n]', False), ("a", "[\n[1]\n]", True)],
)
def test_a_table_or_json_over_many_lines_is_not_taken_for_prompts(read, name, text, is_trace):
    with pytest.raises(ValueError, match="one prompt on each line"):
        read(text, name=name, is_trace=is_trace)


def test_a_txt_file_or_format_keeps_json_as_text(read):
    assert prompts(read('{"name', name="a.txt")) == ['{"name']
    assert prompts(read('{"name":', name="a.jsonl", format="text")) == ['{"name":']


def test_typed_numbers_are_text_unless_format_or_name_says_otherwise(read):
    assert prompts(read("2024", "1, 2")) == ["2024", "1, 2"]
    with pytest.raises(ValueError, match=r"line 2: expected text, .* with --format"):
        read("2024", "1, 2, 3,")
    assert prompts(read("1, 2, 3,", "[4, 5, 6]", format="text")) == ["1, 2, 3,", "[4, 5, 6]"]
    expected = [array("i", [1, 2]), array("i", [3])]
    assert prompts(read("1 2", "[3]", format="ids")) == expected
    assert prompts(read("1,2", ",", "3,", name="ids.csv")) == expected


def test_in_a_trace_the_first_line_decides(read):
    assert prompts(read('"a" b ', "12", "[1]", is_trace=True)) == ['"a" b ', "12", "[1]"]
    assert prompts(read('"a"', "[1]", name="a.txt", is_trace=True)) == ["a", array("i", [1])]


@pytest.mark.parametrize(
    "data", [{"hash_ids": [1], "input_length": 9}, "1,2,3", [1, 2, 3]], ids=str
)
def test_a_heading_does_not_turn_a_trace_into_text(read, data):
    with pytest.raises(ValueError, match=r"line 2: expected text, .* Remove any heading"):
        read("# exported today", data, is_trace=True)
    assert len(read("# exported today", data, is_trace=True, format="text")) == 2


@pytest.mark.parametrize("first", ["[INST] hello", "2024"])
def test_text_that_starts_like_data_is_pointed_to_the_flag(read, first):
    with pytest.raises(ValueError, match="pass --format text"):
        read(first, "hello", is_trace=True)


@pytest.mark.parametrize("row", ["4 5", " 4,\t5, ", "4;5;;;", "4\t5\t\t", "\t4  5", "[4, 5]"])
def test_every_spelling_of_a_row(read, row):
    assert prompts(read("", row, "", row, is_trace=True)) == [array("i", [4, 5])] * 2


@pytest.mark.parametrize("row", ['"4","5","6",""', "4,5.0,6.0,,"])
def test_rows_as_tables_export_them(read, row):
    assert prompts(read(row, is_trace=True)) == [array("i", [4, 5, 6])]


@pytest.mark.parametrize("row", ["NaN,2,3", "1.1E+01,2,3", "1;#N/A;3"])
def test_a_bad_cell_does_not_turn_the_first_row_into_text(read, row):
    with pytest.raises(ValueError, match="line 1: the line must hold integers"):
        read(row, is_trace=True)


@pytest.mark.parametrize("text", ["3.14", "Count on: 1, 2, 3", "1, 2, buckle my shoe"])
def test_prose_with_numbers_is_no_row(read, text):
    assert prompts(read(text, is_trace=True)) == [text]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1,,3", "cell 2 is empty"),
        ("1, 2, ,4", "cell 3 is empty"),
        (";2;3", "cell 1 is empty"),
        ("1\t\t3", "cell 2 is empty"),
        ("1 3x", "the line must hold integers .* got '3x' at index 1"),
        ("1,NaN", "the line must hold integers .* got 'NaN'"),
        ("[1, NaN]", "the line must hold integers .* got nan"),
    ],
)
def test_a_bad_cell_is_named(read, row, message):
    with pytest.raises(ValueError, match=f"requests, line 2: {message}"):
        read("1,2", row, is_trace=True)


@pytest.mark.parametrize("lines", [("", " "), (",,", ";")])
def test_a_file_without_a_request_is_refused(read, lines):
    with pytest.raises(ValueError, match="at least one prompt"):
        read(*lines, is_trace=True)
