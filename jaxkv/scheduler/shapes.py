"""Which shapes of a step are worth a compiled program, and which of them a step takes.

A step costs its shape's tokens, whether they are real or padding. So with a budget of 512 a large
model on a CPU also gets steps of 128 and of 16: 600 tokens are fed as 512 and 88, and 30 as 16 and
14. An accelerator compiles for longer, so it has one short shape, which holds the rows that decode
and what is new in a prompt whose prefix was found.
"""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkv._xla.tuning import Tuning, tuning_for
from jaxkv.cache.batching import Shape
from jaxkv.scheduler.queue import Sizes, usual_token_budget

# A smaller model takes a hundred padded steps to waste the time that a CPU compiles a shape in.
LARGE_MODEL = 2**24  # Weights.
LONG_STEP = 512  # Tokens. A CPU takes a fifth less time for a token than in a step of 128.
_DRAFT_MARGIN = 1.2  # For the longer attention and the further rounds of the sampler.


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


class Room(NamedTuple):
    """What a step that checks guesses can hold, and what it costs. Its scalars may be traced."""

    rows: Any = np.int32(0)
    tokens: Any = np.int32(0)  # The rows' own, and their guesses.
    cost: Any = np.float32(1)  # In plain decode steps.


class StepShapes(NamedTuple):
    """How the model sees the steps of a run, in which no more than some rows generate."""

    by_kind: tuple[Shape, ...]
    shorter: tuple[Shorter, ...] = ()  # The shortest first.
    draft: Shape | None = None  # Of a decode step that checks guesses.
    room: Room = Room()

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
        # What a small model's step costs hardly depends on its tokens, as on an accelerator.
        drafting = _draft_shape(sizes, rows, tuning_for(platform) if is_large else Tuning())
        if not is_large:
            return cls(by_kind, (), *drafting)

        shorter: list[Shorter] = []
        longer = budget
        tuning = tuning_for(platform)
        fewest, per_row = tuning.short_step
        # Medium steps win up to three quarters of the next longer step, and short ones up to half.
        medium = [(usual_token_budget(platform, rows), 3)] if tuning.pays_for_padding else []
        for tokens, quarters in *medium, (max(fewest, per_row * rows), 2):
            if 2 * tokens <= longer:
                shape = Shape(rows, packed=True, tokens=tokens)
                shorter.insert(0, Shorter(shape, tokens, longer * quarters // 4))
                longer = tokens
        return cls(by_kind, tuple(shorter), *drafting)

    @property
    def generating(self) -> list[Shape]:
        """Those of `DECODE` and `PREFILL`, then the shorter ones, and that for guesses."""
        others = *(each.shape for each in self.shorter), *filter(None, [self.draft])
        return [*self.by_kind[: StepKind.SCORE_LAST], *others]

    @property
    def scoring(self) -> tuple[Shape, ...]:
        return self.by_kind[StepKind.SCORE_LAST :]


def _draft_shape(sizes: Sizes, rows: int, tuning: Tuning) -> tuple[Shape | None, Room]:
    """With fewer than two tokens to a row, guesses would gain too little to repay a shape."""
    tokens = min(rows * (sizes.guesses + 1), max(tuning.draft_tokens, rows), sizes.token_budget)
    if not sizes.guesses or tokens < 2:
        return None, Room()
    most_rows, width = min(rows, tokens // 2), min(sizes.guesses + 1, tokens)
    cost = _DRAFT_MARGIN * (tuning.break_even_tokens + tokens) / (tuning.break_even_tokens + rows)
    shape = Shape(most_rows, packed=True, num_logits=width, tokens=tokens, is_tentative=True)
    return shape, Room(np.int32(most_rows), np.int32(tokens), np.float32(cost))


def power_of_four(count: int) -> int:
    """The lowest that is at least `count`. Programs are compiled for such numbers of rows."""
    return 4 ** ((max(count - 1, 0).bit_length() + 1) // 2)


def count_weights(model: Any) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(model))
