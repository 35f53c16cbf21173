"""The queue of requests as a pytree, and the pure functions that move it along.

`loop` joins them in one compiled loop. The `host` package calls them one by one.
"""
