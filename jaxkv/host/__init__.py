"""The host tier: copies of blocks and checkpoints in the host's memory, behind a pool."""
