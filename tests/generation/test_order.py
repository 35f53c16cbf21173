import jax
import numpy as np
import pytest

import jaxkv
from jaxkv.scheduler.order import prefix_order, ragged_order
from jaxkv.scheduler.requests import checked_requests
from jaxkv.scheduler.whole import fill_queue
from tests.generation import toy


@pytest.mark.parametrize(
    ("n", "order", "expected"),
    [
        (3, "sequential", [0, 1, 2]),
        (3, "reversed", [2, 1, 0]),
        (6, "interleaved", [0, 3, 1, 4, 2, 5]),
        (5, "interleaved", [0, 2, 1, 3, 4]),
        (1, "interleaved", [0]),
        (0, "interleaved", []),
    ],
)
def test_fixed_orders(n, order, expected):
    assert jaxkv.batch_order(n, order).tolist() == expected


def test_the_prefix_order_is_not_a_fixed_one():
    with pytest.raises(ValueError, match=r"fixed orders .* got 'prefix'"):
        jaxkv.batch_order(3, "prefix")


@pytest.mark.parametrize(
    ("priority", "expected"), [(0, [0, 2, 1, 3, 4]), ([1, 0, 1, 0, -1], [4, 1, 3, 0, 2])]
)
def test_requests_are_queued_by_priority_and_then_in_the_order_asked_for(priority, expected):
    config = jaxkv.CacheConfig([toy.FULL], num_blocks=4, max_seqs=2, max_seq_len=8)
    samples = checked_requests(np.full(5, 2), np.ones(5, int), priority=priority).to_samples(1, 2)
    fill = jax.jit(fill_queue, static_argnums=(3, 4, 5))
    _, entries = fill(jaxkv.init(config), np.ones((5, 2), np.int32), samples, 1, "interleaved", 8)
    assert np.argsort(entries).tolist() == expected


def test_requests_with_a_common_prefix_sit_together_at_every_depth():
    texts = ["zzaa1", "bbbb", "zzcc", "q", "zzaa2", "bbdd", "zzaa3", "zzcc9"]
    prompts = np.array([list(text.ljust(6).encode()) for text in texts], np.int32)
    salts = np.zeros((len(texts), 4), np.uint32)
    salts[6] = 1
    lengths = np.array([len(text) for text in texts], np.int32)
    order = jax.jit(prefix_order, static_argnums=3)(prompts, lengths, salts, 2)
    assert order.tolist() == [0, 4, 2, 7, 1, 5, 3, 6]
    ragged = [prompt[:length] for prompt, length in zip(prompts, lengths, strict=True)]
    assert ragged_order("prefix", ragged, salts, 2) == order.tolist()
