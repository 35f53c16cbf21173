"""Which caches the TPU kernel can serve. The answer sets both the layout and the backend."""

import jax.numpy as jnp

from jaxkv.config import CacheConfig, table_width

BACKENDS = ("auto", "portable", "pallas")

_TABLE_ENTRIES = 3 * 2**16  # The kernel keeps its table in 1 MiB of scalar memory.


def choose_backend(backend: str, config: CacheConfig, platform: str, shards: int) -> str:
    """The backend that serves a request for `backend`, or an error that says why none does."""
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {backend!r}")
    reasons = obstacles(config, platform, shards)
    if backend == "pallas" and reasons:
        raise ValueError(f"the pallas backend cannot serve this cache: {'; '.join(reasons)}")
    return "portable" if backend == "portable" or reasons else "pallas"


def obstacles(config: CacheConfig, platform: str, shards: int) -> list[str]:
    """All that keeps the kernel from this cache, when its heads are split `shards` ways."""
    shapes = sorted({(spec.num_kv_heads, spec.head_dim) for spec in config.layers})
    heads, dim = shapes[0][0] // shards, shapes[0][1]
    dtype = jnp.dtype(config.dtype)
    entries = -(-config.max_seqs // 8) * 8 * -(-table_width(config) // 128) * 128
    needs = [
        (platform == "tpu", f"it runs on a TPU, and the cache was made for a {platform.upper()}"),
        (len(shapes) == 1, f"it needs one (num_kv_heads, head_dim) in all layers, got {shapes}"),
        (dtype.name in ("float32", "bfloat16"), f"it needs float32 or bfloat16, got {dtype}"),
        (dim == 128, f"it needs a head_dim of 128, got {dim}"),
        (
            heads in (1, 2, 4) or heads % 8 == 0,
            f"it needs 1, 2, 4 or a multiple of 8 KV heads on each device, got {heads}",
        ),
        (
            entries <= _TABLE_ENTRIES,
            f"it holds tables of at most {_TABLE_ENTRIES} entries, got {entries}: raise "
            f"block_size, or lower max_seqs or max_seq_len",
        ),
    ]
    return [reason for met, reason in needs if not met]
