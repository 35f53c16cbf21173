"""Inputs and vectors as part of a prefix, in a loop of one's own."""

import jax
import numpy as np
import pytest

import jaxkv
from jaxkv import Status
from tests.generation.attached import image, stack

CONFIG = jaxkv.CacheConfig([jaxkv.FullAttention(1, 8)], 64, 4, 32, 4)
TOKENS = np.arange(24)[None]
RUN, CAUSAL = (stack(image(0, 6, 7, bidirectional)) for bidirectional in (True, False))


def empty():
    return jaxkv.init(CONFIG, key=jax.random.key(0))


def feed(cache, *ends, slot=0, **attachments):
    for end in ends:
        start = int(jaxkv.seq_lengths(cache)[slot])
        tokens = np.roll(TOKENS, -start)
        cache, step = jaxkv.allocate(cache, [slot], tokens, [end - start], **attachments)
        jaxkv.raise_for_status(step)
        cache = jaxkv.commit(cache, step)
    return cache


def admitted(cache=None, **attachments):
    return jaxkv.admit(cache or empty(), [0], TOKENS, [24], **attachments)[0]


def hit(cache, tokens=TOKENS, **attachments):
    return int(jaxkv.lookup(cache, tokens, [24], **attachments)[0])


def digest(cache):
    return np.asarray(cache.block_state.seqs.digest[0])


def test_only_equal_inputs_hit():
    inputs = {"adapter": [3], "scale": np.float32([[0.5, 0.0]])}
    cache = feed(admitted(inputs=inputs), 24, inputs=inputs)
    assert hit(cache, inputs=inputs) == hit(cache, inputs=inputs | {"adapter": 3}) == 20
    others = {"adapter": [4]}, {"adapter": np.uint32([3])}, {"scale": [[0.5, -0.0]]}, {"more": 0}
    assert {hit(cache, inputs=inputs | other) for other in others} == {0}
    assert hit(cache) == hit(cache, inputs=inputs, salt=jaxkv.make_salt("a")) == 0


@pytest.mark.parametrize("later", [{}, {"inputs": [2]}])
def test_a_step_with_other_inputs_than_its_prompts_is_found_by_nobody(later):
    cache = feed(feed(admitted(inputs=[1]), 10, inputs=[1]), 24, **later)
    assert hit(cache, inputs=[1]) == 8 and hit(cache, **later) == 0
    assert hit(feed(admitted(), 24, inputs=[1])) == 0


@pytest.mark.parametrize("ends", [(24,), (7, 8, 9, 24), (3, 13, 14, 24)])
def test_a_digest_does_not_depend_on_the_steps(ends):
    cache = feed(admitted(embeddings=CAUSAL), *ends, embeddings=CAUSAL)
    shuffled = jax.tree.map(lambda x: x[:, ::-1], stack(image(0, 6, 7, False, width=9)))
    assert hit(cache, embeddings=CAUSAL) == hit(cache, embeddings=shuffled) == 20
    assert hit(cache) == hit(cache, embeddings=RUN) == 4


def test_one_bit_of_a_vector_changes_all_lanes_and_padding_none():
    def after(embeddings):
        return digest(feed(admitted(), 24, embeddings=embeddings))

    flipped = CAUSAL.vectors.copy()
    flipped.view(np.uint32)[0, 6, 7] ^= 1
    assert (after(CAUSAL) != after(CAUSAL.replace(vectors=flipped))).all()
    assert (after(None) == after(RUN.replace(positions=np.full((1, 7), -1)))).all()


def test_the_digests_of_saved_caches_stay_as_they_are():
    run = RUN.replace(vectors=np.arange(56, dtype=np.float32).reshape(1, 7, 8))
    options = {"inputs": {"adapter": [3]}, "embeddings": run}
    assert digest(feed(admitted(**options), 24, **options)).tolist() == [
        406047586,
        3098848764,
        2214625502,
        3598017099,
    ]


