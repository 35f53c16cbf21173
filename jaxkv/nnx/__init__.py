"""Flax NNX layers that train without a cache and sample with one."""

from jaxkv.nnx.attention import Attention, causal_attention
from jaxkv.nnx.rope import Rope

__all__ = ["Attention", "Rope", "causal_attention"]
