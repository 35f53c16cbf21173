"""`Requests`: the one pytree that carries what callers ask for, from a call to the table."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxkv._xla.masked import NONE
from jaxkv.blocks.attachments import hint_of
from jaxkv.cache.arguments import array_module, checked_flags, checked_salt, int_array, on_host
from jaxkv.cache.attachments import Form, checked_inputs
from jaxkv.checks import check_samples
from jaxkv.sampling.parameters import Range, as_column
from jaxkv.sampling.processors import Processor, start_processing
from jaxkv.sampling.settings import Settings, Stages, checked_settings

_PRIORITIES = Range(np.int32, -(2**31), 2**31 - 1, "an int32")


class Requests(struct.PyTreeNode):
    """Columns with a row for each request, or later for each of its samples, which are *siblings*.

    Each is `int32[R]` unless it says otherwise, and NumPy's unless it is traced or in a queue.
    """

    start: Any  # Where its prompt lies in the tokens that go with these.
    length: Any  # Of its prompt. It is below 0 for padding, and 0 if it must be rejected.
    limit: Any  # The most tokens to generate, or how many of the prompt's last ones to score.
    scores: Any  # bool[R]
    salt: Any  # uint32[R, 4]
    priority: Any  # A lower one is served first.
    keep: Any  # bool[R] Whether its prefix is evicted after all that are not kept.
    reserves: Any  # bool[R] Whether a row is kept vacant while it waits for a shared prefix.
    transient: Any  # How many of its prompt's last tokens a conversation's next turn lacks.
    resumed: Any  # How many of its prompt's last tokens are its output from an earlier queue.
    sample: Any  # Which of its request's samples it is.
    sibling: Any  # How many of its siblings came into the queue just before it.
    settings: Settings | None  # None only in a queue that has been split.
    inputs: Any = None  # A pytree of [R, ...], for the model.

    def __len__(self) -> int:
        return len(self.length)

    @property
    def kin(self) -> Any:
        """`uint32[R, 4]`: equal for requests that may share prefixes, and seldom for others."""
        return self.salt if self.inputs is None else self.salt + hint_of(self.inputs)[:, None]

    def take(self, rows: np.ndarray) -> Self:
        return jax.tree.map(lambda column: column[rows], self)

    def to_samples(self, n: int, width: int, processor: Processor | None = None) -> Self:
        """`n` samples of each, whose prompts are the rows of a padded `[R, width]`."""
        if len(self) * width >= 2**31:
            raise ValueError(f"prompts must hold under 2**31 tokens, got [{len(self)}, {width}]")
        check_samples(len(self), n)
        rows, sample = np.divmod(np.arange(len(self) * n, dtype=np.int32), n)
        samples = self.take(rows).replace(start=rows * width, sample=sample, sibling=sample)
        if processor is None or samples.settings is None:
            return samples
        processing = start_processing(processor, jnp.asarray(rows))
        return samples.replace(settings=samples.settings.replace(processing=processing))


def checked_requests(
    lengths: Any,
    limits: Any,
    *,
    salt: Any = None,
    priority: Any = 0,
    keep: Any = False,
    scores: bool = False,
    reserves: bool = False,
    transient: np.ndarray | None = None,
    inputs: Any = None,
    **options: Any,
) -> Requests:
    """The requests with these `int32[R]` lengths and limits. `generate` describes the options."""
    count, zeros = len(lengths), np.zeros(len(lengths), np.int32)
    settings = checked_settings(count, **options)
    temperature = settings.sampling.temperature
    if options.get("key") is None and isinstance(temperature, jax.core.Tracer):
        # A traced value cannot raise, so a request that would need a key is rejected instead.
        lengths = jnp.where((temperature > 0) & (lengths > 0), 0, lengths)
    return Requests(
        start=zeros,
        length=lengths,
        limit=limits,
        scores=np.full(count, scores),
        salt=checked_salt(on_host(salt), count),
        priority=as_column("priority", priority, _PRIORITIES, count),
        keep=checked_flags("keep", on_host(keep), count),
        reserves=np.full(count, reserves),
        transient=zeros if transient is None else transient,
        resumed=zeros,
        sample=zeros,
        sibling=zeros,
        settings=settings,
        inputs=checked_inputs(inputs, count),
    )


def blank_requests(count: int, stages: Stages, form: Form) -> Requests:
    """So many rows of padding, as a queue with these stages and this form has them."""
    blank = checked_requests(np.full(count, NONE, np.int32), np.zeros(count, np.int32))
    assert blank.settings is not None
    return blank.replace(settings=blank.settings.extend(stages), inputs=form.blank_inputs(count))


def checked_prompts(name: str, prompts: Any, lengths: Any, pads: bool = False) -> tuple[Any, Any]:
    """The prompts as `int32[R, T]`, and their lengths as `int32[R]`.

    A length that is above T or negative becomes 0, which gets its request rejected. With `pads`, a
    negative one stays, and marks its row as padding.
    """
    prompts = int_array(name, prompts, ("R", "T"))
    lengths = one_for_each("lengths", lengths, len(prompts), allows_one=False)
    is_valid = (lengths <= prompts.shape[1]) & (pads | (lengths >= 0))
    return prompts, array_module(lengths).where(is_valid, lengths, 0)


def one_for_each(name: str, value: Any, count: int, allows_one: bool = True) -> Any:
    """`value` as `int32[count]`, on the host unless it is traced. One number may stand for all."""
    array = on_host(int_array(name, value, (count,), *[()] * allows_one))
    return array_module(array).broadcast_to(array, (count,))
