"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import functools
import json
import os
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxkv.placement import from_first_process

Source = str | os.PathLike[str]

# Whoever filled the local cache may have done without these. Beside a tokenizer.json, no token
# depends on them, and a template that is lacking is an error.
_SPARE_FILES = (
    "chat_template.json",
    "tokenizer.model",
    "tokenizer.model.*",
    "tiktoken.model",
    "tekken.json",
    "spiece.model",
    "sentencepiece*.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
# What transformers' AutoTokenizer reads from a folder, apart from config.json.
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.*.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    *_SPARE_FILES,
)

# Seconds to wait for the hub's list of files, with the weights in the local cache and without.
_SHORT_WAIT, _LONG_WAIT = 3.0, 20.0
_STALL_LASTS = 60.0  # Seconds. Of a load's several fetches, only the first has to wait.
_stalled_until: dict[tuple[str, float], float] = {}  # By the hub's address and the wait.


class CheckpointError(ValueError):
    """A model that cannot be found, read or run faithfully. The message is one line."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


def is_source(value: Any) -> bool:
    """Whether it is a hub name or a path, rather than an object that has been loaded."""
    return isinstance(value, str | os.PathLike)


def pin(name_or_folder: Source, revision: str | None, mesh: Mesh | None = None) -> str | None:
    """The commit that a revision names now, for all fetches of one load. A folder has none.

    A branch may move between two fetches, or between those of a mesh's processes.
    """
    if re.fullmatch("[0-9a-f]{40}", revision or ""):
        return revision
    commit = fetch(name_or_folder, ["config.json"], revision).name  # As the local cache names it.
    if os.path.isdir(os.path.expanduser(name_or_folder)):
        return None
    return from_first_process(np.frombuffer(commit.encode(), np.uint8), mesh).tobytes().decode()


def fetch(
    name_or_folder: Source,
    patterns: Sequence[str],
    revision: str | None = None,
    *,
    progress: bool = False,
) -> Path:
    """The folder that holds those of the model's files that match `patterns`.

    A pattern that matches nothing is no error. Where the hub is offline, fails or stalls, its
    local cache is used, unless that is known to lack a file that matters.
    """
    if not is_source(name_or_folder):
        raise TypeError(f"expected a hub name or a folder, got {name_or_folder!r}")
    name = os.fspath(name_or_folder)
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if revision is not None:
            raise CheckpointError(f"revision={revision!r} needs a hub name, but {name} is a folder")
        return Path(path)
    if os.path.isfile(path):
        raise CheckpointError(
            f"{name} is a file: pass the folder that holds config.json and the safetensors files"
        )
    if not isinstance(name_or_folder, str) or name.startswith(("/", ".", "~")):
        raise CheckpointError(f"there is no folder {name}")
    return _from_hub(name, list(patterns), revision, progress)


def matching(folder: Path, patterns: Sequence[str]) -> list[str]:
    """The files that match, as paths within the folder."""
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _from_hub(name: str, patterns: list[str], revision: str | None, progress: bool) -> Path:
    from huggingface_hub import errors

    try:
        return _snapshot(name, patterns, revision, progress)
    except errors.HFValidationError as error:
        raise CheckpointError(
            f"{name!r} is neither a folder nor a hub name of the form owner/model"
        ) from error
    except errors.GatedRepoError as error:
        raise CheckpointError(
            f"{name} is gated: accept its terms at https://huggingface.co/{name}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{name} is neither a folder nor a model on the Hugging Face hub: check the "
            "spelling, and for a private model run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise CheckpointError(f"{name} has no revision {revision!r}") from error
    except errors.LocalEntryNotFoundError as error:
        raise CheckpointError(
            f"{name} is not a folder, is not fully in the local cache, and the Hugging Face hub "
            f"cannot be reached or did not serve it ({_gist(error.__cause__ or error)})"
        ) from error
    except Exception as error:  # A full disk, or whatever the hub's HTTP client of the day raises.
        raise CheckpointError(f"{name} could not be downloaded ({_gist(error)})") from error


def _snapshot(name: str, patterns: list[str], revision: str | None, progress: bool) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import filter_repo_objects
    from tqdm.auto import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **{**kwargs, "disable": True})

    try:
        cached, lack = _cached(name, patterns, revision), None
    except errors.LocalEntryNotFoundError as error:
        cached, lack = None, error
    try:
        commit, files = _listing(name, revision, cached)
    except errors.RevisionNotFoundError:
        raise
    except Exception as error:
        if cached is not None:
            return cached
        if isinstance(error, errors.RepositoryNotFoundError):
            raise
        cause = lack if hasattr(lack, "snapshot_path") else error  # The first names the files.
        raise errors.LocalEntryNotFoundError(name) from cause

    def holds(folder: Path, patterns: list[str]) -> bool:
        wanted = filter_repo_objects(files, allow_patterns=patterns)
        return folder.name == commit and all((folder / file).exists() for file in wanted)

    if cached and holds(cached, patterns):
        return cached
    try:
        bar = None if progress else Silent
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, tqdm_class=bar
            )
        )
    except Exception:  # The hub lists a gated model's files even to those without a token.
        if cached and holds(cached, _needed(cached, patterns)):
            return cached
        raise


def _cached(name: str, patterns: list[str], revision: str | None) -> Path:
    """The model's folder in the local cache, unless it is known to lack a file that matters."""
    from huggingface_hub import snapshot_download

    find = functools.partial(snapshot_download, name, revision=revision, local_files_only=True)
    folder = Path(find(allow_patterns=[]))
    return Path(find(allow_patterns=_needed(folder, patterns)))


def _needed(folder: Path, patterns: list[str]) -> list[str]:
    has_tokenizer = (folder / "tokenizer.json").exists()
    return [each for each in patterns if not (has_tokenizer and each in _SPARE_FILES)]


def _listing(name: str, revision: str | None, cached: Path | None) -> tuple[str | None, list[str]]:
    """The revision's commit and its files. Raises `TimeoutError` if the hub stalls.

    `snapshot_download` asks the same two questions, but waits for the answers forever.
    """
    import huggingface_hub

    api = huggingface_hub.HfApi()
    wait = _SHORT_WAIT if cached and matching(cached, ["*.safetensors"]) else _LONG_WAIT
    answer: Future[tuple[str | None, list[str]]] = Future()

    def ask() -> None:
        try:
            commit = api.model_info(name, revision=revision or "main", timeout=2 * wait).sha
            answer.set_result((commit, api.list_repo_files(name, revision=commit)))
        except Exception as error:
            answer.set_exception(error)

    if cached is None or time.monotonic() >= _stalled_until.get((api.endpoint, wait), 0):
        # The second question takes no timeout, nor does looking up a host's name.
        thread = threading.Thread(target=ask, name="jaxkv-hub-listing", daemon=True)
        thread.start()
        thread.join(wait)
        if answer.done():
            return answer.result()
        _stalled_until[api.endpoint, wait] = time.monotonic() + _STALL_LASTS
    raise TimeoutError(f"no answer in {wait:g} s")


def _gist(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def read_json(path: Path) -> dict[str, Any]:
    """The JSON object in a file, in UTF-8, 16 or 32, with or without a byte order mark."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def optional_json(path: Path) -> dict[str, Any]:
    """`read_json`, or an empty object if there is no such file."""
    return read_json(path) if path.exists() else {}
