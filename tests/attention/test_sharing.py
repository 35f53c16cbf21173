"""Rows whose tables begin alike read those blocks once, and still get their own results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv import CacheConfig, FullAttention, LatentAttention, SlidingWindow
from jaxkv._xla.tuning import tuning_for
from jaxkv.attention.options import LOWEST, Normalizer, merge
from jaxkv.attention.plan.sharing import find_sharing
from jaxkv.attention.portable.backend import Portable
from jaxkv.config import groups_of
from tests.attention.oracle import Bare, Session, assert_close, dense
from tests.platforms import pretend_to_be_on

ROWS, PREFIX = 36, 256
LAYERS = [FullAttention(2, 8), SlidingWindow(2, 8, 264)]


def config_of(layers, **options):
    return CacheConfig(layers, 2 * ROWS * 20, ROWS, 320, **options)


def share(bare, rows, tokens):
    """Gives these rows the first one's blocks, and so its K and V, for so many tokens."""
    first, blocks = rows[0], tokens // bare.config.block_size
    for row in rows[1:]:
        bare.tables[row, :, :blocks] = bare.tables[first, :, :blocks]
        for layer in range(len(bare.config.layers)):
            bare.kv[row, layer][:, :tokens] = bare.kv[first, layer][:, :tokens]


def prefilled(config):
    """Rows of `PREFIX` random tokens. They are written in one step, and not attended to."""
    bare = Bare(config, "cpu")
    bare.poison()
    bare.write([PREFIX] * ROWS, (ROWS, PREFIX))
    return bare


def chunks_read(bare, counts, shape):
    """For the first layer: the KV chunks that rows read alone, and those of each shared tiling."""
    arguments = bare.config, bare.pages.placement
    plan = jax.jit(lambda *step: Portable().plan(*arguments, *step))
    own, prefixes = plan(bare.trimmed_tables(), bare.batch(counts, shape))
    return sum(int(each.ends[0, -1]) for each in own), [int(each.ends[0, -1]) for each in prefixes]


def test_large_and_small_groups_beside_rows_that_share_nothing():
    bare, ones = prefilled(config_of(LAYERS)), [1] * ROWS
    assert chunks_read(bare, ones, (ROWS, 1)) == (5 * ROWS, [0, 0])
    bare.feed(ones, (ROWS, 1))

    share(bare, [row for row in range(ROWS) if row % 3], 256)
    share(bare, [3, 9, 12, 15, 21, 27, 33], 192)
    share(bare, [0, 6], 256)  # Too few to gain by it.
    assert chunks_read(bare, ones, (ROWS, 1)) == (24 * 1 + 7 * 2 + 5 * 5, [1, 1])
    bare.feed(ones, (ROWS, 1))
    bare.feed([0, 0, *ones[2:]], (ROWS, 1))
    # The windows of the rows that add most soon leave the first block, and stop sharing.
    for counts in [7, 1, 7, 9, 2, 1] * 6, [7, 7, 1, 1, 0, 3] * 6, [7] * 18 + [1] * 18:
        bare.feed(counts, (168,))


@pytest.mark.parametrize(
    ("layers", "dtype", "atol"),
    [([LatentAttention(16, 8)], jnp.float32, 2e-5), (LAYERS[:1], jnp.int8, 4e-2)],
)
def test_padded_steps_of_several_tokens_and_a_nan_in_one_query(layers, dtype, atol):
    def spoil(q, k, v):
        q[5, 1] = np.nan
        return q, k, v

    bare, counts = prefilled(config_of(layers, dtype=dtype)), [3, 2, 1, 0] + [1, 2, 1, 0] * 8
    share(bare, range(20), 256)
    share(bare, range(20, ROWS), 192)
    assert sum(chunks_read(bare, counts, (ROWS, 3))[1]) > 0
    bare.feed(counts, (ROWS, 3), spoil, atol, soft_cap=3.0)


def groups_found(*runs, width=1, layer=LAYERS[0]):
    """Each row's (leader, shared blocks), where each of `runs` is (rows, first block, end)."""
    config = CacheConfig([layer], 2**12, 32, 65 * 16)
    bare = Bare(config, "cpu")
    bare.lengths[:] = 64 * 16
    for rows, first, end in runs:
        bare.tables[rows, :, first:end] = bare.tables[rows[0], :, first:end]
    batch, (spec,) = jax.device_put(bare.batch([width] * 32, (32, width))), groups_of(config).specs
    found = find_sharing(config, tuning_for("cpu"), jnp.asarray(bare.trimmed_tables()), batch, spec)
    return list(zip(found.leader.tolist(), found.blocks.tolist(), strict=True))


