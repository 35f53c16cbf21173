"""Pictures of a pool, and of what pools are worth. matplotlib is imported only to draw one."""

import importlib
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxkv._xla.masked import NONE
from jaxkv.blocks.pool import Pool
from jaxkv.cache.inspection import block_table, seq_lengths
from jaxkv.cache.state import Cache, host_block_state
from jaxkv.config import groups_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_BLANK, _HELD, _SHARED = (0.9, 0.9, 0.9), (0.96, 0.65, 0.14), (0.74, 0.16, 0.3)
_OLDEST, _NEWEST = (0.73, 0.85, 0.95), (0.08, 0.3, 0.58)
_KEPT = 0.2, 0.6, 0.4
_TRIMMED, _PAPER = (0.62, 0.62, 0.62), (1.0, 1.0, 1.0)
_WIDTH = 10  # Inches.
_MAX_LABELS = 32  # Cells along one side that still have room for their block's id.


def matplotlib_module(name: str) -> Any:
    """`matplotlib.<name>`, or an error that says how to get it."""
    try:
        return importlib.import_module(f"matplotlib.{name}")
    except ImportError as error:
        raise ImportError(f"plots need matplotlib: pip install matplotlib ({error})") from error


def plot_blocks(cache: Cache) -> "Figure":
    """Draws the pool, and below it the block table of each running sequence.

    Blocks are blank, cached (the paler, the sooner evicted), kept, held by one sequence, or shared.
    Checkpoints of recurrent layers are drawn likewise, and the titles say how many of each a host
    tier has. Tables are shown for one attention layer of each kind. It needs the extra `plot`.

    Returns:
      A pyplot figure, for `savefig` or `pyplot.show`.
    """
    state = host_block_state(cache, "plot_blocks")
    pyplot, patch = matplotlib_module("pyplot"), matplotlib_module("patches").Patch
    (colors, legend), (names, tables) = _block_colors(state.pool, state.pool), _live_tables(cache)
    on_host = [f"; {count:,} on the host" * bool(count) for count in state.on_host.tolist()]
    size = f"{len(colors):,} blocks of {cache.config.block_size} tokens"
    pools = {f"Pool: {size}{on_host[0]}": colors}
    if state.checkpoints is not None:
        pool = state.checkpoints.pool
        counts = f"{pool.size - pool.idle:,} held, {pool.cached:,} cached, {pool.blank:,} blank"
        title = f"Checkpoints of the recurrent state: {counts}{on_host[1]}"
        pools[title], own_legend = _block_colors(pool, state.checkpoints)
        if _KEPT in own_legend.values() and _KEPT not in legend.values():
            legend["kept"] = _KEPT
    grids = [_pool_grid(len(its_colors)) for its_colors in pools.values()]
    heights = [_height(grid) for grid in grids + [tables] * bool(names)]
    figure = pyplot.figure(figsize=(_WIDTH, sum(heights) + len(heights) + 0.3), layout="compressed")
    axes = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]

    for panel, grid, (title, its_colors) in zip(axes, grids, pools.items(), strict=False):
        _draw_grid(panel, grid, its_colors, [f"{block:,}" for block in grid[:, 0]])
        panel.set(title=title, xticks=[])
    if names:
        image = _draw_grid(axes[-1], tables, colors, names)
        trimmed = (tables == NONE) & (np.cumsum(tables[:, ::-1] != NONE, axis=1)[:, ::-1] > 0)
        if trimmed.any():
            image.set_data(np.where(trimmed[..., None], _TRIMMED, image.get_array()))
            legend["trimmed"] = _TRIMMED
        axes[-1].set(title="Block tables", xlabel="Block of the sequence")
        axes[-1].xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
    handles = [patch(color=color, label=label) for label, color in legend.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def plot_hit_rates(
    curves: Mapping[str, Sequence[tuple[float, float]]], unit: str, title: str
) -> Any:
    """A figure that belongs to no window, of each named curve of (pool size, hit rate)."""
    sizes, rates = zip(*(point for curve in curves.values() for point in curve), strict=True)
    ticker = matplotlib_module("ticker")
    figure = matplotlib_module("figure").Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    colors = np.linspace(_NEWEST, _OLDEST, len(curves))[::-1]
    for (label, curve), color in zip(curves.items(), colors, strict=True):
        axes.plot(*zip(*curve, strict=True), "o-", color=color, label=label, clip_on=False)
    if any(curves):
        axes.legend(frameon=False)
    axes.set(xscale="log", xlabel=unit, ylabel="Prompt tokens found in the cache")
    axes.set_ylim(0, min(1.1 * max(rates), 1) or 1)
    axes.set_title(title, parse_math=False)
    decades = math.log10(max(sizes) / min(sizes))
    if decades < 1:
        axes.set_xticks(sizes)
    else:
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if decades < 3 else (1,)))
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:,.0f}" if x >= 1000 else f"{x:.3g}")
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def _block_colors(pool: Pool, order: Any) -> tuple[np.ndarray, dict[str, tuple[float, ...]]]:
    """Each block's colour, `[num_blocks, 3]`, and the legend. `order` has the `eviction_order`."""
    holders = np.asarray(pool.refcount)
    idle = np.asarray(order.eviction_order(pool.size))[: int(pool.cached)]
    cached, kept = np.split(idle, [len(idle) - int(pool.kept)])
    colors = np.full((len(holders), 3), _BLANK, np.float32)
    colors[cached], colors[kept] = np.linspace(_NEWEST, _OLDEST, len(cached))[::-1], _KEPT
    colors[holders == 1], colors[holders > 1] = _HELD, _SHARED
    return colors, {
        f"blank ({np.sum(holders == 0) - len(idle):,})": _BLANK,
        f"cached ({len(cached):,}), oldest": _OLDEST,
        "to newest": _NEWEST,
        **({f"kept ({len(kept):,})": _KEPT} if len(kept) else {}),
        f"held ({np.sum(holders == 1):,})": _HELD,
        f"shared ({np.sum(holders > 1):,})": _SHARED,
    }


