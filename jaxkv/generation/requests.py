"""What callers ask for: the options that all ways to generate share, checked and made arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.cache.arguments import checked_key, checked_salt, int_array, is_key
from jaxkv.checks import check_samples, whole_number
from jaxkv.generation.queue.arrivals import Arrivals
from jaxkv.sampling.draws import Draws
from jaxkv.sampling.parameters import GREEDY, Sampling, per_request
from jaxkv.sampling.penalties import Bans, Penalties
from jaxkv.sampling.processors import Processor, checked_processor, started
from jaxkv.sampling.settings import Settings

LOGPROBS = ("model", "sampling")
USUAL_STOPS = 16  # A queue that outlives a call has room for so many stop tokens from the start.


@dataclasses.dataclass(frozen=True)
class Requests:
    """Everything about R requests except their prompts' tokens. Arrays have a first axis of R."""

    lengths: Any  # Below 0 for padding, and 0 for a request that must be rejected.
    limits: Any  # The most tokens to generate, or how many of the last ones to score.
    salt: Any
    settings: Settings | None  # Without the processor's columns. None if they are to be scored.
    processor: Processor | None = None
    top_logprobs: int = 0
    transient: np.ndarray | None = None  # The last tokens that a conversation's next turn lacks.

    def arrivals(self, request: Any, sample: Any, prompt_start: Any, reserves: bool) -> Arrivals:
        """Some of the samples, as a queue takes them in.

        Args:
          request, sample: NumPy columns of each one's request, or NONE for padding, and of its
            index among that request's samples.
          prompt_start: Where each one's prompt lies in the tokens that go with the result.
          reserves: Whether a row is kept vacant for a sample while it waits for a shared prefix.
        """
        is_real, request = request != NONE, np.maximum(request, 0).astype(np.int32)
        columns = self.lengths, self.limits, self.salt, self.settings
        lengths, limits, salt, settings = jax.tree.map(lambda column: column[request], columns)
        if self.processor is not None:
            settings = settings.replace(processing=started(self.processor, jnp.asarray(request)))
        return Arrivals(
            prompt_start=prompt_start.astype(np.int32),
            prompt_length=_array_module(lengths).where(is_real, lengths, NONE),
            transient=0 * request if self.transient is None else self.transient[request],
            limit=limits,
            sample=sample.astype(np.int32),
            salt=salt,
            reserves=is_real & reserves,
            settings=settings,
        )

    def all_arrivals(self, n: int, width: int, reserves: bool) -> Arrivals:
        """`n` samples of each request, whose prompts are the rows of a padded `[R, width]`."""
        if (count := len(self.lengths)) * width >= 2**31:
            raise ValueError(f"prompts must hold under 2**31 tokens, got [{count}, {width}]")
        check_samples(count, n)
        request, sample = np.divmod(np.arange(count * n), n)
        return self.arrivals(request, sample, request * width, reserves)

    @property
    def may_ban_every_token(self) -> bool:
        has_bans = self.settings is not None and self.settings.bans is not None
        return has_bans or self.processor is not None

    def with_usual_columns(self) -> "Requests":
        """These requests, with columns for random draws and for at least `USUAL_STOPS` stop tokens.

        A queue that outlives a call always has those, so that using them compiles nothing.
        """
        if self.settings is None:
            return self
        stops = max(USUAL_STOPS, 1 << (self.settings.stop_tokens.shape[1] - 1).bit_length())
        draws = _draws(per_request(GREEDY, 1), np.zeros((1, 2), np.uint32), np.zeros(1, np.int32))
        usual = Settings(np.zeros((1, stops), np.int32), draws)  # type: ignore[arg-type]
        xp = _array_module(self.settings.stop_tokens)
        return dataclasses.replace(self, settings=self.settings.widened(usual, xp))


