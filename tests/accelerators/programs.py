"""Programs that cover the public API, with abstract arguments, to be lowered for other hardware."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx

import jaxkv
from benchmarks.gpu_models import published_config

# One layer of each kind, and those of them that later blocks share.
SHALLOW = {"Qwen3.5-0.8B": (slice(2, 4), ()), "gemma-4-E2B": (slice(3, 5), (1,))}


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def abstract_model(config, dtype):
    return jax.eval_shape(lambda: jaxkv.models.Decoder(config, rngs=nnx.Rngs(0), dtype=dtype))


def published_model(name, whole):
    """The model's shapes in bfloat16, cut to a few blocks unless it is to be `whole`."""
    config, (kept, shared) = published_config(name), SHALLOW[name]
    if not whole:
        config = dataclasses.replace(config, layers=config.layers[kept], shared_layers=shared)
    return abstract_model(config, jnp.bfloat16)


def experts_layer(tokens):
    """Abstract features of so many tokens, and one of Qwen3-30B-A3B's mixtures of experts."""
    config = published_config("Qwen3-30B-A3B")
    model = abstract_model(dataclasses.replace(config, layers=config.layers[:1]), jnp.bfloat16)
    return jax.ShapeDtypeStruct((tokens, config.hidden_size), jnp.float32), model


def run_experts(x, model):
    return model.blocks[0].mlp(x)


def every_cache_function(cache, model, seqs, tokens, lengths):
    """All of them in turn, each on data that the compiler cannot see through."""
    spec = cache.config.layers[0]
    found = jaxkv.lookup(cache, tokens, lengths)
    cache, admitted = jaxkv.admit(cache, seqs, tokens, lengths, salt=jaxkv.make_salt("tenant"))
    cache, step = jaxkv.allocate(cache, seqs, tokens, lengths - admitted.cached)
    k = jnp.sin(tokens.astype(jnp.float32))[:, :, None, None]
    k = jnp.tile(k, (1, 1, spec.num_kv_heads, spec.head_dim))
    cache = jaxkv.write(cache, step, 0, k, -k)
    cache = jaxkv.trim(jaxkv.commit(cache, step, trim=False), seqs)
    cache, forked = jaxkv.fork(cache, seqs, seqs + 1)
    cache, cut = jaxkv.rollback(cache, seqs, lengths - 1)
    cache = jaxkv.invalidate(
        jaxkv.evict(jaxkv.release(cache, seqs - 1, keep=lengths > 1), lengths[0])
    )
    return cache, (
        (found, forked, cut, step.last(k), jaxkv.read(cache, seqs[:1], 0)),
        (jaxkv.stats(cache), jaxkv.seq_lengths(cache), jaxkv.free_tokens(cache)),
        (jaxkv.block_table(cache, 0), jaxkv.slot_info(cache, 0, 0), jaxkv.eviction_order(cache, 4)),
    )


def model_step(cache, model, seqs, tokens, counts):
    cache, step = jaxkv.allocate(cache, seqs, tokens, counts)
    cache, logits = model(cache, step)
    return jaxkv.commit(cache, step), logits


def generate(cache, model, prompts, lengths):
    sampling = jaxkv.Sampling(temperature=0.7)
    return jaxkv.generate(model, cache, prompts, lengths, 32, 2, sampling, jax.random.key(0), [2])


def generate_with_attachments(cache, model, prompts, lengths, positions):
    """With bidirectional runs, inputs and extras."""

    def apply(model, cache, step):
        cache, logits = model(cache, step)
        return cache, logits, logits.max(axis=2) + step.inputs[:, None]

    vectors = jnp.sin(jnp.float32(positions))[..., None].repeat(model.config.hidden_size, 2)
    options = {
        "inputs": jnp.float32(lengths),
        "embeddings": jaxkv.Embeddings(vectors, positions, True),
    }
    return jaxkv.generate(
        jax.tree_util.Partial(apply, model), cache, prompts, lengths, 32, **options
    )


def compact(cache, model, seqs, kept, counts):
    return jaxkv.compact(cache, seqs, kept, counts)


# For a cache with no windows, whose layers have 4 KV heads.
COMPACT = compact, (ints(4), ints(4, 1, 4, 1024), ints(4))

# By name: a function of the cache, the model and these further arguments.
PROGRAMS = {
    "functions": (every_cache_function, (ints(4), ints(4, 64), ints(4))),
    "decode": (model_step, (ints(8), ints(8, 1), ints(8))),
    "packed": (model_step, (ints(8), ints(512), ints(8))),
    "prefill": (model_step, (ints(1), ints(1, 2048), ints(1))),
    "generate": (generate, (ints(6, 256), ints(6))),
    "attachments": (generate_with_attachments, (ints(6, 256), ints(6), ints(6, 64))),
}
