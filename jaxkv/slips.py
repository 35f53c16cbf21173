"""Errors that say what to write, for the keywords that people bring from other libraries."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, ParamSpec, TypeVar, get_args

P = ParamSpec("P")
T = TypeVar("T")

_SAMPLING = "temperature top_k top_p min_p min_tokens logit_bias"
_PENALTIES = "repetition_penalty presence_penalty frequency_penalty"
_TEMPLATE = "tools documents enable_thinking add_generation_prompt continue_final_message"

# Other libraries' keywords, our parameter for them, and what to give it. {0} is the keyword, and
# {1} its value.
_HINTS = (
    (f"{_SAMPLING} {_PENALTIES}", "sampling", "jaxkv.Sampling({0}={1})"),
    ("min_new_tokens", "sampling", "jaxkv.Sampling(min_tokens={1})"),
    ("do_sample sampling_params generation_config", "sampling", "jaxkv.Sampling(...)"),
    ("max_tokens max_length max_completion_tokens", "max_new_tokens", "{1}"),
    ("num_return_sequences", "n", "{1}"),
    ("stop_strings stop_sequences until", "stop", "{1}"),
    ("stop_token_ids eos_token_id", "stop_tokens", "{1}"),
    ("ignore_eos", "stop_tokens", "()"),
    ("seed", "key", "jax.random.key({1})"),
    ("key", "seed", "an_integer"),
    ("add_special_tokens", "after", "the_ids_so_far"),
    ("response_format json_schema guided_json structured_outputs", "schema", "a_json_schema"),
    ("guided_regex", "regex", "{1}"),
    ("guided_choice", "choices", "{1}"),
    ("inputs_embeds prompt_embeds", "embeddings", "jaxkv.Embeddings(vectors, positions)"),
    ("cache_salt", "salt", "{1}"),
    (_TEMPLATE, "template_args", '{{"{0}": {1}}}'),
    ("chat_template_kwargs", "template_args", "{1}"),
    ("model model_name pretrained", "name_or_folder", "{1}"),
    ("max_model_len", "max_seq_len", "{1}"),
    ("max_num_seqs", "max_seqs", "{1}"),
    ("kv_cache_dtype", "kv_dtype", "{1}"),
    ("torch_dtype", "dtype", "..."),
    ("gpu_memory_utilization", "memory", '"8GiB"'),
    ("tensor_parallel_size", "mesh", 'jax.make_mesh(({1},), ("model",))'),
)


def explains_slips(function: Callable[P, T]) -> Callable[P, T]:
    """Makes the error for an unknown keyword name the one that was meant.

    If the function takes `**options: Unpack[Options]`, the keys of `Options` are its keywords.
    """
    parameters: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        is_rest = parameter.kind is parameter.VAR_KEYWORD
        parameters |= get_args(parameter.annotation)[0].__annotations__ if is_rest else {name: None}

    @functools.wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        for keyword in keywords.keys() - parameters.keys():
            name = function.__qualname__.removesuffix(".__init__")
            hint = _hint(keyword, keywords[keyword], parameters)
            raise TypeError(f"{name}() got an unexpected keyword argument {keyword!r}{hint}")
        return function(*arguments, **keywords)

    return checked


def _hint(keyword: str, value: Any, parameters: Collection[str]) -> str:
    shown = repr(value) if len(repr(value)) <= 40 else "..."
    for keywords, parameter, form in _HINTS:
        if keyword in keywords.split() and parameter in parameters:
            return f". Write {parameter}={form.format(keyword, shown)}"
    similar = difflib.get_close_matches(keyword, list(parameters), n=1)
    return f". Did you mean {similar[0]}?" if similar else ""
