"""Gathers what an `LLM` is made of. All that comes from one name on the hub is of one commit."""

import os
from typing import Any, NamedTuple

from jax.typing import DTypeLike

from jaxkv import models
from jaxkv.llm.generation_config import GenerationConfig
from jaxkv.llm.sizing import default_dtype
from jaxkv.llm.tokenizer import Tokenizer
from jaxkv.models.checkpoint import hub
from jaxkv.models.checkpoint.adapters import Origin
from jaxkv.placement import Placement


class Parts(NamedTuple):
    name: str
    model: Any
    tokenizer: Tokenizer
    generation_config: GenerationConfig


def load_parts(
    source: Any,
    dtype: DTypeLike | None,
    quantize: Any,
    max_seq_len: int | None,
    tokenizer: Any,
    revision: str | None,
    placement: Placement,
    progress: bool,
) -> Parts:
    """`source` is a checkpoint or a model. `LLM` describes the arguments."""
    if callable(source):
        if tokenizer is None:
            raise TypeError('a model needs a tokenizer, as in tokenizer="owner/name"')
        if dtype is not None or quantize is not None:
            option = "quantize" if dtype is None else "dtype"
            raise ValueError(f"{option} is for a checkpoint: a model runs with its own weights")
        name = f"<{type(source).__name__}>"
        if not hub.is_source(tokenizer):
            return Parts(name, source, Tokenizer(tokenizer), GenerationConfig())
        commit = hub.pin(tokenizer, revision, placement.mesh)
        config = GenerationConfig.load(tokenizer, commit)
        return Parts(name, source, Tokenizer.load(tokenizer, commit), config)

    origin = Origin.of(source, revision, placement.mesh)
    architecture = models.load_config(*origin.base)
    is_own = tokenizer is None or (tokenizer == source and revision is None)
    tokenizer = Tokenizer.load(*origin.of_tokenizer) if is_own else Tokenizer.of(tokenizer)
    config = GenerationConfig.load(*origin.base)
    model = models.load(
        source,
        default_dtype(architecture, placement) if dtype is None else dtype,
        quantize=quantize,
        max_seq_len=max_seq_len,
        revision=(origin.adapter or origin.base).revision,
        mesh=placement.mesh,
        head_axis=placement.head_axis,
        progress=progress,
    )
    return Parts(repr(os.fspath(source)), model, tokenizer, config)
