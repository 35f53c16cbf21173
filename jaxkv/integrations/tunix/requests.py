"""What a call of `Rollout.generate` asks for, read as Tunix's own sampler reads it."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxkv import Finish, Sampling
from jaxkv.cache.arguments import is_key
from jaxkv.checks import whole_number
from jaxkv.engine.handle import Handle, HostSample
from jaxkv.sampling.draws import Keys
from jaxkv.scheduler.requests import checked_requests

# The fields that must keep these values.
_UNSUPPORTED = {
    "beam_size": None,
    "return_logits": False,
    "num_logprobs": 1,
    "expert_parallel_size": 1,
    "partial_rollout": False,
}


def check_config(config: RolloutConfig) -> None:
    for name, default in _UNSUPPORTED.items():
        if (value := getattr(config, name)) != default:
            raise ValueError(f"{name}={value} is not supported: leave it at {default}")
    whole_number("max_tokens_to_generate", config.max_tokens_to_generate, least=0)
    whole_number("kv_cache_size", config.kv_cache_size)


def check_prompts(prompts: Sequence[np.ndarray], config: RolloutConfig, vocab_size: int) -> None:
    for index, prompt in enumerate(prompts):
        if not len(prompt):
            raise ValueError(f"prompt {index} has no tokens")
        if len(prompt) + config.max_tokens_to_generate > config.kv_cache_size:
            raise ValueError(
                f"the {len(prompt)} tokens of prompt {index} and max_tokens_to_generate="
                f"{config.max_tokens_to_generate} exceed kv_cache_size={config.kv_cache_size}"
            )
        if len(outside := prompt[(prompt < 0) | (prompt >= vocab_size)]):
            raise ValueError(
                f"prompt {index} has the token {outside[0]}, outside the actor's vocabulary of "
                f"{vocab_size}"
            )


def make_handle(
    prompts: Sequence[np.ndarray], config: RolloutConfig, eos_id: int, call: int
) -> tuple[Handle, list[HostSample]]:
    """A request for each distinct prompt, and the sample that each of the `prompts` gets.

    The random numbers follow from the seed and the number of the `call`.
    """
    groups: dict[tuple[int, ...], list[int]] = {}
    for place, prompt in enumerate(prompts):
        groups.setdefault(tuple(prompt.tolist()), []).append(place)
    random, count = np.random.default_rng([call, *_seed_words(config.seed)]), len(groups)
    temperature = 0 if config.top_p is None else max(config.temperature, 0)
    requests = checked_requests(
        np.array(list(map(len, groups)), np.int32),
        np.full(count, config.max_tokens_to_generate, np.int32),
        sampling=Sampling(temperature, max(config.top_k or 0, 0), config.top_p or 1),
        key=Keys(
            random.integers(2**32, size=(count, 2), dtype=np.uint32), np.zeros(count, np.int32)
        ),
        stop_tokens=config.eos_tokens or [eos_id],
        logprobs="tempered",  # As the trainer computes them.
    )
    tokens, counts = [np.array(each, np.int32) for each in groups], list(map(len, groups.values()))
    handle = Handle(tokens, requests, counts)
    by_place = dict(zip(itertools.chain(*groups.values()), handle.samples, strict=True))
    return handle, [by_place[place] for place in range(len(prompts))]


def output_of(sample: HostSample) -> tuple[np.ndarray, np.ndarray]:
    """The tokens and the logprobs of a sample that has ended, without its stop token."""
    if sample.finish == Finish.ERROR:
        raise FloatingPointError("the actor's logits are NaN")
    assert sample.finish in (Finish.STOP, Finish.LENGTH), "the pool holds any prompt that is let in"
    kept = len(sample.tokens) - (sample.finish == Finish.STOP)
    return np.array(sample.tokens[:kept], np.int32), np.array(sample.logprobs[:kept], np.float32)


def _seed_words(seed: Any) -> list[int]:
    """The entropy for NumPy in a seed that is None, an integer or a PRNG key."""
    words = jax.random.key_data(seed) if is_key(seed) else 0 if seed is None else seed
    return np.ravel(words).astype(np.uint64).tolist()
