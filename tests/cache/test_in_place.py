"""A donated call copies nothing that grows with the pool, as the compiled program shows."""

import math
import re

import jax
import jax.numpy as jnp
import pytest

import jaxkv
from tests.marks import slow

pytestmark = pytest.mark.usefixtures("usual_buffers")
BLOCKS = 50_000
CONFIG = jaxkv.CacheConfig(
    [jaxkv.FullAttention(1, 1), jaxkv.SlidingWindow(1, 1, 64)], BLOCKS, 256, max_seq_len=2048
)


def life(cache, seqs, tokens, lengths):
    cache, _ = jaxkv.admit(cache, seqs, tokens, lengths)
    cache = jaxkv.commit(*jaxkv.allocate(cache, seqs, tokens[:, :1], lengths))
    cache, _ = jaxkv.fork(cache, seqs, seqs + 1)
    cache, _ = jaxkv.rollback(cache, seqs, lengths)
    return jaxkv.evict(jaxkv.release(cache, seqs), lengths[0])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
@pytest.mark.parametrize("batch", [1, slow(8)])
def test_no_call_copies_the_pool_or_the_tables(batch):
    cache = jax.eval_shape(lambda: jaxkv.init(CONFIG))
    row, tokens = (jax.ShapeDtypeStruct(shape, jnp.int32) for shape in [(batch,), (batch, 64)])
    compiled = jax.jit(life, donate_argnums=0).lower(cache, row, tokens, row).compile()
    copies = re.findall(r"= \w+\[([\d,]+)\]\S* copy\(", compiled.as_text())
    assert [shape for shape in copies if math.prod(map(int, shape.split(","))) >= BLOCKS] == []
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes < 4 * BLOCKS
    assert memory.alias_size_in_bytes == sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves(cache)
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="reads the CPU's program")
def test_a_loop_of_decode_steps_copies_no_bookkeeping():
    config = jaxkv.CacheConfig([jaxkv.FullAttention(1, 1)], BLOCKS, 2, 64)

    def decode(cache, tokens):
        cache, step = jaxkv.allocate(cache, [0, 1], tokens, [1, 1])
        cache, y = jaxkv.attend(cache, step, 0, *[jnp.ones((2, 1, 1, 1))] * 3)
        return jaxkv.commit(cache, step), y

    loop = jax.jit(lambda *arguments: jax.lax.scan(decode, *arguments), donate_argnums=0)
    arguments = jax.eval_shape(lambda: (jaxkv.init(config), jnp.zeros((8, 2, 1), jnp.int32)))
    assert loop.lower(*arguments).compile().memory_analysis().temp_size_in_bytes < 4 * BLOCKS


def test_bookkeeping_is_at_most_256_bytes_a_block():
    state = jax.eval_shape(lambda: jaxkv.init(CONFIG)).block_state.replace(seqs=None)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) <= 256 * BLOCKS
