"""The queue, driven from the host by programs whose shapes no call changes.

A `Handle` keeps a call's requests in NumPy until the queue has room, and gathers their results. So
the number of prompts, their lengths, their limits and n compile nothing. From the top down:

  Engine       What callers hold, like vLLM's engine client. It sends commands to its `Worker`.
  Worker       The thread, like vLLM's engine core. It obeys commands between two turns.
  Core         The worker's base class, which makes and replaces the caches and the model.
  Runner       Takes the turns: feeds the queues, sets them going, and hands out their tokens.
  Lane         One replica's waiting and running samples, each of them a `Job`.
  Stepper      Runs one step as a program for each phase.
  DeviceQueue  The caches and the queues themselves, and the programs that run on them.
"""
