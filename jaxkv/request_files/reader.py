"""Tells a file's format, and reads its lines in that format."""

import re
from collections.abc import Iterator
from pathlib import Path

from jaxkv.lines import Source, parse_json, scan_lines, source_name
from jaxkv.request_files import fields, ids, prompts
from jaxkv.request_files.request import BadLine, RequestLine

FORMATS = ("auto", "text", "jsonl", "ids")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_STARTS_OBJECT = re.compile(r'\s*+\[?\s*+\{\s*+"')
_STARTS_JSON = re.compile(r'\s*(?:[\[{]|"(?:[^"\\]|\\.)*+"\s*$)')
_SURELY_DATA = re.compile(r'\s*+(?:\{\s*+"\w++"\s*+:|\[?\d++(?:[\s,;]++\d++){2,}+[\s,;\]]*+$)')


def read_requests(
    source: Source, format: str = "auto", *, is_trace: bool = False
) -> Iterator[RequestLine]:
    """The request on each line of a file, or of standard input for "-".

    Args:
      format: One of `FORMATS`. With "auto", the file's name and first line decide.
      is_trace: Whether a server logged the file, or else a person may have typed it. A line such
        as `1 2 3` is token ids in a trace, and otherwise text. A trace's texts keep the spaces at
        their ends.

    Raises:
      ValueError: A line is bad, which the message names, or there is none.
    """
    for line in scan_requests(source, format, is_trace=is_trace):
        if isinstance(line, BadLine):
            raise ValueError(line.error)
        yield line


def scan_requests(
    source: Source, format: str = "auto", *, is_trace: bool = False
) -> Iterator[RequestLine | BadLine]:
    """As `read_requests`, but raises only for a fault of the whole file."""
    name, is_empty = source_name(source), True
    suffix, is_guess = Path(name.lower().removesuffix(".gz")).suffix, format == "auto"
    for number, line in scan_lines(source):
        where = f"{name}, line {number}"
        if isinstance(line, ValueError):
            is_empty = False
            yield BadLine(f"{where}: {line}")
            continue
        if format == "auto":
            format = _guess(name, suffix, line, is_trace)
        if format == "ids" and not line.strip(ids.PADDING):
            continue
        is_empty = False
        if format != "text":
            may_be_text = is_guess and suffix not in _JSON_SUFFIXES
            yield _parse(line, where, format, is_trace, may_be_text)
        elif is_guess and _SURELY_DATA.match(line):
            yield BadLine(
                f"{where}: expected text, to judge by the file's name and first line, got JSON or "
                "token ids. Remove any heading, or say what the lines are with --format"
            )
        else:
            yield RequestLine(line if is_trace else line.strip(), where)
    if is_empty:
        raise ValueError(f"{name} must hold at least one prompt, got none")


def _guess(name: str, suffix: str, first_line: str, is_trace: bool) -> str:
    is_table = suffix in (".csv", ".tsv")
    if (is_trace or is_table) and ids.is_row(first_line):
        return "ids"
    if suffix == ".txt" and not is_trace:
        return "text"
    if first_line.strip() in ("{", "[", "[{") or (is_table and not is_trace):
        raise ValueError(
            f"{name} must have one prompt on each line, as text or JSON, got a table or JSON that "
            "spans lines. `jq -c '.[]' FILE` puts each item of an array on a line, and "
            "--format text takes each line as it is"
        )
    if is_trace:
        return "jsonl" if _STARTS_JSON.match(first_line) else "text"
    return "jsonl" if suffix in _JSON_SUFFIXES or _STARTS_OBJECT.match(first_line) else "text"


def _parse(
    line: str, where: str, format: str, is_trace: bool, may_be_text: bool
) -> RequestLine | BadLine:
    value = None
    try:
        if format == "ids" and not line.lstrip().startswith("["):
            return RequestLine(ids.from_row(line), where)
        if isinstance(value := parse_json(line.strip(), where), dict):
            return fields.from_object(value, where, is_trace)
        return RequestLine(prompts.from_value(value, "the line"), where)
    except ValueError as error:
        message = f"{where}: {str(error).removeprefix(f'{where}: ')}"
        if may_be_text and not _SURELY_DATA.match(line):
            message += ". If the lines are plain text, pass --format text"
        return BadLine(message, value.get("custom_id") if isinstance(value, dict) else None)
