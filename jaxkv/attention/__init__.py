"""K and V: how they are stored, and attention over them. Raw arrays in and out.

Shapes: N tokens, B rows, P pages, S tokens in a block, H KV heads, G query heads for each of
them, D features in a head. An axis of 2 is K, then V.
"""

from jaxkv.attention.layer import attend_layer, read_layer, write_layer
from jaxkv.attention.pages import Pages, empty_pages
from jaxkv.attention.scoring import Scoring
from jaxkv.attention.transfer import copy_blocks, export_blocks, import_blocks
from jaxkv.attention.view import LayerView

__all__ = [
    "LayerView",
    "Pages",
    "Scoring",
    "attend_layer",
    "copy_blocks",
    "empty_pages",
    "export_blocks",
    "import_blocks",
    "read_layer",
    "write_layer",
]
