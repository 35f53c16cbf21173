"""Flax NNX layers that train without a cache and sample with one."""

from jaxkv.nnx.attention import Attention
from jaxkv.nnx.cache_free import causal_attention, recurrence
from jaxkv.nnx.groups import Groups
from jaxkv.nnx.latent import LatentAttention
from jaxkv.nnx.rope import Rope

__all__ = ["Attention", "Groups", "LatentAttention", "Rope", "causal_attention", "recurrence"]
