"""`plot_blocks` shows each block in the colour that its legend gives."""

import sys

import jax
import matplotlib
import numpy as np
import pytest

import jaxkv

matplotlib.use("agg")

LAYERS = [jaxkv.FullAttention(1, 1), jaxkv.SlidingWindow(1, 1, window=2)]
CONFIG = jaxkv.CacheConfig(LAYERS, num_blocks=20, max_seqs=3, max_seq_len=8, block_size=2)


@pytest.fixture(autouse=True)
def close_figures():
    pyplot = pytest.importorskip("matplotlib.pyplot")
    yield
    pyplot.close("all")


def legend_of(figure):
    (legend,) = figure.legends
    pairs = zip(legend.get_texts(), legend.get_patches(), strict=True)
    return {text.get_text(): patch.get_facecolor()[:3] for text, patch in pairs}


def test_blocks_and_tables_have_the_colours_of_their_states():
    prompts = np.array([[1, 2, 3, 4, 5, 6, 7], [1, 2, 8, 9, 10, 11, 12]])
    cache, _ = jaxkv.admit(jaxkv.init(CONFIG), [0, 2], prompts, [7, 5])
    cache = jaxkv.commit(*jaxkv.allocate(cache, [0, 2], prompts, [7, 5]))
    figure = jaxkv.plot_blocks(cache)
    figure.canvas.draw()

    legend = legend_of(figure)
    names = ["blank (8)", "cached (4), oldest", "to newest", "held (7)", "shared (1)", "trimmed"]
    assert list(legend) == names
    _, oldest, newest, held, shared, trimmed = legend.values()
    pool, tables = (np.asarray(axes.images[0].get_array()) for axes in figure.axes)
    full, order = jaxkv.block_table(cache, 0), jaxkv.eviction_order(cache, 20)
    blocks = np.array([order[0], order[3], full[0, 0], full[0, 1]])
    np.testing.assert_allclose(pool.reshape(-1, 3)[blocks], [oldest, newest, shared, held], 1e-6)
    np.testing.assert_allclose(tables[0, :4], [shared, held, held, held], 1e-6)
    np.testing.assert_allclose(tables[3, :4], [trimmed, trimmed, held, (1, 1, 1)], 1e-6)
    rows = [label.get_text() for label in figure.axes[1].get_yticklabels()]
    assert rows == ["slot 0, full", "slot 0, window 2", "slot 2, full", "slot 2, window 2"]


@pytest.mark.slow
@pytest.mark.parametrize("others", [[], [jaxkv.LatentAttention(2, 2), LAYERS[1]]])
def test_checkpoints_have_a_panel_of_their_own(others):
    layers = [jaxkv.RecurrentState(jax.ShapeDtypeStruct((), np.float32)), *others]
    cache, _ = jaxkv.admit(jaxkv.init(jaxkv.CacheConfig(layers, 20, 2, 8, 2)), [0], [[1]], [1])
    for _ in range(2):
        cache = jaxkv.commit(*jaxkv.allocate(cache, [0], [[1, 2]], [2]))
    figure = jaxkv.plot_blocks(cache)
    figure.canvas.draw()
    _, checkpoints, *tables = figure.axes
    assert checkpoints.get_title().endswith("1 held, 1 cached, 2 blank")
    rows = [label.get_text() for axes in tables for label in axes.get_yticklabels()]
    assert rows == ["slot 0, latent", "slot 0, window 2"][: len(others)]


@pytest.mark.slow
def test_kept_blocks_and_the_host_tier_are_shown():
    prompts, tier = np.arange(14).reshape(2, 7), jaxkv.HostTier(CONFIG, 100 * CONFIG.block_bytes)
    cache, _ = jaxkv.admit(jaxkv.init(CONFIG), [0, 2], prompts, [7, 5])
    cache = jaxkv.commit(*jaxkv.allocate(cache, [0, 2], prompts, [7, 5]))
    cache = jaxkv.release(cache, [0, 2], keep=[True, False])
    tier.spill(cache)
    figure = jaxkv.plot_blocks(tier.fetch(cache, prompts, [7, 5]))
    # Each full block of the full layer is spilled, and each prompt's last of the window.
    assert figure.axes[0].get_title().endswith("; 7 on the host")
    pool = np.asarray(figure.axes[0].images[0].get_array()).reshape(-1, 3)
    assert np.isclose(pool, legend_of(figure)["kept (4)"]).all(axis=1).sum() == 4


def test_a_large_empty_pool_is_one_image():
    figure = jaxkv.plot_blocks(jaxkv.init(jaxkv.CacheConfig(LAYERS[:1], 100_000, 2, 8, 1)))
    figure.canvas.draw()
    (axes,) = figure.axes
    assert (len(axes.images), len(axes.texts)) == (1, 0)
    assert "blank (100,000)" in legend_of(figure)


def test_errors(monkeypatch):
    cache = jaxkv.init(CONFIG)
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(jaxkv.plot_blocks, cache)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="plots need matplotlib: pip install matplotlib"):
        jaxkv.plot_blocks(cache)