def test_neither_a_step_nor_a_hit_ends_inside_a_run():
    for count in 7, 12:
        cache, step = jaxkv.allocate(admitted(), [0], TOKENS, [count], embeddings=RUN)
        assert step.status == Status.BAD_LENGTH and jaxkv.stats(cache).used_blocks == 0
    with pytest.raises(jaxkv.CacheError, match="bidirectional run in one step"):
        jaxkv.raise_for_status(step)
    cache = feed(admitted(), 6, 13, 24, embeddings=RUN)
    assert [hit(cache, TOKENS + (at == TOKENS), embeddings=RUN) for at in (12, 14, 16)] == [
        4,
        4,
        16,
    ]


def test_runs_that_differ_in_their_last_vector_share_no_block():
    other = RUN.replace(vectors=RUN.vectors * (np.arange(7) < 6)[None, :, None])
    cache = jaxkv.admit(feed(admitted(), 24, embeddings=RUN), [1], TOKENS, [1])[0]
    tables = jaxkv.block_table(feed(cache, 24, slot=1, embeddings=other), 0)
    assert np.count_nonzero((tables[0] == tables[1]) & (tables[0] >= 0)) == 1


def test_a_step_shows_the_vectors_that_fall_in_it():
    cache, step = jaxkv.allocate(
        feed(admitted(), 5),
        [-1, 0],
        np.zeros(6, np.int32),
        [1, 4],
        inputs=[7, 8],
        embeddings=jax.tree.map(lambda x: x.repeat(2, 0), CAUSAL),
    )
    assert step.is_embedded.tolist() == [False, False, True, True, True, False]
    np.testing.assert_array_equal(step.embeddings[2:5], CAUSAL.vectors[0, :3])
    assert not step.embeddings[~step.is_embedded].any() and step.inputs.tolist() == [7, 8]
    plain = jaxkv.allocate(cache, [1], TOKENS, [1])[1]
    assert plain.inputs is plain.embeddings is plain.is_embedded is None


@pytest.mark.parametrize(("cut", "found"), [(14, 20), (13, 20), (10, 8), (4, 4), (2, 20)])
def test_a_rollback_never_leaves_a_false_hit(cut, found):
    cache = jaxkv.rollback(feed(admitted(), 15, embeddings=CAUSAL), [0], [cut])[0]
    cache = feed(jaxkv.evict(cache, 64), 24, embeddings=CAUSAL)
    assert hit(cache, embeddings=CAUSAL) == found and hit(cache) == 4


def test_a_rollback_keeps_the_vectors_of_the_first_block_apart():
    cache = empty()
    for slot in 0, 1:
        cache = jaxkv.admit(cache, [slot], TOKENS, [1])[0]
        cache = feed(cache, 9, slot=slot, embeddings=stack(image(slot, 0, 2)))
        cache = feed(jaxkv.evict(jaxkv.rollback(cache, [slot], [3])[0], 64), 24, slot=slot)
    assert hit(cache, embeddings=stack(image(1, 0, 2))) == 20 and hit(cache) == 0


def test_refused_tokens_take_their_vectors_with_them():
    cache, step = jaxkv.allocate(admitted(), [0], TOKENS, [12], tentative=5, embeddings=CAUSAL)
    cache = feed(jaxkv.commit(cache, step, accepted=[9]), 24, embeddings=CAUSAL)
    assert hit(cache, embeddings=CAUSAL) == 20


def test_a_fork_and_a_file_keep_the_vectors_of_a_part_filled_block(tmp_path):
    options = {"inputs": [5], "embeddings": RUN}
    jaxkv.save(tmp_path / "cache", feed(admitted(**options), 14, **options))
    cache = jaxkv.fork(jaxkv.restore(tmp_path / "cache"), [0], [1])[0]
    assert hit(feed(cache, 24, slot=1, inputs=[5]), **options) == 20


def test_a_repeated_position_is_refused():
    twice = RUN.replace(positions=np.array([[1, 2, 3, 3, 4, 5, 6]]))
    assert jaxkv.admit(empty(), [0], TOKENS, [24], embeddings=twice)[1].status == Status.BAD_LENGTH
    assert (
        jaxkv.allocate(admitted(), [0], TOKENS, [9], embeddings=twice)[1].status
        == Status.BAD_LENGTH
    )
