"""A small cache with something of everything that a file must hold."""

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

import jaxkv
from jaxkv.saving import container

CONFIG = jaxkv.CacheConfig(
    layers=[jaxkv.FullAttention(2, 4), jaxkv.SlidingWindow(2, 2, window=4)] * 2,
    num_blocks=32,
    max_seqs=4,
    max_seq_len=32,
    block_size=4,
)
FINGERPRINT = "tiny weights"
SALT = jaxkv.make_salt("tenant", 7)
NO_SALT = np.zeros(4, np.uint32)

EVICTED = list(range(900, 932))  # Written all over the pool, then evicted.
OLD = list(range(100, 117))  # Cached.
SALTED = list(range(200, 209))  # Cached under SALT.
RUNNING = [*OLD[:5], 300, 301, 302, 303, 304]  # In slots 1 and 2, under NO_SALT.
UNPUBLISHED = list(range(400, 406))  # In slot 3, from before `invalidate`.


def heads(tokens, layer):
    """K and V `[..., heads, head_dim]` that tell the token, the layer and the place apart."""
    spec = CONFIG.layers[layer]
    place = np.arange(spec.num_kv_heads * spec.head_dim).reshape(spec.num_kv_heads, -1)
    k = np.asarray(tokens)[..., None, None] + layer / 8 + place / 64
    return k.astype(np.float32), -k.astype(np.float32)


def row(tokens):
    return np.array([[*tokens] + [0] * (CONFIG.max_seq_len - len(tokens))], np.int32)


def written(cache, slot, tokens):
    """The cache with an open step that holds `tokens`, and that step."""
    cache, step = jaxkv.allocate(cache, [slot], row(tokens), [len(tokens)])
    jaxkv.raise_for_status(step.status)
    for layer in range(len(CONFIG.layers)):
        cache = jaxkv.write(cache, step, layer, *heads(row(tokens), layer))
    return cache, step


def start(cache, slot, tokens, salt=NO_SALT):
    cache, admitted = jaxkv.admit(cache, [slot], row(tokens), [len(tokens)], salt=salt)
    return jaxkv.commit(*written(cache, slot, tokens[int(admitted.cached[0]) :]))


def serve(cache, tokens, salt=NO_SALT):
    return jaxkv.release(start(cache, 0, tokens, salt), [0])


def hit(cache, tokens, salt=NO_SALT):
    return int(jaxkv.admit(cache, [0], row(tokens), [len(tokens)], salt=salt)[1].cached[0])


def build():
    cache = jaxkv.init(CONFIG, key=jax.random.key(5))
    cache = serve(serve(cache, EVICTED), EVICTED[::-1])
    cache = jaxkv.invalidate(start(cache, 3, UNPUBLISHED))
    cache = serve(serve(cache, OLD), SALTED, SALT)
    return start(start(cache, 1, RUNNING), 2, RUNNING)


def read_all(cache):
    """Every layer of every slot, as NumPy arrays."""
    slots = jnp.arange(cache.config.max_seqs)
    return jax.device_get([jaxkv.read(cache, slots, n) for n in range(len(cache.config.layers))])


def rewrite(path, tensors=None, **metadata):
    """Changes a file's tensors or metadata, and gives it checksums that agree."""
    with safe_open(path, "numpy") as file:
        metadata = file.metadata() | metadata
    tensors = {n: x for n, x in (tensors or load_file(path)).items() if n != "checksums"}
    layout = {name: container.Tensor(x.dtype, x.shape) for name, x in tensors.items()}
    with open(path, "w+b") as file:
        container.write(file, metadata, layout, [(name, 0, x) for name, x in tensors.items()])


def as_version_2(path):
    """Rewrites a file without the tensors that came with version 3."""
    newer = "model", "adopter", "awaits_adoption", "block_gaps"
    rewrite(path, {n: x for n, x in load_file(path).items() if n not in newer}, version="2")
