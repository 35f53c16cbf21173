"""States that random lives seldom or never reach."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import Status
from jaxkv.blocks import digest
from jaxkv.blocks.index import WAYS, Index
from tests.cache.mirror import FULL, MIXED, Mirror, padded, rows

pytestmark = pytest.mark.usefixtures("small_chunks")


def with_pool(cache, **fields):
    return cache.replace(
        block_state=cache.block_state.replace(pool=cache.block_state.pool.replace(**fields))
    )


@pytest.mark.parametrize("limit", [2**31, 2**32])
def test_order_and_totals_hold_as_counters_pass(limit):
    m, start = Mirror(FULL), limit - 5
    m.cache = with_pool(m.cache, clock=jnp.uint32(start))
    state = m.cache.block_state
    seqs = state.seqs.replace(stamp=jnp.full_like(state.seqs.stamp, np.uint32(start)))
    totals = state.totals.at[:, 0].set(np.uint32(start))
    m.cache = m.cache.replace(block_state=state.replace(seqs=seqs, totals=totals))
    m.reference.totals, m.offset = dict.fromkeys(m.reference.totals, start), start
    for turn in range(20):
        m.remember([turn // 2] * 7)
        m.admit([9], [[1]])
    assert min(*m.reference.totals.values(), jaxkv.stats(m.cache).evictions) > limit
    traced = jax.jit(lambda cache: jaxkv.stats(cache).hit_tokens)(m.cache)
    assert traced == pytest.approx(m.reference.totals["hit_tokens"], rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("config", [FULL, MIXED], ids=["full", "mixed"])
def test_the_order_survives_far_more_hits_than_a_ring_holds(config):
    m = Mirror(config)
    m.remember([1] * 4)
    for turn in range(3 * config.num_blocks):
        m.remember([2 + turn % 2] * 5)
    assert m.reference.pool.evictions == 0
    assert m.remember([1] * 4) > 0


def test_a_hit_advances_the_lru_counter():
    m = Mirror(FULL)
    m.start([0, 1], [[1] * 4, [2] * 4])
    before = [int(jaxkv.slot_info(m.cache, slot, 0).last_used[0]) for slot in (0, 1)]
    m.admit([2], [[1] * 4])
    after = [int(jaxkv.slot_info(m.cache, slot, 0).last_used[0]) for slot in (0, 1)]
    assert after[0] > max(before) and after[1] == before[1]


def test_a_rollback_in_a_full_pool_pays_for_its_copy_with_its_own_tail():
    m = Mirror(FULL)
    m.start([0], [[1] * 6])
    m.call("fork", rows([0, 0]), rows([1, 2]))
    m.commit(*m.allocate([0, 1], [[2] * 7, [3] * 6]))
    assert m.reference.pool.idle == 0
    assert m.call("rollback", rows([2]), rows([4]))[0] == Status.OUT_OF_BLOCKS
    assert m.call("rollback", rows([1, 2]), rows([4, 4])) == [Status.OK] * 3


def test_the_last_holder_of_a_cut_block_keeps_it():
    m = Mirror(FULL)
    m.start([0, 2], [[1] * 3, [2] * 13])
    m.call("fork", rows([0]), rows([1]))
    assert m.reference.pool.idle == 1
    assert m.call("rollback", rows([0, 1]), rows([1, 2])) == [Status.OK] * 3


def test_rows_that_share_a_block_of_a_full_pool_are_all_refused_a_cut_in_it():
    m = Mirror(FULL)
    m.start([0, 2, 3], [[1] * 3, [2] * 13, [3]])
    m.call("fork", rows([0]), rows([1]))
    assert m.reference.pool.idle == 0
    assert m.call("rollback", rows([0, 1]), rows([2, 2]))[:2] == [Status.OUT_OF_BLOCKS] * 2
    # Once the other holder has left the block altogether, no copy is needed.
    assert m.call("rollback", rows([0, 1]), rows([0, 2])) == [Status.OK] * 3


@pytest.mark.slow
def test_rows_behind_a_refused_rollback_still_leave_their_blocks_to_later_ones():
    m = Mirror(dataclasses.replace(FULL, num_blocks=3))
    m.start([0, 2], [[1] * 3, [2] * 6])
    m.call("fork", rows([0, 2]), rows([1, 3]))
    assert m.reference.pool.idle == 0
    assert m.call("rollback", [0, 2, 3], [1, 3, 4]) == [Status.OUT_OF_BLOCKS, Status.OK, Status.OK]


def test_a_pool_whose_counts_lie_cannot_make_a_call_hang():
    m = Mirror(FULL)
    m.start([0, 1], [[1] * 13, [2] * 6])
    queues = m.cache.block_state.pool.queues
    cache = with_pool(m.cache, queues=queues.replace(live=queues.live + 5))
    cache, _ = jaxkv.allocate(cache, rows([1]), *padded([[3] * 6]))
    with pytest.raises(jaxkv.CacheError, match="corrupt"):
        jaxkv.check(jaxkv.evict(cache, 9))


def test_colliding_digests_cost_hits_but_return_nothing_wrong(monkeypatch):
    monkeypatch.setattr(digest, "term", lambda _, n, __: jnp.zeros((len(n), 4), jnp.uint32))
    config = dataclasses.replace(FULL, num_blocks=11)  # A config of its own is traced anew.
    a, b, x, y = ([token] * 3 for token in range(4))

    def start(cache, prompts):
        slots, (tokens, lengths) = rows(range(len(prompts))), padded(prompts)
        cache, admitted = jaxkv.admit(cache, slots, tokens, lengths)
        rests = [p[done:] for p, done in zip(prompts, admitted.cached.tolist(), strict=False)]
        cache = jaxkv.commit(*jaxkv.allocate(cache, slots, *padded(rests)))
        jaxkv.check(cache)
        return cache, admitted.cached.tolist(), np.asarray(jaxkv.block_table(cache, 0))

    # The same tokens after another prefix are no duplicate, in one step or in two.
    _, _, table = start(jaxkv.init(config), [a + x, b + x])
    assert len(set(table[:2, :2].ravel())) == 4
    cache, _, first = start(jaxkv.init(config), [a + x + y])
    cache = jaxkv.release(cache, rows([0]))
    _, cached, table = start(cache, [a + x + [9], b + x + y])
    assert cached == [6, 0, 0]
    assert not set(table[1, :3]) & set(first[0, :3])


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_full_bucket_leaves_blocks_unfindable_and_finds_the_rest(platform):
    blocks = jnp.arange(WAYS + 4)
    digests = np.random.default_rng(0).integers(2**32, size=(len(blocks), 4), dtype=np.uint32)
    digests[:, 0] = 5
    everything = jnp.ones(len(blocks), bool)

    @jax.jit
    def insert(index, mask):
        index, owner = index.record(blocks, digests, mask).insert(blocks, digests, mask, platform)
        return index, owner, index.find(digests)

    index, owner, found = insert(Index.empty(len(blocks)), everything)
    assert (found == owner).all() and ((found == blocks) | (found == -1)).all()
    assert (found >= 0).sum() == WAYS
    _, _, later = insert(jax.jit(Index.remove)(index, blocks, found >= 0), found < 0)
    assert (later == jnp.where(found < 0, blocks, -1)).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: {"refcount": p.refcount.at[0].add(1)}, "block 0 has a count unlike"),
        (lambda p: {"index": p.index.replace(buckets=p.index.buckets | -1)}, "missing from the"),
        (lambda p: {"index": p.index.replace(digest=p.index.digest + 1)}, "another digest"),
        (lambda p: {"index": p.index.cleared()}, "in the wrong queue"),
        (lambda p: {"queues": p.queues.replace(live=p.queues.live + 1)}, "miscounted"),
        (lambda p: {"queues": p.queues.replace(place=p.queues.place[::-1])}, "not at its place"),
    ],
)
def test_the_audit_names_damage(damage, message):
    m = Mirror(FULL)
    m.start([0], [[1] * 4])
    m.remember([2] * 7)
    with pytest.raises(jaxkv.CacheError, match=message):
        jaxkv.check(with_pool(m.cache, **damage(m.cache.block_state.pool)))
