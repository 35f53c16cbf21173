import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkv
from jaxkv.blocks import digest
from tests.cache.mirror import FULL


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x9C6CA96A, 0xE17EAE66, 0xFC10ECD4, 0x5256A7D8]),
        (0xFFFFFFFF, [0x2A881696, 0x57012287, 0xF6C7446E, 0xA16A6732]),
    ],
)
def test_threefry_gives_the_known_answers_of_random123(word, expected):
    key = jnp.full(4, np.uint32(word))
    assert [int(lane) for lane in digest.threefry(key, tuple(key))] == expected


def test_every_token_its_place_the_number_and_the_key_change_every_lane():
    tokens = np.concatenate([np.eye(5, dtype=np.int32), np.zeros((2, 5), np.int32)])
    number = np.array([0] * 6 + [1], np.int32)
    terms = np.concatenate([digest.term(np.full(4, k, np.uint32), number, tokens) for k in (0, 1)])
    assert len(np.unique(terms)) == terms.size


def test_the_key_seeds_the_hash():
    keys = [None, jax.random.key(1), jax.random.PRNGKey(1), jax.random.key(2)]
    none, typed, raw, other = (jaxkv.init(FULL, key=key).block_state.key.tolist() for key in keys)
    assert none != typed == raw != other


def test_salts_differ_by_type_and_boundary():
    parts = [(), ("",), ("ab", "c"), ("a", "bc"), ("1",), (b"1",), (1,), (-1,), (2**80,)]
    salts = [jaxkv.make_salt(*part) for part in parts]
    assert {(salt.dtype, salt.shape) for salt in salts} == {(np.dtype(np.uint32), (4,))}
    assert len({salt.tobytes() for salt in salts}) == len(parts)
    assert (jaxkv.make_salt(np.int64(1)) == jaxkv.make_salt(1)).all()
    with pytest.raises(TypeError, match="str, bytes or int, got float"):
        jaxkv.make_salt(1.0)
