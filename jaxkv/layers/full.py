"""Full causal attention."""

import dataclasses

from jaxkv.layers.base import MultiHeadLayer


@dataclasses.dataclass(frozen=True)
class FullAttention(MultiHeadLayer, tag="full"):
    """A layer that sees every earlier token. Its K and V are `[num_kv_heads, head_dim]` a token."""
