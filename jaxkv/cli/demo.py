"""`jaxkv demo`: questions about one text, cold and then warm, and a quotation with guesses."""

import argparse
import tempfile
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jaxkv
from jaxkv.cli import random_model
from jaxkv.cli.options import add_command
from jaxkv.drafting.drafter import MOST_GUESSES
from jaxkv.engine.handle import Usage
from jaxkv.placement import Placement

if TYPE_CHECKING:
    from jaxkv.llm.llm import LLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TEXT = """\
Skerry Point is a lighthouse on a small island off the coast of Scotland. It was built in 1874, \
after three ships were lost on the rocks in a single winter. The tower is made of granite, and it \
is painted red and white so that sailors can see it by day. It is 42 metres tall, and 180 steps \
lead up to the lamp. The light flashes twice every ten seconds. In thick fog, a horn sounds once \
a minute.

The keeper of the lighthouse is Moira Campbell. She has lived on the island for twelve years with \
her dog, whose name is Biscuit. Every morning she cleans the lens, checks the batteries and writes \
the weather in a logbook. In the afternoon she works in her garden, where she grows potatoes, \
carrots and onions behind a stone wall that keeps out the wind. In the evening she plays the \
fiddle. A supply boat comes every Friday and brings fuel, flour and the post.

The lamp burned oil until 1961, when a cable was laid from the mainland. Today it runs on solar \
power, with a diesel generator for the dark months. The old oil store is now a small museum, \
which shows maps, photographs and the brass bell from one of the wrecks.

The island is famous for its puffins, which nest on the northern cliffs from April to August. \
Seals rest on the beach all year, and whales sometimes pass in the autumn. Visitors can come by \
ferry in the summer. The crossing takes forty minutes, and a ticket costs eight pounds. There is \
no shop on the island, so visitors should bring their own lunch and a warm coat."""

QUESTIONS = (
    "Who is the keeper of the lighthouse?",
    "What is the name of the dog?",
    "How tall is the tower?",
    "When does the supply boat come?",
)


def add_parser(subparsers: Any) -> None:
    summary = "answer questions that share a long prefix, and show what the cache and guesses save"
    parser = add_command(subparsers, "demo", summary, run)
    parser.add_argument(
        "--offline",
        action="store_true",
        help="use a small random model, in place of downloading 270 MB",
    )


def run(arguments: argparse.Namespace) -> None:
    llm = _random_llm() if arguments.offline else _trained_llm()
    shared = f"{TEXT}\n\nAnswer in one short sentence."
    chats = [[{"role": "user", "content": f"{shared} {question}"}] for question in QUESTIONS]
    limit = 8 if arguments.offline else 32
    _say(
        f"Compiling the generation loop for the {Placement.of().platform.upper()}. "
        "This can take a minute; later runs reuse it."
    )
    answers, cold = llm.chat(chats, limit), llm.usage
    _say(f"Compiled in {cold.compile_seconds:.1f} s, which the figures below leave out.\n")
    _say(f"{len(QUESTIONS)} questions, each after the same text about a lighthouse:\n")
    for question, answer in zip(QUESTIONS, answers, strict=True):
        _say(f"  Q: {question}")
        _say(textwrap.fill(answer, 88, initial_indent="  A: ", subsequent_indent="     "))

    _quote(llm, 6 * limit)

    again, warm = llm.chat(chats, limit), llm.usage
    _say(f"\n{_table(cold, warm)}\n")
    _say("Cold: the cache starts empty. The text is computed once, and the questions share it.")
    outcome = "The answers are the same." if again == answers else "Rounding changed an answer."
    _say("Warm: the same questions again, with the text still cached, and more to guess from.")
    _say(outcome)
    if not arguments.offline:
        _say(f"\nNext, try: jaxkv chat {MODEL}")


def _quote(llm: "LLM", limit: int) -> None:
    request = f"Repeat the following text exactly, word for word.\n\n{TEXT}"
    quotation, usage = llm.chat([{"role": "user", "content": request}], limit), llm.usage
    _say("\nAsked to repeat the text, the model checks several guesses in each step:\n")
    _say(f"  {textwrap.shorten(quotation, 86, placeholder=' ...')}")
    _say(
        f"  {usage.new_tokens} tokens in {usage.steps} calls of the model, its prefill included. "
        f"{usage.accepted_tokens} of {usage.drafted_tokens} guesses were right."
    )


def _trained_llm() -> "LLM":
    _say(f"Loading {MODEL} (270 MB, downloaded once).")
    try:
        return jaxkv.LLM(MODEL, memory="128MiB", max_seq_len=1024, speculate=_drafter())
    except jaxkv.models.CheckpointError as error:
        raise ValueError(
            f"the model cannot be had: {error}. "
            "`jaxkv demo --offline` shows the same on a small random model"
        ) from error


def _random_llm() -> "LLM":
    _say("Making a small random model. Its answers are nonsense, but the cache works the same.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        random_model.write_weights(Path(name))
        random_model.write_tokenizer(Path(name), " ".join([TEXT, *QUESTIONS]))
        return jaxkv.LLM(name, memory="1MiB", speculate=_drafter())


def _drafter() -> jaxkv.SuffixDrafter:
    """So small a model would get none unasked."""
    return jaxkv.SuffixDrafter(MOST_GUESSES)


def _table(cold: Usage, warm: Usage) -> str:
    rows = {
        "Prompt tokens": "{0.prompt_tokens:,}",
        "Tokens reused": "{0.cached_tokens:,}",
        "Blocks in use, at most": "{0.peak_blocks:,}",
        "New tokens": "{0.new_tokens:,}",
        "Calls of the model": "{0.steps:,}",
        "Seconds to the first": "{0.first_token_seconds:.3f}",
        "Tokens per second": "{0.tokens_per_second:,.1f}",
    }
    cells = [("", "cold", "warm")]
    cells += [(name, form.format(cold), form.format(warm)) for name, form in rows.items()]
    return "\n".join(f"  {name:<22}{left:>10}{right:>10}" for name, left, right in cells)


def _say(text: str) -> None:
    print(text, flush=True)
