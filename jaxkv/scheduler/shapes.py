"""Which shapes of a step are worth a compiled program, and which of them a step takes.

A step costs its shape's tokens, whether they are real or padding. So with a budget of 512 a large
model on a CPU also gets steps of 128 and of 16: 600 tokens are fed as 512 and 88, and 30 as 16 and
14. An accelerator compiles for longer, and loses only milliseconds to padding.
"""

import enum
from typing import Any, NamedTuple

import jax

from jaxkv._xla.tuning import tuning_for
from jaxkv.cache.batching import Shape
from jaxkv.scheduler.queue import Sizes, usual_token_budget

# A smaller model takes a hundred padded steps to waste the time that a CPU compiles a shape in.
LARGE_MODEL = 2**24  # Weights.
LONG_STEP = 512  # Tokens. A CPU takes a fifth less time for a token than in a step of 128.
_SHORT_STEP = 16  # Tokens. A CPU takes about twice as long for them as for one.


class StepKind(enum.IntEnum):
    """What a step needs of the model. Each kind's shape but the last serves those before it."""

    DECODE = 0  # No row has more than one token.
    PREFILL = 1
    SCORE_LAST = 2  # Some rows score, and each row gets one logit.
    SCORE_SHARED = 3  # The rows share out `token_budget` logits.
    SCORE_ALONE = 4  # One row gets them all.


class Shorter(NamedTuple):
    """A prefill step of fewer tokens than the budget."""

    shape: Shape
    tokens: int
    serves: int  # A prefill of up to so many tokens is quickest when cut into steps of this shape.


class StepShapes(NamedTuple):
    """How the model sees the steps of a run, in which no more than some rows generate."""

    by_kind: tuple[Shape, ...]
    shorter: tuple[Shorter, ...] = ()  # The shortest first.

    @classmethod
    def of(cls, sizes: Sizes, rows: int, weights: int, platform: str) -> "StepShapes":
        is_large, budget = weights >= LARGE_MODEL, sizes.token_budget
        by_kind = (
            Shape(rows, packed=False),
            Shape(rows if is_large else sizes.rows, packed=True),
            Shape(sizes.rows, packed=True),
            Shape(sizes.rows, packed=True, num_logits=budget // sizes.rows),
            Shape(1, packed=True, num_logits=budget),
        )
        if not is_large or not tuning_for(platform).pays_for_padding:
            return cls(by_kind)

        shorter: list[Shorter] = []
        longer = budget
        medium, short = usual_token_budget(platform, rows), max(_SHORT_STEP, 2 * rows)
        # Medium steps win up to three quarters of the next longer step, and short ones up to half.
        for tokens, quarters in (medium, 3), (short, 2):
            if 2 * tokens <= longer:
                shape = Shape(rows, packed=True, tokens=tokens)
                shorter.insert(0, Shorter(shape, tokens, longer * quarters // 4))
                longer = tokens
        return cls(by_kind, tuple(shorter))

    @property
    def generating(self) -> list[Shape]:
        """Those of `DECODE` and `PREFILL`, and then the shorter ones."""
        return [*self.by_kind[: StepKind.SCORE_LAST], *(each.shape for each in self.shorter)]

    @property
    def scoring(self) -> tuple[Shape, ...]:
        return self.by_kind[StepKind.SCORE_LAST :]


def power_of_four(count: int) -> int:
    """The lowest that is at least `count`. Programs are compiled for such numbers of rows."""
    return 4 ** ((max(count - 1, 0).bit_length() + 1) // 2)


def count_weights(model: Any) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(model))
