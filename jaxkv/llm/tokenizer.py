"""From text and conversations to token ids, through a tokenizer of transformers."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jinja2
import tokenizers

from jaxkv.llm.messages import Message, Messages, checked_messages
from jaxkv.llm.template_forms import Forms, source_for
from jaxkv.llm.tokenizer_files import read_tokenizer
from jaxkv.models import hub
from jaxkv.models.hub import CheckpointError
from jaxkv.models.library import import_transformers

MAX_CHARACTERS = 2**24  # Tokenizing takes some hundred bytes of memory for each.

_SLICE = 2**16  # The characters that are counted at a time, in a text that may be far too long.
_CONTEXT = 8  # The tokens before a continuation that may have a say in how it is tokenized.
_MAX_TRANSIENT = 16
# A caller's template arguments must not change the form of the result.
_ONE_LIST = {"return_dict": False, "return_tensors": None, "padding": False, "truncation": False}


class Tokenizer:
    """Wraps a fast tokenizer of transformers, or a `tokenizers.Tokenizer`.

    Attributes:
      pretrained: transformers' tokenizer.
      backend: The `tokenizers.Tokenizer` inside it.
      special: The text of each special token, by id.
      word: The ids of a short word, which stands in for the text that an output goes on from.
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
        framed, size = pretrained.encode("a"), len(self.word)
        place = next((i for i in range(len(framed)) if framed[i : i + size] == self.word), 0)
        self._bos: list[int] = framed[:place]  # What it puts before every text. It may be empty.
        self._known_forms: dict[str, dict[Any, bool]] = {}  # By template.

    @classmethod
    def load(cls, name_or_folder: hub.Source, revision: str | None = None) -> Self:
        return cls(read_tokenizer(name_or_folder, revision))

    @classmethod
    def of(cls, source: Any, revision: str | None = None) -> Self:
        return cls.load(source, revision) if hub.is_source(source) else cls(source)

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
            return self._encode_chat(checked_messages(prompt), template_args, max_seq_len)
        self._check_text(prompt, max_seq_len)
        ids, bos = self._ids(prompt), self._bos
        skipped = 0
        while bos and ids[skipped : skipped + len(bos)] == bos:
            skipped += len(bos)
        return bos + ids[skipped:]

    def encode_after(
        self, context: Sequence[int], text: str, max_seq_len: int | None = None
    ) -> list[int]:
        """The ids of a text that follows these, which stay as they are.

        Tokenized alone, the text would get the space that SentencePiece starts a text with.
        """
        self._check_text(text, max_seq_len)
        for before in self.decode(context[-_CONTEXT:], skip_special_tokens=False), "\n":
            head, whole = self._ids(before), self._ids(before + text)
            if head and whole[: len(head)] == head:
                return whole[len(head) :]
        return self._ids(text)

    def transient_tokens(self, template_args: Mapping[str, Any] | None) -> int:
        """How many of a rendered conversation's last tokens are gone from its next turn.

        Qwen3.5's template, for one, opens a reply with `<think>` and writes past ones without it.
        """
        roles = "user", "assistant", "user"
        messages: list[Any] = [{"role": role, "content": "a"} for role in roles]
        arguments = _with_defaults(template_args) | {"tokenize": True}
        try:
            first, second = (self._apply_template(messages[:n], arguments) for n in (1, 3))
        except ValueError:
            return 0
        lasting = next((n for n, id in enumerate(first) if second[n : n + 1] != [id]), len(first))
        # A template that rewrites earlier messages too leaves no such point near the end.
        return 0 if (transient := len(first) - lasting) > _MAX_TRANSIENT else transient

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def require_template(self) -> None:
        if self.pretrained.chat_template is None:
            raise CheckpointError(
                f"{self.pretrained.name_or_path or 'the tokenizer'} has no chat template in "
                "chat_template.jinja or tokenizer_config.json: give it plain prompts, or use an "
                "instruct model"
            )

    def _encode_chat(
        self,
        messages: list[Message],
        template_args: Mapping[str, Any] | None,
        max_seq_len: int | None,
    ) -> list[int]:
        if not isinstance(template_args, Mapping | None):
            raise TypeError(f"template_args must be a mapping, got {template_args!r:.60}")
        arguments = _with_defaults(template_args)
        if arguments.get("chat_template") is None:
            self.require_template()
        source = self.pretrained.get_chat_template(*map(arguments.get, ("chat_template", "tools")))
        given = arguments | {"tool_calls": any("tool_calls" in message for message in messages)}
        for name in "tools", "documents", "tool_calls":
            if given.get(name) and name not in source:
                warnings.warn(f"the chat template has no place for {name}", stacklevel=2)

        def apply(messages: list[Message], **changes: Any) -> Any:
            template = {"chat_template": source_for(messages, source)}
            return self._apply_template(messages, arguments | template | changes)

        render = functools.partial(apply, tokenize=False, sanitize_control_tokens=False)
        closed = functools.partial(render, continue_final_message=False)
        messages = Forms(source, closed, self._known_forms.setdefault(source, {})).fitted(messages)
        self._check_text(render(messages), max_seq_len)
        # The text is not tokenized as it is, because transformers can tell which of its special
        # tokens the template wrote, and some tokenizers ask it to keep those alone.
        return apply(messages, tokenize=True, tokenizer_kwargs={"verbose": False})

    def _apply_template(self, messages: list[Message], arguments: dict[str, Any]) -> Any:
        try:
            return self.pretrained.apply_chat_template(messages, **arguments | _ONE_LIST)
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(
                f"line {error.lineno} of the chat template is not valid Jinja: {error.message}"
            ) from None
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(f"the chat template refused the conversation: {error}") from error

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


def _with_defaults(template_args: Mapping[str, Any] | None) -> dict[str, Any]:
    arguments = dict(template_args or {})
    return {"add_generation_prompt": not arguments.get("continue_final_message")} | arguments
