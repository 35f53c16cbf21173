"""Compiling cheaply, and a check that some calls find all their programs compiled."""

import contextlib

import jax
from jax._src import compiler

# The older emitters, which later versions of XLA lack, take a third of the time. They change a
# program's copies and buffers, so a test that reads those needs the fixture `usual_buffers`.
OLD_EMITTERS = "xla_cpu_use_fusion_emitters"
CHEAP_OPTIONS = {OLD_EMITTERS: False, "xla_cpu_parallel_codegen_split_count": 1}


def compile_cheaply():
    """Gives `CHEAP_OPTIONS` to each program that is compiled with most optimisations disabled.

    `XLA_FLAGS` could not be taken back for one test, and a flag that XLA has dropped aborts it.
    """
    for name, value in list(CHEAP_OPTIONS.items()):
        try:
            jax.jit(lambda: None).lower().compile({name: value})
        except jax.errors.JaxRuntimeError:
            del CHEAP_OPTIONS[name]
    get_compile_options = compiler.get_compile_options

    def cheap_options(*arguments, env_options_overrides=None, **others):
        if jax.config.read("jax_disable_most_optimizations"):
            env_options_overrides = CHEAP_OPTIONS | (env_options_overrides or {})
        return get_compile_options(
            *arguments, env_options_overrides=env_options_overrides, **others
        )

    compiler.get_compile_options = cheap_options


@contextlib.contextmanager
def compiles_nothing():
    compiled = []

    def listen(event, *_, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not compiled, compiled
