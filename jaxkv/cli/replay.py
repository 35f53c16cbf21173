"""`jaxkv replay`: how much memory does this traffic need?"""

import argparse
import array
import dataclasses
import functools
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from jaxkv import plots
from jaxkv.cli.layers import layer_list
from jaxkv.cli.options import add_command, add_template_args, positive, writable
from jaxkv.cli.printing import to_json
from jaxkv.config import KV_DTYPES, CacheConfig, state_bytes
from jaxkv.layers import FullAttention, LayerSpec, RecurrentState
from jaxkv.lines import source_name
from jaxkv.replay.engine import Outcome, replay
from jaxkv.replay.stand_ins import unbounded_blocks
from jaxkv.replay.trace import Trace, spooled
from jaxkv.request_files import FORMATS, Defaults, RequestLine, read_requests

_SWEEP_STEPS, _SWEEP_MAX_BLOCKS = 8, 2**22
_DEFAULT_CHECKPOINTS = 128  # What a cache of 64 slots keeps by default.
_NOTES = """\
The result is the memory that the prefix cache needs. Requests run one at a time, in the file's
order, and generate nothing, so add what your running sequences hold. A request that is too large
for a pool counts as a miss."""


def add_parser(subparsers: Any) -> None:
    summary = "show the hits and the evictions of pools of several sizes on a request trace"
    parser = add_command(subparsers, "replay", summary, run, _NOTES)
    add = parser.add_argument
    add(
        "trace",
        metavar="TRACE",
        help="a request on each line: hashes, token ids, text or messages; may be gzipped, or -",
    )
    add(
        "--blocks",
        type=_sizes,
        metavar="N,N,...",
        help=f"the pools to try; default: {_SWEEP_STEPS} sizes that double, up to one that holds "
        f"the whole trace or has {_SWEEP_MAX_BLOCKS:,} blocks",
    )
    add(
        "--host-blocks",
        type=positive,
        metavar="N",
        help="a host tier behind each pool, with checkpoints in the pool's proportion; each pool "
        "is then tried with and without it",
    )
    add(
        "--block-size",
        type=positive,
        metavar="N",
        help="tokens in a block; default: 16, or 512 for each of Mooncake's hash_ids",
    )
    add(
        "--model",
        help="a hub name or a folder, for its layers, its sizes in GiB and its tokenizer; no "
        "weights are fetched; default: one full layer",
    )
    add(
        "--layers",
        type=layer_list,
        metavar="KIND,...",
        help="in place of --model: any of full, latent, window:TOKENS, chunked:TOKENS and "
        "recurrent, each with an optional *COUNT, as in window:1024*5,full",
    )
    add(
        "--checkpoints",
        type=_sizes,
        metavar="N,N,...",
        help=f"the checkpoints of recurrent layers to try; default: {_DEFAULT_CHECKPOINTS}",
    )
    add("--revision", help="a branch, tag or commit on the hub")
    add(
        "--kv-dtype",
        choices=KV_DTYPES,
        default="bfloat16",
        help="of K and V or latents, for the sizes; default: %(default)s",
    )
    add(
        "--format",
        choices=FORMATS,
        default="auto",
        help="of TRACE; by default its first line decides",
    )
    add("--text", dest="format", action="store_const", const="text", help="--format text")
    add(
        "--chat",
        action="store_true",
        help="send each text as a user's message; --template-args implies it",
    )
    add_template_args(parser)
    add("--json", action="store_true", help="print one JSON object instead of a table")
    add(
        "--plot",
        type=Path,
        metavar="FILE",
        help="draw hit rate against memory: .png, .svg or .pdf; needs matplotlib",
    )
    parser.set_defaults(platform="cpu")  # Such small loops gain nothing elsewhere.


