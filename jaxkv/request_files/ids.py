"""Token ids and block hashes, from JSON or from a row of numbers."""

import array
import itertools
import re
import reprlib
from typing import Any

from jaxkv.config import MAX_INDEX
from jaxkv.request_files.request import Fields, Hashes

PADDING = ",; \t"  # A spreadsheet fills up its shorter rows, and its empty ones, with empty cells.

_PLAIN_ROW = re.compile(r"[-\d\s,;]+", re.ASCII)
_WORD = re.compile(r"[^\s,;]+")
_NUMBER = re.compile(r'"?[-+]?\d[\d.eE+-]*+"?')
# As tables are exported: in quotes, or as a float if the column has gaps.
_EXPORTED_ID = re.compile(r'("?)(\d{1,19})(?:\.0++)?\1')


def is_row(line: str) -> bool:
    """Whether a line is meant as token ids, even if one of its cells is bad."""
    if _PLAIN_ROW.fullmatch(line):
        return True
    cells = [cell.strip() for cell in re.split("[,;\t]", line[:1000]) if cell.strip(' "')]
    others = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
    is_prose_or_json = len(others) > 1 or any(re.search(r"[\s\[\]{]", cell) for cell in others)
    return len(cells) > 2 and not is_prose_or_json


def from_row(line: str) -> array.array:
    """Ids that are parted by commas, semicolons, tabs or spaces."""
    row = line.replace('""', "").rstrip(PADDING)
    separator = "[,;]" if "," in row or ";" in row else "\t"
    cells = re.split(separator, row) if re.search(separator, row.lstrip()) else [row]
    if empty := next((number for number, cell in enumerate(cells, 1) if not cell.strip()), 0):
        raise ValueError(f"cell {empty} is empty, where a token id was expected")
    return from_json(list(map(_id_or_word, _WORD.findall(row))), "the line")


def _id_or_word(word: str) -> int | str:
    if word.isdecimal() and len(word) < 20:
        return int(word)
    return int(match[2]) if (match := _EXPORTED_ID.fullmatch(word)) else word


def from_json(value: Any, name: str, mask: Any = None) -> array.array:
    """The ids of a list, but for those that an `attention_mask` marks as padding."""
    if mask is not None and isinstance(value, list):
        if len(_integers(mask, '"attention_mask"', range(2))) != len(value):
            raise ValueError(f'"attention_mask" must have {len(value)} items, got {len(mask)}')
        value = list(itertools.compress(value, mask))
    return array.array("i", _integers(value, name, range(MAX_INDEX + 1)))


def hashes(fields: Fields) -> Hashes:
    """The prompt of a line in Mooncake's format."""
    ids = _integers(fields["hash_ids"], '"hash_ids"', range(-(2**63), 2**64))
    length = fields.get("input_length")
    if type(length) is not int or length < 1:
        got = "no such field" if length is None else reprlib.repr(length)
        raise ValueError(f'"input_length" must be a positive integer, got {got}')
    unsigned = ids if min(ids) >= 0 else [value % 2**64 for value in ids]
    return Hashes(array.array("Q", unsigned), length)


def _integers(value: Any, name: str, allowed: range) -> list[int]:
    if not isinstance(value, list) or not value:
        raise ValueError(f"{name} must be a list of at least one id, got {reprlib.repr(value)}")
    if set(map(type, value)) == {int} and min(value) in allowed and max(value) in allowed:
        return value
    index = next(i for i, x in enumerate(value) if type(x) is not int or x not in allowed)
    raise ValueError(
        f"{name} must hold integers in {allowed[0]} .. {allowed[-1]}, "
        f"got {reprlib.repr(value[index])} at index {index}"
    )
