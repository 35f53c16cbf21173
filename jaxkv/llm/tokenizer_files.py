"""Has transformers read a checkpoint's tokenizer. None of the checkpoint's own code is run."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from jaxkv.models.checkpoint import hub
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.library import import_transformers

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model*", "tekken.json")


def read_tokenizer(name_or_folder: hub.Source, revision: str | None = None) -> Any:
    """What `AutoTokenizer.from_pretrained` gives, also for files that an editor has re-encoded."""
    patterns = ("config.json", *hub.TOKENIZER_FILES)
    name, folder = os.fspath(name_or_folder), hub.fetch(name_or_folder, patterns, revision)
    # Without a vocabulary, transformers makes up a tokenizer that knows only its special tokens.
    if not hub.matching(folder, _VOCABULARIES):
        raise CheckpointError(f"{name} has no tokenizer.json")
    with tempfile.TemporaryDirectory() as copy:
        for file in hub.matching(folder, patterns):
            _copy_as_utf8(folder / file, Path(copy, file))
        _drop_own_code(name, folder, Path(copy))
        config = _config_for(name, hub.optional_json(folder / "config.json"))
        try:
            tokenizer = import_transformers().AutoTokenizer.from_pretrained(
                copy, config=config, trust_remote_code=False
            )
        except Exception as error:  # The tokenizers library raises no narrower class.
            cause = f"{type(error).__name__}: {error}".replace(copy, name)
            raise CheckpointError(f"{name} has no usable tokenizer ({cause})") from error
    tokenizer.name_or_path = name
    return tokenizer


def _copy_as_utf8(source: Path, target: Path) -> None:
    """transformers fails on a byte order mark in JSON, and puts a template's into the prompt."""
    try:
        data = source.read_bytes()
        if source.suffix in _TEXT_SUFFIXES:
            data = data.decode(json.detect_encoding(data)).encode()
    except OSError as error:
        raise CheckpointError(f"{source} cannot be read: {error.strerror}") from error
    except UnicodeError as error:
        raise CheckpointError(f"{source} is not UTF-8: {error}") from None
    target.parent.mkdir(exist_ok=True)
    target.write_bytes(data)


def _drop_own_code(name: str, folder: Path, copy: Path) -> None:
    """A tokenizer that names code of its own is read only if transformers now has its class."""
    settings = hub.optional_json(folder / "tokenizer_config.json")
    if settings.pop("auto_map", None):
        stated = str(settings.get("tokenizer_class")).removesuffix("Fast")
        if not hasattr(import_transformers(), stated):
            raise CheckpointError(
                f"the tokenizer of {name} is code of its own, which is not run, and tokenizer.json "
                "may tokenize differently. Pass LLM a tokenizer that you have loaded, or, to use "
                'tokenizer.json, remove "auto_map" from tokenizer_config.json'
            )
        (copy / "tokenizer_config.json").write_text(json.dumps(settings))


def _config_for(name: str, stated: dict[str, Any]) -> Any:
    """All that transformers picks a tokenizer's class by. It knows some checkpoints by name."""
    transformers, model_type = import_transformers(), str(stated.get("model_type"))
    classes = transformers.CONFIG_MAPPING
    config = classes[model_type]() if model_type in classes else transformers.PreTrainedConfig()
    config.name_or_path, config.tokenizer_class = name, stated.get("tokenizer_class")
    return config