def test_each_row_takes_the_prefix_that_saves_most():
    everyone = list(range(32))
    eights = [(everyone[row : row + 8], 4, 64) for row in range(0, 32, 8)]
    assert groups_found((everyone, 0, 4), *eights) == [(row // 8 * 8, 64) for row in everyone]
    pairs = [(everyone[row : row + 2], 60, 64) for row in range(0, 32, 2)]
    assert groups_found((everyone, 0, 60), *pairs) == [(0, 60)] * 32


def test_equal_blocks_after_a_different_one_are_not_a_prefix():
    everyone = list(range(32))
    assert groups_found((everyone, 0, 13), (everyone, 14, 64)) == [(0, 12)] * 32


def test_a_prefix_is_shared_only_where_that_pays():
    def shared_blocks(*run, **options):
        return {blocks for _, blocks in groups_found(run, **options)}

    everyone = list(range(32))
    assert shared_blocks(everyone, 0, 4) == {0}  # It would fill a quarter of a chunk.
    assert shared_blocks(everyone[:8], 0, 16) == {0}  # One chunk would not repay a pass.
    assert shared_blocks(everyone[:8], 0, 64) == {0, 64}
    assert shared_blocks(everyone, 0, 64, width=4) == {64}  # As in speculative decoding.


def test_a_latent_layer_shares_only_in_tiles_that_are_nearly_full():
    """Its time is arithmetic, which a tile spends on its empty places too."""
    fours = [(list(range(row, row + 4)), 0, 64) for row in range(0, 32, 4)]
    latent = LatentAttention(16, 8)
    assert {blocks for _, blocks in groups_found(*fours)} == {64}
    assert {blocks for _, blocks in groups_found(*fours, layer=latent)} == {0}
    assert groups_found((list(range(32)), 0, 64), layer=latent) == [(0, 64)] * 32


def test_merged_results_weigh_by_their_keys_however_large_their_scores():
    own = Normalizer(jnp.array([-1e9, 3e30, LOWEST, 0]), jnp.array([1.0, 3, 0, 2]))
    other = Normalizer(jnp.array([-1e9, 3e30, LOWEST, LOWEST]), jnp.array([3.0, 1, 0, 0]))
    out, _ = merge(jnp.ones((4, 1)), own, jnp.zeros((4, 1)), other)
    assert out[:, 0].tolist() == [0.25, 0.75, 0, 1]


@pytest.mark.slow
def test_a_mask_of_minus_1e9_weighs_a_shared_prefix_by_its_keys(monkeypatch):
    pretend_to_be_on("cpu", monkeypatch)
    config = CacheConfig(LAYERS[:1], ROWS * 18, ROWS, 320)
    seqs, tokens = np.arange(ROWS), np.zeros((ROWS, PREFIX + 3), np.int32)
    cache = jaxkv.admit(jaxkv.init(config), seqs, tokens, [1] * ROWS)[0]
    cache, step = jaxkv.allocate(cache, seqs, tokens, [PREFIX + 3] * ROWS)
    one = jnp.ones((ROWS, 1, 2, 8))
    v = jnp.where(step.positions[..., None, None] >= PREFIX, one, 0)
    cache = jaxkv.commit(jaxkv.write(cache, step, 0, v, v), step)
    cache, step = jaxkv.allocate(cache, seqs, tokens[:, :1], [1] * ROWS)
    assert any(int(each.ends[0, -1]) for each in step._plans["portable"].prefixes)
    _, y = jaxkv.attend(cache, step, 0, one, one, one, score_mod=lambda score, *_: score - 1e9)
    np.testing.assert_allclose(y, 4 / (PREFIX + 4), rtol=1e-4)


def test_a_step_never_shows_a_row_the_blocks_of_another(monkeypatch):
    """Whatever has become of the tables since `allocate` looked for shared blocks in them."""
    pretend_to_be_on("cpu", monkeypatch)
    config, seqs = CacheConfig(LAYERS[:1], 250, 5, 784), np.arange(5)
    session = Session(config)
    session.open([770] * 5, (5, 770))
    _, k, v = session.draw(0, (5, 770))
    own_prompts = jaxkv.commit(jaxkv.write(session.cache, session.step, 0, k, v), session.step)
    history = np.stack([k, v], axis=1)
    shared = jaxkv.release(own_prompts, seqs[:4])
    shared, status = jaxkv.fork(shared, [4] * 4, seqs[:4])
    jaxkv.raise_for_status(status)

    tokens, ones = np.ones((5, 1), np.int32), np.ones(5, np.int32)
    q, k, v = session.draw(0, (5, 1))

    def expected(row, prompt):
        keys, values = np.hstack([history[prompt], np.stack([k[row], v[row]])])
        return dense(LAYERS[0], q[row], keys, values)[0]

    shared, step = jaxkv.allocate(shared, seqs, tokens, ones)
    assert step._plans["portable"].prefixes[0].ends.max() > 0
    for gone in 0, 4:
        y = jaxkv.attend(jaxkv.release(shared, [gone]), step, 0, q, k, v)[1]
        for row in seqs:
            assert_close(y[row], np.full((1, 4, 8), np.nan) if row == gone else expected(row, 4))

    # A stamp does not cover what a fork or a hit brought, so another cache may have equal ones.
    other = jaxkv.allocate(own_prompts, seqs, tokens, ones)[0]
    sequences = other.block_state.seqs.replace(stamp=shared.block_state.seqs.stamp)
    other = other.replace(block_state=other.block_state.replace(seqs=sequences))
    y = jaxkv.attend(other, step, 0, q, k, v, score_mod=lambda score, *_: jnp.zeros_like(score))[1]
    assert np.isnan(y[:4]).all()
    assert np.isfinite(y[4]).all()
