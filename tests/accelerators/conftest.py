import jax
import pytest


@pytest.fixture(autouse=True)
def untuned_machine_code(request):
    """On a CPU these tests are all compiling. The TPU's compiler must do all that it would."""
    jax.config.update("jax_disable_most_optimizations", request.path.name != "test_tpu.py")
    yield
    jax.config.update("jax_disable_most_optimizations", False)
