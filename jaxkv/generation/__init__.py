"""`generate` and `score`: one compiled loop under `jit`, and the host's runner outside it."""
