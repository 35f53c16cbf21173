"""From text to a checkpoint's token ids, and back."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxkv.llm.template import TEMPLATE_FILES, Messages, checked_messages, read_template, render
from jaxkv.models import hub
from jaxkv.models.hub import CheckpointError

_CONFIGS = ("config.json", "generation_config.json")
_SETTINGS = ("special_tokens_map.json", "tokenizer_config.json")  # The later one wins.
_UNFINISHED = "\ufffd"  # What the first bytes of a character decode to.


class Tokenizer:
    """A checkpoint's tokenizer, with its chat template and its stop tokens."""

    def __init__(self, name_or_folder: hub.Source, revision: str | None = None) -> None:
        files = ["tokenizer.json", *_CONFIGS, *_SETTINGS, *TEMPLATE_FILES]
        folder = hub.fetch(name_or_folder, files, revision)
        settings: dict[str, Any] = {}
        for name in _SETTINGS:
            settings |= _optional_json(folder / name)

        self._name = os.fspath(name_or_folder)
        self._codec = _read_codec(folder / "tokenizer.json")
        self._special = _special_tokens(settings)
        self._template = read_template(folder, settings)
        self._word = self._ids("a")
        self._start = self._start_ids(settings)
        stops = {id for name in _CONFIGS for id in _eos_ids(folder / name)}
        self.stop_tokens = sorted(stops.union(self._special_ids("eos_token")))

    def encode(self, text: str) -> list[int]:
        """A prompt's ids: with exactly one BOS if the model has one, and with no EOS added."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"character {error.start + 1} is not valid Unicode") from None
        ids, start = self._ids(text), self._start
        while start and ids[: len(start)] == start:
            del ids[: len(start)]
        return start + ids

    def render(self, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
        """A conversation as the prompt that the model was trained on."""
        self.require_template()
        variables = {**self._special, **(variables or {})}
        return render(self._template or "", checked_messages(messages), variables)

    def require_template(self) -> None:
        if self._template is None:
            raise CheckpointError(
                f"{self._name} has no chat template in chat_template.jinja or "
                "tokenizer_config.json: give it plain prompts, or use an instruct model"
            )

    def pieces(self, tokens: Iterable[int], continues: bool) -> Iterator[str]:
        """The text of tokens as they come, in whole characters, without special tokens.

        SentencePiece drops the space that starts a text. So tokens that continue one, a prompt's
        or their own, are decoded behind a word.
        """
        before, pending, text = self._word if continues else [], [], ""
        for token in tokens:
            pending.append(token)
            text = self._codec.decode(before + pending).removeprefix(self._codec.decode(before))
            if text and not text.endswith(_UNFINISHED):
                yield text
                before, pending, text = self._word, [], ""
        if text := text.rstrip(_UNFINISHED):
            yield text

    def _ids(self, text: str) -> list[int]:
        return self._codec.encode(text, add_special_tokens=False).ids

    def _special_ids(self, name: str) -> list[int]:
        id = self._codec.token_to_id(self._special[name]) if name in self._special else None
        return [] if id is None else [id]

    def _start_ids(self, settings: Mapping[str, Any]) -> list[int]:
        """What the tokenizer puts before every text: a BOS, or nothing."""
        framed, size = self._codec.encode("a").ids, len(self._word)
        place = next((i for i in range(len(framed)) if framed[i : i + size] == self._word), 0)
        if not place and settings.get("add_bos_token") is True:
            return self._special_ids("bos_token")
        return framed[:place]


def _read_codec(path: Path) -> Any:
    # A saved tokenizer may still carry the padding and truncation that it was trained with.
    spec = hub.read_json(path) | {"padding": None, "truncation": None}
    try:
        codec: Any = tokenizers.Tokenizer.from_str(json.dumps(spec))
        return codec.compile() if hasattr(codec, "compile") else codec  # From version 1.0 on.
    except Exception as error:  # Before version 1.0, its errors have no narrower class.
        raise CheckpointError(f"{path} is not a usable tokenizer: {error}") from error


def _optional_json(path: Path) -> dict[str, Any]:
    return hub.read_json(path) if path.exists() else {}


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    """`bos_token`, `eos_token` and their like, each stored as its text or as an object."""
    texts = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _eos_ids(path: Path) -> Iterator[int]:
    config = _optional_json(path)
    for section in (config, config.get("text_config")):
        stated = section.get("eos_token_id") if isinstance(section, dict) else None
        for id in stated if isinstance(stated, list) else [stated]:
            if type(id) is int:
                yield id
            elif id is not None:
                raise CheckpointError(
                    f"{path}: eos_token_id must be an integer, a list of them or null, "
                    f"got {stated!r}"
                )
