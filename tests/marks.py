"""Marks for cases that a plain `pytest` leaves to `pytest -m slow`."""

import pytest


def slow_but(usual, cases):
    """Parameters for `cases`, of which all but the `usual` ones are slow."""
    return [pytest.param(case, marks=() if case in usual else pytest.mark.slow) for case in cases]
