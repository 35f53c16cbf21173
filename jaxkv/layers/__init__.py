"""The kinds of layer. Each owns what it stores, which keys it sees, and its tag in a file."""

from jaxkv.layers.base import KINDS, LayerSpec, MultiHeadLayer, PagedLayer, PageShape
from jaxkv.layers.chunked import ChunkedAttention
from jaxkv.layers.full import FullAttention
from jaxkv.layers.latent import LatentAttention
from jaxkv.layers.recurrent import RecurrentState
from jaxkv.layers.window import SlidingWindow

__all__ = [
    "KINDS",
    "ChunkedAttention",
    "FullAttention",
    "LatentAttention",
    "LayerSpec",
    "MultiHeadLayer",
    "PageShape",
    "PagedLayer",
    "RecurrentState",
    "SlidingWindow",
]
