"""Has transformers read a checkpoint's tokenizer. None of the checkpoint's own code is run."""

import fnmatch
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from jaxkv.models.checkpoint import hub
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.library import import_transformers

_TEXT_SUFFIXES = (".json", ".jinja", ".txt")


def read_tokenizer(name_or_folder: hub.Source, revision: str | None = None) -> Any:
    """What `AutoTokenizer.from_pretrained` gives, also for files that an editor has re-encoded."""
    patterns = ("config.json", *hub.TOKENIZER_FILES)
    name, folder = os.fspath(name_or_folder), hub.fetch(name_or_folder, patterns, revision)
    # Without a vocabulary, transformers makes up a tokenizer that knows only its special tokens.
    if not hub.matching(folder, hub.VOCABULARIES):
        raise CheckpointError(f"{name} has no tokenizer.json")
    transformers, files = import_transformers(), hub.matching(folder, patterns)
    with tempfile.TemporaryDirectory() as copy:
        # transformers fails on a byte order mark in JSON, and puts a template's into the prompt.
        for file in files:
            Path(copy, file).parent.mkdir(exist_ok=True)
            if file.endswith(_TEXT_SUFFIXES):
                Path(copy, file).write_bytes(hub.read_text(folder / file).encode())
            else:
                shutil.copyfile(folder / file, Path(copy, file))
        _drop_own_code(name, folder, Path(copy))
        config = _config_for(name, hub.optional_json(folder / "config.json"))
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                copy, config=config, trust_remote_code=False
            )
            if tokenizer.chat_template is None and "chat_template.json" in files:
                processor, _ = transformers.ProcessorMixin.get_processor_dict(copy)
                tokenizer.chat_template = processor.get("chat_template")
        except Exception as error:  # The tokenizers library raises no narrower class.
            for file in fnmatch.filter(files, "*.json"):
                hub.read_json(folder / file)  # This names the file, if it is not JSON.
            cause = f"{type(error).__name__}: {error}".replace(copy, name)
            raise CheckpointError(f"{name} has no usable tokenizer ({cause})") from error
    tokenizer.name_or_path = name
    return tokenizer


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
