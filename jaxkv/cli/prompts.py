"""Reads prompts: from files of text lines or JSON Lines, and from standard input."""

import itertools
from pathlib import Path
from typing import Any

from jaxkv.lines import parse_json, read_lines, source_name

FORMATS = ("auto", "text", "jsonl")

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_FIELDS = {"prompt": str, "text": str, "messages": list}


def read_file(path: str, format: str = "auto") -> list[tuple[str, Any]]:
    """Each line's place, for messages, and its prompt: a string or a conversation."""
    lines, name = read_lines(path), source_name(path)
    if (first := next(lines, None)) is None:
        raise ValueError(f"{name} must hold at least one prompt, got none")
    if format == "auto":
        suffix = Path(path.lower().removesuffix(".gz")).suffix
        if suffix in (".csv", ".tsv") or (suffix != ".txt" and first[1].strip() in ("{", "[")):
            raise ValueError(
                f"{name} must have one prompt on each line, as text or JSON, got a table or JSON "
                "that spans lines. --format text takes each line as it is"
            )
        is_json = suffix in _JSON_SUFFIXES or (suffix != ".txt" and _looks_like_json(first[1]))
        format = "jsonl" if is_json else "text"
    placed = ((f"{name}, line {n}", line.strip()) for n, line in itertools.chain([first], lines))
    if format == "text":
        return list(placed)
    return [(where, _prompt_of(parse_json(line, where), where)) for where, line in placed]


def read_standard_input() -> str:
    """All of it as one prompt, without the blank lines at its ends."""
    if not (lines := dict(read_lines("-"))):
        raise ValueError("standard input must hold a prompt, got nothing")
    return "\n".join(lines.get(number, "") for number in range(min(lines), max(lines) + 1))


def _looks_like_json(line: str) -> bool:
    return "".join(line[:200].split()).startswith(('{"', '[{"'))


def _prompt_of(value: Any, where: str) -> Any:
    if isinstance(value, list) and value and isinstance(value[0], str):
        raise ValueError(f"{where}: expected one prompt on the line, got an array of them")
    if isinstance(value, str | list):
        return value
    fields = [name for name in _FIELDS if isinstance(value, dict) and value.get(name) is not None]
    if not fields:
        if nulls := [name for name in _FIELDS if isinstance(value, dict) and name in value]:
            raise ValueError(f'{where}: "{nulls[0]}" is null')
        got = f"the fields {', '.join(value) or '{}'}" if isinstance(value, dict) else repr(value)
        raise ValueError(f'{where}: expected a field "prompt" or "messages", got {got:.80}')
    if "messages" in fields and len(fields) > 1:
        raise ValueError(f'{where}: expected either "{fields[0]}" or "messages", got both')
    name = fields[0]
    if not isinstance(value[name], _FIELDS[name]):
        expected = "a list" if name == "messages" else "a string"
        raise ValueError(f'{where}: "{name}" must be {expected}, got {value[name]!r:.60}')
    return value[name]
