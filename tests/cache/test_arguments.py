"""Mistakes that shapes show raise at once. Packed steps and `Step.last` lay rows out rightly."""

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import Status
from tests.cache.mirror import FULL, Mirror, padded, rows

pytestmark = pytest.mark.usefixtures("small_chunks")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda c: jaxkv.admit(c, 0, [[1]], [1]), ValueError, r"seqs .* shape \[B\], got \[\]"),
        (lambda c: jaxkv.admit(c, [0], [1], [1]), ValueError, r"tokens .* \[1, T\], got \[1\]"),
        (lambda c: jaxkv.admit(c, [0], [[1.0]], [1]), TypeError, "integers, got float64"),
        (lambda c: jaxkv.admit(c, [2**32], [[1]], [1]), ValueError, "fit in int32, got 4294967296"),
        (lambda c: jaxkv.lookup(c, [[1], [1, 2]], [1, 2]), ValueError, "pad them"),
        (lambda c: jaxkv.lookup(c, [[1]], [1], salt="me"), TypeError, r"make_salt\('me'\)"),
        (lambda c: jaxkv.lookup(c, [[1]], [1], salt=[1]), ValueError, r"\[4\] or \[1, 4\], got"),
        (lambda c: jaxkv.allocate(c, [0], [1], [1, 1]), ValueError, r"counts .* \[1\], got \[2\]"),
        (lambda c: jaxkv.allocate(c, [0], [1], [1], num_logits=0), ValueError, "at least 1, got 0"),
        (lambda c: jaxkv.commit(c, None), TypeError, "Step that allocate returned, got NoneType"),
        (lambda c: jaxkv.fork(c, [0], [1, 2]), ValueError, r"children .* \[1\], got \[2\]"),
        (lambda c: jaxkv.release((c, None), [0]), TypeError, "must be a Cache, got tuple"),
        (lambda c: jaxkv.block_table(c, 1), ValueError, r"layer must be in 0 \.\. 0, got 1"),
        (lambda c: jaxkv.init(c), TypeError, "must be a CacheConfig, got Cache"),
        (lambda c: jaxkv.init(FULL, key=3), TypeError, "one PRNG key .* got 3"),
        (lambda c: jax.jit(jaxkv.check)(c), TypeError, "runs on the host"),
        (lambda c: jax.jit(jaxkv.raise_for_status)(0), TypeError, "runs on the host"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(jaxkv.init(FULL))


@pytest.mark.parametrize("cause", list(Status)[1:])
def test_raise_for_status_names_the_row_and_the_cause(cause):
    jaxkv.raise_for_status([0, 0])
    with pytest.raises(jaxkv.CacheError, match=rf"row 1 was refused with {cause.name}: .+\. .+"):
        jaxkv.raise_for_status(np.array([0, cause]))
    jaxkv.raise_for_status(jaxkv.Admission(cached=np.array([cause]), status=np.array([0])))


def test_releasing_nothing_is_no_mistake():
    assert jaxkv.stats(jaxkv.release(jaxkv.init(FULL), [])).blank_blocks == FULL.num_blocks


@pytest.mark.parametrize(
    ("slots", "counts", "status", "positions", "last"),
    [
        ([0, 1, 2], [1, 0, 3], "OK OK OK", [3, 0, 1, 2, -1, -1], [[0, 10], [0, 0], [12, 13]]),
        ([2, -1, 0], [2, 3, 1], "OK OK OK", [0, 1, -1, -1, -1, 3], [[10, 11], [0, 0], [0, 15]]),
        ([3, 1, 2], [2, -5, 1], "BAD_SEQ BAD_LENGTH OK", [-1, -1, 0, -1, -1, -1], None),
        ([0, 1, 2], [5, 2, 0], "OK BAD_LENGTH OK", [3, 4, 5, 6, 7, -1], None),
        ([0, 1, 2], [2**31 - 1] * 2 + [1], "BAD_LENGTH " * 3, [-1] * 6, None),
    ],
)
def test_packed_rows_lie_back_to_back(slots, counts, status, positions, last):
    m = Mirror(FULL)
    m.start([0], [[1] * 3])
    m.admit([1, 2], [[1], [1]])
    cache, step = jaxkv.allocate(m.cache, slots, np.arange(10, 16), counts, num_logits=2)
    jaxkv.check(cache)
    assert [Status(code).name for code in step.status.tolist()] == status.split()
    assert np.where(step.mask, step.positions, -1).tolist() == positions
    assert last is None or step.last(step.tokens).tolist() == last


def test_last_picks_features_from_padded_rows():
    m = Mirror(FULL)
    m.admit([0, 1], [[1], [1]])
    _, step = jaxkv.allocate(m.cache, rows([0, 1]), *padded([[4, 5, 6], [7]]))
    features = np.stack([step.tokens, -step.tokens], axis=-1)
    assert step.last(features).tolist() == [[[6, -6]], [[7, -7]], [[0, 0]]]
    with pytest.raises(ValueError, match=r"shape \(3, 14\), got \(14, 2\)"):
        step.last(features[0])


def test_a_cache_prints_as_one_line():
    m = Mirror(FULL)
    m.remember([2] * 4)
    m.start([0], [[1] * 4])
    assert repr(m.cache) == (
        "Cache(1 layer, 7 blocks of 3 tokens, 168 bytes of float32; "
        "2 used, 1 cached, 4 blank; 1 of 4 slots live)"
    )
    assert repr(jax.eval_shape(lambda: m.cache)).endswith("of float32)")
