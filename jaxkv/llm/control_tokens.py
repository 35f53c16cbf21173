"""Keeps text that spells a control token from becoming that token.

Such text gets a break after its first character. The template copies the break along with the text,
and the prompt is then tokenized in pieces that end there. transformers' `sanitize_control_tokens`
does the like, but to a model's own replies too, and not to the keys of objects.
"""

import functools
import itertools
import re
from typing import Any

from jaxkv.llm.messages import map_leaves

# Two variation selectors, which are invisible and which `repr` and `tojson` leave as they are.
_BREAK = "\U000e01ef"
_LITERAL = _BREAK + "\U000e01ee"  # It stands for that character where a text really holds it.
_BREAKS = re.compile(f"(?!{_LITERAL}){_BREAK}")


def escape(value: Any, tokens: frozenset[str], markers: frozenset[str]) -> Any:
    """A JSON value with a break wherever a string or a key may come to spell one of `tokens`.

    Args:
      markers: What the template may look for in a text. Those that are no `tokens` stay whole.
    """
    whole, begun = _starts_of(tokens), _starts_of(tokens, may_be_cut=True)
    firsts = _starts_of(frozenset(token.strip()[:1] for token in tokens))
    unbroken = f"(?!{_starts_of(markers - tokens).pattern}){firsts.pattern}(?!{_BREAKS.pattern})"

    def escape_text(text: Any) -> Any:
        if not isinstance(text, str):
            return text
        if text.isidentifier():  # The template may look this up, or compare it.
            return whole.sub(rf"\g<0>{_BREAK}", text.replace(_BREAK, _LITERAL))
        # What follows a text can complete a token. So can the brackets of an XML tag around it.
        before = _BREAK if whole.match(f"<{text}>") else ""
        escaped = begun.sub(rf"\g<0>{_BREAK}", text.replace(_BREAK, _LITERAL))
        # So can a template that deletes a part of the text, as SmolLM3's does with "/think".
        if firsts.search(text) and any(_is_strewn_in(text, token.strip()) for token in tokens):
            escaped = re.sub(unbroken, rf"\g<0>{_BREAK}", escaped)
        return before + escaped

    return map_leaves(escape_text, value, change_key=escape_text)


def split_at_breaks(text: str, tokens: frozenset[str]) -> list[str]:
    """A prompt without its breaks, in pieces that end at those that lie inside one of `tokens`."""
    parts = [part.replace(_LITERAL, _BREAK) for part in _BREAKS.split(text)]
    plain, whole = "".join(parts), _starts_of(tokens)
    breaks = itertools.accumulate(map(len, parts[:-1]))
    cuts = [end for end in breaks if end and whole.match(plain, end - 1)]
    return [plain[start:end] for start, end in itertools.pairwise([0, *cuts, len(plain)])]


def count_unbroken(text: str, token: str) -> int:
    """How often a prompt means the token. A token of one character has its break behind it."""
    return text.count(token) - (text.count(token + _BREAK) if len(token) == 1 else 0)


def _is_strewn_in(text: str, token: str) -> bool:
    """Whether the text has the token's characters in order, with any others between them."""
    end = 0
    return all((end := text.find(character, end) + 1) for character in token)


@functools.lru_cache(maxsize=32)
def _starts_of(tokens: frozenset[str], may_be_cut: bool = False) -> re.Pattern[str]:
    """Matches the first character of each token, or also of one that the text ends within."""

    # As a trie, since a tokenizer may have thousands.
    def any_of(words: list[str]) -> str:
        if "" in words:
            return ""
        groups = itertools.groupby(words, lambda word: word[0])
        branches = [re.escape(first) + any_of([w[1:] for w in group]) for first, group in groups]
        ending = r"\s*+\Z" if may_be_cut else "(?!)"
        return f"(?:{'|'.join([*branches, ending])})"

    return re.compile(rf"(?={any_of(sorted(filter(None, map(str.strip, tokens))))})\S")
