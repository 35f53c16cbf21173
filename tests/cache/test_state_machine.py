"""Random lives of a tight pool, with bad rows among the good, against the plain Python model."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

from jaxkv.blocks import endings
from tests.cache.mirror import (
    CHUNKED,
    FULL,
    HYBRID,
    LATENT,
    MIXED,
    RECURRENT,
    ROWS,
    WIDTH,
    Mirror,
    padded,
    rows,
)
from tests.marks import exhaustive, slow
from tests.platforms import pretend_to_be_on

pytestmark = pytest.mark.usefixtures("small_chunks", "frequent_reviews")
CONFIGS = {
    "full": FULL,
    "mixed": MIXED,
    "chunked": CHUNKED,
    "hybrid": HYBRID,
    "latent": LATENT,
    "recurrent": RECURRENT,
}
seeds = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@pytest.fixture
def frequent_reviews(monkeypatch):
    """So that kept blocks lapse within a life."""
    monkeypatch.setattr(endings, "TURNOVERS_A_REVIEW", 1)
    endings.release.clear_cache()
    yield
    endings.release.clear_cache()


def tokens(rng, most):
    """Mostly zeros, so that prefixes, duplicates and near misses are all common."""
    return (rng.random(rng.integers(1, most + 1)) < 0.15).astype(int).tolist()


class Lives(RuleBasedStateMachine):
    def __init__(self, config):
        super().__init__()
        self.mirror, self.steps = Mirror(config), []
        self.seqs = self.mirror.reference.seqs

    def slots(self, rng, live, repeats=False):
        """Slots that are mostly as the call needs them."""
        fitting = [slot for slot in range(4) if (slot in self.seqs) == live]
        picked = rng.permutation(fitting * (ROWS if repeats else 1))[: rng.integers(1, ROWS + 1)]
        return [int(rng.integers(-2, 5) if rng.random() < 0.1 else s) for s in rows(picked)]

    def prompts(self, rng):
        return [tokens(rng, rng.choice([7, WIDTH])) for _ in range(ROWS)]

    @rule(rng=seeds, trim=st.booleans())
    def start(self, rng, trim):
        salts = rng.choice(["", "other"], ROWS, p=[0.9, 0.1]).tolist()
        self.mirror.start(self.slots(rng, live=False), self.prompts(rng), salts, trim)

    @rule(rng=seeds)
    def serve(self, rng):
        slots = self.slots(rng, live=False)
        self.mirror.start(slots, self.prompts(rng))
        self.mirror.call("release", slots, keep=(rng.random(ROWS) < 0.3).tolist())

    @rule(rng=seeds)
    def keep(self, rng):
        self.mirror.call("release", self.slots(rng, live=True), keep=[True] * ROWS)

    @precondition(lambda self: not self.mirror.cache.block_state.trims.any())
    @rule(rng=seeds)
    def compact(self, rng):
        slots, kept = self.slots(rng, live=True), []
        for slot in slots:
            length = len(self.seqs[slot].tokens) if slot in self.seqs else 3
            kept.append(np.flatnonzero(rng.random(length) < rng.choice([0.3, 0.9])).tolist())
        kept, counts = padded(kept)
        counts = [count + int(rng.integers(-2, 3)) * (rng.random() < 0.2) for count in counts]
        self.mirror.call("compact", slots, kept, counts)

    @rule(rng=seeds)
    def admit_any_length(self, rng):
        lengths = rng.integers(-1, WIDTH + 2, ROWS).tolist()
        self.mirror.admit(self.slots(rng, live=False), self.prompts(rng), lengths=lengths)

    @rule(rng=seeds, trim=st.booleans())
    def feed(self, rng, trim):
        counts = rng.choice([-1, 0, 1, 1, 1, 2, 3, 5, WIDTH + 1], ROWS).tolist()
        step = self.mirror.allocate(self.slots(rng, live=True), self.prompts(rng), counts)
        self.steps.append(step)
        if rng.random() < 0.85:
            self.mirror.commit(*step, trim)

    @rule(rng=seeds)
    def guess(self, rng):
        """Refuses up to the last four tokens of each row, and then commits once more."""
        counts = rng.choice([0, 1, 2, 3, 4, 6], ROWS)
        slots = self.slots(rng, live=True)
        step = self.mirror.allocate(slots, self.prompts(rng), counts.tolist(), tentative=4)
        for _ in range(2):
            accepted = np.maximum(counts - rng.integers(-1, 5, ROWS), 0)
            self.mirror.commit(*step, accepted=accepted.tolist())

    @rule(rng=seeds)
    def use_an_old_step(self, rng):
        if self.steps:
            slots, step = self.steps[rng.integers(len(self.steps))]
            self.mirror.commit(slots, step)
            self.mirror.overwrite(step)

    @rule(rng=seeds)
    def fork(self, rng):
        self.mirror.call("fork", self.slots(rng, True, repeats=True), self.slots(rng, False))

    @rule(rng=seeds)
    def rollback(self, rng):
        slots, back = self.slots(rng, live=True), rng.choice([-1, 0, 1, 1, 2, 3, 6])
        now = [len(self.seqs[slot].tokens) if slot in self.seqs else 0 for slot in slots]
        self.mirror.call("rollback", slots, [int(n - back - (rng.random() < 0.3)) for n in now])

    @rule(rng=seeds)
    def roll_back_forks_in_a_full_pool(self, rng):
        """Forks share full blocks, others take all idle ones, and then all cut in one call."""
        m, size = self.mirror, self.mirror.reference.size
        parent, filler, *children = rng.permutation(4).tolist()
        m.call("release", [parent, *children])
        m.start(
            [parent],
            [(rng.random(size * rng.integers(1, 4)) < 0.15).astype(int).tolist()],
            trim=False,
        )
        m.call("fork", rows([parent] * 2), rows(children))
        m.admit([filler], [[2]])
        for slot in [*children[: rng.integers(3)], *[filler] * 7, *children * 3]:
            if slot == filler or rng.random() < 0.5 or m.reference.pool.idle > 2:
                m.commit(*m.allocate([slot], [[slot + 2] * size]), trim=False)
            if not m.reference.pool.idle:
                break
        slots = rng.permutation([parent, *children]).tolist()
        m.call("rollback", slots, rng.integers(0, 3 * size, ROWS).tolist())

    @rule(rng=seeds)
    def feed_block_by_block(self, rng):
        """Steps that end on boundaries, and so leave checkpoints."""
        slots, size = self.slots(rng, live=True), self.mirror.reference.size
        for _ in range(rng.integers(1, 4)):
            now = [len(self.seqs[slot].tokens) if slot in self.seqs else 0 for slot in slots]
            new = [(rng.random(size - n % size) < 0.15).astype(int).tolist() for n in now]
            self.mirror.commit(*self.mirror.allocate(slots, new), trim=rng.random() < 0.5)

    @rule(rng=seeds, name=st.sampled_from(["release", "trim"]))
    def let_go(self, rng, name):
        self.mirror.call(name, self.slots(rng, live=True))

    @rule(count=st.integers(-1, 6))
    def forget(self, count):
        self.mirror.call(*(("invalidate",) if count == 6 else ("evict", count)))


@pytest.mark.parametrize(
    ("name", "platform", "lives"),
    [
        ("mixed", None, 10),  # These two have every kind of layer.
        ("hybrid", "gpu", 10),
        *(slow(name, None, 40) for name in CONFIGS),
        slow("mixed", "gpu", 40),
        *(
            exhaustive(name, "gpu", 40)
            for name in ("full", "chunked", "hybrid", "latent", "recurrent")
        ),
    ],
)
def test_the_cache_does_what_the_reference_does(name, platform, lives, monkeypatch):
    if platform:
        pretend_to_be_on(platform, monkeypatch)
    settings = hypothesis.settings(
        max_examples=lives,
        stateful_step_count=50,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    run_state_machine_as_test(lambda: Lives(CONFIGS[name]), settings=settings)
