"""The queue, driven from the host by programs whose shapes no call changes.

A `Handle` keeps a call's requests in NumPy until the queue has room, and gathers their results. So
the number of prompts, their lengths, their limits and n compile nothing. A `Runner` takes turns at
feeding the queue and reading it, and an `Engine` is a runner on a thread of its own.
"""
