"""lm-evaluation-harness on SmolLM2 in float32: the model `jaxkv` against the harness's own `hf`."""

import functools
import importlib.util
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.farm_tasks import write_tasks
from benchmarks.harness import MODEL, once, ratio, table

QUESTIONS, CHOICES = 64, 4
BATCH_SIZES = 1, 2, 4, 8, 16


def requests_of(name: str, folder: Path) -> list[Any]:
    from lm_eval.tasks import TaskManager

    task = TaskManager(include_path=str(folder), include_defaults=False).load(name)["tasks"][name]
    task.build_all_requests()
    return task.instances


def timed(model: Any, requests: list[Any]) -> tuple[float, np.ndarray]:
    """The seconds, and the log-likelihoods by question and choice."""
    results: list[Any] = []
    seconds = once(lambda: results.extend(model.loglikelihood(requests, disable_tqdm=True)))
    return seconds, np.array([total for total, _ in results]).reshape(-1, CHOICES)


def best_batch_size(peer: Any, requests: list[Any]) -> int:
    def seconds(size: int) -> float:
        peer.batch_size_per_gpu = size
        return timed(peer, requests[: 16 * CHOICES])[0]

    return min(BATCH_SIZES, key=functools.cache(seconds))


def rows(folder: Path) -> Iterator[list[Any]]:
    from lm_eval.models.huggingface import HFLM

    from jaxkv.integrations.lm_eval import HarnessLM

    ours, peer = HarnessLM(MODEL, progress=False), HFLM(MODEL, dtype="float32", device="cpu")
    ours.llm.save_cache(folder / "empty")
    for name in "farm_texts", "farm_letters":
        requests = requests_of(name, folder)
        for model in ours, peer:
            timed(model, requests[: 4 * CHOICES])
        peer.batch_size_per_gpu = size = best_batch_size(peer, requests)
        ours.llm.restore_cache(folder / "empty")
        (seconds, totals), (peer_seconds, peer_totals) = (timed(m, requests) for m in (ours, peer))
        answers = [request.doc["answer"] for request in requests[::CHOICES]]
        usage = ours.llm.usage
        yield [
            name,
            f"{usage.prompt_tokens // len(requests)}, {usage.computed_tokens // len(requests)}",
            f"{seconds:.1f} s",
            f"{peer_seconds:.1f} s at {size}",
            ratio(peer_seconds, seconds),
            " and ".join(f"{np.mean(t.argmax(1) == answers):.3f}" for t in (totals, peer_totals)),
            f"{np.abs(totals - peer_totals).max():.1e}",
        ]


def multiple_choice() -> None:
    if not all(map(importlib.util.find_spec, ("lm_eval", "torch"))):
        print("SKIPPED the harness: pip install 'lm_eval[hf]'.")
        return
    header = ["Task", "Tokens of a request, and computed", "jaxkv", "hf, at its best batch size"]
    header += ["Speed-up", "Accuracies", "Largest difference"]
    with tempfile.TemporaryDirectory() as folder:
        table(f"{QUESTIONS} questions, 5-shot", header, rows(write_tasks(Path(folder), QUESTIONS)))


PARTS = (multiple_choice,)
