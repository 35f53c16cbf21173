"""The formats of a trace: one request on each line, as block hashes, token ids or text."""

import array
import enum
import re
import reprlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxkv.config import MAX_INDEX
from jaxkv.lines import Source, parse_json, read_lines, source_name

Tokenize = Callable[[Any], list[int]]  # Of a text, or of a list of chat messages.

# In order of preference, as a log may hold a prompt both as ids and as text.
_ID_FIELDS = ("token_ids", "prompt_token_ids", "input_ids", "tokens")
_PROMPT_FIELDS = (*_ID_FIELDS, "prompt", "text", "messages")
_STARTS_JSON = re.compile(r'\s*(?:[\[{]|"(?:[^"\\]|\\.)*+"\s*$)')
_BARE_IDS = re.compile(r"[-\d\s,;]+", re.ASCII)
_SURELY_DATA = re.compile(r'\s*+(?:\{\s*+"\w++"\s*+:|\[?\d++(?:[\s,;]++\d++){2,}+[\s,;\]]*+$)')
_BARE_ID = re.compile(r"[^\s,;]+")


class Kind(enum.Enum):
    """What a request's ids stand for."""

    HASHES = "block hashes"
    TOKENS = "tokens"


class Request(NamedTuple):
    kind: Kind
    ids: array.array  # Of 64 bits for hashes, and 32 for tokens.
    length: int  # The prompt's tokens.
    where: str


Parser = Callable[[str, str, Tokenize | None], Request]


def read_requests(
    source: Source, tokenize: Tokenize | None = None, plain_text: bool = False
) -> Iterator[Request]:
    """Each line's request. The first line shows whether all are JSON, bare ids or plain text."""
    name = source_name(source)
    parse: Parser | None = _from_text if plain_text else None
    for number, line in read_lines(source):
        where = f"{name}, line {number}"
        parse = parse or _parser_for(line)
        if parse is _from_text and not plain_text and _SURELY_DATA.match(line):
            raise ValueError(
                f"{where}: expected text, as on the first line, got JSON or token ids. Remove any "
                "heading, or pass --text to take every line as a prompt"
            )
        try:
            request = parse(line, where, tokenize)
        except ValueError as error:
            if parse is _from_text or _SURELY_DATA.match(line):
                raise
            raise ValueError(f"{error}. If the lines are plain text, pass --text") from None
        yield request


def _parser_for(line: str) -> Parser:
    if _STARTS_JSON.match(line):
        return _from_json
    return _from_bare_ids if _BARE_IDS.fullmatch(line) else _from_text


def _from_json(line: str, where: str, tokenize: Tokenize | None) -> Request:
    value, field = parse_json(line, where), "the line"
    if isinstance(value, dict):
        if value.get("hash_ids") is not None:
            return _from_hashes(value, where)
        fields = [name for name in _PROMPT_FIELDS if value.get(name) is not None]
        if not fields:
            raise ValueError(
                f"{where}: expected one of the fields hash_ids, {', '.join(_PROMPT_FIELDS)}, "
                f"got {reprlib.repr(list(value))}"
            )
        # A number under such a name, say "tokens", is a count beside the prompt.
        field = next((name for name in fields if isinstance(value[name], list | str)), fields[0])
        value = value[field]
    if field == "messages" and not isinstance(value, list):
        raise ValueError(f"{where}: messages must be a list, got {reprlib.repr(value)}")
    if field == "messages" or (isinstance(value, str) and field not in _ID_FIELDS):
        return _from_text(value, where, tokenize, field)
    return _from_ids(value, where, field)


def _from_hashes(fields: dict[str, Any], where: str) -> Request:
    hashes = _integers(fields["hash_ids"], where, "hash_ids", range(-(2**63), 2**64))
    length = fields.get("input_length")
    if type(length) is not int or length < 1:
        got = reprlib.repr(length) if "input_length" in fields else "no such field"
        raise ValueError(f"{where}: input_length must be a positive integer, got {got}")
    unsigned = hashes if min(hashes) >= 0 else [value % 2**64 for value in hashes]
    return Request(Kind.HASHES, array.array("Q", unsigned), length, where)


def _from_bare_ids(line: str, where: str, _: Tokenize | None) -> Request:
    words = _BARE_ID.findall(line)
    ids = [int(word) if word.isdecimal() and len(word) < 20 else word for word in words]
    return _from_ids(ids, where, "the line")


def _from_text(
    text: Any, where: str, tokenize: Tokenize | None, field: str = "the line"
) -> Request:
    if tokenize is None:
        raise ValueError(
            f"{where}: {field} is text ({reprlib.repr(text)}), which needs a tokenizer. "
            "Pass --model, or give token ids"
        )
    if not text:
        raise ValueError(f"{where}: {field} must not be empty")
    try:
        ids = tokenize(text)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{where}: {field} cannot be tokenized: {error}") from error
    return _from_ids(ids, where, field)


def _from_ids(value: Any, where: str, field: str) -> Request:
    ids = _integers(value, where, field, range(MAX_INDEX + 1))
    return Request(Kind.TOKENS, array.array("i", ids), len(ids), where)


def _integers(value: Any, where: str, field: str, allowed: range) -> list[int]:
    if not isinstance(value, list) or not value:
        raise ValueError(
            f"{where}: {field} must be a list of at least one id, got {reprlib.repr(value)}"
        )
    if set(map(type, value)) == {int} and min(value) in allowed and max(value) in allowed:
        return value
    index = next(i for i, x in enumerate(value) if type(x) is not int or x not in allowed)
    raise ValueError(
        f"{where}: {field} must hold integers in {allowed[0]} .. {allowed[-1]}, "
        f"got {reprlib.repr(value[index])} at index {index}"
    )
