"""Reads text and JSON Lines files as people save them, a line at a time."""

import contextlib
import gzip
import io
import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

MAX_LINE = 16 * 2**20  # Characters: room for two million token ids.
MAX_NESTING = 64

Source = str | os.PathLike[str]

_GZIP = b"\x1f\x8b"
_UNDECODED = re.compile("[\ud800-\udfff]")
_STRING_OR_FILLER = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[^"\[\]{}]++')


def source_name(path_or_dash: Source) -> str:
    """What messages call the file."""
    return "standard input" if path_or_dash == "-" else os.fspath(path_or_dash)


def read_lines(path_or_dash: Source) -> Iterator[tuple[int, str]]:
    """The lines of a file that are not blank, numbered from 1 and without their line ends.

    "-" is standard input. The file may be gzipped, and in UTF-8, UTF-16 or UTF-32.

    Raises:
      ValueError: A line is not text, or has more than `MAX_LINE` characters.
      OSError: The file cannot be opened.
    """
    for number, line in scan_lines(path_or_dash):
        if isinstance(line, ValueError):
            raise ValueError(f"{source_name(path_or_dash)}, line {number}: {line}")
        yield number, line


def scan_lines(path_or_dash: Source) -> Iterator[tuple[int, str | ValueError]]:
    """As `read_lines`, but gives the error in place of a bad line, and goes on."""
    number = 1
    try:
        with _open_text(path_or_dash) as text:
            while line := text.readline(MAX_LINE + 1):
                try:
                    # Any line may start with a byte order mark, where files were joined.
                    if (clean := _checked(line).removesuffix("\n").lstrip("\ufeff")).strip():
                        yield number, clean
                except ValueError as error:
                    if number == 1 and "\0" in line:  # The whole file is no text.
                        raise
                    yield number, error
                while len(line) > MAX_LINE and not line.endswith("\n"):
                    line = text.readline(MAX_LINE + 1)
                number += 1
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        cause = error if isinstance(error, ValueError) else f"damaged gzip data ({error})"
        raise ValueError(f"{source_name(path_or_dash)}, line {number}: {cause}") from None


def parse_json(line: str, where: str) -> Any:
    """The JSON value on a line. `where`, such as "trace.jsonl, line 3", starts any message.

    Raises:
      ValueError: It is not JSON, repeats a field, or is nested more than `MAX_NESTING` deep.
    """
    if line.count("[") + line.count("{") > MAX_NESTING:
        steps = (1 if bracket in "[{" else -1 for bracket in _STRING_OR_FILLER.sub("", line))
        if any(depth > MAX_NESTING for depth in itertools.accumulate(steps)):
            raise ValueError(f"{where}: JSON must be nested at most {MAX_NESTING} deep, got more")
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
    except KeyError as error:
        cause = f"the field {error} has two values"
    except ValueError:
        cause = "a number has too many digits"
    raise ValueError(f"{where}: expected one JSON value on the line ({cause})")


def _as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Python would keep the last of a field's values, and drop the others."""
    if len(fields := dict(pairs)) < len(pairs):
        for name, value in pairs:
            if value != fields[name] and value is not fields[name]:
                raise KeyError(name)
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_as_object)


def _checked(line: str) -> str:
    if len(line) > MAX_LINE and not line.endswith("\n"):
        raise ValueError(f"a line must have at most {MAX_LINE:,} characters, got more")
    if "\0" in line:
        raise ValueError("expected text, got a NUL byte. Save the file as UTF-8, gzipped or not")
    if not line.isascii() and (found := _UNDECODED.search(line)):
        raise ValueError(f"column {found.start() + 1} is not UTF-8. Save the file as UTF-8")
    return line


@contextlib.contextmanager
def _open_text(path_or_dash: Source) -> Iterator[io.TextIOWrapper]:
    with contextlib.ExitStack() as stack:
        is_stdin = path_or_dash == "-"
        file = sys.stdin.buffer if is_stdin else stack.enter_context(open(path_or_dash, "rb"))
        stream = _Peeked(file)
        if stream.start.startswith(_GZIP):
            stream = _Peeked(gzip.GzipFile(fileobj=io.BufferedReader(stream)))
        encoding = json.detect_encoding(stream.start)
        # Bad bytes pass as surrogates, so that the line that holds them can be named.
        yield io.TextIOWrapper(io.BufferedReader(stream), encoding, "surrogateescape")


class _Peeked(io.RawIOBase):
    """A stream whose first bytes are known before it is read, even if it is a pipe."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.start = self._unread = stream.read1(4)  # A pipe's first line may be shorter.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._unread[: len(buffer)] or self._stream.read1(len(buffer))
        self._unread = self._unread[len(data) :]
        buffer[: len(data)] = data
        return len(data)
