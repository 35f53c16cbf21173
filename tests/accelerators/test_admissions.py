"""An accelerator's shapes of step, on a CPU."""

import pytest

from benchmarks.admissions import DEVICES, count_tokens


@pytest.mark.slow
def test_requests_that_share_a_prefix_are_admitted_in_short_steps():
    real, steps = count_tokens(DEVICES["TPU"])
    assert real <= sum(size * count for size, count in steps.items()) < 1.5 * real
