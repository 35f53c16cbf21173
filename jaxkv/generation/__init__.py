"""Continuous batching inside one compiled loop, on the public cache functions alone.

Shapes: R requests of up to T tokens, n samples of each, J = R * n jobs, B rows that run at once,
L = max_new_tokens, V words in the vocabulary.
"""
