"""Takes up the `--output` of an earlier run of `jaxkv generate`."""

import array
import json
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxkv.checks import MAX_SAMPLES, whole_number
from jaxkv.cli.printing import to_json
from jaxkv.cli.tasks import PROMPT_FIELDS, Task
from jaxkv.saving.files import replacing

_RECORD_START = b'{"index": '
_REMEDY = "It is left as it is: name another --output, or delete it"


def resume(path: Path, tasks: Iterator[Task]) -> Iterator[Task]:
    """The tasks that the file lacks a sample of. Its error records and a cut last line are dropped.

    The file is changed, and a task given, only once all its results are seen to be of this input.
    """
    places, digests, is_clean = _index_results(path)
    last = int(places[-1]) // MAX_SAMPLES if len(places) else -1
    with tempfile.TemporaryFile() as spool:  # With a higher -n, every task has to wait here.
        waiting = 0
        for index in range(last + 1):
            if (task := next(tasks, None)) is None:
                raise ValueError(
                    f"{path} has a result for request {last + 1:,}, but the input has only "
                    f"{index:,}. {_REMEDY}"
                )
            own = slice(*places.searchsorted([index * MAX_SAMPLES, (index + 1) * MAX_SAMPLES]))
            if (digests[own] != _digest(task.echo)).any():
                raise ValueError(
                    f"{path} is the output of another input: its request {index + 1:,} has another "
                    f"prompt or custom_id. {_REMEDY}"
                )
            task.written = set((places[own] % MAX_SAMPLES).tolist())
            if not task.written.issuperset(range(task.n)):
                pickle.dump(task, spool)
                waiting += 1
        if not is_clean:
            _keep_results_alone(path)
        spool.seek(0)
        yield from (pickle.load(spool) for _ in range(waiting))
    yield from tasks


def _index_results(path: Path) -> tuple[np.ndarray, np.ndarray, bool]:
    """Each result's place, in order, and its prompt's digest; and whether that is all there is."""
    places, digests, size, is_ended = array.array("q"), array.array("q"), 0, True
    for line, place, record in _read_results(path):
        places.append(place)
        digests.append(_digest(record))
        size, is_ended = size + len(line), line.endswith(b"\n")
    order = np.argsort(places)
    is_clean = is_ended and size == path.stat().st_size
    return np.asarray(places)[order], np.asarray(digests)[order], is_clean


def _read_results(path: Path) -> Iterator[tuple[bytes, int, dict[str, Any]]]:
    """The line, the place and the record of each sample. A place sorts by index, then sample."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                index = whole_number("index", record["index"], 0, 2**40)
                if "error" in record and record["finish"] == "error":
                    continue
                sample = whole_number("sample", record["sample"], 0, MAX_SAMPLES - 1)
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                if line.isspace() or _is_cut(line, error):
                    continue
                raise ValueError(
                    f"{path}, line {number}: expected a record of `jaxkv generate`. {_REMEDY}"
                ) from None
            yield line, index * MAX_SAMPLES + sample, record


def _is_cut(line: bytes, error: Exception) -> bool:
    """Whether a line is the start of one record, as a kill or a full disk leaves it."""
    is_unfinished = isinstance(error, json.JSONDecodeError) and error.msg != "Extra data"
    starts_well = _RECORD_START.startswith(line[: len(_RECORD_START)])
    return is_unfinished and starts_well and not line.endswith(b"\n")


def _digest(record: dict[str, Any]) -> int:
    return hash(to_json([record.get(name) for name in ("custom_id", *PROMPT_FIELDS.values())]))


def _keep_results_alone(path: Path) -> None:
    mode = path.stat().st_mode
    try:
        with replacing(path) as file:
            file.writelines(line.removesuffix(b"\n") + b"\n" for line, *_ in _read_results(path))
    except OSError as error:  # Its own message speaks of a cache.
        raise OSError(f"cannot rewrite {path}: {error.__cause__}") from None
    os.chmod(path, mode)
