"""The paged KV cache for JAX: one immutable pytree, and pure functions on it."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxkv import scheduler as scheduler
from jaxkv.blocks.digest import make_salt
from jaxkv.cache.attachments import Embeddings
from jaxkv.cache.attention import attend, attention_backend, explain_backend, read, write
from jaxkv.cache.audit import check
from jaxkv.cache.compaction import compact
from jaxkv.cache.inspection import (
    block_table,
    eviction_order,
    free_tokens,
    seq_lengths,
    slot_info,
    stats,
)
from jaxkv.cache.lifecycle import (
    Admission,
    admit,
    allocate,
    commit,
    evict,
    fork,
    invalidate,
    lookup,
    release,
    rollback,
    trim,
)
from jaxkv.cache.recurrence import read_state, recur, write_state
from jaxkv.cache.state import Cache, init
from jaxkv.cache.step import Step
from jaxkv.config import CacheConfig
from jaxkv.drafting.drafter import Drafter
from jaxkv.drafting.suffix import SuffixDrafter
from jaxkv.generation.generate import generate
from jaxkv.generation.score import score
from jaxkv.host.tier import HostTier
from jaxkv.layers import (
    ChunkedAttention,
    FullAttention,
    LatentAttention,
    RecurrentState,
    SlidingWindow,
)
from jaxkv.plots import plot_blocks
from jaxkv.sampling.parameters import Sampling
from jaxkv.sampling.processors import Processor
from jaxkv.saving import restore, save
from jaxkv.scheduler.order import batch_order
from jaxkv.scheduler.results import Finish, Generation, Scores
from jaxkv.status import CacheError, Status, raise_for_status

if TYPE_CHECKING:
    from jaxkv import models as models
    from jaxkv import nnx as nnx
    from jaxkv.engine.handle import Usage
    from jaxkv.llm.llm import LLM
    from jaxkv.llm.requests import Request
    from jaxkv.llm.results import Completion, Likelihood

__all__ = [
    "LLM",
    "Admission",
    "Cache",
    "CacheConfig",
    "CacheError",
    "ChunkedAttention",
    "Completion",
    "Drafter",
    "Embeddings",
    "Finish",
    "FullAttention",
    "Generation",
    "HostTier",
    "LatentAttention",
    "Likelihood",
    "Processor",
    "RecurrentState",
    "Request",
    "Sampling",
    "Scores",
    "SlidingWindow",
    "Status",
    "Step",
    "SuffixDrafter",
    "Usage",
    "admit",
    "allocate",
    "attend",
    "attention_backend",
    "batch_order",
    "block_table",
    "check",
    "commit",
    "compact",
    "evict",
    "eviction_order",
    "explain_backend",
    "fork",
    "free_tokens",
    "generate",
    "init",
    "invalidate",
    "lookup",
    "make_salt",
    "plot_blocks",
    "raise_for_status",
    "read",
    "read_state",
    "recur",
    "release",
    "restore",
    "rollback",
    "save",
    "score",
    "seq_lengths",
    "slot_info",
    "stats",
    "trim",
    "write",
    "write_state",
]


def __getattr__(name: str) -> Any:
    """Loads on first use what would slow `import jaxkv`."""
    if name in ("models", "nnx"):
        return importlib.import_module(f"jaxkv.{name}")
    if name in ("LLM", "Completion", "Likelihood", "Request", "Usage"):
        return getattr(importlib.import_module("jaxkv.llm.llm"), name)
    raise AttributeError(f"module 'jaxkv' has no attribute {name!r}")
