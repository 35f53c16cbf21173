"""Every test runs under strict promotion, with four CPU devices at hand."""

import os

import jax

# Compiling is nearly all that the tests cost. This leaves XLA's own passes, and so its copies and
# buffers, as they are, and only spares LLVM its optimising.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_numpy_rank_promotion", "raise")
