"""Marks for the cases that a plain `pytest` leaves out."""

import pytest

SHARES = 12  # CI runs one of so many shares of the exhaustive cases.


def slow(*values):
    """One case that is left to CI."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_but(usual, cases):
    """Parameters for `cases`, of which all but the `usual` ones are slow."""
    return [case if case in usual else slow(case) for case in cases]


def exhaustive(*values):
    """One case that CI runs only for some commits."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def exhaustive_but(usual, cases):
    """Parameters for `cases`, of which all but the `usual` ones are exhaustive."""
    return [case if case in usual else exhaustive(case) for case in cases]


def share_of(cases, commit):
    """Those of the cases whose turn it is at the commit with this hash."""
    return cases[int(commit, 16) % SHARES :: SHARES]
