"""Finds the prompt among the fields of a line."""

import reprlib
from typing import Any

from jaxkv.request_files import conversations, ids
from jaxkv.request_files.request import Fields

ID_FIELDS = ("prompt_token_ids", "token_ids", "input_ids", "tokens")
TEXT_FIELDS = ("prompt", "text")
TURN_FIELDS = ("messages", "conversations")

FIELDS = (*TEXT_FIELDS, *TURN_FIELDS, *ID_FIELDS, "hash_ids")


def prompt_of(fields: Fields, is_trace: bool) -> tuple[str, Any]:
    """The field that holds the prompt, and that prompt.

    A log may hold one prompt in several forms. A trace is to show what the server saw, so there
    the form nearest to the tokens is taken. Otherwise it is the form that suits any model.
    """
    if "hash_ids" in fields and is_trace:
        return "hash_ids", ids.hashes(fields)
    texts, turns, tokens = (
        # A number under such a name, say "tokens", is a count beside the prompt.
        [name for name in names if isinstance(fields.get(name), list | str)]
        for names in (TEXT_FIELDS, TURN_FIELDS, ID_FIELDS)
    )
    if tokens and (is_trace or not (texts or turns)):
        name = tokens[0]
        return name, ids.from_json(fields[name], f'"{name}"', fields.get("attention_mask"))
    if texts or len(turns) > 1:  # Where data sets were joined, one column is left empty.
        turns = [name for name in turns if fields[name]]
    if len(turns) > 1 and _turns(fields, turns[0]) != _turns(fields, turns[1]):
        raise ValueError('expected either "messages" or "conversations", got both')
    if texts and turns:
        return _one_of(fields, texts[0], turns[0], is_trace)
    if turns:
        return turns[0], _turns(fields, turns[0])
    if texts and (is_trace or texts[0] == "prompt" or "prompt" not in fields):
        return texts[0], from_value(fields[texts[0]], f'"{texts[0]}"')
    if "chosen" in fields and "rejected" in fields and "prompt" not in fields:
        return "chosen", _shared_start(fields["chosen"], fields["rejected"])
    raise ValueError(_why_none(fields))


def from_value(value: Any, name: str) -> Any:
    """The prompt that a JSON string or list is."""
    if isinstance(value, str):
        return value
    if isinstance(value, list) and value and isinstance(value[0], str | list):
        raise ValueError(f"expected one prompt in {name}, got an array of them")
    if isinstance(value, list) and value and isinstance(value[0], dict):
        if not value[0].keys() & {"role", "from", "content"}:
            raise ValueError(
                f"expected messages in {name}, got objects with the fields "
                f"{reprlib.repr(list(value[0]))}. For an array of requests, `jq -c '.[]' FILE` "
                "puts each on a line"
            )
        return conversations.from_turns(value, name)
    return ids.from_json(value, name)


def _turns(fields: Fields, name: str) -> list[Any]:
    value = fields[name]
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = conversations.decoded(value, name)
    if value == []:
        raise ValueError("a conversation must have at least one message, got none")
    return conversations.from_turns(value, f'"{name}"')


def _one_of(fields: Fields, text_name: str, turns_name: str, is_trace: bool) -> tuple[str, Any]:
    """A text beside a conversation must repeat it: one turn of it, or all of it as rendered."""
    text, messages = fields[text_name], _turns(fields, turns_name)
    contents = [message.get("content") for message in messages]
    said = [content.strip() for content in contents if content and isinstance(content, str)]
    if isinstance(text, str):
        repeats = [content in text for content in said]
    else:
        repeats = [bool(text) and text == messages[: len(text)]]
    if not any(repeats):
        raise ValueError(f'expected either "{text_name}" or "{turns_name}", got both')
    is_rendered = isinstance(text, str) and all(repeats) and text.strip() not in said
    return (text_name, text) if is_trace and is_rendered else (turns_name, messages)


def _shared_start(chosen: Any, rejected: Any) -> Any:
    """The prompt that a pair of preferences leaves implicit."""
    if type(chosen) is not type(rejected) or not isinstance(chosen, str | list):
        raise ValueError('"chosen" and "rejected" must be two strings or two conversations')
    differ = (i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b)
    shared = chosen[: next(differ, len(rejected))]
    if isinstance(shared, str):  # The space belongs to the first token of the answers.
        shared = shared.removesuffix(" ")
    if not shared:
        raise ValueError('"chosen" and "rejected" must start with the same prompt, but differ')
    return from_value(shared, '"chosen"')


def _why_none(fields: Fields) -> str:
    if "hash_ids" in fields:
        return 'a model cannot be run on "hash_ids". They are for `jaxkv replay`'
    if name := next((name for name in FIELDS if name in fields), None):
        expected = "a string or a list" if name in TEXT_FIELDS else "a list"
        return f'"{name}" must be {expected}, got {reprlib.repr(fields[name])}'
    return (
        'expected a field "prompt", "messages", "conversations", "body", "token_ids" or '
        f'"hash_ids", got the fields {", ".join(fields) or "{}":.80}'
    )
