"""Finds a checkpoint's files, in a folder or on the Hugging Face hub."""

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jax.sharding import Mesh
from tqdm.auto import tqdm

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

VOCABULARIES = "tokenizer.json", "vocab.*", "*.model*", "tekken.json"
CONFIGS = "config.json", "adapter_config.json"  # A model has the first, and an adapter the second.

_STALL_LASTS = 60.0  # Seconds. Of a load's several fetches, only the first has to wait.
_stalled_until: dict[str, float] = {}  # By the model's address.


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
    commit = fetch(name_or_folder, CONFIGS, revision).name  # As the local cache names it.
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

    A pattern that matches nothing is no error. Where the hub is out of reach, its local cache is
    used, unless that is known to lack a file that matters.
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
        return Path(_download(name, patterns, revision, progress))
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
            + (f". {error}" if hasattr(error, "snapshot_path") else "")  # This names the files.
        ) from error
    except Exception as error:  # A full disk, or whatever the hub's HTTP client of the day raises.
        raise CheckpointError(f"{name} could not be downloaded ({_gist(error)})") from error


def _download(name: str, patterns: list[str], revision: str | None, progress: bool) -> str:
    from huggingface_hub import constants, errors, get_session, snapshot_download, utils

    utils.validate_repo_id(name)
    bar = None if progress else _Hidden
    download = functools.partial(
        snapshot_download, name, revision=revision, allow_patterns=patterns, tqdm_class=bar
    )
    download_needed = functools.partial(download, ignore_patterns=list(_SPARE_FILES))
    address = f"{constants.ENDPOINT}/api/models/{name}"
    if time.monotonic() < _stalled_until.get(address, 0):
        with contextlib.suppress(errors.LocalEntryNotFoundError):
            return download_needed(local_files_only=True)
        _stalled_until[address] = 0
    try:
        # `snapshot_download` asks these two questions with no timeout, and cannot be given one.
        for url in f"{address}/revision/main", f"{address}/tree/main":
            timeout = constants.HF_HUB_ETAG_TIMEOUT
            get_session().get(url, headers=utils.build_hf_headers(), timeout=timeout)
    except Exception as silence:
        try:
            folder = download_needed(local_files_only=True)
        except errors.LocalEntryNotFoundError as lack:
            raise lack from silence
        if not constants.HF_HUB_OFFLINE:
            _stalled_until[address] = time.monotonic() + _STALL_LASTS
        return folder
    try:
        return download()
    except (errors.GatedRepoError, errors.LocalEntryNotFoundError):
        return download_needed()  # The hub is not asked for a file that is in the local cache.


class _Hidden(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})


def _gist(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, 16 or 32, without any byte order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        raise CheckpointError(f"{path.parent} has no {path.name}") from None
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        raise CheckpointError(f"{path} is not UTF-8: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text)
    except (RecursionError, ValueError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object, got {type(content).__name__}")
    return content


def optional_json(path: Path) -> dict[str, Any]:
    """`read_json`, or an empty object if there is no such file."""
    return read_json(path) if path.exists() else {}
