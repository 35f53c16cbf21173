"""`jaxkv generate`: continues or answers prompts."""

import argparse
import json
import sys
import textwrap
from typing import Any

from jaxkv.cli import options
from jaxkv.cli.prompts import FORMATS, read_file, read_standard_input
from jaxkv.llm.results import Completion, PromptError, Usage


def add_parser(subparsers: Any) -> None:
    summary = "continue or answer prompts"
    parser = subparsers.add_parser("generate", help=summary, description=f"{summary.capitalize()}.")
    options.add_options(parser)
    add = parser.add_argument
    # With nargs="*", Python 3.11 takes no prompt that follows a flag.
    prompts = add("prompts", nargs="+", default=[], metavar="PROMPT", help="- is standard input")
    prompts.required = False
    add("--file", action="append", default=[], help="a prompt a line; - is standard input")
    add("--format", choices=FORMATS, default="auto", help="of --file: text lines or JSON Lines")
    add("--chat", action="store_true", help="send each prompt as a user's message")
    add("-n", type=options.positive, default=1, help="samples of each prompt")
    add("--json", action="store_true", help="print a line of JSON for each sample")
    add("--stats", action="store_true", help="print tokens, reuse and speed to standard error")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    sampling = options.sampling_options(arguments, arguments.n)
    places, given = zip(*_given(arguments), strict=True)
    prompts = [_prepared(prompt, arguments) for prompt in given]
    with options.loaded(arguments) as llm:
        try:
            if len(prompts) == arguments.n == 1 and not arguments.json:
                for piece in llm.stream(prompts[0], **sampling):
                    print(piece, end="", flush=True)
                print()
            else:
                show = _print_json if arguments.json else _print_text
                results = llm.generate(prompts, n=arguments.n, **sampling)
                for index, (prompt, samples) in enumerate(zip(given, results, strict=True)):
                    show(index, prompt, samples)
        except PromptError as error:
            raise ValueError(f"{places[error.index]}: {error.cause}") from None
        if arguments.stats:
            print(_summary(llm.usage), file=sys.stderr)


def _given(arguments: argparse.Namespace) -> list[tuple[str, Any]]:
    """Every prompt, behind the name that messages give it."""
    if (uses := [*arguments.prompts, *arguments.file].count("-")) > 1:
        raise ValueError(f"standard input can be read once, but - was given {uses} times")
    given = [
        ("standard input", read_standard_input()) if text == "-" else (f"prompt {number}", text)
        for number, text in enumerate(arguments.prompts, 1)
    ]
    for path in arguments.file:
        given += read_file(path, arguments.format)
    if not given:
        raise ValueError("expected a PROMPT, - for standard input, or --file FILE; got none")
    return given


def _prepared(prompt: Any, arguments: argparse.Namespace) -> Any:
    if isinstance(prompt, str):
        is_chat = arguments.chat or arguments.system is not None
        message = {"role": "user", "content": prompt}
        return [*options.opening(arguments), message] if is_chat else prompt
    has_own = not prompt or (isinstance(prompt[0], dict) and prompt[0].get("role") == "system")
    return prompt if has_own else options.opening(arguments) + prompt


def _print_text(index: int, prompt: Any, samples: list[Completion]) -> None:
    title = prompt if isinstance(prompt, str) else str(prompt[-1].get("content"))
    for number, text in enumerate(samples, 1):
        which = f" ({number} of {len(samples)})" if len(samples) > 1 else ""
        gap = "\n" if index or number > 1 else ""
        print(
            f"{gap}[{index + 1}] {textwrap.shorten(title, 70, placeholder=' ...')}{which}\n{text}"
        )


def _print_json(index: int, prompt: Any, samples: list[Completion]) -> None:
    for number, text in enumerate(samples):
        record = {
            "index": index,
            "sample": number,
            "prompt" if isinstance(prompt, str) else "messages": prompt,
            "text": text,
            "finish": text.finish.name.lower(),
            "prompt_tokens": text.prompt_tokens,
            "cached_tokens": text.cached_tokens,
            "tokens": text.tokens,
            "logprobs": text.logprobs,
        }
        print(json.dumps(record))


def _summary(usage: Usage) -> str:
    return (
        f"{usage.prompt_tokens:,} prompt tokens, {usage.cached_tokens:,} reused; "
        f"{usage.new_tokens:,} new in {usage.seconds:.2f} s, {usage.tokens_per_second:.1f} "
        f"tokens/s, the first after {usage.first_token_seconds:.2f} s; "
        f"{usage.peak_blocks:,} blocks in use at most; {usage.compile_seconds:.1f} s of compiling"
    )
