"""The lines of OpenAI's batch files: an envelope, and in its `body` a request to an API."""

import reprlib

from jaxkv.request_files import conversations
from jaxkv.request_files.request import Fields
from jaxkv.sampling.parameters import NUMBERS

# Each field that says how to sample, and the name that it has in `LLM`. Of two, the later wins.
SETTINGS = {
    **dict.fromkeys(
        ["max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens"],
        "max_new_tokens",
    ),
    **{name: name for name in [*NUMBERS, "n", "seed", "stop"]},
}
# These change neither the prompt nor the output. Logprobs are always given.
BOOKKEEPING = {
    *("custom_id", "model", "user", "metadata", "store", "stream", "stream_options", "logprobs"),
    *("service_tier", "priority", "request_id", "prompt_cache_key", "safety_identifier"),
    *("prompt_cache_retention", "prediction", "background"),
}

_ENDPOINTS = ("/completions", "/responses")


def body_of(line: Fields) -> Fields:
    """The fields of the request, in the words of the Chat Completions or Completions API."""
    url = str(line.get("url", _ENDPOINTS[0])).partition("?")[0].rstrip("/")
    if not url.endswith(_ENDPOINTS):
        raise ValueError(
            '"url" must be /v1/chat/completions, /v1/completions or /v1/responses, '
            f"got {reprlib.repr(line['url'])}"
        )
    outside = {name: value for name, value in line.items() if name not in ("method", "url", "body")}
    body = outside | present(line["body"])
    is_responses = url.endswith("/responses") or ("url" not in line and "input" in body)
    return _from_responses(body) if is_responses else body


def present(fields: Fields) -> Fields:
    """The fields that are not null. As in OpenAI's client, those in `extra_body` join the rest."""
    if isinstance(extra := fields.get("extra_body"), dict):
        fields = fields | {"extra_body": None} | extra
    return {name: value for name, value in fields.items() if value is not None}


def _from_responses(body: Fields) -> Fields:
    for name in ("conversation", "prompt", "previous_response_id"):
        if body.get(name):
            raise ValueError(f'"{name}" names text that a server keeps. Give all of it in "input"')
    if "input" not in body:
        raise ValueError('expected a field "input" in a request to /v1/responses, got none')
    messages = conversations.from_responses(body.pop("input"))
    if instructions := body.pop("instructions", None):
        messages.insert(0, {"role": "system", "content": instructions})
    if "tools" in body:
        body["tools"] = [
            *map(conversations.as_tool, conversations.objects(body["tools"], '"tools"'))
        ]
    if isinstance(body.get("reasoning"), dict):
        body |= {f"reasoning_{name}": value for name, value in body.pop("reasoning").items()}
    if "text" in body:  # Here it is the format of the output, and no prompt.
        body["text.format"] = body.pop("text")
    return body | {"messages": messages}
