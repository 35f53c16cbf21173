"""The queue, driven from the host by small programs whose shapes no call changes.

Requests stay in NumPy until the queue has room for them, and results are gathered as they come.
So the number of prompts, their lengths, their limits and n compile nothing.
"""
