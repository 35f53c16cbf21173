import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def compile_quickly():
    """Small models spend their time in LLVM, whose optimisations they do not need."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
