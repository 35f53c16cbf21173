"""What `jaxkv generate` is asked to do: a task for each prompt, and for each line of its files."""

import argparse
import array
import dataclasses
import os
from collections.abc import Collection, Iterator
from typing import Any

from jaxkv.cli import sampling
from jaxkv.lines import read_lines
from jaxkv.request_files import BadLine, Defaults, RequestLine, scan_requests
from jaxkv.request_files.constraints import options_of

PROMPT_FIELDS: dict[type, str] = {str: "prompt", list: "messages", array.array: "prompt_token_ids"}


@dataclasses.dataclass
class Task:
    """A prompt and how to sample it, or else the reason why it cannot run."""

    index: int
    echo: dict[str, Any]  # What its records repeat: any `custom_id`, and the prompt as given.
    error: str | None = None
    where: str = ""
    prompt: Any = None
    settings: sampling.Keywords = dataclasses.field(default_factory=dict)
    written: Collection[int] = ()  # The samples that an earlier run wrote.

    @property
    def n(self) -> int:
        return self.settings.get("n", 1)


def read_tasks(arguments: argparse.Namespace) -> Iterator[Task]:
    """Reads each line only when its task is asked for."""
    flags = sampling.from_flags(arguments)
    defaults = Defaults(arguments.chat, arguments.system, arguments.template_args)
    for index, line in enumerate(_read_all(arguments)):
        echo = {} if line.custom_id is None else {"custom_id": line.custom_id}
        if isinstance(line, BadLine):
            yield Task(index, echo, line.error)
            continue
        echo[PROMPT_FIELDS[type(line.prompt)]] = _to_list(line.prompt)
        try:
            prompt, template_args = line.apply_defaults(defaults)
            settings = sampling.for_line(line.settings, flags, index) | options_of(line.shaping)
            _refuse_unsupported(line, arguments.keep_special_tokens)
        except ValueError as error:
            yield Task(index, echo, f"{line.where}: {error}")
        else:
            settings |= {"template_args": template_args or None, "salt": line.salt}
            yield Task(index, echo, None, line.where, _to_list(prompt), settings)


def _read_all(arguments: argparse.Namespace) -> Iterator[RequestLine | BadLine]:
    if not (sources := [*arguments.prompts, *arguments.file]):
        raise ValueError("expected a PROMPT, - for standard input, or --file FILE; got none")
    if (uses := sources.count("-")) > 1:
        raise ValueError(f"standard input can be read once, but - was given {uses} times")
    for path in set(arguments.file) - {"-"}:
        os.stat(path)  # A misspelt name must not wait for the files before it.
    for number, text in enumerate(arguments.prompts, 1):
        yield _read_standard_input() if text == "-" else RequestLine(text, f"prompt {number}")
    for path in arguments.file:
        yield from scan_requests(path, arguments.format)


def _read_standard_input() -> RequestLine:
    """All of it as one prompt, without the blank lines at its ends."""
    if not (lines := dict(read_lines("-"))):
        raise ValueError("standard input must hold a prompt, got nothing")
    text = "\n".join(lines.get(number, "") for number in range(min(lines), max(lines) + 1))
    return RequestLine(text, "standard input")


def _refuse_unsupported(line: RequestLine, keeps_special_tokens: bool) -> None:
    for name in line.unsupported:
        remedy = "Remove it, to run without it"
        if name == "skip_special_tokens":
            if keeps_special_tokens:
                continue
            remedy = "--keep-special-tokens does that for all lines"
        raise ValueError(f'"{name}" is not supported, and may change the output. {remedy}')


def _to_list(prompt: Any) -> Any:
    return prompt.tolist() if isinstance(prompt, array.array) else prompt
