"""`jaxkv chat`: a conversation in which each turn reuses the turns before it."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from jaxkv.cli import options, sampling
from jaxkv.lines import read_lines
from jaxkv.llm.results import PromptError

_NOTES = """\
Each line is a message, typed or piped in. A model's thoughts, and the tokens that each turn reused,
go to standard error. Ctrl-C stops a reply, /new forgets the conversation, and Ctrl-D leaves. A
message that takes the conversation past --max-seq-len is refused."""


def add_parser(subparsers: Any) -> None:
    summary = "talk to a model, and see the tokens that each turn reuses"
    parser = options.add_command(subparsers, "chat", summary, run, _NOTES)
    sampling.add_options(parser)
    options.add_options(parser)


def run(arguments: argparse.Namespace) -> None:
    flags, is_live = sampling.from_flags(arguments), sys.stdin.isatty()
    opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    with options.loaded(arguments) as llm:
        llm._tokenizer.require_template()
        keywords = sampling.to_keywords(flags, sampling.choose_base(llm, arguments))
        history = opening
        for line in _typed() if is_live else (line.strip() for _, line in read_lines("-")):
            if line == "/new":
                history = opening
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                request = llm.submit(asked, template_args=arguments.template_args, **keywords)
            except ValueError as error:
                cause = error.cause if isinstance(error, PromptError) else str(error)
                if history is not opening:
                    cause += ". /new starts a new conversation"
                if not is_live:
                    raise ValueError(f"the conversation up to {line!r:.40}: {cause}") from None
                _note(f"the conversation was not sent: {cause}")
                continue
            history, usage = [*asked, _print_reply(request, is_live)], request.usage
            _note(
                f"{usage.cached_tokens:,} of {usage.prompt_tokens:,} tokens reused; "
                f"{usage.new_tokens:,} new at {usage.tokens_per_second:.1f} tokens/s"
            )


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` a history and the arrow keys)
    _note("Ctrl-C stops a reply, /new forgets the conversation, Ctrl-D leaves")
    while True:
        try:
            if line := input("\n> ").strip():
                yield line
        except EOFError:
            print()
            return


def _print_reply(request: Any, may_interrupt: bool) -> dict[str, Any]:
    """Returns its message. Thoughts go to standard error, so that the output is the answers."""
    answer, was_thought = "", False
    try:
        for is_thought, text in request._split():
            if was_thought and not is_thought:
                print(file=sys.stderr)
            answer, was_thought = answer + text * (not is_thought), is_thought
            print(text, end="", file=sys.stderr if is_thought else sys.stdout, flush=True)
        message = request.result().message
    except KeyboardInterrupt:
        if not may_interrupt:
            raise
        message = {"role": "assistant", "content": answer}
    finally:
        request.cancel()
    print(flush=True)
    return message


def _note(text: str) -> None:
    print(f"[{text}]", file=sys.stderr)
