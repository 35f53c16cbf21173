"""The bookkeeping: which block holds what, for whom. No K or V here.

Shapes, in this package: N blocks in the pool, S slots, G layer groups, M blocks in a table,
B rows in a call, T tokens in a row, C items in a chunk.

A *block* is a physical id in `0 .. N-1`. A *number* is a logical place in a sequence: number n
covers positions `n * block_size ..`.
"""
