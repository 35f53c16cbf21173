"""The one decoder that serves every family."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxkv import Cache, Embeddings, Step
from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE
from jaxkv._xla.shardings import shard_like
from jaxkv.cache.attachments import checked_embeddings
from jaxkv.cache.step import is_sampled, repeats_tokens, vectors_of
from jaxkv.cache.taping import with_tapes
from jaxkv.checks import checked_dtype
from jaxkv.config import FLOAT_DTYPES, CacheConfig
from jaxkv.layers.base import MAX_POSITION
from jaxkv.models import rounding
from jaxkv.models.architecture import architecture_text, vectors_text
from jaxkv.models.block import Block, build_stream_norm
from jaxkv.models.config import DecoderConfig, block_layers
from jaxkv.models.parts.embeddings import BlockInputs, build_table, look_up
from jaxkv.models.stack import run_blocks
from jaxkv.models.training import run_without_cache
from jaxkv.nnx.groups import Groups, spread, without
from jaxkv.nnx.linear import Linear
from jaxkv.products.weights import is_quantized


class Decoder(nnx.Module):
    """A decoder-only language model, with random weights. `load` gives one with a checkpoint's.

    It is a pytree: pass it to `jax.jit`, `jax.grad` and `jaxkv.generate` as an argument.

    Args:
      config: The architecture.
      rngs: Seeds the weights.
      dtype: Of the matrices: float32, bfloat16 or float16. The norms, the residual stream and the
        logits are always float32.

    Attributes:
      config: The architecture. Its `layers` are the cache's.
      blocks: In each, `attention` is the token mixer, of whatever kind, and `mlp` the feed-forward,
        which may be experts. A projection or an untied `head` can be replaced by any callable
        module, such as `nnx.LoRA`. The experts' stacked matrices cannot.
    """

    def __init__(
        self, config: DecoderConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32
    ) -> None:
        if not isinstance(config, DecoderConfig):
            raise TypeError(f"config must be a DecoderConfig, got {type(config).__name__}")
        dtype = checked_dtype(dtype, FLOAT_DTYPES)

        features, blocks = config.hidden_size, len(block_layers(config))

        def rows(count: int) -> Linear:
            return build_table(count, features, dtype, rngs)

        def block_inputs(width: int) -> BlockInputs:
            sizes = config.vocab_size, features, blocks, width
            return BlockInputs(*sizes, norm_eps=config.norm_eps, dtype=dtype, rngs=rngs)

        self.config = config
        self.embedding = rows(config.vocab_size)
        self.blocks = nnx.List([Block(config, index, dtype, rngs) for index in range(blocks)])
        self.norm = build_stream_norm(config, rngs)
        self.head = None if config.tie_embeddings else rows(config.vocab_size)
        self.position_embedding = rows(config.max_positions) if config.learned_positions else None
        self.block_inputs = (
            block_inputs(config.block_input_size) if config.block_input_size else None
        )

    def __call__(self, cache: Any, step: Step | Groups) -> tuple[Any, jax.Array]:
        """Runs a padded or packed step. Returns the cache and `float32[B, num_logits, vocab]`.

        For None and `Groups`, it returns None and their `logprobs`. So a model that wraps this
        call can be trained through it too.
        """
        if isinstance(step, Groups):
            if cache is not None:
                raise TypeError("groups need no cache: pass None for it")
            if step.embeddings is not None:
                self._check_vectors(step.embeddings)
            return None, _run_groups(self, step)
        if not isinstance(cache, Cache) or not isinstance(step, Step):
            raise TypeError(
                f"expected a Cache and a Step, got {type(cache).__name__} and "
                f"{type(step).__name__}. Without a cache, call model.forward(tokens)"
            )
        if cache.config.layers != self.config.layers:
            raise ValueError(
                f"the cache must have this model's layers, {summary(self.config.layers)}, got "
                f"{summary(cache.config.layers)}. Make its config with model.cache_config(...)"
            )
        if self.config.rope is not None:
            self._check_positions("max_seq_len", cache.config.max_seq_len)
        if (vectors := vectors_of(step)[0]) is not None:
            self._check_vectors(vectors)
        rounding.check_pool_once(self.config, self.blocks, cache.config.dtype)
        return _run_with_cache(self, cache, step)

    def forward(self, tokens: ArrayLike, *, embeddings: Embeddings | None = None) -> jax.Array:
        """`float32[B, T, vocab]` logits for `tokens[B, T]`, with no cache. Differentiable.

        Pad on the right, with -1 as `generate` does or with any id of the vocabulary. The logits
        of padding are finite and mean nothing, and it changes no other logits or gradients. Any
        other id, and a -1 before a token, gives NaN from its position on.

        Through experts or quantised weights it supports `jax.grad`, but not `jax.jvp`.

        A vector of `embeddings` takes the place of its token's embedding, `embedding_scale`
        included. A row with a position that is repeated or outside it gives NaN.
        """
        tokens = jnp.asarray(tokens)
        if tokens.ndim != 2 or not tokens.size:
            raise ValueError(f"tokens must be [B, T] and not empty, got shape {tokens.shape}")
        if not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise TypeError(f"tokens must be integers, got {tokens.dtype}")
        self._check_positions("T", tokens.shape[1])
        if (embeddings := checked_embeddings(embeddings, len(tokens))) is not None:
            self._check_vectors(embeddings.vectors)
        return _run_without_cache(self, tokens, embeddings)

    def logprobs(
        self,
        prompts: ArrayLike,
        lengths: ArrayLike,
        completions: ArrayLike,
        *,
        temperature: ArrayLike = 1.0,
        inputs: Any = None,
        embeddings: Embeddings | None = None,
    ) -> jax.Array:
        """`float32[R, n, M]`: the logprob of each token of n completions of each prompt.

        It is differentiable and has no cache. A prompt is computed once for all its completions,
        forward and backward, in memory that is linear in the tokens.

        Args:
          prompts, lengths: `[R, T]`, padded on the right, and `[R]`.
          completions: `[R, n, M]`, such as `generate`'s `out.tokens`. Its padding, -1, gives 0.
          temperature: Divides the logits: one, or `[R]`. As in sampling, 0 leaves them alone.
          inputs, embeddings: As for `generate`. A token mixer finds the inputs in its `step`.

        Returns:
          NaN for a token that is not in the vocabulary, and for those after it, after a -1, after
          a prompt whose length or vectors do not fit it, or past the positions that the model can
          take. A loss that leaves those out has a finite gradient.
        """
        options: Any = {"temperature": temperature, "inputs": inputs, "embeddings": embeddings}
        return self(None, Groups.of(prompts, lengths, completions, **options))[1]

    def cache_config(
        self,
        num_blocks: int,
        max_seqs: int,
        max_seq_len: int,
        block_size: int = 16,
        dtype: DTypeLike | None = None,
        num_checkpoints: int | None = None,
    ) -> CacheConfig:
        """The `CacheConfig` with this model's layers. `dtype` defaults to the weights'.

        It refuses 8 bits if they are too few for this model's K. A `max_seq_len` past
        `config.max_positions` gets a warning, or is refused with learned positions or LongRoPE.
        """
        dtype = self.embedding.weight.dtype if dtype is None else dtype
        config = CacheConfig(
            self.config.layers,
            num_blocks,
            max_seqs,
            max_seq_len,
            block_size,
            dtype,
            num_checkpoints,
        )
        self._check_positions("max_seq_len", config.max_seq_len)
        if config.max_seq_len > self.config.max_positions:
            warnings.warn(
                f"max_seq_len={max_seq_len} is past the {self.config.max_positions} positions that "
                "this model was made for; expect poor output beyond them",
                stacklevel=2,
            )
        rounding.check_pool(self.config, self.blocks, config.dtype)
        return config

    def _jaxkv_architecture(self) -> str | None:
        """What the cache knows this model by, beside its weights, unless a part was changed."""
        dtype = jax.tree.leaves(self.embedding, is_leaf=is_quantized)[-1].dtype
        if dtype.name not in FLOAT_DTYPES:
            return None
        structure: Any = functools.partial(jax.tree.structure, is_leaf=_is_variable)
        if structure(self) != structure(abstract_decoder(self.config, dtype)):
            return None
        weights = jax.tree.leaves(self, is_leaf=is_quantized)
        formats = sorted({f" {w.format} {w.dtype}" for w in weights if is_quantized(w)})
        return architecture_text(self.config) + "".join(formats)

    def _jaxkv_attachments(self) -> str:
        return vectors_text(self.config)

    def _check_vectors(self, vectors: jax.Array) -> None:
        if (width := vectors.shape[-1]) != self.config.hidden_size:
            raise ValueError(
                f"vectors must have this model's hidden_size of {self.config.hidden_size} "
                f"features, got {width}"
            )

    def _check_positions(self, name: str, length: int) -> None:
        if self.config.learned_positions and length > self.config.max_positions:
            raise ValueError(
                f"{name} must be at most the {self.config.max_positions} positions that this "
                f"model has learned, got {length}"
            )
        if (most := getattr(self.config.rope, "max_positions", None)) and length > most:
            raise ValueError(
                f"{name} must be at most {most}, got {length}, since this model rotates longer "
                f"sequences in another way. Load it with max_seq_len={length}"
            )

    def _embed(self, tokens: jax.Array) -> jax.Array:
        return look_up(self.embedding, tokens) * self.config.embedding_scale

    def _inputs(
        self, tokens: jax.Array, positions: jax.Array, vectors: Any = None, is_embedded: Any = None
    ) -> tuple[jax.Array, jax.Array | None]:
        """The start of the residual stream, and the blocks' own inputs if they have any."""
        if vectors is not None:
            tokens = jnp.where(is_embedded, self.config.vectors.token, tokens)
        x = self._embed(tokens)
        if vectors is not None:
            x = jnp.where(is_embedded[..., None], vectors.astype(x.dtype), x)
        if self.position_embedding is not None:
            x += look_up(self.position_embedding, positions)
        return x, None if self.block_inputs is None else self.block_inputs(tokens, x)

    def _logits(self, x: jax.Array) -> jax.Array:
        head = self.embedding if self.head is None else self.head
        logits = shard_like(head(self.norm(x)), x)  # Sampling needs the whole vocabulary.
        logits, cap = logits * self.config.logit_scale, self.config.logit_soft_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)


