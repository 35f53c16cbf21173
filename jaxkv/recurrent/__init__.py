"""Recurrent layers: how their states are stored, and how a cell runs along a step's rows."""

from jaxkv.recurrent.cell import Cell, checked_cell, checked_state
from jaxkv.recurrent.pool import StatePool, copy_states
from jaxkv.recurrent.runs import Runs
from jaxkv.recurrent.scan import scan_tokens
from jaxkv.recurrent.spans import SpanCell, scan_spans
from jaxkv.recurrent.tapes import Scan, Survey, Tape, Track

__all__ = [
    "Cell",
    "Runs",
    "Scan",
    "SpanCell",
    "StatePool",
    "Survey",
    "Tape",
    "Track",
    "checked_cell",
    "checked_state",
    "copy_states",
    "scan_spans",
    "scan_tokens",
]
