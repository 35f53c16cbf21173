"""The sizes and habits that suit each platform. Other files read them here, by name."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What is fastest on one platform. None of it changes a result by more than rounding."""

    # Generation.
    max_seqs: int  # The samples that an `LLM` runs at once.
    token_budget: int  # About the fewest tokens at which a prefill is bound by arithmetic.
    # Whether a padded token costs as much as a real one, so that more shapes of step pay off.
    pays_for_padding: bool
    # Whether a step outlasts a return to Python by far. Its phases are then programs of their own,
    # which compile side by side.
    runs_steps_in_phases: bool
    compiles_kernels_slowly: bool  # Whether the bookkeeping is better left unoptimised.


_CPU = Tuning(
    max_seqs=16,
    token_budget=128,
    pays_for_padding=True,
    runs_steps_in_phases=True,
    compiles_kernels_slowly=True,
)
_GPU = Tuning(
    max_seqs=64,
    token_budget=1024,
    pays_for_padding=False,
    runs_steps_in_phases=False,
    compiles_kernels_slowly=False,
)
_TPU = _GPU


def tuning_for(platform: str) -> Tuning:
    """A platform that is not known is taken for a GPU."""
    return {"cpu": _CPU, "tpu": _TPU}.get(platform, _GPU)
