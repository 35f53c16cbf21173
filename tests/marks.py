"""Marks for the cases that a plain `pytest` leaves out."""

import pytest


def slow(*values):
    """One case that is left to CI."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(usual, cases):
    """Parameters for `cases`, of which all but the `usual` ones are slow."""
    return [case if case in usual else slow(case) for case in cases]


def exhaustive(*values):
    """One case that only `pytest -m exhaustive` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
