"""Runs a request trace through the cache's bookkeeping, to show what a pool of each size keeps."""
