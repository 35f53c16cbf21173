"""128-bit digests of prefixes.

A prefix's digest is its salt's seed plus a keyed pseudo-random term for each block, in four uint32
lanes. Unlike a chain, a sum lets a whole prompt be hashed at once and a rollback subtract. Nobody
can craft a collision without the key.

Saved caches hold digests, so these functions are part of the file format.
"""

import hashlib
import numbers

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkv._xla.loops import iota

LANES = 4

Words = tuple[jax.Array, jax.Array, jax.Array, jax.Array]

# Threefry-4x32-20, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_KEY_PARITY = np.uint32(0x1BD11BDA)

_ODD = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F], np.uint32)


def threefry(key: jax.Array, words: Words) -> Words:
    """Encrypts four uint32 arrays of one shape under `key: uint32[4]`."""

    def mix(x: jax.Array, y: jax.Array, bits: int) -> tuple[jax.Array, jax.Array]:
        x = lax.add(x, y)
        left = lax.shift_left(y, np.uint32(bits))
        right = lax.shift_right_logical(y, np.uint32(32 - bits))
        return x, lax.bitwise_xor(lax.bitwise_or(left, right), x)

    keys = [key[lane] for lane in range(LANES)]
    keys.append(keys[0] ^ keys[1] ^ keys[2] ^ keys[3] ^ _KEY_PARITY)
    a, b, c, d = (lax.add(word, keys[lane]) for lane, word in enumerate(words))
    for done in range(1, 21):
        first, second = _ROTATIONS[(done - 1) % 8]
        (a, d), (c, b) = mix(a, b, first), mix(c, d, second)
        if done % 4 == 0:
            n = done // 4
            a, b, c, d = (lax.add(x, keys[(n + i) % 5]) for i, x in enumerate((a, b, c, d)))
            d = lax.add(d, np.uint32(n))
    return a, b, c, d


def seed(key: jax.Array, salt: jax.Array) -> jax.Array:
    """The digest of the empty prefix: `uint32[B, 4]` from `salt: uint32[B, 4]`."""
    # The key is inverted, so that no block of tokens gives the same term as a salt.
    return term(~key, jnp.zeros(len(salt), jnp.int32), salt)


def next_key(key: jax.Array) -> jax.Array:
    """Another key, as secret as this one."""
    return key + _ODD


@jax.jit
def term(key: jax.Array, logical_block: jax.Array, tokens: jax.Array) -> jax.Array:
    """`uint32[C, 4]`: what each of `tokens[C, block_size]` adds to a digest at its place."""
    low, high = jnp.split(jnp.pad(tokens, ((0, 0), (0, -tokens.shape[1] % 4))), 2, axis=1)
    words = jnp.broadcast_arrays(logical_block[:, None], iota(low.shape[1])[None], low, high)
    a, b, c, d = (word.astype(jnp.uint32) for word in words)
    # All four lanes are summed in one reduction, and the padding above gives it at least two items.
    # With a sum for each lane, or no sum, XLA on a CPU recomputes the rounds that the lanes share,
    # and takes a thousand times as long.
    sums = lax.reduce(threefry(key, (a, b, c, d)), (np.uint32(0),) * LANES, _add_lanes, (1,))
    return jnp.stack(sums, axis=1)


def table_offset(logical_block: jax.Array, group: jax.Array | int, groups: int) -> jax.Array:
    """`uint32[..., 4]`: what is added to a prefix's digest to list one group's block under it.

    Every layer group has a block of its own for the same prefix, and the index must tell
    them apart.
    """
    entry = (logical_block * groups + group).astype(jnp.uint32)[..., None]
    return entry * _ODD.reshape((1,) * (entry.ndim - 1) + (LANES,))


def scramble(values: jax.Array, places: jax.Array) -> jax.Array:
    """A quick uint32 hash of each value at its place. It has no key, and resists no attacker."""
    bits = values.astype(jnp.uint32) + places.astype(jnp.uint32) * _ODD[0]
    for odd in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ bits >> 16) * np.uint32(odd)
    return bits ^ bits >> 16


def _add_lanes(left: Words, right: Words) -> tuple[jax.Array, ...]:
    return tuple(map(lax.add, left, right))


def make_salt(*parts: str | bytes | int) -> np.ndarray:
    """A `uint32[4]` salt. Sequences share prefixes only if their salts are equal.

    Name whatever K and V depend on besides the tokens, or whoever must not share them:
    `make_salt("tenant-7", "adapter", 3)`. The parts' types and boundaries count.
    """
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            tag, data = b"s", part.encode(errors="surrogatepass")
        elif isinstance(part, bytes):
            tag, data = b"b", part
        elif isinstance(part, numbers.Integral):
            tag, data = b"i", b"%x" % int(part)
        else:
            raise TypeError(f"a salt's parts must be str, bytes or int, got {type(part).__name__}")
        hasher.update(tag + len(data).to_bytes(8, "little") + data)
    return np.frombuffer(hasher.digest(), "<u4", LANES).astype(np.uint32)
