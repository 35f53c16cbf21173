"""What a backend is, and which one serves a pool or a call."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import jax

from jaxkv.attention.gpu.backend import PallasGpu
from jaxkv.attention.options import AttentionCall, AttentionOptions
from jaxkv.attention.portable.backend import Portable
from jaxkv.attention.storage.layouts import PageLayout
from jaxkv.attention.storage.pages import Pages, bytes_of_block
from jaxkv.attention.tpu.backend import PallasTpu
from jaxkv.batch import Batch
from jaxkv.config import CacheConfig, groups_of
from jaxkv.layers import PagedLayer
from jaxkv.placement import Placement

Plans = dict[str, Any]  # By the backend's name.


class Backend(Protocol):
    """A way to compute attention over pages."""

    name: str

    def pool_obstacles(self, config: CacheConfig, placement: Placement) -> list[str]:
        """All that keeps it from every call on such a cache, as clauses for an error."""

    def call_obstacles(self, specs: Sequence[PagedLayer], options: AttentionOptions) -> list[str]:
        """All that keeps it from one call, on a layer that has one of `specs`."""

    def layout(self, config: CacheConfig, placement: Placement) -> PageLayout:
        """The layout that it wants. The portable backend reads any."""

    def plan(
        self, config: CacheConfig, placement: Placement, tables: jax.Array, batch: Batch
    ) -> Any:
        """A pytree of whatever it can work out once for all layers of a step."""

    def attend(self, call: AttentionCall, plan: Any) -> tuple[jax.Array, jax.Array | None]:
        """Attention over what is written. Tokens of no row give any value.

        Returns the output and, if the options need it, the float32 log-sum-exp `[N, heads]`.
        """


_PALLAS_TPU, _PALLAS_GPU, _PORTABLE = PallasTpu(), PallasGpu(), Portable()
_NAMES = ("auto", "portable", "pallas")


def pool_backend(config: CacheConfig, placement: Placement) -> Backend:
    """The best backend for a cache, which sets the layout of its pages."""
    return _find_able_backends(config, placement)[0] if groups_of(config).size else _PORTABLE


def explain(config: CacheConfig, placement: Placement) -> str:
    """Which backend serves a cache, and all that keeps the kernel from it or from some calls."""
    kernel, portable = _backends(placement)
    if not groups_of(config).size:
        return f"{portable.name}. This cache has no attention layers."
    if reasons := kernel.pool_obstacles(config, placement):
        return f"{portable.name}. The kernel cannot serve this cache: {'; '.join(reasons)}."
    every_option = AttentionOptions(
        1.0, soft_cap=1.0, needs_lse=True, score_mod=lambda score, *_: score, bidirectional=True
    )
    specs = groups_of(config).distinct_specs
    limits = [why for spec in specs for why in kernel.call_obstacles([spec], every_option)]
    return (
        f"{kernel.name}, the kernel for the {placement.chip.kind}. A call that it cannot serve "
        f"takes the portable path: {'; '.join(dict.fromkeys(limits))}."
    )


def empty_pages(config: CacheConfig, placement: Placement) -> Pages | None:
    """A pool of zeros, or None if no layer has pages."""
    if not groups_of(config).size:
        return None
    return Pages.empty(config, placement, pool_backend(config, placement).layout(config, placement))


def block_bytes_on(config: CacheConfig, placement: Placement) -> int:
    """`config.block_bytes` as it is there: with any padding, and all copies that a mesh holds."""
    if not groups_of(config).size:
        return 0
    return bytes_of_block(
        config, placement, pool_backend(config, placement).layout(config, placement)
    )


def make_plans(config: CacheConfig, placement: Placement, tables: jax.Array, batch: Batch) -> Plans:
    """The plan of each backend that can serve the cache. Under `jit`, unused ones cost nothing."""
    backends = _find_able_backends(config, placement) if groups_of(config).size else []
    return {backend.name: backend.plan(config, placement, tables, batch) for backend in backends}


def choose_backend(
    wanted: str, pages: Pages, specs: Sequence[PagedLayer], options: AttentionOptions
) -> Backend:
    """The backend for one call, or an error that says why the one that is wanted cannot serve."""
    if wanted not in _NAMES:
        raise ValueError(f"backend must be one of {', '.join(_NAMES)}, got {wanted!r}")
    for backend in (each for each in _backends(pages.placement) if wanted in ("auto", each.name)):
        subject, reasons = "cache", backend.pool_obstacles(pages.config, pages.placement)
        if not reasons:
            subject, reasons = "call", backend.call_obstacles(specs, options)
        if not reasons:
            return backend
        if wanted == "auto" and pages.placement.chip.is_kernel_capable:
            _warn_once(pages.placement.chip.kind, subject, "; ".join(reasons))
    raise ValueError(f"the {wanted} backend cannot serve this {subject}: {'; '.join(reasons)}")


@functools.cache
def _warn_once(card: str, subject: str, reasons: str) -> None:
    warnings.warn(
        f"attention takes the slower portable path on this {card}, since the kernel cannot serve "
        f"this {subject}: {reasons}",
        stacklevel=2,
    )


def _find_able_backends(config: CacheConfig, placement: Placement) -> list[Backend]:
    return [each for each in _backends(placement) if not each.pool_obstacles(config, placement)]


def _backends(placement: Placement) -> tuple[Backend, Backend]:
    """The platform's kernel, and then the portable path. "auto" takes the first that serves."""
    return _PALLAS_TPU if placement.platform == "tpu" else _PALLAS_GPU, _PORTABLE