def _pool_grid(num_blocks: int) -> np.ndarray:
    """The blocks in rows whose length is a power of two, padded with NONE."""
    columns = min(num_blocks, max(16, 2 ** math.ceil(math.log2(2 * num_blocks) / 2)))
    padded = np.pad(np.arange(num_blocks), (0, -num_blocks % columns), constant_values=NONE)
    return padded.reshape(-1, columns)


def _live_tables(cache: Cache) -> tuple[list[str], np.ndarray]:
    """A name and a row of blocks for each running sequence and kind of layer."""
    layers, specs = cache.config.layers, groups_of(cache.config).distinct_specs
    first_of_kind = {spec.label: layers.index(spec) for spec in specs if spec in layers}
    if not first_of_kind:
        return [], np.zeros((0, 0), int)
    kinds = [f", {label}" for label in first_of_kind]
    slots = np.flatnonzero(np.asarray(seq_lengths(cache)) != NONE)
    tables = np.stack([np.asarray(block_table(cache, n))[slots] for n in first_of_kind.values()], 1)
    tables = tables.reshape(-1, tables.shape[-1])
    names = [f"slot {slot}{kind if len(kinds) > 1 else ''}" for slot in slots for kind in kinds]
    return names, tables[:, : max(np.nonzero(tables != NONE)[1].max(initial=0) + 1, 8)]


def _height(grid: np.ndarray) -> float:
    """Inches: room for a line of text in each row, up to a limit."""
    return min(0.3 * len(grid), 4)


def _draw_grid(axes: Any, grid: np.ndarray, colors: np.ndarray, names: Sequence[str]) -> Any:
    """Draws blocks by their colours, and with their ids if those fit. Returns the image."""
    cells = np.where((grid == NONE)[..., None], _PAPER, colors[grid])
    image = axes.imshow(cells, aspect="auto", interpolation="nearest")
    rows, columns = grid.shape
    named = range(0, rows, 1 if rows <= 20 else 2 ** math.ceil(math.log2(rows / 16)))
    axes.set_yticks(named, [names[row] for row in named])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    if rows <= _MAX_LABELS:
        axes.hlines(np.arange(1, rows) - 0.5, -0.5, columns - 0.5, color=_PAPER, linewidth=1)
    if columns <= 4 * _MAX_LABELS:
        axes.vlines(np.arange(1, columns) - 0.5, -0.5, rows - 0.5, color=_PAPER, linewidth=1)
    if rows <= _MAX_LABELS and columns * max(len(str(grid.max())), 3) <= 3 * _MAX_LABELS:
        for row, column in np.argwhere(grid != NONE):
            ink = "black" if cells[row, column].mean() > 0.5 else "white"
            axes.text(column, row, grid[row, column], color=ink, size=8, ha="center", va="center")
    return image
