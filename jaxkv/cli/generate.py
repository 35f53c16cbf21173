"""`jaxkv generate`: continues or answers prompts."""

import argparse
import array
import sys
import textwrap
from typing import Any

from jaxkv.cli import options, sampling, strict_json
from jaxkv.engine.handle import Usage
from jaxkv.lines import read_lines
from jaxkv.llm.results import Completion, PromptError
from jaxkv.request_files import FORMATS, Defaults, Request, read_requests

_ECHOED_AS: dict[type, str] = {str: "prompt", list: "messages", array.array: "prompt_token_ids"}


def add_parser(subparsers: Any) -> None:
    summary = "continue or answer prompts"
    parser = options.add_command(subparsers, "generate", summary, run)
    sampling.add_options(parser)
    options.add_options(parser)
    add = parser.add_argument
    # With nargs="*", Python 3.11 takes no prompt that follows a flag.
    prompts = add("prompts", nargs="+", default=[], metavar="PROMPT", help="- is standard input")
    prompts.required = False
    add("--file", action="append", default=[], help="a request a line; - is standard input")
    add("--format", choices=FORMATS, default="auto", help="of --file: text, JSON or token ids")
    add("--chat", action="store_true", help="send each text as a user's message")
    add("-n", type=options.positive, help="samples of each prompt")
    add("--json", action="store_true", help="print a line of JSON for each sample")
    add("--stats", action="store_true", help="print tokens, reuse and speed to standard error")


def run(arguments: argparse.Namespace) -> None:
    flags, given = sampling.from_flags(arguments), _given(arguments)
    defaults = Defaults(arguments.chat, arguments.system, arguments.template_args)
    requests = [request.prepared(defaults) for request in given]
    settings = [sampling.for_request(request, flags) for request in requests]
    n = _common_n(requests, settings)
    _refuse_unsupported(requests, arguments.keep_special_tokens)
    prompts = [_plain(request.prompt) for request in requests]
    args, salts = [r.template_args or None for r in requests], [r.salt for r in requests]
    with options.loaded(arguments) as llm:
        keywords = sampling.keywords(llm, arguments, settings)
        try:
            if len(prompts) == n == 1 and not arguments.json:
                for piece in llm.stream(
                    prompts[0], template_args=args[0], salt=salts[0], **keywords
                ):
                    print(piece, end="", flush=True)
                print()
            else:
                results = llm.generate(prompts, n=n, template_args=args, salt=salts, **keywords)
                show, shown = (_print_json, given) if arguments.json else (_print_text, requests)
                for index, (request, samples) in enumerate(zip(shown, results, strict=True)):
                    show(index, request, samples)
        except PromptError as error:
            raise ValueError(f"{requests[error.index].where}: {error.cause}") from None
        if arguments.stats:
            print(_summary(llm.usage), file=sys.stderr)


def _given(arguments: argparse.Namespace) -> list[Request]:
    if (uses := [*arguments.prompts, *arguments.file].count("-")) > 1:
        raise ValueError(f"standard input can be read once, but - was given {uses} times")
    given = [
        _all_of_standard_input() if text == "-" else Request(text, f"prompt {number}")
        for number, text in enumerate(arguments.prompts, 1)
    ]
    for path in arguments.file:
        given += read_requests(path, arguments.format)
    if not given:
        raise ValueError("expected a PROMPT, - for standard input, or --file FILE; got none")
    return given


def _all_of_standard_input() -> Request:
    """Standard input as one prompt, without the blank lines at its ends."""
    if not (lines := dict(read_lines("-"))):
        raise ValueError("standard input must hold a prompt, got nothing")
    text = "\n".join(lines.get(number, "") for number in range(min(lines), max(lines) + 1))
    return Request(text, "standard input")


def _common_n(requests: list[Request], settings: list[sampling.Settings]) -> int:
    """The number of samples of each prompt, which must be the same for all."""
    first = settings[0].get("n", 1)
    for request, own in zip(requests, settings, strict=True):
        if own.get("n", 1) != first:
            raise ValueError(
                f'{request.where}: "n" must be {first}, as for the first request, '
                f"got {own.get('n', 1)}. -n sets it for all"
            )
    return first


def _refuse_unsupported(requests: list[Request], keeps_special_tokens: bool) -> None:
    for request in requests:
        for name in request.unsupported:
            remedy = "Remove it, to run without it"
            if name == "skip_special_tokens":
                if keeps_special_tokens:
                    continue
                remedy = "--keep-special-tokens does that for all lines"
            raise ValueError(
                f'{request.where}: "{name}" is not supported, and may change the output. {remedy}'
            )


def _plain(prompt: Any) -> Any:
    return prompt.tolist() if isinstance(prompt, array.array) else prompt


def _title(prompt: Any) -> str:
    if not isinstance(prompt, list):
        return str(_plain(prompt))
    content = prompt[-1].get("content") or ""
    parts = content if isinstance(content, list) else [content]
    return " ".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in parts)


def _print_text(index: int, request: Request, samples: list[Completion]) -> None:
    title = textwrap.shorten(_title(request.prompt), 70, placeholder=" ...")
    name = index + 1 if request.custom_id is None else request.custom_id
    for number, text in enumerate(samples, 1):
        which = f" ({number} of {len(samples)})" if len(samples) > 1 else ""
        gap = "\n" if index or number > 1 else ""
        print(f"{gap}[{name}] {title}{which}\n{text}")


def _print_json(index: int, request: Request, samples: list[Completion]) -> None:
    for number, text in enumerate(samples):
        record = {
            "index": index,
            "sample": number,
            **({} if request.custom_id is None else {"custom_id": request.custom_id}),
            _ECHOED_AS[type(request.prompt)]: _plain(request.prompt),
            "text": text,
            "finish": text.finish.name.lower(),
            "prompt_tokens": text.prompt_tokens,
            "cached_tokens": text.cached_tokens,
            "tokens": text.tokens,
            "logprobs": text.logprobs,
        }
        print(strict_json.dumps(record))


def _summary(usage: Usage) -> str:
    return (
        f"{usage.prompt_tokens:,} prompt tokens, {usage.cached_tokens:,} reused; "
        f"{usage.new_tokens:,} new in {usage.seconds:.2f} s, {usage.tokens_per_second:.1f} "
        f"tokens/s, the first after {usage.first_token_seconds:.2f} s; "
        f"{usage.peak_blocks:,} blocks in use at most; {usage.compile_seconds:.1f} s of compiling"
    )
