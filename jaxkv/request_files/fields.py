"""A JSON object as a request. Every field known to change the prompt is used or refused."""

import reprlib
from typing import Any

from jaxkv.request_files import batches, constraints, conversations, prompts
from jaxkv.request_files.request import Fields, FinalTurn, RequestLine, has_system

_SYSTEM_FIELDS = ("system", "system_prompt")
_SWITCHES = ("continue_final_message", "add_generation_prompt", "enable_thinking")
_USED = {
    *prompts.FIELDS,
    *_SYSTEM_FIELDS,
    *_SWITCHES,
    *("tools", "functions", "documents", "reasoning_effort", "chat_template_kwargs"),
    *("add_special_tokens", "attention_mask", "cache_salt"),
}
_MEDIA = "only text can be read"
# The fields that are refused, each with its reason. Those of the first table are harmless beside a
# prompt that a server has already rendered or tokenized.
_REFUSED_UNLESS_RENDERED = {
    **dict.fromkeys(["image", "images", "image_data", "video", "videos"], _MEDIA),
    **dict.fromkeys(["audio", "audios", "multi_modal_data", "prompt_embeds"], _MEDIA),
    "chat_template": "the model's own template is applied",
    "history": 'give the earlier turns in "messages"',
    "web_search_options": "nothing is searched",
}
_ALWAYS_REFUSED = {
    **dict.fromkeys(
        ["message_mode", "assistant_responses", "previous_response_id"],
        "each line must hold its whole conversation",
    ),
    "suffix": "write the model's fill-in-the-middle tokens into the prompt",
    "truncate_prompt_tokens": "prompts are never cut",
}
# A field changes nothing if it is empty, or has its value here.
_NEUTRAL = {
    "message_mode": "history",
    "assistant_responses": "recorded",
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "skip_special_tokens": True,
    "response_format": {"type": "text"},
    "text.format": {"format": {"type": "text"}},
    "function_call": "auto",
    "reasoning_summary": "auto",
    "truncation": "disabled",
    "best_of": 1,
    "length_penalty": 1,
}
# Outside a batch's body, a field that is not known here is a data set's own column.
_UNSUPPORTED = {
    *("parallel_tool_calls", "best_of", "guided_grammar"),
    *("stop_token_ids", "ignore_eos", "bad_words", "allowed_token_ids", "skip_special_tokens"),
    *("sampling_params", "use_beam_search", "typical_p", "no_repeat_ngram_size"),
}
# transformers takes these for itself, or sets them. Tokens such as `bos_token` are among them too.
_NO_VARIABLES = {
    *("chat_template", "conversation", "conversations", "messages", "tokenize", "tokenizer_kwargs"),
    *("padding", "truncation", "max_length", "sanitize_control_tokens"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
}


def from_object(line: Fields, where: str, is_trace: bool) -> RequestLine:
    """The request on a line of a batch file, a data set or a server's log."""
    fields = batches.present(line)
    is_batch = isinstance(line.get("body"), dict) and fields.keys().isdisjoint(prompts.FIELDS)
    if is_batch:
        fields = batches.present(batches.body_of(fields))
    elif fields.keys().isdisjoint([*prompts.FIELDS, "chosen"]):
        if null := next((name for name in prompts.FIELDS if name in line), None):
            raise ValueError(f'"{null}" is null')
    elif {"finish", "prompt_tokens"} <= fields.keys():  # As `generate --json` prints a reply.
        fields = {name: value for name, value in fields.items() if name not in ("text", "tokens")}

    _refuse(fields, _ALWAYS_REFUSED)
    source, prompt = prompts.prompt_of(fields, is_trace)
    args: Fields = {}
    if not _is_rendered(fields, source):
        _refuse(fields, _REFUSED_UNLESS_RENDERED)
        prompt, args = _with_system(prompt, fields), _template_args(fields, source)
        _check_special_tokens(fields, prompt)
        if args and not isinstance(prompt, str | list):
            raise ValueError(f'"{next(iter(args))}" cannot be added to token ids')
    if not isinstance(salt := fields.get("cache_salt"), str | None):
        raise ValueError(f'"cache_salt" must be a string, got {reprlib.repr(salt)}')

    settings, shaping, unsupported = _settings(fields, line if is_batch else fields)
    final_turn = FinalTurn.HISTORY if is_batch else _final_turn(fields, source)
    asked = line.get("custom_id"), settings, unsupported, shaping
    return RequestLine(prompt, where, args, final_turn, salt, *asked)


def _final_turn(fields: Fields, source: str) -> FinalTurn:
    if source == "prompt":
        return FinalTurn.PREFILL
    # Where a line names its prompt, what its messages have beyond that is the answer.
    return FinalTurn.UNKNOWN if source == "messages" and "prompt" not in fields else FinalTurn.REPLY


def _is_rendered(fields: Fields, source: str) -> bool:
    """Whether the prompt was made from the line's other fields, and so has them in it."""
    if source in prompts.TURN_FIELDS:
        return False
    has_turns = any(fields.get(name) for name in prompts.TURN_FIELDS)
    has_text = any(name in fields for name in prompts.TEXT_FIELDS)
    return source == "hash_ids" or has_turns or (source in prompts.ID_FIELDS and has_text)


def _is_set(fields: Fields, name: str) -> bool:
    value, neutral = fields[name], _NEUTRAL.get(name)
    return value != neutral and (bool(value) or neutral is True)


def _refuse(fields: Fields, reasons: dict[str, str]) -> None:
    for name in fields:
        if name in reasons and _is_set(fields, name):
            raise ValueError(f'"{name}" changes the prompt, and cannot be used: {reasons[name]}')


def _with_system(prompt: Any, fields: Fields) -> Any:
    for name in _SYSTEM_FIELDS:
        if not (system := fields.get(name)):
            continue
        if not isinstance(system, str | list):
            raise ValueError(f'"{name}" must be a string, got {reprlib.repr(system)}')
        if isinstance(prompt, str):
            if isinstance(system, str) and system in prompt:  # The text was rendered with it.
                continue
            prompt = [{"role": "user", "content": prompt}]
        if not isinstance(prompt, list):
            raise ValueError(f'"{name}" cannot be added to token ids')
        if not has_system(prompt):
            prompt = [{"role": "system", "content": system}, *prompt]
        elif prompt[0].get("content") != system:
            raise ValueError(f'expected either "{name}" or a system message, got two that differ')
    return prompt


def _template_args(fields: Fields, source: str) -> Fields:
    def listed(name: str) -> list[dict[str, Any]]:
        value = conversations.decoded(fields.get(name) or [], name)
        return conversations.objects(value or [], f'"{name}"')

    tools = listed("tools")
    if source == "conversations":  # ShareGPT lists the bare functions.
        tools = [*map(conversations.as_tool, tools)]
    tools = [*tools, *map(conversations.as_tool, listed("functions"))]
    own = {"tools": tools or None, "documents": listed("documents") or None}
    own |= {name: fields.get(name) for name in (*_SWITCHES, "reasoning_effort")}

    args = conversations.decoded(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
    if not isinstance(args, dict):
        raise ValueError(f'"chat_template_kwargs" must be an object, got {reprlib.repr(args)}')
    args = batches.present(args)
    if name := next((n for n in args if n in _NO_VARIABLES or n.endswith("_token")), None):
        raise ValueError(
            f'"chat_template_kwargs" must hold only variables for the template, got "{name}"'
        )
    for name, value in batches.present(own).items():
        if args.setdefault(name, value) != value:
            raise ValueError(f'"{name}" is also in "chat_template_kwargs", with another value')
    for name in _SWITCHES:
        if args.get(name, False) not in (True, False):
            raise ValueError(f'"{name}" must be true or false, got {reprlib.repr(args[name])}')
    return args


def _check_special_tokens(fields: Fields, prompt: Any) -> None:
    default = isinstance(prompt, str)
    if isinstance(prompt, str | list) and fields.get("add_special_tokens", default) != default:
        raise ValueError(
            '"add_special_tokens" changes the prompt, and cannot be used: a text gets the '
            "tokenizer's special tokens, and a conversation those of its template"
        )


def _settings(fields: Fields, outside: Fields) -> tuple[Fields, Fields, tuple[str, ...]]:
    """The sampling settings, the fields that shape the reply, and the names of any others.

    Args:
      outside: The fields that are not in the body of a request to an API.
    """
    params = {}
    if isinstance(fields.get("sampling_params"), dict):  # As SGLang takes them.
        params = batches.present(fields.pop("sampling_params"))
    columns, fields = outside.keys() - params.keys() - _UNSUPPORTED, fields | params
    settings = {
        ours: fields[name]
        for name, ours in batches.SETTINGS.items()
        if fields.get(name) not in (None, "", [])
    }
    # A data set's own "function_call" is an answer, and asks for nothing.
    asked = fields.keys() - (columns & {"function_call"})
    shaping = {
        name: fields[name]
        for name in constraints.FIELDS
        if name in asked and (_is_set(fields, name) or constraints.is_empty_one(name, fields[name]))
    }
    known = _USED | batches.SETTINGS.keys() | batches.BOOKKEEPING | columns | shaping.keys()
    return (
        settings,
        shaping,
        tuple(name for name in fields if name not in known and _is_set(fields, name)),
    )
