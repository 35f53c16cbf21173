"""Which products the GPU's kernel serves."""

import jax

from jaxkv._xla.tuning import UNREACHABLE_BYTES
from jaxkv.placement import Placement
from jaxkv.products.tiles import Tiles
from jaxkv.products.weights import Quantized, Weight


def has_kernels() -> bool:
    """A product is given no cache, so the default device speaks for all."""
    placement = Placement.of()
    return placement.platform == "gpu" and placement.chip.kernel_obstacle() is None


def serves(weight: Weight) -> bool:
    if not isinstance(weight, Quantized):
        return has_kernels()
    group = weight.shape[-1] // weight.groups
    fits_a_block = weight.groups == 1 or group in (8, 16, 32, 64, 128)
    return has_kernels() and fits_a_block and weight.codes.size not in UNREACHABLE_BYTES


def multiply_tiles(rows: jax.Array, stack: Weight, tiles: Tiles) -> jax.Array:
    """`float32[R, outputs]`: each tile's rows times its expert. Other rows get any value."""
    from jaxkv.products import gpu_kernel  # Pallas takes a second to load.

    return gpu_kernel.multiply_tiles(rows, stack, tiles, Placement.of().chip.multiprocessors)
