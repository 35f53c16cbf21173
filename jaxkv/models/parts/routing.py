"""How a router's logits choose each token's experts, and weigh their outputs."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxkv._xla.loops import iota
from jaxkv.checks import positive_number, set_whole_numbers


@dataclasses.dataclass(frozen=True)
class SoftmaxRouting:
    """Takes the most probable experts, as Qwen3 and gpt-oss do.

    Attributes:
      normalize: Whether the probabilities of the chosen experts are scaled to sum to 1.
    """

    normalize: bool = True

    def __call__(self, logits: jax.Array, top_k: int) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their weights, both `[N, top_k]`."""
        chosen = _best(logits, top_k)
        if self.normalize:
            return chosen, jax.nn.softmax(take(logits, chosen))
        return chosen, take(jax.nn.softmax(logits), chosen)


@dataclasses.dataclass(frozen=True)
class SigmoidRouting:
    """Scores each expert alone, and takes the best of the best groups, as DeepSeek-V3 does.

    Attributes:
      num_groups: The experts form this many equal groups, each ranked by its two best.
      top_groups: How many groups a token may take its experts from.
      normalize: Whether the scores of the chosen experts are scaled to sum to 1.
      scale: Multiplies the weights after that.
    """

    num_groups: int
    top_groups: int
    normalize: bool
    scale: float

    def __post_init__(self) -> None:
        set_whole_numbers(self, num_groups=1, top_groups=1)
        object.__setattr__(self, "scale", positive_number("scale", self.scale))
        if self.top_groups > self.num_groups:
            raise ValueError(
                f"top_groups must be at most num_groups={self.num_groups}, got {self.top_groups}"
            )

    def __call__(
        self, logits: jax.Array, top_k: int, selection_bias: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Each token's experts and their weights. The bias sways the choice, not the weights."""
        scores = jax.nn.sigmoid(logits)
        chosen = _best(self._in_top_groups(scores + selection_bias[None]), top_k)
        weights = take(scores, chosen)
        if self.normalize:
            weights /= weights.sum(axis=-1, keepdims=True) + 1e-20
        return chosen, weights * self.scale

    def _in_top_groups(self, scores: jax.Array) -> jax.Array:
        """`scores`, with -inf for the experts of the other groups."""
        if self.top_groups == self.num_groups:
            return scores
        groups = scores.reshape(len(scores), self.num_groups, -1)
        best_two, _ = lax.top_k(groups, min(2, groups.shape[-1]))
        is_kept = _one_hot(_best(best_two.sum(axis=-1), self.top_groups), self.num_groups).any(1)
        return jnp.where(is_kept[..., None], groups, -jnp.inf).reshape(scores.shape)


Routing = SoftmaxRouting | SigmoidRouting


def _best(scores: jax.Array, count: int) -> jax.Array:
    """The places of each row's highest scores. They are distinct even in a row of NaN."""
    return lax.top_k(jnp.nan_to_num(lax.stop_gradient(scores)), count)[1]


def take(scores: jax.Array, chosen: jax.Array) -> jax.Array:
    """`take_along_axis`, written so that its gradient needs no scatter."""
    return jnp.where(_one_hot(chosen, scores.shape[-1]), scores[:, None], 0).sum(axis=-1)


def _one_hot(chosen: jax.Array, size: int) -> jax.Array:
    return chosen[..., None] == iota(size)[None, None]
