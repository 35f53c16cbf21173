"""The `embeddings` of a call of `LLM`, which has one or none for each prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkv.blocks.attachments import Vectors
from jaxkv.cache.attachments import Form, checked_embeddings, list_vectors
from jaxkv.llm.options import for_each
from jaxkv.llm.prompts import as_prompt_error
from jaxkv.scheduler.vectors import check_runs_fit, split_vectors


def list_each(
    embeddings: Any, count: int, form: Form, longest: int, token_budget: int | None
) -> tuple[list[Vectors | None], Form]:
    """Each prompt's vectors, with positions for places, and the `form` of a call that has them."""
    listed: dict[int, Vectors | None] = {id(None): None}  # Many prompts may have the same.
    each = for_each("embeddings", embeddings, count)
    for index, given in enumerate(each):
        if id(given) in listed:
            continue
        with as_prompt_error(index):
            own = listed[id(given)] = _list_one(given, longest)
            if own is not None and token_budget is not None:
                check_runs_fit(own, token_budget)
            if (
                joined := form.join(new := Form.of(None, own)._replace(inputs=form.inputs))
            ) is None:
                raise ValueError(f"the prompts of a call must be alike, got {form} and then {new}")
            form = joined
    return [listed[id(given)] for given in each], form


def check_inside(vectors: Sequence[Vectors | None], lengths: np.ndarray, scores: bool) -> None:
    for index, (own, length) in enumerate(zip(vectors, lengths.tolist(), strict=True)):
        if own is None:
            continue
        with as_prompt_error(index):
            if (last := own.place[-1]) >= length:
                raise ValueError(f"it has {length} tokens, and a vector for position {last}")
            if scores and last == length - 1 and own.before[-1]:
                raise ValueError("it ends in a bidirectional run, whose last vector is never fed")


def _list_one(given: Any, longest: int) -> Vectors | None:
    if (embeddings := checked_embeddings(given, None)) is None:
        return None
    vectors, is_valid = list_vectors(embeddings, np.array([longest]), longest)
    if not is_valid[0]:
        raise ValueError("the positions of its vectors must be distinct and inside it, or -1")
    return split_vectors(vectors, 1, longest)[0]
