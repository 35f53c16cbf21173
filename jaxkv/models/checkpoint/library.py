"""transformers, imported only when a config or a tokenizer is read."""

import functools
import logging
from typing import Any


@functools.cache
def import_transformers() -> Any:
    """It takes seconds to import, and would tell users that it misses PyTorch."""
    logging.getLogger("transformers").addFilter(lambda record: "PyTorch" not in str(record.msg))
    import transformers

    return transformers
