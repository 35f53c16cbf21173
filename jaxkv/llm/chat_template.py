"""From a conversation to the text of a prompt: all of it, and with no turn that it did not have."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from jaxkv import Finish
from jaxkv.llm.control_tokens import escape
from jaxkv.llm.messages import Message, checked_data
from jaxkv.llm.reply_formats import THOUGHT_FIELDS
from jaxkv.llm.results import Completion
from jaxkv.llm.sandbox import Sandbox, TemplateRefusal
from jaxkv.llm.template_forms import Forms, example_call, simplify
from jaxkv.llm.template_losses import find_lost
from jaxkv.models.checkpoint.hub import CheckpointError
from jaxkv.models.checkpoint.library import import_transformers

SANDBOX = Sandbox()

# These are `apply_chat_template`'s, and say what form its result takes. Here it has only one.
_FORM_OF_RESULT = {
    *("tokenize", "padding", "truncation", "max_length", "return_tensors", "return_dict"),
    *("return_assistant_tokens_mask", "tokenizer_kwargs", "sanitize_control_tokens"),
}
_REPLY_FIELDS = ("content", *THOUGHT_FIELDS)


class ChatTemplate:
    """One template of a tokenizer of transformers, and what has been learned about it."""

    def __init__(self, pretrained: Any, source: str) -> None:
        self._pretrained, self._source = pretrained, source
        self._known_forms: dict[Any, str] = {}

    def render(self, messages: list[Message], template_args: Mapping[str, Any]) -> str:
        """The prompt for `checked_messages`, with breaks where their text spells a control token.

        Raises:
          ValueError: The template refuses the conversation, or leaves out some of it.
        """
        # A variable such as `bos_token` is given in order to be a token.
        named = {*self._pretrained.SPECIAL_TOKENS_ATTRIBUTES, *self._pretrained.special_tokens_map}
        arguments = {
            name: value if name in named else escape(value, self.control_tokens, self._markers)
            for name, value in _checked_arguments(template_args).items()
        }
        closed = arguments | {"continue_final_message": False}
        try:
            fitted = self._fit_whole(messages, closed)
        except TemplateRefusal:
            if (plainer := simplify(messages)) == messages:
                raise
            fitted = self._fit_whole(plainer, closed)
        return self._run(list(map(self._escape_reply, fitted)), arguments)

    @functools.cached_property
    def control_ids(self) -> dict[int, str]:
        """The special tokens, and the other added tokens that the template uses as markers."""
        listed = getattr(self._pretrained, "chat_control_tokens", None) or ()
        # A template may build a marker from pieces, as in '<|' + role + '|>'.
        written = self._source + self._opening + self._exchange

        def is_marker(text: str) -> bool:
            return len(text.strip()) > 1 and not text.strip().isalnum() and text in written

        return {
            id: token.content
            for id, token in self._pretrained.added_tokens_decoder.items()
            if token.special or token.content in listed or is_marker(token.content)
        }

    @functools.cached_property
    def control_tokens(self) -> frozenset[str]:
        return frozenset(self.control_ids.values())

    @functools.cached_property
    def _markers(self) -> frozenset[str]:
        """The control tokens, and the tags that the template spells, such as </think>."""
        return self.control_tokens.union(re.findall(r"</?\w+>|\[/?\w+\]", self._source))

    @functools.cached_property
    def _turn_tokens(self) -> frozenset[str]:
        """The control tokens that end a reply, or that frame a message of another role."""
        if not self._opening:
            return self.control_tokens
        asked = [_example("user"), example_call({"key": "value"})]
        result = _example("tool") | {"name": "f", "tool_call_id": asked[1]["tool_calls"][0]["id"]}
        before, after = self._probe(*asked), self._probe(*asked, result)
        frames = self._opening + self._exchange.partition(_example("assistant")["content"])[2]
        ends = self._pretrained.bos_token, self._pretrained.eos_token
        return frozenset(
            token
            for token in self.control_tokens
            if token in ends or token in frames or (token in after and token not in before)
        )

    @functools.cached_property
    def _opening(self) -> str:
        question = _example("user")
        return self._probe(_example("system"), question) or self._probe(question)

    @functools.cached_property
    def _exchange(self) -> str:
        return self._probe(*map(_example, ["user", "assistant", "user"]))

    def _fit_whole(self, messages: list[Message], arguments: Mapping[str, Any]) -> list[Message]:
        """Replies are not escaped yet, so a template can still say that one is malformed."""
        fitted = list(map(self._escape_all_but_reply, self._fit(messages, arguments)))
        try:
            lost = find_lost(fitted, arguments, self._run)
        except TemplateRefusal as error:
            if len(fitted) <= len(messages):
                raise
            raise TemplateRefusal(
                f"{error} (It has no place for text beside a tool call, which so became a message "
                "of its own.)"
            ) from None
        if lost:
            raise TemplateRefusal(f"the chat template has no place for {lost}")
        return fitted

    def _fit(self, messages: list[Message], arguments: Mapping[str, Any]) -> list[Message]:
        render = functools.partial(self._run, arguments=arguments)
        return Forms(self._source, render, self._known_forms).fitted(messages)

    def _escape_all_but_reply(self, message: Message) -> Message:
        return escape(message, self.control_tokens, self._markers) | _reply_in(message)

    def _escape_reply(self, message: Message) -> Message:
        """A reply keeps the tokens that a model writes, such as </think>, so that it hits."""
        reply = _reply_in(message).items()
        return message | {
            name: escape(text, self._spelled_tokens(text), self._markers) for name, text in reply
        }

    def _spelled_tokens(self, reply: Any) -> frozenset[str]:
        """The control tokens that are mere text in a reply. A model can be led to spell any."""
        decode: Callable[..., str] = self._pretrained.backend_tokenizer.decode
        if not isinstance(reply, Completion) or reply.strip() not in decode(reply.tokens, False):
            return self._turn_tokens
        generated = reply.tokens[:-1] if reply.finish == Finish.STOP else reply.tokens
        return self.control_tokens - set(map(self.control_ids.get, generated))

    def _probe(self, *messages: Message) -> str:
        try:
            return self._run(self._fit(list(messages), {}), {})
        except TemplateRefusal:
            return ""

    def _run(self, messages: list[Message], arguments: Mapping[str, Any]) -> str:
        variables = {**self._pretrained.special_tokens_map, **arguments}
        try:
            return SANDBOX.render(self._source, messages, variables)
        except SyntaxError as error:
            raise CheckpointError(str(error)) from None


def _reply_in(message: Message) -> Message:
    """The fields that a model wrote as they are. Its calls have been through a parser."""
    names = _REPLY_FIELDS if message["role"] == "assistant" else ()
    return {name: message[name] for name in names if name in message}


def _example(role: str) -> Message:
    return {"role": role, "content": f"what the {role} says"}


def _checked_arguments(template_args: Mapping[str, Any]) -> dict[str, Any]:
    ignored = {"chat_template", *_FORM_OF_RESULT}
    arguments = {name: value for name, value in template_args.items() if name not in ignored}
    continues = arguments.get("continue_final_message")
    if arguments.setdefault("add_generation_prompt", not continues) and continues:
        raise ValueError("continue_final_message and add_generation_prompt rule each other out")
    if isinstance(tools := arguments.get("tools"), list | tuple):
        arguments["tools"] = list(map(describe_tool, tools))
    return checked_data(arguments, "template_args")


def describe_tool(tool: Any) -> Any:
    """The schema of a Python function. Any other tool is its own description."""
    if not inspect.isroutine(tool):
        return tool
    try:
        return import_transformers().utils.get_json_schema(tool)
    except Exception as error:  # Its errors have no narrower class in common.
        raise ValueError(f"a function cannot be described as a tool: {error}") from error
