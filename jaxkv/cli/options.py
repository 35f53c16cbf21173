"""What the commands share: the flags for the model, its template and its cache, and their use."""

import argparse
import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxkv
from jaxkv.config import FLOAT_DTYPES, KV_DTYPES
from jaxkv.lines import parse_json
from jaxkv.products.quantizing import FORMATS

if TYPE_CHECKING:
    from jaxkv.llm.llm import LLM


def add_command(
    subparsers: Any,
    name: str,
    summary: str,
    run: Callable[[argparse.Namespace], int | None],
    notes: str | None = None,
) -> argparse.ArgumentParser:
    """The parser of a new subcommand. `run` may return an exit code, and `notes` end its help."""
    parser = subparsers.add_parser(
        name, help=summary, description=f"{summary.capitalize()}.", epilog=notes
    )
    parser.set_defaults(run=run)
    return parser


def positive(text: str) -> int:
    """An argument that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def writable(flag: str, path: Path) -> Path:
    """The file that a flag names. Refuses now what would fail only after the work is done."""
    path = path.expanduser()
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise ValueError(f"{flag} must name a file in a folder that can be written, got {path}")
    return path


def add_template_args(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--template-args",
        type=_json_object,
        metavar="JSON",
        help="variables for the chat template, such as '{\"enable_thinking\": false}'",
    )


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = parse_json(text, repr(text[:40]))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, got {text!r:.40}")
    return value


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face hub name, or a folder")
    parser.add_argument(
        "--system", metavar="TEXT", help="a system message for each conversation that has none"
    )
    add_template_args(parser)

    add = parser.add_argument_group(
        "model and cache", "help(jaxkv.LLM) has the other defaults."
    ).add_argument
    add(
        "--cache",
        type=Path,
        metavar="FILE",
        help="restore prefixes from FILE if it exists, and save them there at the end, also after "
        "Ctrl-C or SIGTERM; a damaged file or another model's is an error, and is left alone",
    )
    add("--memory", metavar="SIZE", help="for K, V and recurrent states, such as 2GiB")
    add("--host-memory", metavar="SIZE", help="for what the pool evicts; default: none")
    add("--max-seqs", type=positive, metavar="N", help="the most samples that run at once")
    add(
        "--num-checkpoints",
        type=int,
        metavar="N",
        help="snapshots of recurrent layers for prefix hits; default: a share of --memory",
    )
    add("--max-seq-len", type=positive, metavar="N", help="the most tokens of prompt and output")
    add("--block-size", type=positive, default=16, metavar="N", help="in tokens; default: 16")
    add(
        "--dtype",
        choices=FLOAT_DTYPES,
        help="default: float32 on a CPU, float16 on a GPU below compute capability 8.0 (float32 "
        "for Gemma, OLMo and LFM3), or else bfloat16",
    )
    add("--quantize", choices=FORMATS, help="round the weights while reading them")
    add("--kv-dtype", choices=KV_DTYPES, help="default: --dtype")
    add("--no-speculation", action="store_true", help="decode one token a step, with no guesses")
    add("--revision", help="a branch, tag or commit on the hub")


@contextlib.contextmanager
def loaded(arguments: argparse.Namespace) -> Iterator["LLM"]:
    """The model, with the prefixes of `--cache`. They are saved at the end, also after Ctrl-C."""
    path = arguments.cache and writable("--cache", arguments.cache)
    llm = jaxkv.LLM(
        arguments.model,
        arguments.dtype,
        quantize=arguments.quantize,
        memory=arguments.memory,
        host_memory=arguments.host_memory,
        max_seqs=arguments.max_seqs,
        num_checkpoints=arguments.num_checkpoints,
        max_seq_len=arguments.max_seq_len,
        block_size=arguments.block_size,
        kv_dtype=arguments.kv_dtype,
        revision=arguments.revision,
        speculate=None if arguments.no_speculation else "auto",
    )
    if path and path.exists():
        llm.restore_cache(path)
    try:
        yield llm
    finally:
        # A step that fails takes the cache with it, and an empty one must not replace the file.
        with llm:
            if path and llm._served.engine.worker.runner.has_computed:
                llm.save_cache(path)
