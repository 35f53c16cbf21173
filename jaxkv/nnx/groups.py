"""Prompts with their completions, laid out so that training computes each prompt once."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike

from jaxkv._xla.loops import iota
from jaxkv._xla.masked import NONE, at
from jaxkv._xla.shardings import shard_like
from jaxkv._xla.tuning import LOGIT_ROWS
from jaxkv.cache.arguments import int_array
from jaxkv.cache.attachments import Embeddings, checked_embeddings, checked_inputs
from jaxkv.nnx.tiles import map_tiles


class Groups(struct.PyTreeNode):
    """What stands for a `Step` when there is no cache: R prompts, each with n completions.

    Make it with `Groups.of`. A row has a prompt's T tokens and then the M of each completion, which
    makes N. So whatever works token by token needs no change. The layers of `jaxkv.nnx` take it as
    their step, and `causal_attention` and `recurrence` as `groups`. They let each completion see
    its prompt and itself.

    Attributes:
      tokens, positions, mask: `[R, N]`, as in a padded `Step`. Padding has the token 0. An id past
        the vocabulary is left for the model's embedding to deal with.
      inputs, embeddings, is_embedded: As in a `Step`.
      lengths: `int32[R]`, of the prompts.
      completions: `int32[R, n, M]`.
    """

    tokens: jax.Array
    positions: jax.Array
    mask: jax.Array
    inputs: Any
    embeddings: jax.Array | None
    is_embedded: jax.Array | None
    lengths: jax.Array
    completions: jax.Array
    _temperature: jax.Array = struct.field(repr=False)  # float32[R]
    _is_defined: jax.Array = struct.field(repr=False)  # bool[R, n, M] It follows no mistake.
    _bidirectional: bool = struct.field(pytree_node=False, repr=False)

    @classmethod
    def of(
        cls,
        prompts: ArrayLike,
        lengths: ArrayLike,
        completions: ArrayLike,
        *,
        temperature: ArrayLike = 1.0,
        inputs: Any = None,
        embeddings: Embeddings | None = None,
    ) -> "Groups":
        """Takes the arguments of `Decoder.logprobs`."""
        given, prompts = prompts, int_array("prompts", prompts, ("R", "T"))
        rows = len(prompts)
        groups = _lay_out(
            prompts,
            int_array("lengths", lengths, (rows,)),
            int_array("completions", completions, (rows, "n", "M")),
            _checked_temperature(temperature, rows),
            checked_embeddings(embeddings, rows),
        )
        if isinstance(given, jax.Array):  # The rows stay split over a mesh as the prompts' are.
            groups = jax.tree.map(lambda leaf: shard_like(leaf, given[:, 0]), groups)
        return groups.replace(inputs=jax.tree.map(jnp.asarray, checked_inputs(inputs, rows)))

    @property
    def rows(self) -> jax.Array:
        """`int32[R, N]`: each token's row, as in a `Step`."""
        return jnp.zeros_like(self.tokens) + iota(len(self.tokens))[:, None]

    def logprobs(self, head: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """`float32[R, n, M]`: the logprob of each token of the completions, and 0 for -1.

        Args:
          head: From `[R, tokens, features]` to `[R, tokens, vocab]`. It gets a few hundred tokens
            at a time, and again in the backward pass, so that their logits are never all held.
          x: `[R, N, features]`: the output of the model's last layer.
        """
        prompt, own = self.split(x)
        is_last = iota(prompt.shape[1])[None, :, None] == self.lengths[:, None, None] - 1
        last = jnp.where(is_last, prompt, 0).sum(axis=1)[:, None, None]
        is_first = iota(own.shape[2])[None, None, :, None] == 0
        before = jnp.where(is_first, last, jnp.roll(own, 1, axis=2))
        is_real = self.completions != NONE

        def score(x: jax.Array, token: jax.Array) -> jax.Array:
            logits = head(x).astype(jnp.float32) / self._temperature[:, None, None]
            is_chosen = iota(logits.shape[2])[None, None] == token[..., None]
            chosen = jnp.where(is_chosen, logits, 0).sum(axis=2) - jax.nn.logsumexp(logits, axis=2)
            return jnp.where((token >= 0) & (token < logits.shape[2]), chosen, jnp.nan)

        # Padding goes in as zeros, since a NaN would reach the head's gradient whatever the loss.
        flat = jnp.where(is_real[..., None], before, 0), self.completions
        flat = jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 1, 3), flat)
        scores = map_tiles(score, flat, axis=1, size=-(-LOGIT_ROWS // len(x)))
        scores = jnp.where(self._is_defined, scores.reshape(is_real.shape), jnp.nan)
        return jnp.where(is_real, scores, 0)

    def split(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Cuts `[R, N, ...]` into prompts `[R, T, ...]` and completions `[R, n, M, ...]`."""
        if x.shape[:2] != self.tokens.shape:
            raise ValueError(
                f"expected the groups' tokens {self.tokens.shape} as leading axes, got {x.shape}"
            )
        _, samples, width = shape = self.completions.shape
        prompt, own = jnp.split(x, [x.shape[1] - samples * width], axis=1)
        return prompt, own.reshape(*shape, *x.shape[2:])

    def join(self, prompt: jax.Array, own: jax.Array) -> jax.Array:
        """Undoes `split`."""
        own = jax.lax.collapse(own, 1, 3)
        return jnp.concatenate([shard_like(prompt, own), own], axis=1)

    def continue_from(self, run: Callable[..., tuple[Any, Any]], start: Any, x: Any) -> Any:
        """Runs each prompt from the state `start`, and its completions from where it has ended.

        Args:
          run: `run(state, x, count) -> (state, y)` for one sequence. x and y are pytrees of
            `[tokens, ...]`, and x has zeros after its first `count`, which the state must skip.
          x: A pytree of `[R, N, ...]`, as the result is.
        """
        prompt, own = (jax.tree.map(lambda a, n=n: self.split(a)[n], x) for n in (0, 1))

        def one_group(prompt: Any, length: jax.Array, own: Any) -> tuple[Any, Any]:
            def clear(a: jax.Array) -> jax.Array:
                is_real = jax.lax.broadcasted_iota(jnp.int32, a.shape, 0) < length
                return jnp.where(is_real, a, jnp.zeros_like(a))

            state, y = run(start, jax.tree.map(clear, prompt), length)
            width = jnp.int32(self.completions.shape[2])
            # A NaN that `run` gives to padding would reach the gradients of what follows it.
            return jax.tree.map(clear, y), jax.vmap(lambda x: run(state, x, width)[1])(own)

        return jax.tree.map(self.join, *jax.vmap(one_group)(prompt, self.lengths, own))


def places_of(groups: Groups) -> jax.Array:
    """`int32[R, N]`: the positions, with padding counted on as if it were tokens."""
    prompt, own = groups.split(jnp.zeros_like(groups.tokens))
    own += groups.lengths[:, None, None] + iota(own.shape[2])[None, None]
    return groups.join(prompt + iota(prompt.shape[1])[None], own)


def runs_of(groups: Groups) -> jax.Array | None:
    return groups.is_embedded if groups._bidirectional else None


def as_causal(groups: Groups) -> Groups:
    return groups.replace(_bidirectional=False)


def without(groups: Groups, is_mistake: jax.Array) -> Groups:
    """Makes padding of some tokens `[R, N]`. The logprobs that depend on them become NaN."""
    prompt, own = groups.split(is_mistake & groups.mask)
    follows_one = own.cumsum(axis=2, dtype=jnp.int32) > own.astype(jnp.int32)
    mask = groups.mask & ~is_mistake
    return groups.replace(
        tokens=jnp.where(mask, groups.tokens, 0),
        positions=jnp.where(mask, groups.positions, 0),
        mask=mask,
        _is_defined=groups._is_defined & ~follows_one & ~prompt.any(axis=1)[:, None, None],
    )


def spread(embeddings: Embeddings, length: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's vector or zeros, whether it has one, and whether each row is well formed."""
    positions, (rows, _, features) = embeddings.positions, embeddings.vectors.shape
    index = jnp.broadcast_to(iota(rows)[:, None], positions.shape), positions
    is_real = positions != NONE
    zeros = jnp.zeros((rows, length, features), embeddings.vectors.dtype)
    is_embedded = at(jnp.zeros((rows, length), bool), index, is_real).set(True)
    is_valid = is_embedded.sum(axis=1) == is_real.sum(axis=1)
    return at(zeros, index, is_real).set(embeddings.vectors), is_embedded, is_valid


@jax.jit
def _lay_out(
    prompts: jax.Array,
    lengths: jax.Array,
    completions: jax.Array,
    temperature: jax.Array,
    embeddings: Embeddings | None,
) -> Groups:
    width = prompts.shape[1]
    is_sound = (lengths > 0) & (lengths <= width) & (temperature >= 0) & (temperature < jnp.inf)
    in_prompt = iota(width)[None] < lengths[:, None]
    # A token is fed only if a later one is to be scored.
    later = jnp.flip(jnp.flip(completions != NONE, 2).cumsum(axis=2, dtype=jnp.int32), 2)
    is_fed = later > (completions != NONE).astype(jnp.int32)
    tokens, mask = (
        jnp.concatenate([prompt, jax.lax.collapse(own, 1, 3)], axis=1)
        for prompt, own in [(prompts, completions), (in_prompt, is_fed)]
    )
    vectors = is_embedded = None
    if embeddings is not None:
        vectors, is_embedded, is_valid = spread(embeddings, tokens.shape[1])
        is_sound &= is_valid & (embeddings.positions < lengths[:, None]).all(axis=1)
        is_embedded &= is_sound[:, None]
        tokens = jnp.where(is_embedded, 0, tokens)
    groups = Groups(
        tokens=tokens,
        positions=tokens,
        mask=mask,
        inputs=None,
        embeddings=vectors,
        is_embedded=is_embedded,
        lengths=lengths.clip(1, width),
        completions=completions,
        _temperature=jnp.where(is_sound & (temperature > 0), temperature, 1),
        _is_defined=jnp.broadcast_to(is_sound[:, None, None], completions.shape),
        _bidirectional=embeddings is not None and embeddings.bidirectional,
    )
    return without(groups.replace(positions=places_of(groups)), tokens < 0)


def _checked_temperature(temperature: Any, rows: int) -> Any:
    if not isinstance(temperature, numbers.Real | np.ndarray | jax.Array | list | tuple):
        raise TypeError(f"temperature must be a number, got {temperature!r:.60}")
    xp: Any = jnp if any(isinstance(x, jax.Array) for x in jax.tree.leaves(temperature)) else np
    values = xp.asarray(temperature, np.float32)
    if values.shape not in ((), (rows,)):
        raise ValueError(f"temperature must have shape [] or [{rows}], got {list(values.shape)}")
    if xp is np and not ((values >= 0) & (values < np.inf)).all():
        raise ValueError(f"temperature must be finite and at least 0, got {temperature}")
    return xp.broadcast_to(values, (rows,))
