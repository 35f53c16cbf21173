"""`jaxkv generate`: continues or answers prompts."""

import argparse
import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from tqdm import tqdm

from jaxkv.cli import options, printing, sampling
from jaxkv.cli.resuming import resume
from jaxkv.cli.tasks import Task, read_tasks
from jaxkv.cli.window import Window
from jaxkv.engine.handle import Usage
from jaxkv.llm.results import PromptError
from jaxkv.request_files import FORMATS

if TYPE_CHECKING:
    from jaxkv.llm.llm import LLM

_WINDOW = 1024  # Samples. It is enough to keep the batch full while a long one holds up the order.
_NOTES = """\
--json gives each sample's index and sample (both from 0), any custom_id, its prompt, messages or
prompt_token_ids, text, a conversation's message, finish (stop, length, or error for NaN logits),
prompt_tokens, cached_tokens, tokens and logprobs. A number that is not finite becomes null, and
text that is not valid Unicode gets U+FFFD.

A file is read as it runs. Standard output keeps the input's order, and --output takes requests as
they end. Ctrl-C and SIGTERM first write all that have ended. A line that cannot run is named on
standard error, and in JSON gets one record with an error in place of its samples. The others run,
and the exit code is 1.

To resume, run the same command again. It generates the samples that --output lacks, and tries the
lines with errors again. It stops, and changes nothing, if the file has results of other prompts.
The model and the sampling flags are not compared. Only one command may write to a file at a
time."""


def add_parser(subparsers: Any) -> None:
    summary = "continue or answer prompts"
    parser = options.add_command(subparsers, "generate", summary, run, _NOTES)
    sampling.add_options(parser)
    options.add_options(parser)
    add = parser.add_argument
    # With nargs="*", Python 3.11 takes no prompt that follows a flag.
    prompts = add(
        "prompts",
        nargs="+",
        default=[],
        metavar="PROMPT",
        help="- is all of standard input, as one",
    )
    prompts.required = False
    add(
        "--file",
        action="append",
        default=[],
        help="a request a line; - is standard input; may be repeated",
    )
    add(
        "--format",
        choices=FORMATS,
        default="auto",
        help="of --file; by default its name and first line decide",
    )
    add(
        "--chat",
        action="store_true",
        help="send each text as a user's message; --system and --template-args imply it",
    )
    add("-n", type=options.positive, help="samples of each prompt")
    add("--json", action="store_true", help="print a line of JSON for each sample")
    add("--output", type=Path, metavar="FILE", help="add those lines to FILE, but for any it has")
    add(
        "--stats",
        action="store_true",
        help="print tokens, reuse and speed to standard error; seconds include any wait for input",
    )


def run(arguments: argparse.Namespace) -> int:
    tasks, output = read_tasks(arguments), arguments.output and _check_output(arguments)
    if output and output.exists():
        tasks = resume(output, tasks)
    # A mistake is found before the model is waited for. A pipe's second line may be long in coming.
    may_stream = not (output or arguments.json) and all(map(os.path.isfile, arguments.file))
    if not (first := list(itertools.islice(tasks, 2 if may_stream else 1))):
        printing.complain(f"{output} already has every sample")
        return 0
    with options.loaded(arguments) as llm:
        if may_stream and len(first) == first[0].n == 1:
            usage, has_failed = _stream(llm, first[0], arguments), False
        else:
            with output.open("a") if output else contextlib.nullcontext(sys.stdout) as file:
                usage, has_failed = _run_all(llm, itertools.chain(first, tasks), file, arguments)
        if arguments.stats:
            print(_summarize(usage), file=sys.stderr)
    return int(has_failed)


def _check_output(arguments: argparse.Namespace) -> Path:
    path = arguments.output.expanduser()
    if path == Path("-") or (path.exists() and not path.is_file()):
        raise ValueError(f"--output must name a regular file, got {path}. --json prints the lines")
    others = [*arguments.file, *filter(None, [arguments.cache])]
    if any(os.path.realpath(os.path.expanduser(x)) == os.path.realpath(path) for x in others):
        raise ValueError(f"--output must differ from --file and --cache, got {path} for both")
    return options.writable("--output", path)


def _stream(llm: "LLM", task: Task, arguments: argparse.Namespace) -> Usage:
    keywords = sampling.to_keywords(task.settings, sampling.choose_base(llm, arguments))
    keywords.pop("n", None)
    if (pieces := _start(llm.stream, task, keywords)) is None:
        raise ValueError(task.error)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
    return llm.usage


def _run_all(
    llm: "LLM", tasks: Iterable[Task], file: TextIO, arguments: argparse.Namespace
) -> tuple[Usage, bool]:
    """Returns what the run took, and whether any task could not run."""
    base, is_only_task = sampling.choose_base(llm, arguments), threading.Event()
    total, has_failed, start = Usage(), False, time.perf_counter()

    def write(task: Task, request: Any) -> None:
        nonlocal has_failed
        samples = [] if request is None else request.result()
        if arguments.json or arguments.output:
            file.write(printing.format_records(task, samples))
        elif task.index == 0 and len(samples) == 1 and is_only_task.wait(0.2):
            file.write(f"{samples[0]}\n")
        else:
            file.write(printing.format_texts(task, samples))
        file.flush()
        bar.update(len(samples))
        if task.error is None:
            _add_usage(total, request.usage)
        else:
            has_failed = True
            printing.complain(task.error)

    size = max(_WINDOW, 4 * (arguments.max_seqs or 0))
    with (
        tqdm(desc="Generating", unit=" samples", leave=False, disable=file.isatty() or None) as bar,
        Window(write, size, keeps_order=not arguments.output) as window,
    ):
        for task in tasks:
            keywords = sampling.to_keywords(task.settings, base) | {"n": task.n}
            window.add(task, _start(llm.submit, task, keywords))
        if task.index == 0:
            is_only_task.set()
    # The seconds of requests overlap, and so do not add up.
    total.compile_seconds = llm._served.engine.worker.compiler.seconds
    total.seconds = time.perf_counter() - start - total.compile_seconds
    return total, has_failed


def _start(call: Any, task: Task, keywords: dict[str, Any]) -> Any:
    """What `call` gives for the task, or None if the task has an error, or gets one here."""
    try:
        return None if task.error else call(task.prompt, **keywords)
    except (TypeError, ValueError) as error:
        task.error = f"{task.where}: {error.cause if isinstance(error, PromptError) else error}"
        return None


def _add_usage(total: Usage, usage: Usage) -> None:
    total.prompt_tokens += usage.prompt_tokens
    total.cached_tokens += usage.cached_tokens
    total.fetched_tokens += usage.fetched_tokens
    total.stateless_tokens += usage.stateless_tokens
    total.new_tokens += usage.new_tokens
    total.peak_blocks = max(total.peak_blocks, usage.peak_blocks)
    total.first_token_seconds = total.first_token_seconds or usage.first_token_seconds


def _summarize(usage: Usage) -> str:
    counts = {
        "from the host": usage.fetched_tokens,
        "more lacked a checkpoint": usage.stateless_tokens,
    }
    details = "".join(f", {count:,} {what}" for what, count in counts.items() if count)
    return (
        f"{usage.prompt_tokens:,} prompt tokens, {usage.cached_tokens:,} reused{details}; "
        f"{usage.new_tokens:,} new in {usage.seconds:.2f} s, {usage.tokens_per_second:.1f} "
        f"tokens/s, the first after {usage.first_token_seconds:.2f} s; "
        f"{usage.peak_blocks:,} blocks in use at most; {usage.compile_seconds:.1f} s of compiling"
    )
