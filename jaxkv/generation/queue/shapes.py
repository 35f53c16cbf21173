"""Which shapes of a step are worth a compiled program, and which of them a step takes.

A step costs its shape's tokens, whether they are real or padding. So with a budget of 512 a large
model on a CPU also gets steps of 128 and of 16: 600 tokens are fed as 512 and 88, and 30 as 16 and
14. An accelerator compiles for longer, and loses only milliseconds to padding.
"""

from typing import Any, NamedTuple

import jax

from jaxkv.cache.batching import Shape
from jaxkv.generation.queue.state import Schedule, usual_token_budget

# A smaller model takes a hundred padded steps to waste the time that a CPU compiles a shape in.
LARGE_MODEL = 2**24  # Weights.
LONG_STEP = 512  # Tokens. A CPU takes a fifth less time for a token than in a step of 128.
_SHORT_STEP = 16  # Tokens. A CPU takes about twice as long for them as for one.


class Shorter(NamedTuple):
    """A packed step of fewer tokens than the budget."""

    shape: Shape
    tokens: int
    serves: int  # Up to so many tokens are quicker in several such steps than in the next longer.


class StepShapes(NamedTuple):
    """How the model sees the steps of a run, in which no more than some rows have tokens."""

    usual: tuple[Shape, ...]  # One for each of `Schedule.shapes`.
    shorter: tuple[Shorter, ...] = ()  # The shortest first.

    @classmethod
    def of(cls, schedule: Schedule, rows: int, weights: int, platform: str) -> "StepShapes":
        is_large = weights >= LARGE_MODEL and not schedule.scores
        usual = tuple(
            shape._replace(rows=rows) if is_large or not shape.packed else shape
            for shape in schedule.shapes
        )
        if not is_large or platform != "cpu":
            return cls(usual)

        shorter: list[Shorter] = []
        longer = schedule.token_budget
        medium, short = usual_token_budget(platform, rows), max(_SHORT_STEP, 2 * rows)
        # Medium steps win up to three quarters of the next longer step, and short ones up to half.
        for tokens, quarters in (medium, 3), (short, 2):
            if 2 * tokens <= longer:
                shape = Shape(rows, packed=True, tokens=tokens)
                shorter.insert(0, Shorter(shape, tokens, longer * quarters // 4))
                longer = tokens
        return cls(usual, tuple(shorter))


def count_weights(model: Any) -> int:
    return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(model))
