"""The reader of text and JSON Lines files."""

import gzip
import io

import pytest

from jaxkv import lines
from jaxkv.lines import parse_json, read_lines

TEXT = "première\n\n \t\n  second \u2028 half\nlast"
EXPECTED = [(1, "première"), (4, "  second \u2028 half"), (5, "last")]


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "in.txt").write_bytes(data)
        return list(read_lines(tmp_path / "in.txt"))

    return read


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_every_way_to_save_reads_alike(read, encoding, end, pack):
    assert read(pack(("\ufeff" + TEXT.replace("\n", end)).encode(encoding))) == EXPECTED


def test_joined_files_and_tiny_ones(read):
    assert read("a\n".encode("utf-8-sig") * 2) == [(1, "a"), (2, "a")]
    assert read(gzip.compress(b"a\n") * 2) == [(1, "a"), (2, "a")]
    assert read("a\nb".encode("utf-16-le")) == [(1, "a"), (2, "b")]
    assert read(b"a") == [(1, "a")]
    assert read(b"") == []


def test_standard_input_is_read_and_left_open(monkeypatch):
    stdin = io.TextIOWrapper(io.BytesIO(gzip.compress(TEXT.encode())))
    monkeypatch.setattr("sys.stdin", stdin)
    assert list(read_lines("-")) == EXPECTED
    assert not stdin.closed


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"ok\ncaf\xe9\n", "line 2: column 4 is not UTF-8"),
        (b"PK\x03\x04\x14\x00", "line 1: expected text, got a NUL"),
        (gzip.compress(b"one\ntwo\nthree\n")[:-6], "line 4: damaged gzip"),
        (b"\x1f\x8bnot gzip at all", "line 1: damaged gzip"),
    ],
    ids=["latin-1", "zip", "cut gzip", "false gzip"],
)
def test_what_is_not_text_is_named(read, data, message):
    with pytest.raises(ValueError, match=f"in.txt, {message}"):
        read(data)


def test_the_limit_on_a_line(read, monkeypatch):
    monkeypatch.setattr(lines, "MAX_LINE", 8)
    assert read(b"12345678\r\n12345678") == [(1, "12345678"), (2, "12345678")]
    with pytest.raises(ValueError, match="line 2: a line must have at most 8 characters"):
        read(b"1\n123456789\n")


def test_the_limit_on_nesting_counts_only_depth():
    assert parse_json("[" * 64 + "]" * 64, "here")
    assert parse_json("[" + "[]," * 99 + '"\\"' + "[" * 99 + '"]', "here")[-1] == '"' + "[" * 99
    for line in ("[" * 65 + "]" * 65, '{"a":' * 100_000):
        with pytest.raises(ValueError, match="here: JSON must be nested at most 64 deep"):
            parse_json(line, "here")


@pytest.mark.parametrize(
    ("line", "cause"), [('{"a": 1,', "at column"), ("9" * 5000, "digits")], ids=["cut", "huge"]
)
def test_bad_json_is_named(line, cause):
    with pytest.raises(ValueError, match=f"here: expected one JSON value.*{cause}"):
        parse_json(line, "here")
