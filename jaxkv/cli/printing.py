"""How the commands show results and mistakes."""

import json
import math
import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from jaxkv.cli.tasks import Task
from jaxkv.llm.results import Completion


def complain(message: str) -> None:
    """Prints one line to standard error, above any progress bar."""
    tqdm.write(f"jaxkv: {' '.join(message.splitlines())}", sys.stderr)


def format_texts(task: Task, samples: Sequence[Completion]) -> str:
    """Each sample below a heading."""
    title = textwrap.shorten(_find_title(task.prompt), 70, placeholder=" ...")
    name, texts = task.echo.get("custom_id", task.index + 1), ""
    for number, text in enumerate(samples, 1):
        which = f" ({number} of {len(samples)})" if len(samples) > 1 else ""
        gap = "\n" if task.index or number > 1 else ""
        texts += f"{gap}[{name}] {title}{which}\n{text}\n"
    return texts


def format_records(task: Task, samples: Sequence[Completion]) -> str:
    """A line of JSON for each sample that is not written yet, or one for the task's error."""
    if task.error is not None:
        record = {"index": task.index, **task.echo, "finish": "error", "error": task.error}
        return to_json(record) + "\n"
    records = (
        {
            "index": task.index,
            "sample": number,
            **task.echo,
            "text": text,
            **({"message": text.message} if _is_conversation(task.prompt) else {}),
            "finish": text.finish.name.lower(),
            "prompt_tokens": text.prompt_tokens,
            "cached_tokens": text.cached_tokens,
            "tokens": text.tokens,
            "logprobs": text.logprobs,
        }
        for number, text in enumerate(samples)
        if number not in task.written
    )
    return "".join(to_json(record) + "\n" for record in records)


def to_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser takes: with null for NaN or infinity, and U+FFFD for a surrogate."""
    return json.dumps(_make_valid(value), indent=indent, allow_nan=False)


def _make_valid(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {_make_valid(name): _make_valid(item) for name, item in value.items()}
    return list(map(_make_valid, value)) if isinstance(value, list) else value


def _is_conversation(prompt: Any) -> bool:
    return isinstance(prompt, list) and isinstance(prompt[-1], dict)


def _find_title(prompt: Any) -> str:
    if not _is_conversation(prompt):
        return str(prompt)
    content = prompt[-1].get("content") or ""
    parts = content if isinstance(content, list) else [content]
    return " ".join(str(part.get("text", "") if isinstance(part, dict) else part) for part in parts)