def checked_requests(
    lengths: Any,
    limits: Any,
    sampling: Sampling = GREEDY,
    key: Any = None,
    stop_tokens: Any = (),
    salt: Any = None,
    logprobs: str = "model",
    top_logprobs: int = 0,
    processor: Any = None,
    bans: Mapping[int, int] | None = None,
) -> Requests:
    """The `Requests` for `int32[R]` lengths and limits. `generate` describes the options.

    `bans` has, for some tokens, how many tokens an output must have before it may get that one.
    """
    count = len(lengths)
    if logprobs not in LOGPROBS:
        raise ValueError(f"logprobs must be one of {LOGPROBS}, got {logprobs!r}")
    sampling = per_request(sampling, count)
    is_random = _may_differ(sampling.temperature, 0)
    if key is None and isinstance(sampling.temperature, jax.core.Tracer):
        # A traced value cannot raise, so a request that would need a key is rejected instead.
        lengths = jnp.where((sampling.temperature > 0) & (lengths > 0), 0, lengths)
    elif key is None and is_random:
        raise ValueError("a temperature above 0 needs a key, such as key=jax.random.key(0)")
    keys = None if key is None else _checked_keys(key, count)
    penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    settings = Settings(
        stop_tokens=_checked_stop_tokens(stop_tokens, count),
        draws=_draws(sampling, *keys) if keys and is_random else None,
        penalties=Penalties(*penalties) if any(map(_may_differ, penalties, (1, 0, 0))) else None,
        bans=_bans(bans, count) if bans else None,
        min_tokens=sampling.min_tokens if _may_differ(sampling.min_tokens, 0) else None,
        reports_draws=np.ones(count, bool) if logprobs == "sampling" else None,  # type: ignore[arg-type]
    )
    return Requests(
        lengths,
        limits,
        checked_salt(on_host(salt), count),
        settings,
        checked_processor(processor),
        whole_number("top_logprobs", top_logprobs, least=0),
    )


def checked_prompts(name: str, prompts: Any, lengths: Any, pads: bool = False) -> tuple[Any, Any]:
    """The prompts as `int32[R, T]`, and their lengths as `int32[R]`.

    A length that is above T or negative becomes 0, which gets its request rejected. With `pads`, a
    negative one stays, and marks its row as padding.
    """
    prompts = int_array(name, prompts, ("R", "T"))
    lengths = one_for_each("lengths", lengths, len(prompts), allows_one=False)
    is_valid = (lengths <= prompts.shape[1]) & (pads | (lengths >= 0))
    return prompts, _array_module(lengths).where(is_valid, lengths, 0)


def one_for_each(name: str, value: Any, count: int, allows_one: bool = True) -> Any:
    """`value` as `int32[count]`, on the host unless it is traced. One number may stand for all."""
    array = on_host(int_array(name, value, (count,), *[()] * allows_one))
    return _array_module(array).broadcast_to(array, (count,))


def on_host(array: Any) -> Any:
    """`array` as NumPy's if it can be, as each new shape of an eager operation would compile."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", False):
        return array
    return np.array(array)


def _array_module(array: Any) -> Any:
    return np if isinstance(array, np.ndarray) else jnp


def _may_differ(values: Any, neutral: int) -> bool:
    return isinstance(values, jax.core.Tracer) or bool((values != neutral).any())


def _draws(sampling: Sampling, key: Any, stream: Any) -> Draws:
    return Draws(sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, key, stream)


def _bans(bans: Mapping[int, int], count: int) -> Bans:
    columns = np.array(list(bans.items()), np.int32).T
    return Bans(*np.broadcast_to(columns[:, None], (2, count, len(bans))))


def _checked_keys(key: Any, count: int) -> tuple[Any, np.ndarray]:
    """Each request's Threefry key as `uint32[R, 2]`, and which stream of that key it draws from.

    A request with a key of its own draws what it would draw if it were given alone.
    """
    is_typed = is_key(key)
    is_own = getattr(key, "shape", None) == ((count,) if is_typed else (count, 2))
    if not is_own:
        key = checked_key(key)
    elif not is_typed:
        key = jax.random.wrap_key_data(key)
    if jax.random.key_impl(key) == "threefry2x32":
        bits = jax.random.key_data(key)
    else:  # Under `vmap`, the other kinds make a row's numbers depend on its neighbours' keys.
        bits = jax.lax.map(lambda one: jax.random.bits(one, (2,), jnp.uint32), key.reshape(-1))
    bits = on_host(bits)
    stream = np.zeros(count, np.int32) if is_own else np.arange(count, dtype=np.int32)
    return _array_module(bits).broadcast_to(bits, (count, 2)), stream


def _checked_stop_tokens(tokens: Any, count: int) -> Any:
    """Each request's stop tokens, as `int32[R, stops]`. No stop token is one column of NONE."""
    if isinstance(tokens, set | frozenset):
        tokens = sorted(tokens)
    is_array = isinstance(tokens, jax.Array | np.ndarray | np.generic)
    is_empty = tokens is None or (np.size(tokens) == 0 if is_array else tokens in ((), []))
    shapes = ("K",), (), (count, "K")
    tokens = on_host(int_array("stop_tokens", NONE if is_empty else tokens, *shapes))
    stops = tokens.shape[-1] if tokens.ndim else 1
    return _array_module(tokens).broadcast_to(tokens, (count, stops))
