"""K and V: how they are stored, and attention over them. Raw arrays in and out.

A step's attention has three parts: a plan, which `allocate` makes once for all layers; a write;
and a backend, which turns the pages, the plan and q into the output and its log-sum-exp.
"""

from jaxkv.attention.backends import (
    Plans,
    block_bytes_on,
    choose_backend,
    empty_pages,
    explain,
    make_plans,
    pool_backend,
)
from jaxkv.attention.layer import attend_layer, read_layer, write_layer
from jaxkv.attention.options import AttentionOptions
from jaxkv.attention.storage.gathering import gather_tokens
from jaxkv.attention.storage.pages import Pages
from jaxkv.attention.storage.transfer import block_shape, copy_blocks, export_blocks, import_blocks
from jaxkv.attention.storage.view import LayerView

__all__ = [
    "AttentionOptions",
    "LayerView",
    "Pages",
    "Plans",
    "attend_layer",
    "block_bytes_on",
    "block_shape",
    "choose_backend",
    "copy_blocks",
    "empty_pages",
    "explain",
    "export_blocks",
    "gather_tokens",
    "import_blocks",
    "make_plans",
    "pool_backend",
    "read_layer",
    "write_layer",
]