@functools.lru_cache(maxsize=16)
def abstract_decoder(config: DecoderConfig, dtype: DTypeLike) -> Decoder:
    """A `Decoder` of shapes alone. It is shared, so it must not be changed."""
    return jax.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), dtype=dtype))


@jax.jit
def _run_with_cache(model: Decoder, cache: Cache, step: Step) -> tuple[Cache, jax.Array]:
    tokens = jnp.where(step.mask, step.tokens, 0)
    x, inputs = model._inputs(tokens, step.positions, *vectors_of(step))
    run = functools.partial(run_blocks, model.blocks, _layers(model), x=x, block_inputs=inputs)
    cache, x = run(with_tapes(run, cache, step), step)
    if repeats_tokens(step):
        return cache, step.last(model._logits(x))
    x, placement, is_needed = step.last(x), cache.placement, is_sampled(step)
    if is_needed is None or not placement.tuning.branches_cheaply or placement.mesh:
        return cache, model._logits(x)
    # In the middle of a prompt, a large vocabulary would take a twentieth of a CPU's step.
    unread = jax.eval_shape(model._logits, x)
    return cache, jax.lax.cond(is_needed, lambda: model._logits(x), lambda: jnp.zeros_like(unread))


@jax.jit
def _run_without_cache(
    model: Decoder, tokens: jax.Array, embeddings: Embeddings | None
) -> jax.Array:
    config, tokens = model.config, tokens.astype(jnp.int32)
    position, length = iota(tokens.shape[1])[None], tokens.shape[1]
    known = (tokens >= 0) & (tokens < config.vocab_size)
    vectors, is_embedded, runs = None, None, {}
    if embeddings is not None:
        vectors, is_embedded, is_valid = spread(embeddings, length)
        known = (known | is_embedded) & is_valid[:, None]
        runs = {"runs": is_embedded} if embeddings.bidirectional else {}
    # A NaN on the way would reach every weight's gradient, even under a loss that masks it.
    x, inputs = model._inputs(jnp.where(known, tokens, 0), position, vectors, is_embedded)
    x = run_without_cache(model.blocks, _layers(model), None, x, inputs, **runs)

    last_token = jnp.where(tokens != NONE, position, -1).max(axis=1, keepdims=True)
    is_mistake = ~known & (position <= last_token)
    first_mistake = jnp.where(is_mistake, position, length).min(axis=1, keepdims=True)
    return jnp.where((position < first_mistake)[..., None], model._logits(x), jnp.nan)


@jax.jit
def _run_groups(model: Decoder, groups: Groups) -> jax.Array:
    config = model.config
    most = config.max_positions if config.learned_positions else None
    most = most or getattr(config.rope, "max_positions", None) or MAX_POSITION
    groups = without(groups, (groups.tokens >= config.vocab_size) | (groups.positions >= most))
    x, inputs = model._inputs(
        groups.tokens, groups.positions, groups.embeddings, groups.is_embedded
    )
    x = run_without_cache(model.blocks, _layers(model), groups, x, inputs)
    return groups.logprobs(model._logits, x)


def _is_variable(part: Any) -> bool:
    return isinstance(part, nnx.Variable)


def _layers(model: Decoder) -> tuple[int, ...]:
    """Each block's layer of the cache. A user may have added blocks or removed some."""
    return (
        block_layers(model.config) if model.config.shared_layers else (*range(len(model.blocks)),)
    )


def summary(layers: Any) -> str:
    return " and ".join(f"{layers.count(spec)} x {spec}" for spec in dict.fromkeys(layers))
