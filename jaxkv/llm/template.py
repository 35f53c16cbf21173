"""Chat templates: finding a checkpoint's, and rendering it in Jinja's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from jaxkv.models.hub import CheckpointError, read_json

Messages = Sequence[Mapping[str, Any]]

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")


def read_template(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    """The template's source: from its own file, or else from the tokenizer's config."""
    own_file, processor_file = (folder / name for name in TEMPLATE_FILES)
    if own_file.exists():
        data = own_file.read_bytes()
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeDecodeError as error:
            raise CheckpointError(f"{own_file} is not UTF-8: {error}") from None
    source = tokenizer_config.get("chat_template")
    if source is None and processor_file.exists():
        source = read_json(processor_file).get("chat_template")
    if isinstance(source, list) and all(isinstance(entry, dict) for entry in source):
        source = {entry.get("name"): entry.get("template") for entry in source}.get("default")
    if not isinstance(source, str | None):
        raise CheckpointError(f"{folder}: chat_template must be a string, got {source!r:.60}")
    return source


def checked_messages(messages: Any) -> Messages:
    """A conversation, if it is a list of messages that each have a role and content."""
    example = '{"role": "user", "content": "Hello"}'
    if not isinstance(messages, list | tuple):
        raise TypeError(f"expected a list of messages such as {example}, got {messages!r:.60}")
    if not messages:
        raise ValueError("a conversation must have at least one message, got none")
    for message in messages:
        is_message = isinstance(message, Mapping) and isinstance(message.get("role"), str)
        if not is_message or not (
            isinstance(message.get("content"), str | list) or "tool_calls" in message
        ):
            raise TypeError(f"a message must be like {example}, got {message!r:.60}")
    return messages


def render(source: str, messages: Messages, variables: Mapping[str, Any]) -> str:
    """The conversation as text, up to where the assistant's reply begins."""
    template = _compiled(source)
    defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
    try:
        return template.render({**defaults, **variables, "messages": messages})
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ValueError(f"the chat template refused the conversation: {error}") from error


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    """With the settings and helpers that templates written for transformers rely on."""
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=_now)
    try:
        return sandbox.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise CheckpointError(
            f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
        ) from None


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and means nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML.


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
