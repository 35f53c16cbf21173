"""Marks for the cases that a plain `pytest` leaves to CI."""

import pytest


def slow(*values):
    """One slow case."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(usual, cases):
    """Parameters for `cases`, of which all but the `usual` ones are slow."""
    return [case if case in usual else slow(case) for case in cases]
