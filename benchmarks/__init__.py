"""Speed and memory, each as a ratio to a peer in the same run."""

import os

# Without a driver, JAX's CUDA plugin fails its check of versions, and `gpu_program` cannot use it.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")
