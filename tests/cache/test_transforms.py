"""The cache under JAX's transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np

import jaxkv

CONFIG = jaxkv.CacheConfig([jaxkv.FullAttention(1, 2)], 6, max_seqs=2, max_seq_len=8, block_size=2)
KEY = jax.random.key(0)
PROMPTS = np.array([[[1, 2, 3, 4, 5]], [[1, 2, 9, 9, 9]], [[1, 2, 3, 4, 7]]], np.int32)


def serve(cache, prompt, slot=0, length=5):
    seqs, lengths = jnp.int32(slot)[None], jnp.int32(length)[None]
    cache, admitted = jaxkv.admit(cache, seqs, prompt, lengths)
    rest = jnp.roll(prompt, -admitted.cached[0], axis=1)
    cache = jaxkv.commit(*jaxkv.allocate(cache, seqs, rest, lengths - admitted.cached))
    return jaxkv.release(cache, seqs), admitted.cached[0]


def one_by_one(prompts):
    cache, cached = jaxkv.init(CONFIG, key=KEY), []
    for prompt in prompts:
        cache, hit = serve(cache, prompt)
        cached.append(int(hit))
    return cache, cached


class Variants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_slots_lengths_and_tokens_change_without_a_new_trace(self):
        chex.clear_trace_counter()
        call = self.variant(chex.assert_max_traces(serve, n=1))
        empty = jaxkv.init(CONFIG, key=KEY)
        cache, first = call(empty, PROMPTS[0], 0, 5)
        cache, second = call(cache, PROMPTS[1], 1, 3)
        assert (first, second) == (0, 2)
        chex.assert_trees_all_equal_shapes_and_dtypes(cache, empty)
        chex.assert_trees_all_equal(empty, jaxkv.init(CONFIG, key=KEY))


def test_scan_over_steps_and_vmap_over_caches():
    batch = np.stack([PROMPTS, PROMPTS[::-1]])
    caches = jax.vmap(lambda _: jaxkv.init(CONFIG, key=KEY))(jnp.arange(2))
    caches, cached = jax.vmap(lambda c, prompts: jax.lax.scan(serve, c, prompts))(caches, batch)
    assert cached.tolist() == [[0, 2, 4]] * 2
    assert jax.vmap(jaxkv.stats)(caches).hit_tokens.tolist() == [6, 6]
    for index, prompts in enumerate(batch):
        alone, _ = one_by_one(prompts)
        chex.assert_trees_all_equal(jax.tree.map(lambda x, i=index: x[i], caches), alone)


def test_each_cache_and_each_traced_init_has_a_secret_key():
    programs = [jax.jit(lambda: jaxkv.init(CONFIG)) for _ in range(2)]
    caches = [jaxkv.init(CONFIG), jaxkv.init(CONFIG), *(program() for program in programs * 2)]
    keys = [tuple(cache.block_state.key.tolist()) for cache in caches]
    assert len(set(keys)) == 4 and keys[2:4] == keys[4:] and all(map(any, keys))


def test_an_eager_call_passes_the_pages_through():
    cache = jaxkv.init(CONFIG)
    after = jaxkv.invalidate(jaxkv.evict(serve(cache, PROMPTS[0])[0], 1))
    for old, new in zip(*map(jax.tree.leaves, (cache.pages, after.pages)), strict=True):
        assert old.unsafe_buffer_pointer() == new.unsafe_buffer_pointer()


def test_what_was_read_outlives_donation():
    cache, _ = one_by_one(PROMPTS)
    lengths, stats = jaxkv.seq_lengths(cache), jaxkv.stats(cache)
    jax.jit(
        lambda cache: jax.tree.map(lambda x: x[::-1] if x.ndim else x, cache), donate_argnums=0
    )(cache)
    assert repr(cache).endswith("donated)")
    assert (lengths.tolist(), stats.hit_tokens) == ([-1, -1], 6)


def test_x64_changes_no_type():
    config = jaxkv.CacheConfig([jaxkv.SlidingWindow(1, 2, 3)], 6, 2, 8, 2)

    def model(cache, step):
        x = step.tokens[..., None, None].astype(jnp.float32).repeat(2, -1)
        cache, y = jaxkv.attend(cache, step, 0, x, x, x)
        return cache, step.last(y)[:, :, 0]

    def everything():
        cache, out = jaxkv.generate(model, jaxkv.init(config), [[1, 2]], [2], 2, n=2)
        cache = jaxkv.invalidate(jaxkv.evict(jaxkv.trim(cache, [0]), 1))
        looks = jaxkv.free_tokens(cache), jaxkv.slot_info(cache, 0, 0), jaxkv.stats(cache)
        return cache, out, looks, jaxkv.eviction_order(cache, 2), jaxkv.lookup(cache, [[1]], [1])

    with jax.enable_x64():
        leaves = jax.tree.leaves(jax.eval_shape(everything))
    assert max(leaf.dtype.itemsize for leaf in leaves) == 4
