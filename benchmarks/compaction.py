"""SmolLM2 on 4,096 tokens: the whole cache, and a quarter of it by each of the manual's recipes."""

import math
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from benchmarks.harness import MODEL, ratio, table
from benchmarks.sequences import race
from benchmarks.workload import smollm2
from jaxkv.llm.tokenizer import Tokenizer
from tests.examples.pages import run_page

LENGTH, BUDGET, WINDOW, FOLLOWING, CHUNK, STEPS = 4096, 1024, 32, 256, 508, 32
DEPTHS, ROWS, SLOT = (0.05, 0.25, 0.45, 0.65, 0.85, 0.95), (1, 8), np.zeros(1, np.int32)
NEEDLE = "\n\nThe secret code of the lighthouse is {}. Remember it.\n\n"
QUESTION = "\n\nWhat is the secret code of the lighthouse? The secret code of the lighthouse is"


@jax.jit(donate_argnums=1, static_argnames="logits")
def feed(model: Any, cache: jaxkv.Cache, tokens: Any, logits: int = 1) -> tuple[jaxkv.Cache, Any]:
    cache, step = jaxkv.allocate(cache, SLOT, tokens[None], [len(tokens)], num_logits=logits)
    cache, scores = model(cache, step)
    return jaxkv.commit(cache, step), jax.nn.log_softmax(scores[0])


@jax.jit(donate_argnums=1)
def decode(model: Any, cache: jaxkv.Cache, tokens: jax.Array) -> tuple[jaxkv.Cache, jax.Array]:
    """`STEPS` greedy tokens after each row's token, which are then rolled back."""
    seqs, lengths = np.arange(len(tokens)), jaxkv.seq_lengths(cache)[: len(tokens)]

    def one(carry: Any, _: None) -> Any:
        cache, step = jaxkv.allocate(carry[0], seqs, carry[1][:, None], np.ones_like(seqs))
        cache, logits = model(cache, step)
        return (jaxkv.commit(cache, step), logits[:, 0].argmax(-1)), logits[:, 0].argmax(-1)

    (cache, _), new = jax.lax.scan(one, (cache, tokens), length=STEPS)
    return jaxkv.rollback(cache, seqs, lengths)[0], new.T


def each_way(recipes: Any, tokens: np.ndarray) -> Iterator[tuple[str, jaxkv.Cache]]:
    """Caches whose slot 0 has had `tokens[LENGTH]`."""
    model, longest = smollm2(), LENGTH + FOLLOWING
    cache = jaxkv.init(model.cache_config(longest // 16, 1, longest))
    cache, _ = jaxkv.admit(cache, SLOT, tokens[None], [LENGTH])
    for chunk in tokens[:-WINDOW].reshape(-1, CHUNK):
        cache, _ = feed(model, cache, chunk)
    window = tokens[-WINDOW:]
    whole, _ = feed(model, jax.tree.map(jnp.copy, cache), window)
    yield "The whole cache", jax.tree.map(jnp.copy, whole)
    yield "StreamingLLM", recipes.streaming_llm(whole, SLOT, BUDGET)[0]
    yield "SnapKV", recipes.snap_kv(model, cache, SLOT, window[None], BUDGET)[0]


def quality() -> None:
    model, tokenizer, recipes = smollm2(), Tokenizer.load(MODEL), run_page("docs/recipes.md")
    names = "execmodel", "exceptions", "objects", "types", "specialnames"
    prose = np.array(tokenizer.encode("\n".join(topics[name] for name in names)), np.int32)
    passages = prose[: 3 * (LENGTH + FOLLOWING + 1)].reshape(3, -1)
    blocks, surprise, found = {}, {}, {}
    for passage in passages:
        for way, cache in each_way(recipes, passage[:LENGTH]):
            blocks[way] = int(jaxkv.stats(cache).used_blocks)
            logprobs = feed(model, cache, passage[LENGTH:-1], logits=FOLLOWING)[1]
            mean = logprobs[np.arange(FOLLOWING), passage[LENGTH + 1 :]].mean()
            surprise[way] = surprise.get(way, 0) - mean / len(passages)
    for nth, depth in enumerate(DEPTHS):
        code = str(np.random.default_rng(nth).integers(10_000, 100_000))
        needle, question = tokenizer.encode(NEEDLE.format(code)), tokenizer.encode(QUESTION)
        haystack = passages[nth % 3, : LENGTH + 1 - len(needle) - len(question)]
        tokens = np.r_[np.insert(haystack, int(depth * LENGTH), needle), question].astype(np.int32)
        for way, cache in each_way(recipes, tokens[:-1]):
            answer = tokenizer.decode(decode(model, cache, tokens[-1:])[1][0, :8].tolist())
            found[way] = found.get(way, 0) + (code in answer)
    table(
        f"{LENGTH:,} tokens of Python's language reference",
        ["Cache", "Blocks", f"Perplexity of the next {FOLLOWING}", "Needles found"],
        (
            [way, count, f"{math.exp(surprise[way]):.2f}", f"{found[way]} of {len(DEPTHS)}"]
            for way, count in blocks.items()
        ),
    )


def decoding(rows: int, recipes: Any) -> Any:
    """Its time does not depend on K and V, nor on which of them a recipe keeps."""
    model, seqs, longest = smollm2(), np.arange(rows), LENGTH + STEPS
    tokens, kv = np.repeat(seqs[:, None], LENGTH, 1), jnp.zeros((rows, LENGTH, 3, 64))
    cache = jaxkv.init(model.cache_config(rows * longest // 16, rows, longest))
    cache, _ = jaxkv.admit(cache, seqs, tokens, [LENGTH] * rows)
    cache, step = jaxkv.allocate(cache, seqs, tokens, [LENGTH] * rows)
    write, step = jax.jit(jaxkv.write, donate_argnums=0), jax.tree.map(jnp.copy, step)
    for layer in range(len(model.blocks)):
        cache = write(cache, step, layer, kv, kv)
    cache = jaxkv.commit(cache, step)
    if recipes is not None:
        cache, _ = recipes.streaming_llm(cache, seqs, BUDGET)

    def work() -> jax.Array:
        nonlocal cache
        cache, new = decode(model, cache, seqs.astype(np.int32))
        return new

    return work


def speed() -> None:
    recipes = run_page("docs/recipes.md")

    def row(rows: int) -> list[Any]:
        whole, quarter = race({0: decoding(rows, None), 1: decoding(rows, recipes)}, 3).values()
        return [rows, *(f"{rows * STEPS / t:.0f}" for t in (whole, quarter)), ratio(whole, quarter)]

    header = "Batch", "The whole cache", "A quarter", "Speed-up"
    table(f"Tokens a second after {LENGTH:,}", header, map(row, ROWS))


PARTS = quality, speed
