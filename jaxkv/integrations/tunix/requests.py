"""What a call of `Rollout.generate` asks for, read as Tunix's own sampler reads it."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxkv.cache.arguments import is_key
from jaxkv.checks import whole_number
from jaxkv.integrations.tunix.batcher import Group, Sample
from jaxkv.integrations.tunix.replicas import Request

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


def grouped(
    prompts: Sequence[np.ndarray], config: RolloutConfig, eos_id: int, call: int, largest: int
) -> tuple[list[Group], list[Future[Sample]]]:
    """Groups of at most `largest` equal prompts, and the future sample of each prompt.

    The random numbers follow from the seed and the number of the `call`.
    """
    samples: list[Future[Sample]] = [Future() for _ in prompts]
    by_prompt: dict[tuple[int, ...], list[Future[Sample]]] = {}
    for prompt, sample in zip(prompts, samples, strict=True):
        by_prompt.setdefault(tuple(prompt.tolist()), []).append(sample)

    is_random = config.top_p is not None and config.temperature > 0
    random = np.random.default_rng([call, *_seed_words(config.seed)])
    groups = []
    for tokens, members in by_prompt.items():
        for start in range(0, len(members), largest):
            request = Request(
                prompt=np.array(tokens, np.int32),
                max_new_tokens=np.int32(config.max_tokens_to_generate),
                is_random=np.bool_(is_random),
                top_k=np.int32(max(config.top_k or 0, 0)),
                top_p=np.float32(config.top_p or 1),
                stop_tokens=np.array(config.eos_tokens or [eos_id], np.int32),
                key=random.integers(2**32, size=2, dtype=np.uint32),
            )
            temperature = config.temperature if is_random else 1.0
            part = members[start : start + largest]
            groups.append(Group(request, temperature, config.kv_cache_size, part))
    return groups, samples


def _seed_words(seed: Any) -> list[int]:
    """The entropy for NumPy in a seed that is None, an integer or a PRNG key."""
    words = jax.random.key_data(seed) if is_key(seed) else 0 if seed is None else seed
    return np.ravel(words).astype(np.uint64).tolist()