def run(arguments: argparse.Namespace) -> None:
    plot = arguments.plot and _check_plot(arguments.plot)
    if arguments.layers and arguments.model:
        raise ValueError("--layers and --model both give the layers: pass one of them")
    layers = arguments.layers or [FullAttention(1, 1)]
    if arguments.model:
        from jaxkv.models.checkpoint import hub, loading

        arguments.revision = hub.pin(arguments.model, arguments.revision)
        layers = loading.load_layers(arguments.model, arguments.revision)
    is_recurrent = any(isinstance(spec, RecurrentState) for spec in layers)
    if arguments.checkpoints and not is_recurrent:
        raise ValueError("--checkpoints needs a recurrent layer, as in --layers full,recurrent*3")
    counts = arguments.checkpoints or [_DEFAULT_CHECKPOINTS if is_recurrent else 0]
    bar = functools.partial(tqdm, unit=" requests", leave=False, disable=None)
    with (
        bar(read_requests(arguments.trace, arguments.format, is_trace=True), "Reading") as requests,
        spooled(_tokenize(requests, arguments), arguments.block_size) as trace,
    ):
        sizes = arguments.blocks or _sweep(unbounded_blocks(trace, layers))
        tiers = [0, arguments.host_blocks] if arguments.host_blocks else [0]
        total = trace.requests * len(sizes) * len(counts) * len(tiers)
        with bar(desc="Replaying", total=total) as progress:
            runs = [list(replay(trace, layers, sizes, counts, progress.update, n)) for n in tiers]

    report = _make_report(arguments, trace, layers, runs[-1], runs[0])
    print(to_json(report, indent=2) if arguments.json else _format_table(report))
    if plot:
        _plot(report).savefig(plot, dpi=150)


def _sizes(text: str) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if any(word.startswith("0") for word in words[1:]):
        raise argparse.ArgumentTypeError(f"commas part sizes, not thousands, got {text!r}")
    return sorted(set(map(positive, words)))


def _sweep(enough: int) -> list[int]:
    """Pool sizes that double, up to the first power of two with `enough` blocks."""
    largest = min(1 << (enough - 1).bit_length(), _SWEEP_MAX_BLOCKS)
    return sorted({max(largest >> halvings, 1) for halvings in range(_SWEEP_STEPS)})


def _tokenize(lines: Iterable[RequestLine], arguments: argparse.Namespace) -> Iterator[RequestLine]:
    """The requests with ids for their texts. The tokenizer is fetched only if there is one."""

    @functools.cache
    def tokenizer() -> Any:
        from jaxkv.llm.tokenizer import Tokenizer

        return Tokenizer.load(arguments.model, arguments.revision)

    defaults = Defaults(arguments.chat, template_args=arguments.template_args)
    for line in lines:
        if not isinstance(line.prompt, str | list):
            yield line
            continue
        try:
            if arguments.model is None:
                raise ValueError(
                    f"the prompt is text ({reprlib.repr(line.prompt)}), which needs a tokenizer. "
                    "Pass --model, or give token ids"
                )
            prompt, template_args = line.apply_defaults(defaults, is_trace=True)
            if not (ids := line.prompt and tokenizer().encode(prompt, template_args)):
                raise ValueError("the prompt must not be empty")
        except (TypeError, ValueError) as error:
            raise ValueError(f"{line.where}: {error}") from error
        yield dataclasses.replace(line, prompt=array.array("i", ids))


