"""Saving a cache to one file, and restoring it. docs/saved-caches.md describes the format."""

from jaxkv.saving.restoring import restore
from jaxkv.saving.writing import save

__all__ = ["restore", "save"]
