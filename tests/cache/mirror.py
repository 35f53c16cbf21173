"""A cache and the reference side by side, compared after every call.

Every call has ROWS rows of WIDTH tokens, so that all the tests share one compilation of each
function. A token's K is a checksum of its whole history, and so is a recurrent state, so another
sequence's data shows.
"""

import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxkv
from jaxkv.cache.step import tentative_of
from jaxkv.config import groups_of
from tests.cache.reference import HOLDS, Reference

ROWS, WIDTH = 3, 14
_FULL, _WINDOW = jaxkv.FullAttention(1, 1), jaxkv.SlidingWindow(1, 1, window=4)
FULL = jaxkv.CacheConfig([_FULL], num_blocks=7, max_seqs=4, max_seq_len=13, block_size=3)
MIXED = jaxkv.CacheConfig([_WINDOW, _FULL, _WINDOW], 24, max_seqs=4, max_seq_len=13, block_size=2)
_LATENT, _CHUNKED = jaxkv.LatentAttention(1, 1), jaxkv.ChunkedAttention(1, 1, chunk=4)
_STATE = jaxkv.RecurrentState({"h": jax.ShapeDtypeStruct((), np.float32)})
HYBRID = jaxkv.CacheConfig([_CHUNKED, _STATE, _LATENT, _STATE], 14, 4, 13, 2, num_checkpoints=5)
CHUNKED = jaxkv.CacheConfig([_CHUNKED, jaxkv.ChunkedAttention(1, 1, chunk=3)], 12, 4, 13, 2)
LATENT = jaxkv.CacheConfig([_FULL, _STATE, _LATENT], 14, 4, 13, 2, num_checkpoints=5)
RECURRENT = jaxkv.CacheConfig([_STATE], 1, 4, 13, block_size=2, num_checkpoints=3)


def rows(values, padding=-1):
    return [*values, *[padding] * (ROWS - len(values))]


def padded(prompts):
    """`[ROWS, WIDTH]` tokens and `[ROWS]` lengths, as lists."""
    prompts = rows(prompts, [])
    return [[*p, *[0] * (WIDTH - len(p))] for p in prompts], [len(p) for p in prompts]


def checksum(*history):
    return float(zlib.crc32(repr(history).encode()) % 2**24)


@jax.jit
def _write_all(cache, step, keys):
    for layer, (spec, k) in enumerate(zip(cache.config.layers, keys, strict=True)):
        heads = k[..., None, None]
        if spec == _STATE and tentative_of(step):
            cache, _ = jaxkv.recur(cache, step, layer, lambda _, k: ({"h": k}, k), k)
        elif spec == _STATE:
            cache = jaxkv.write_state(cache, step, layer, {"h": step.last(k)[:, 0]})
        elif spec == _LATENT:
            cache = jaxkv.write(cache, step, layer, jnp.concatenate([-heads, heads], axis=-1))
        else:
            cache = jaxkv.write(cache, step, layer, heads, -heads)
    return cache


@jax.jit
def _observe(cache):
    slots, info = np.arange(cache.config.max_seqs), jax.vmap(jaxkv.slot_info, (None, 0, None))
    _, no_tokens = jaxkv.allocate(cache, slots, slots[:, None], 0 * slots)

    def layer(n, spec):
        if spec == _STATE:
            return jaxkv.read_state(cache, no_tokens, n)["h"]
        k, v, valid = jaxkv.read(cache, slots, n)
        return jaxkv.block_table(cache, n), info(cache, slots, n), (k[..., -1], v, valid)

    checkpoints = cache.block_state.checkpoints
    return (
        jaxkv.stats(cache),
        jaxkv.seq_lengths(cache),
        jaxkv.free_tokens(cache),
        jaxkv.eviction_order(cache, cache.config.num_blocks),
        [layer(*item) for item in enumerate(cache.config.layers)],
        checkpoints and (checkpoints.holds, checkpoints.eviction_order(checkpoints.pool.size)),
    )