def _make_report(
    arguments: argparse.Namespace,
    trace: Trace,
    layers: list[LayerSpec],
    outcomes: list[Outcome],
    without_host: list[Outcome],
) -> dict[str, Any]:
    """What `--json` prints. Sizes need a model, and checkpoints a recurrent layer."""
    model = arguments.model
    config = CacheConfig(layers, 1, 1, 1, trace.block_size, arguments.kv_dtype)
    block, checkpoint, pools = config.block_bytes, state_bytes(config), []
    for outcome, alone in zip(outcomes, without_host, strict=True):
        gib = (outcome.num_blocks * block + outcome.num_checkpoints * checkpoint) / 2**30
        pool = outcome._asdict() | {"gib": model and gib}
        if outcome.host_blocks:
            gib = (outcome.host_blocks * block + outcome.host_checkpoints * checkpoint) / 2**30
            pool |= {"host_gib": model and gib, "hit_rate_without_host": alone.hit_rate}
        absent = ["checkpoints"] * (not checkpoint) + ["host"] * (not outcome.host_blocks)
        pools.append({name: x for name, x in pool.items() if not any(w in name for w in absent)})
    return {
        "trace": source_name(arguments.trace),
        "requests": trace.requests,
        "prompt_tokens": trace.prompt_tokens,
        "block_size": trace.block_size,
        "model": model,
        "kv_dtype": model and arguments.kv_dtype,
        "block_bytes": model and block,
        **({"checkpoint_bytes": model and checkpoint} if checkpoint else {}),
        "pools": pools,
    }


def _format_table(report: dict[str, Any]) -> str:
    columns = {
        "num_blocks": ("Blocks", ","),
        "num_checkpoints": ("Checkpoints", ","),
        "gib": ("GiB", ",.2f" if (report["pools"][0]["gib"] or 0) >= 0.1 else ".3g"),
        "host_blocks": ("Host blocks", ","),
        "host_checkpoints": ("Host checkpoints", ","),
        "host_gib": ("Host GiB", ".3g"),
        "hit_rate_without_host": ("Without host", ".2%"),
        "hit_rate": ("Hit rate", ".2%"),
        "hit_tokens": ("Hit tokens", ","),
        "evictions": ("Evictions", ","),
        "too_large": ("Too large", ","),
    }
    cells = [
        [heading, *(format(pool[name], style) for pool in report["pools"])]
        for name, (heading, style) in columns.items()
        if report["pools"][0].get(name) is not None
    ]
    aligned = ([cell.rjust(max(map(len, column))) for cell in column] for column in cells)
    lines = [
        "{trace}: {requests:,} requests, {prompt_tokens:,} prompt tokens, "
        "blocks of {block_size} tokens".format_map(report)
    ]
    if report["model"]:
        lines.append("{model}: {block_bytes:,} bytes a block in {kv_dtype}".format_map(report))
    if checkpoint := report.get("checkpoint_bytes"):
        lines[-1] += f", and {checkpoint:,} a checkpoint"
    lines += ["", *map("  ".join, zip(*aligned, strict=True))]
    if any(pool["too_large"] for pool in report["pools"]):
        lines += ["", "Requests that are too large for a pool are skipped, and count as misses."]
    return "\n".join(lines)


def _check_plot(path: Path) -> Path:
    kinds = plots.matplotlib_module("backend_bases").FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in kinds:
        raise ValueError(f"--plot must end in one of .{', .'.join(kinds)}, got {path}")
    return writable("--plot", path)


def _plot(report: dict[str, Any]) -> Any:
    size, unit = "num_blocks", f"Blocks of {report['block_size']} tokens"
    if report["model"]:
        size, unit = "gib", f"GiB of K and V in {report['kv_dtype']}"
        unit += ", and checkpoints" if "checkpoint_bytes" in report else ""
    curves: dict[str, list[tuple[float, float]]] = {}
    for pool in report["pools"]:
        label = f"{pool['num_checkpoints']:,} checkpoints" if "num_checkpoints" in pool else ""
        rates = {"": pool["hit_rate"]}
        if "host_blocks" in pool:
            with_host = f"{pool['host_blocks']:,} blocks on the host"
            rates = {"the pool alone": pool["hit_rate_without_host"], with_host: pool["hit_rate"]}
        for tier, rate in rates.items():
            curves.setdefault(", ".join(filter(None, [label, tier])), []).append((pool[size], rate))
    title = " on ".join(Path(name).name for name in (report["trace"], report["model"]) if name)
    return plots.plot_hit_rates(curves, unit, title)
