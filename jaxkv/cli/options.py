"""What `generate` and `chat` share: the flags for the model and for sampling, and their use."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxkv
from jaxkv.config import FLOAT_DTYPES, KV_DTYPES
from jaxkv.generation.sampling import per_request

if TYPE_CHECKING:
    from jaxkv.llm.llm import LLM

_CUTS = ("top_k", "top_p", "min_p")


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


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face hub name, or a folder")
    parser.add_argument("--system", metavar="TEXT", help="a system message to start with")

    add = parser.add_argument_group("sampling", "Greedy, unless a flag asks for more.").add_argument
    add("--max-new-tokens", type=positive, default=256, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, metavar="T", help="default: 1 with a flag below, or else 0")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep the likeliest tokens that add up to P")
    add("--min-p", type=float, metavar="P", help="keep those P times as likely as the likeliest")
    add("--seed", type=int, help="make the samples repeatable")

    add = parser.add_argument_group("model and cache").add_argument
    add(
        "--cache", type=Path, metavar="FILE", help="restore prefixes from FILE, and save them there"
    )
    add("--memory", metavar="SIZE", help="for K and V, such as 2GiB")
    add("--max-seqs", type=positive, metavar="N", help="the most samples that run at once")
    add("--max-seq-len", type=positive, metavar="N", help="the most tokens of prompt and output")
    add("--block-size", type=positive, default=16, metavar="N", help="in tokens; default: 16")
    add(
        "--dtype",
        choices=FLOAT_DTYPES,
        help="default: float32 on a CPU, float16 on a GPU below compute capability 8.0 (float32 "
        "for Gemma), or else bfloat16",
    )
    add("--kv-dtype", choices=KV_DTYPES, help="default: --dtype")
    add("--revision", help="a branch, tag or commit on the hub")


def sampling_options(arguments: argparse.Namespace, samples: int = 1) -> dict[str, Any]:
    """Keywords for `LLM.generate`, checked before the model is waited for."""
    cuts = {name: value for name in _CUTS if (value := getattr(arguments, name)) is not None}
    temperature = arguments.temperature
    if temperature is None:
        temperature = 1.0 if cuts or samples > 1 or arguments.seed is not None else 0.0
    sampling = jaxkv.Sampling(temperature=temperature, **cuts)
    try:
        per_request(sampling, 1)
    except TypeError:
        raise ValueError(f"top_k must be in 0 .. 2**31-1, got {arguments.top_k}") from None
    return {
        "max_new_tokens": arguments.max_new_tokens,
        "sampling": sampling,
        "seed": arguments.seed,
    }


def opening(arguments: argparse.Namespace) -> list[dict[str, str]]:
    """The messages that every conversation starts with."""
    return [] if arguments.system is None else [{"role": "system", "content": arguments.system}]


@contextlib.contextmanager
def loaded(arguments: argparse.Namespace) -> Iterator["LLM"]:
    """The model, with the prefixes of `--cache`. They are saved at the end, also after Ctrl-C."""
    path = arguments.cache and writable("--cache", arguments.cache)
    llm = jaxkv.LLM(
        arguments.model,
        arguments.dtype,
        memory=arguments.memory,
        max_seqs=arguments.max_seqs,
        max_seq_len=arguments.max_seq_len,
        block_size=arguments.block_size,
        kv_dtype=arguments.kv_dtype,
        revision=arguments.revision,
    )
    if path and path.exists():
        llm.restore_cache(path)
    try:
        yield llm
    finally:
        if path and llm.usage.computed_tokens:
            llm.save_cache(path)