class Mirror:
    def __init__(self, config):
        self.cache, self.reference = jaxkv.init(config), Reference(config)
        self.group_of, self.names, self.checkpoints = groups_of(config).group_of, {}, {}
        self.offset = 0  # Of the counts that the reference keeps outside its totals.

    def admit(self, slots, prompts, salts=(), lengths=None):
        slots, (tokens, usual), salts = rows(slots), padded(prompts), rows(salts, "")
        lengths, salt = lengths or usual, np.stack([jaxkv.make_salt(part) for part in salts])
        looked_up = jaxkv.lookup(self.cache, tokens, lengths, salt=salt)
        self.cache, got = jaxkv.admit(self.cache, slots, tokens, lengths, salt=salt)
        cached, statuses = self.reference.admit(slots, tokens, lengths, salts)
        assert (got.cached.tolist(), got.status.tolist()) == (cached, statuses)
        admitted = (np.array(slots) >= 0) & (np.array(statuses) == 0)
        assert np.where(admitted, looked_up, 0).tolist() == cached
        self.compare()
        return cached

    def allocate(self, slots, new_tokens, counts=None, tentative=0):
        """Opens and writes a step, and returns what `commit` needs."""
        slots, (tokens, usual) = rows(slots), padded(new_tokens)
        counts = counts or usual
        self.cache, step = jaxkv.allocate(self.cache, slots, tokens, counts, tentative=tentative)
        assert step.status.tolist() == self.reference.allocate(slots, tokens, counts, step)
        keys = np.full((len(self.group_of), ROWS, WIDTH), np.nan, np.float32)
        positions = np.zeros((ROWS, WIDTH), int)
        for row, slot in enumerate(slots):
            seq = self.reference.seqs.get(slot)
            if seq and seq.step is step and slot not in slots[:row]:
                for nth in range(len(seq.pending)):
                    history = seq.seen_by(len(seq.tokens) + nth)
                    keys[:, row, nth] = [checksum(seq.world, n, history) for n in range(len(keys))]
                    positions[row, nth] = len(history) - 1
        np.testing.assert_array_equal(step.positions, positions)
        np.testing.assert_array_equal(step.mask, np.isfinite(keys[0]))
        self.cache = _write_all(self.cache, step, keys)
        self.compare()
        return slots, step

    def commit(self, slots, step, trim=True, accepted=None):
        self.cache = jaxkv.commit(self.cache, step, accepted=accepted, trim=trim)
        self.reference.commit(slots, step, trim, accepted)
        self.compare()

    def overwrite(self, step):
        """Writes NaN through a step that is over, which must reach nobody."""
        keys = np.full((len(self.group_of), ROWS, WIDTH), np.nan, np.float32)
        self.cache = _write_all(self.cache, step, keys)
        self.compare()

    def start(self, slots, prompts, salts=(), trim=True):
        cached = self.admit(slots, prompts, salts)
        rests = [prompt[done:] for prompt, done in zip(prompts, cached, strict=False)]
        self.commit(*self.allocate(slots, rests), trim)
        return cached[: len(slots)]

    def remember(self, prompt):
        (cached,) = self.start([3], [prompt])
        self.call("release", rows([3]))
        return cached

    def call(self, name, *arguments, **options):
        """Any function whose arguments need no translating. Returns its status, if it has one."""
        result = getattr(jaxkv, name)(self.cache, *arguments, **options)
        statuses = getattr(self.reference, name)(*arguments, **options)
        self.cache = result if statuses is None else result[0]
        assert statuses is None or result[1].tolist() == statuses
        self.compare()
        return statuses

    def compare(self):
        cache, ref, config = self.cache.replace(tapes=()), self.reference, self.cache.config
        jaxkv.check(cache)
        stats, lengths, free, order, layers, checkpoints = jax.device_get(_observe(cache))
        cached, others = ref.pool.order, ref.checkpoints
        assert (stats.cached_blocks, stats.blank_blocks) == (len(cached), ref.pool.blank)
        assert (stats.kept_blocks, stats.kept_checkpoints) == (len(ref.pool.kept), len(others.kept))
        assert stats.cached_checkpoints == len(others.order)
        assert stats.held_checkpoints == others.size - others.idle
        assert stats.checkpoint_evictions == self.offset + others.evictions
        assert stats.used_blocks == config.num_blocks - ref.pool.idle
        assert {name: getattr(stats, name) for name in ref.totals} == ref.totals
        assert stats.stateless_tokens == self.offset + ref.stateless_tokens
        assert stats.evictions == self.offset + ref.pool.evictions
        for slot in range(config.max_seqs):
            seq = ref.seqs.get(slot)
            end = len(seq.tokens + seq.pending) if seq else 0
            assert lengths[slot] == (len(seq.tokens) if seq else -1)
            assert free[slot] == min(-end % ref.size, config.max_seq_len - end)
            for layer, observed in enumerate(layers):
                own = jax.tree.map(lambda x, s=slot: x[s], observed)
                if self.group_of[layer] is not None:
                    self._compare_layer(seq, layer, *own)
                elif seq and not seq.pending:
                    history = seq.history(len(seq.tokens))
                    assert own == (checksum(seq.world, layer, history) if history else 0)
        if groups_of(config).size:
            assert [self.names[block] for block in order if block >= 0] == [b.name for b in cached]
        if checkpoints:
            self._compare_checkpoints(*checkpoints)

    def _compare_checkpoints(self, holds, order):
        pool = self.reference.checkpoints
        for slot, (ids, boundaries) in enumerate(zip(*holds, strict=True)):
            seq = self.reference.seqs.get(slot)
            for id, boundary, hold in zip(ids, boundaries, HOLDS, strict=True):
                assert (id >= 0) == bool(seq and hold in seq.holds)
                if id >= 0:
                    length, self.checkpoints[id] = seq.holds[hold]
                    assert boundary * self.reference.size == length
        assert [self.checkpoints[id] for id in order if id >= 0] == pool.order

    def _compare_layer(self, seq, layer, table, info, stored):
        ref, group = self.reference, self.group_of[layer]
        held, tokens = (sorted(seq.tables[group]), seq.tokens + seq.pending) if seq else ([], [])
        assert np.flatnonzero(table >= 0).tolist() == held
        for n in held:
            self.names[table[n]] = ref.name(seq.world, tokens, group, n)
        at = [p for p in range(len(tokens)) if p // ref.size in held]
        k, v, valid = stored
        assert np.flatnonzero(info.valid).tolist() == np.flatnonzero(valid).tolist() == at
        assert info.token_id[at].tolist() == [tokens[p] for p in at]
        assert info.block[at].tolist() == [table[p // ref.size] for p in at]
        assert info.offset[at].tolist() == [p % ref.size for p in at]
        expected = [checksum(seq.world, layer, seq.seen_by(p)) for p in at]
        assert k[at].ravel().tolist() == (-v[at]).ravel().tolist() == expected
