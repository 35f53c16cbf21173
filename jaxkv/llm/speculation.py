"""Which drafter an engine gets."""

from typing import Any, Literal

from jaxkv._xla.tuning import tuning_for
from jaxkv.drafting.drafter import MOST_GUESSES, Drafter, checked_drafter
from jaxkv.drafting.suffix import SuffixDrafter
from jaxkv.models import Decoder
from jaxkv.scheduler.shapes import count_weights

Speculate = Drafter | Literal["auto"] | None


def is_auto(speculate: Speculate) -> bool:
    return isinstance(speculate, str) and speculate == "auto"


def gains_by_guesses(model: Any, platform: str) -> bool:
    """Whether the model's step is so long that a drafter's work is lost in it."""
    least = tuning_for(platform).speculating_weights
    return isinstance(model, Decoder) and count_weights(model) >= least


def choose_drafter(speculate: Speculate, model: Any, platform: str) -> Any:
    if is_auto(speculate):
        return SuffixDrafter(MOST_GUESSES) if gains_by_guesses(model, platform) else None
    return checked_drafter(speculate)
