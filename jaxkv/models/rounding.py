"""Refuses an 8-bit pool whose rounding would drown a model's K.

One scale serves all features of a head. So under a bias of 200, int8 rounds to steps of 1.6, while
the part of K that tells one token from another is about 1.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxkv.models.config import DecoderConfig
from jaxkv.nnx.attention import Attention
from jaxkv.nnx.linear import Linear

# An error in a score, before the softmax, gives about the same relative error in the output.
_MAX_SCORE_ERROR = 0.1

_FLOAT8_ERROR = 0.026  # The root mean square of the relative error of three bits of mantissa.
_checked: set[tuple[DecoderConfig, np.dtype]] = set()


def check_pool(config: DecoderConfig, blocks: Sequence[Any], dtype: DTypeLike) -> None:
    """Raises if the weights are at hand and show that the pool is too coarse for them."""
    if _is_at_risk(config, dtype) and _is_concrete(blocks):
        _refuse_if_too_coarse(config, blocks, jnp.dtype(dtype))


def check_pool_once(config: DecoderConfig, blocks: Sequence[Any], dtype: DTypeLike) -> None:
    """`check_pool` for a cache whose config did not come from `Decoder.cache_config`.

    Under `jit` the weights have no values, so there it only warns that they are unchecked.
    """
    if not _is_at_risk(config, dtype) or (config, jnp.dtype(dtype)) in _checked:
        return
    if _is_concrete(blocks):
        _refuse_if_too_coarse(config, blocks, jnp.dtype(dtype))
    else:
        warnings.warn(
            f"a KV cache in {jnp.dtype(dtype)} may be too coarse for this model, whose K has a "
            "bias or a norm that may be large. To have the weights checked, make the cache's "
            "config with model.cache_config(...), outside jit",
            stacklevel=3,
        )


def score_error(attention: Attention, dtype: DTypeLike) -> float:
    """Estimates the root mean square error that rounding K gives a score, in the worst KV head.

    It is close for int8. For float8 it errs on the high side, as a head's largest feature is exact.
    It reads vectors alone, on the host, so it compiles nothing and suits every update of a model.
    """
    head_dim = attention.spec.head_dim
    q = _estimate_magnitudes(attention.q_proj, attention.q_norm, head_dim)
    k = _estimate_magnitudes(attention.k_proj, attention.k_norm, head_dim)
    if jnp.issubdtype(dtype, jnp.integer):  # The error is uniform within a step.
        errors = k.max(axis=1, keepdims=True) / jnp.iinfo(dtype).max / 12**0.5
    else:
        errors = k * _FLOAT8_ERROR
    groups = q.reshape(len(k), -1, head_dim) if len(q) % len(k) == 0 else q[None]
    variances = np.square(groups * errors[:, None]).sum(axis=2).mean(axis=1)
    return float(np.sqrt(variances.max())) * (attention.scale or head_dim**-0.5)


def _is_at_risk(config: DecoderConfig, dtype: DTypeLike) -> bool:
    return jnp.dtype(dtype).itemsize == 1 and (config.qkv_bias or config.qk_norm)


def _is_concrete(blocks: Sequence[Any]) -> bool:
    abstract = jax.core.Tracer | jax.ShapeDtypeStruct
    return not any(isinstance(leaf, abstract) for leaf in jax.tree.leaves(blocks))


def _refuse_if_too_coarse(config: DecoderConfig, blocks: Sequence[Any], dtype: np.dtype) -> None:
    layers = [getattr(block, "attention", None) for block in blocks]  # A user may replace any.
    errors = [
        score_error(one, dtype) if isinstance(one, Attention) else 0.0
        for one in layers[: len(config.layers)]  # The others share these blocks' K.
    ]
    if (error := max(errors)) > _MAX_SCORE_ERROR:
        cause = "norm's scale" if config.qk_norm else "bias"
        raise ValueError(
            f"a KV cache in {dtype} is too coarse for this model: K's {cause} is so large that "
            f"rounding may put attention's weights off by {error:.0%} in layer "
            f"{errors.index(error)}. Use 16 bits for K and V"
        )
    _checked.add((config, dtype))


def _estimate_magnitudes(projection: Any, norm: Any, head_dim: int) -> np.ndarray:
    """`[heads, head_dim]`: the usual size of q's or k's features, if the product's are about 1."""
    if isinstance(norm, nnx.RMSNorm) and norm.scale is not None:
        squares = np.square(_local_part(norm.scale.get_value()))
    else:  # The layer may lie within an adapter.
        layers = (m for _, m in nnx.iter_graph(projection) if isinstance(m, Linear | nnx.Linear))
        biases = (_local_part(layer.bias.get_value()) for layer in layers if layer.bias is not None)
        squares = 1 + np.square(next(biases, np.zeros(head_dim)))
    if head_dim % 2:  # Such a head has no two halves to rotate.
        return np.sqrt(squares.reshape(-1, head_dim))
    pairs = squares.reshape(-1, 2, head_dim // 2).mean(axis=1)  # The rotation mixes each pair.
    return np.sqrt(np.tile(pairs, 2))


def _local_part(vector: Any) -> np.ndarray:
    """The part that this process holds, which is whole heads. The others check theirs."""
    if isinstance(vector, jax.Array) and not vector.is_fully_addressable:
        shards = {shard.index[0].start or 0: shard.data for shard in vector.addressable_shards}
        vector = np.concatenate([shards[start] for start in sorted(shards)])
    return np.asarray(vector, np.float64)
