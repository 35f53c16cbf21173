"""What it costs that each request has a schema or an adapter of its own."""

import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial

import jaxkv
from benchmarks import prompts
from benchmarks.harness import MODEL, run_peer, table
from benchmarks.throughput import spread

REQUESTS, ADAPTERS, RANK = 16, 4, 8
ROUNDS = int(os.environ.get("JAXKV_ROUNDS", 5))
PROJECTIONS = {
    "q and v": {"attention": ("q_proj", "v_proj")},
    "All seven": {
        "attention": ("q_proj", "k_proj", "v_proj", "o_proj"),
        "mlp": ("gate_proj", "up_proj", "down_proj"),
    },
}
FIELDS = {
    "name": {"type": "string", "maxLength": 24},
    "summary": {"type": "string"},
    "year": {"type": "integer", "minimum": 0, "maximum": 2100},
    "mood": {"enum": ["glad", "sad", "tense"]},
    "is_true": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
    "code": {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
}
_salts = itertools.count()


def in_turn(*sides: Callable[[], jaxkv.Usage]) -> list[list[jaxkv.Usage]]:
    """Each side's usage in each round, once nothing is left to compile."""
    for side in sides:
        while side().compile_seconds:
            pass
    ways = itertools.islice(itertools.cycle([1, -1]), ROUNDS)
    return [[side() for side in sides[::way]][::way] for way in ways]


def serve(model: Any, **options: Any) -> jaxkv.LLM:
    return jaxkv.LLM(model, tokenizer=MODEL, memory="1GiB", progress=False, **options)


def schemas() -> None:
    import jsonschema  # It is of the extra `test`, which the other benchmarks do without.

    llm, replies = serve(jaxkv.models.load(MODEL, progress=False)), list[jaxkv.Completion]()
    chats = [[{"role": "user", "content": f"{x} Answer in JSON."}] for x in prompts.STORIES]
    kinds = list(itertools.combinations(FIELDS, 4))[::4][:REQUESTS]

    def constrained() -> jaxkv.Usage:
        salt = next(_salts)
        # The title makes every schema a new one, so its grammar is compiled within the time.
        common = {"title": str(salt), "type": "object", "additionalProperties": False}
        each = [
            common | {"properties": {name: FIELDS[name] for name in kind}, "required": list(kind)}
            for kind in kinds
        ]
        replies[:] = llm.chat(chats[:REQUESTS], 128, schema=each, salt=salt)
        for reply, schema in zip(replies, each, strict=True):
            if reply.finish == jaxkv.Finish.STOP:
                jsonschema.validate(json.loads(reply), schema)
        return llm.usage

    def plain() -> jaxkv.Usage:
        lengths = [len(reply.tokens) for reply in replies]
        llm.chat(chats[:REQUESTS], lengths, stop_tokens=(), salt=next(_salts))
        return llm.usage

    rounds = in_turn(constrained, plain)
    assert all(ours.new_tokens == theirs.new_tokens for ours, theirs in rounds)
    row = [
        sum(reply.finish == jaxkv.Finish.STOP for reply in replies),
        rounds[0][0].new_tokens,
        spread([ours.seconds / theirs.seconds for ours, theirs in rounds], 2),
    ]
    header = "Finished, and valid", "Tokens", "Time over that with no schema"
    table(f"{REQUESTS} requests, each with a new schema of its own", header, [row])


def places(model: Any, projections: dict[str, tuple[str, ...]]) -> Iterator[tuple[Any, str]]:
    for block, (part, names) in itertools.product(model.blocks, projections.items()):
        yield from ((getattr(block, part), name) for name in names)


def adapted(base: Any, a: jax.Array, b: jax.Array, chosen: jax.Array, x: jax.Array) -> jax.Array:
    low = jnp.where(chosen[..., None], jnp.einsum("...i,ari->...ar", x, a), 0)
    return base(x) + jnp.einsum("...ar,aro->...o", low, b)


def with_each_adapter(model: Any, projections: dict[str, tuple[str, ...]]) -> Any:
    """As the manual has it."""

    def apply(model: Any, adapters: Any, cache: jaxkv.Cache, step: jaxkv.Step) -> Any:
        model, chosen = nnx.clone(model), step.inputs[step.rows][..., None] == jnp.arange(ADAPTERS)
        for (part, name), (a, b) in zip(places(model, projections), adapters, strict=True):
            setattr(part, name, nnx.data(Partial(adapted, getattr(part, name), a, b, chosen)))
        return model(cache, step)

    rngs = nnx.Rngs(0)
    adapters = [
        [0.01 * rngs.normal((ADAPTERS, RANK, size)) for size in getattr(*place).weight.shape[::-1]]
        for place in places(model, projections)
    ]
    return Partial(apply, model, adapters)


def with_one_adapter(model: Any, projections: dict[str, tuple[str, ...]]) -> Any:
    model, rngs = nnx.clone(model), nnx.Rngs(0)
    for part, name in places(model, projections):
        outputs, inputs = (base := getattr(part, name)).weight.shape
        setattr(part, name, nnx.LoRA(inputs, RANK, outputs, base_module=base, rngs=rngs))
    return model


def adapters() -> None:
    model = jaxkv.models.load(MODEL, progress=False)
    ids = np.random.default_rng(0).integers(100, 40_000, (REQUESTS, 32)).tolist()

    def side(served: Any, **options: Any) -> Callable[[], jaxkv.Usage]:
        llm = serve(served, layers=model.config.layers, max_seq_len=model.config.max_positions)

        def run() -> jaxkv.Usage:
            llm.generate(ids, 64, stop_tokens=(), salt=next(_salts), **options)
            return llm.usage

        return run

    def rows() -> Iterator[list[Any]]:
        for name, projections in PROJECTIONS.items():
            rounds = in_turn(
                side(with_each_adapter(model, projections), inputs=np.arange(REQUESTS) % ADAPTERS),
                side(with_one_adapter(model, projections)),
                side(model),
            )
            ratios = ([each[0].seconds / each[peer].seconds for each in rounds] for peer in (1, 2))
            yield [name, *(spread(values, 2) for values in ratios)]

    header = "Adapted projections", "Time over one `nnx.LoRA`'s", "Over one that is merged"
    table(f"{REQUESTS} requests over {ADAPTERS} adapters of rank {RANK}", header, rows())


def plain_program() -> None:
    if "JAXKV_RELEASE_PYTHON" not in os.environ:
        print("SKIPPED the other checkout: JAXKV_RELEASE_PYTHON is not set.")
        return
    ours, theirs = (run_peer("plain_kernels", x, model=MODEL) for x in ("", "JAXKV_RELEASE_PYTHON"))
    if ours and theirs:
        rows = ([name, ours[name], theirs[name]] for name in ours)
        table("The kernels of a program with no attachments", ("Call", "Here", "There"), rows)


PARTS = schemas, adapters, plain_program
