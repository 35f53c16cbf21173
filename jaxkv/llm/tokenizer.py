"""From text and conversations to token ids, through a tokenizer of transformers."""

import collections
import functools
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Self

import tokenizers

from jaxkv.llm.chat_template import SANDBOX, ChatTemplate
from jaxkv.llm.control_tokens import count_unbroken, split_at_breaks
from jaxkv.llm.messages import Messages, checked_messages
from jaxkv.llm.reply_formats import ReplyFormat
from jaxkv.llm.tokenizer_files import read_tokenizer
from jaxkv.models.checkpoint import hub
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.library import import_transformers

MAX_CHARACTERS = 2**24  # Tokenizing takes some hundred bytes of memory for each.

_SLICE = 2**16  # The characters that are counted at a time, in a text that may be far too long.
_CONTEXT = 8  # The tokens before a continuation that may have a say in how it is tokenized.
_MAX_TRANSIENT = 16

# Byte-level BPE spells a printable byte as its Latin-1 letter, and the others from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_BYTE_OF_LETTER = {256 + n: byte for n, byte in enumerate(_UNPRINTABLE)}


class Tokenizer:
    """Wraps a fast tokenizer of transformers, or a `tokenizers.Tokenizer`.

    Attributes:
      pretrained: transformers' tokenizer.
      backend: The `tokenizers.Tokenizer` inside it.
      special: The text of each special token, by id.
      word: The ids of a short word, which stands in for the text that an output goes on from.
      raw_bytes: Gives a token's bytes if they may be part of a character, and otherwise None.
    """

    def __init__(self, pretrained: Any) -> None:
        if isinstance(pretrained, tokenizers.Tokenizer):
            pretrained = import_transformers().PreTrainedTokenizerFast(tokenizer_object=pretrained)
        if not hasattr(pretrained, "backend_tokenizer"):
            raise TypeError(
                "tokenizer must be a hub name, a folder, a fast tokenizer of transformers or a "
                f"tokenizers.Tokenizer, got {type(pretrained).__name__}"
            )
        self.pretrained, self.backend = pretrained, pretrained.backend_tokenizer
        added = pretrained.added_tokens_decoder.items()
        self.special = {id: token.content for id, token in added if token.special}
        self.word = self._ids("a")
        self.raw_bytes = functools.cache(functools.partial(_read_raw_bytes, self.backend))
        framed, size = pretrained.encode("a"), len(self.word)
        place = next((i for i in range(len(framed)) if framed[i : i + size] == self.word), 0)
        self._bos: list[int] = framed[:place]  # What it puts before every text. It may be empty.
        self._templates: dict[str, ChatTemplate] = {}  # By source.
        self._formats: dict[str, ReplyFormat] = {}
        if pretrained.chat_template is not None:
            SANDBOX.start()  # So that it is ready when the weights are.

    @classmethod
    def load(cls, name_or_folder: hub.Source, revision: str | None = None) -> Self:
        return cls(read_tokenizer(name_or_folder, revision))

    @classmethod
    def of(cls, source: Any) -> Self:
        return cls.load(source) if hub.is_source(source) else cls(source)

    @property
    def stop_tokens(self) -> set[int]:
        return {self.pretrained.eos_token_id} - {None}

    def encode(
        self,
        prompt: str | Messages,
        template_args: Mapping[str, Any] | None = None,
        max_seq_len: int | None = None,
    ) -> list[int]:
        """A prompt's ids. One that is far longer than `max_seq_len` is refused at little cost.

        A text starts with exactly one BOS if the tokenizer adds one, and gets no EOS. A
        conversation gets only the special tokens that its template writes.
        """
        if not isinstance(prompt, str):
            text = self.render(prompt, template_args)
            return self.encode_rendered(text, template_args, max_seq_len)
        self._check_text(prompt, max_seq_len)
        ids, bos = self._ids(prompt), self._bos
        skipped = 0
        while bos and ids[skipped : skipped + len(bos)] == bos:
            skipped += len(bos)
        return bos + ids[skipped:]

    def render(self, messages: Messages, template_args: Mapping[str, Any] | None = None) -> str:
        """A conversation's text, for `encode_rendered`.

        Where the conversation spells a control token, an invisible character breaks it up.
        """
        checked = checked_messages(messages)
        return self._template(template_args).render(checked, template_args or {})

    def encode_rendered(
        self,
        text: str,
        template_args: Mapping[str, Any] | None = None,
        max_seq_len: int | None = None,
    ) -> list[int]:
        """The ids of a text that `render` gave with these arguments. More may have been added."""
        template = self._template(template_args)
        first, *rest = pieces = split_at_breaks(text, template.control_tokens)
        self._check_text("".join(pieces), max_seq_len)
        ids, ids_of = self._ids(first), functools.cache(self._ids_after)
        for piece in rest:
            ids += ids_of(piece)
        # A tokenizer that normalizes text can make a control token of what did not spell it.
        unknown = self.pretrained.unk_token, getattr(self.backend.model, "unk_token", None)
        for id, count in collections.Counter(ids).items():
            token = template.control_ids.get(id)
            if token and token not in unknown and count > count_unbroken(text, token):
                raise ValueError(f"the tokenizer would read some of its text as the token {token}")
        return ids

    def encode_after(
        self, context: Sequence[int], text: str, max_seq_len: int | None = None
    ) -> list[int]:
        """The ids of a text that follows these, which stay as they are.

        Tokenized alone, the text would get the space that SentencePiece starts a text with.
        """
        self._check_text(text, max_seq_len)
        return self._ids_after(text, self.decode(context[-_CONTEXT:], skip_special_tokens=False))

    def transient_tokens(self, template_args: Mapping[str, Any] | None) -> int:
        """How many of a rendered conversation's last tokens are gone from its next turn.

        Qwen3.5's template, for one, opens a reply with `<think>` and writes past ones without it.
        """
        roles = "user", "assistant", "user"
        messages: list[Any] = [{"role": role, "content": "a"} for role in roles]
        try:
            first, second = (self.encode(messages[:n], template_args) for n in (1, 3))
        except ValueError:
            return 0
        lasting = next((n for n, id in enumerate(first) if second[n : n + 1] != [id]), len(first))
        # A template that rewrites earlier messages too leaves no such point near the end.
        return 0 if (transient := len(first) - lasting) > _MAX_TRANSIENT else transient

    def reply_format(self, template_args: Mapping[str, Any]) -> ReplyFormat:
        own, tools = map(template_args.get, ("chat_template", "tools"))
        has_template = own is not None or self.pretrained.chat_template is not None
        source = self.pretrained.get_chat_template(own, tools) if has_template else ""
        stated = getattr(self.pretrained, "response_template", None)
        if source not in self._formats or self._formats[source].own is not stated:
            added = set(self.pretrained.get_added_vocab())
            self._formats[source] = ReplyFormat.of(source, added, stated)
        return self._formats[source]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def require_template(self) -> None:
        if self.pretrained.chat_template is None:
            raise CheckpointError(
                f"{self.pretrained.name_or_path or 'the tokenizer'} has no chat template in "
                "chat_template.jinja or tokenizer_config.json: give it plain prompts, or use an "
                "instruct model"
            )

    def _template(self, template_args: Mapping[str, Any] | None) -> ChatTemplate:
        if not isinstance(template_args, Mapping | None):
            raise TypeError(f"template_args must be a mapping, got {reprlib.repr(template_args)}")
        own, tools = map((template_args or {}).get, ("chat_template", "tools"))
        if own is None:
            self.require_template()
        source = self.pretrained.get_chat_template(own, tools)
        return self._templates.setdefault(source, ChatTemplate(self.pretrained, source))

    def _check_text(self, text: str, max_seq_len: int | None) -> None:
        """Refuses what is not Unicode or is far too long, before all of it is tokenized."""
        if len(text) > MAX_CHARACTERS:
            fitting = f", and fit in max_seq_len={max_seq_len}" if max_seq_len else ""
            raise ValueError(
                f"it must have at most {MAX_CHARACTERS:,} characters{fitting}, got {len(text):,}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"character {error.start + 1} is not valid Unicode") from None
        if max_seq_len is None or len(text) <= max(_SLICE, 8 * max_seq_len):
            return
        count = 0
        for start in range(0, len(text), _SLICE):
            # A cut between two slices adds a few tokens, so only twice the limit is proof.
            if (count := count + len(self._ids(text[start : start + _SLICE]))) > 2 * max_seq_len:
                raise ValueError(
                    f"it must fit in max_seq_len={max_seq_len}, got {len(text):,} characters, "
                    f"whose start alone makes {count:,} tokens"
                )

    def _ids(self, text: str) -> list[int]:
        return self.pretrained.encode(text, add_special_tokens=False, verbose=False)

    def _ids_after(self, text: str, *contexts: str) -> list[int]:
        for before in *contexts, "\n":
            head, whole = self._ids(before), self._ids(before + text)
            if head and whole[: len(head)] == head:
                return whole[len(head) :]
        return self._ids(text)


def _read_raw_bytes(backend: tokenizers.Tokenizer, id: int) -> bytes | None:
    if (token := backend.id_to_token(id)) is None:  # A model's vocabulary may be padded.
        return b""
    if "\ufffd" in token or "\ufffd" not in backend.decode([id], skip_special_tokens=False):
        return None
    if re.fullmatch("<0x..>", token):  # This is SentencePiece's spelling.
        return bytes.fromhex(token[3:5])
    return token.translate(_BYTE_OF_LETTER).encode("latin-1", "replace")
