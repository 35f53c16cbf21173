"""The bookkeeping: which block or checkpoint holds what, for whom. No K, V or state is here.

A *block* is a physical id in the pool. A *logical block* is a place in a sequence: logical block n
covers the positions from `n * block_size` on. A *boundary* n is the point before logical block n.

A block is *held* while a sequence's table names it, and *idle* otherwise. It is *findable* while
the prefix index lists it under its *digest*, the hash of the prefix that ends with it. To *publish*
a block is to make it findable. A layer that has moved past a block, as a window does, *trims* it.

Where K, V or a state must move, a function returns the `Copies` for the storage to make.
"""
