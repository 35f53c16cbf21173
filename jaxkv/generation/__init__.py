"""Continuous batching: a queue of requests, the sampler, and the two ways to drive them.

A request asks for n samples of a prompt. Each sample is one entry of the queue's table, and
runs in one of B rows. Shapes: R requests, E entries, V words in the vocabulary.
"""
