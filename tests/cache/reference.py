"""The contract in plain Python: lists and dictionaries, one row and one block at a time."""

import collections
import dataclasses
import itertools
import math

from jaxkv import RecurrentState, Status
from jaxkv.blocks import endings
from jaxkv.blocks.checkpoints import BASE_COST, MOST_USES
from jaxkv.config import groups_of
from tests.kinds import first_seen

HOLDS = "prompt end", "latest", "junction"


@dataclasses.dataclass(eq=False)
class Block:
    """A block, or a checkpoint."""

    holders: int = 1
    name: tuple | None = None  # Set while it is findable.
    is_passed: bool = True  # Of a checkpoint: nothing has ended or resumed there.
    is_junction: bool = False
    is_kept: bool = False
    reviews: int = 0  # Those of its pool, when it was last let go.
    cost: int = 0
    uses: int = 1
    priority: int = 0  # It stays 0 in a block, and so blocks go by age.


class Pool:
    def __init__(self, size):
        self.size, self.blank, self.spare, self.cached, self.kept = size, size, [], [], []
        self.index, self.evictions, self.floor = {}, 0, 0
        self.reviews = self.reviewed_at = 0

    @property
    def order(self):
        """Of eviction."""
        return (
            self.spare + sorted(self.cached, key=lambda b: max(b.priority, self.floor)) + self.kept
        )

    @property
    def idle(self):
        return self.blank + len(self.order)

    def list(self, block, name):
        self.index[name], block.name = block, name

    def unlist(self, block):
        self.index.pop(block.name, None)
        block.name = None

    def leave(self, block):
        next(tier for tier in (self.spare, self.cached, self.kept) if block in tier).remove(block)

    def evict(self, count):
        for block in self.order[: max(count, 0)]:
            if block in self.cached:
                self.floor = max(self.floor, block.priority)
            self.leave(block)
            self.unlist(block)
            self.blank += 1
            self.evictions += 1

    def take(self):
        assert self.idle, "a row was served that the pool has no block for"
        self.evict(0 if self.blank else 1)
        self.blank -= 1
        return Block()

    def hold(self, block):
        if not block.holders:
            self.leave(block)
        block.holders += 1
        return block

    def drop(self, block, spare=False):
        block.holders, block.reviews = block.holders - 1, self.reviews
        if block.cost:
            block.priority = self.floor + (block.cost + BASE_COST) * min(block.uses, MOST_USES)
        if not block.holders and block.name:
            (self.kept if block.is_kept else self.spare if spare else self.cached).append(block)
        elif not block.holders:
            self.blank += 1

    def limit_kept(self, evictions, period):
        count = len(self.kept) - math.ceil(0.75 * self.size)
        if evictions - self.reviewed_at >= period:
            count = max(count, sum(block.reviews < self.reviews for block in self.kept))
            self.reviews, self.reviewed_at = self.reviews + 1, evictions
        for _ in range(count):
            self.cached.append(self.kept.pop(0))
            self.cached[-1].is_kept = False

    def invalidate(self):
        for block in [*self.index.values()]:
            self.unlist(block)
        self.blank, self.spare, self.cached, self.kept = self.idle, [], [], []


@dataclasses.dataclass(eq=False)
class Sequence:
    world: tuple  # The salt and the weights.
    tokens: list
    tables: list  # For each group, from logical block to Block.
    resume: tuple
    holds: dict  # From each of HOLDS to a length and its checkpoint.
    pending: list = dataclasses.field(default_factory=list)
    step: object = None
    publishes: bool = True
    # What a compaction has left: the history of each token that was kept, and of them all.
    kept: list = dataclasses.field(default_factory=list)
    before: list = dataclasses.field(default_factory=list)

    def history(self, length):
        """All that was fed up to one of its lengths, dropped or not."""
        return self.before + (self.tokens + self.pending)[len(self.kept) : length]

    def seen_by(self, place):
        return self.kept[place] if place < len(self.kept) else self.history(place + 1)


class Reference:
    def __init__(self, config):
        self.config, self.size, self.specs = config, config.block_size, groups_of(config).specs
        self.is_recurrent = any(isinstance(spec, RecurrentState) for spec in config.layers)
        self.pool, self.checkpoints = Pool(config.num_blocks), Pool(config.num_checkpoints or 0)
        self.seqs, self.weights = {}, 0
        self.totals = dict.fromkeys(("prompt_tokens", "hit_tokens", "refusals"), 0)
        self.stateless_tokens = 0

    def name(self, world, tokens, group, logical_block):
        return world, group, tuple(tokens[: (logical_block + 1) * self.size])

    def needed(self, group, length):
        """The logical blocks that a group needs in order to go on from `length`."""
        return range(first_seen(self.specs[group], length) // self.size, -(-length // self.size))

    def drop_from(self, seq, lowest):
        entries = [(n, g) for g, table in enumerate(seq.tables) for n in table if n >= lowest]
        for logical_block, group in sorted(entries, key=lambda entry: (-entry[0], entry[1])):
            self.pool.drop(seq.tables[group].pop(logical_block))

    def let_go(self, seq, *holds):
        for hold in HOLDS:
            if hold in holds and hold in seq.holds:
                _, checkpoint = seq.holds.pop(hold)
                self.checkpoints.drop(checkpoint, spare=checkpoint.is_passed)

    # Rows

    def statuses(self, slots, error, live=True):
        """Each row's status: that of its slot, or else `error(row)`."""
        statuses = []
        for row, slot in enumerate(slots):
            usable = 0 <= slot < self.config.max_seqs and (slot in self.seqs) == live
            if slot == -1:
                statuses.append(Status.OK)
            elif not usable or slot in slots[:row]:
                statuses.append(Status.BAD_SEQ)
            elif live and self.seqs[slot].pending:
                statuses.append(Status.UNCOMMITTED)
            else:
                statuses.append(error(row) or Status.OK)
        return statuses

    def serve(self, slots, statuses, needs=lambda row, served: 0, frees=lambda row, served: 0):
        """Refuses rows for want of blocks, one after another, and returns those that are left."""
        idle, short, served = self.pool.idle, False, []
        for row, slot in enumerate(slots):
            if slot != -1 and statuses[row] == Status.OK:
                need, gain = needs(row, served), frees(row, served)
                short = short or need > idle + gain
                if short and need:
                    statuses[row] = Status.OUT_OF_BLOCKS
                else:
                    served.append(row)
                    idle += gain - need
        self.totals["refusals"] += sum(map(bool, statuses))
        return served

    # The calls

    def hit(self, world, prompt, groups, needs_checkpoint=False):
        def has(group, logical_block):
            return self.name(world, prompt, group, logical_block) in self.pool.index

        def resumes(blocks):
            length = blocks * self.size
            return (
                all(has(g, n) for g in groups for n in self.needed(g, length))
                and any(has(g, blocks - 1) for g in groups)
                and (not needs_checkpoint or (world, *prompt[:length]) in self.checkpoints.index)
            )

        return max(filter(resumes, range(1, (len(prompt) - 1) // self.size + 1)), default=0)

    def admit(self, slots, tokens, lengths, salts):
        def error(row):
            if not 0 < lengths[row] <= len(tokens[row]):
                return Status.BAD_LENGTH
            return lengths[row] > self.config.max_seq_len and Status.TOO_LONG

        statuses, cached = self.statuses(slots, error, live=False), [0] * len(slots)
        groups = range(len(self.specs))
        full = [g for g in groups if not first_seen(self.specs[g], self.config.max_seq_len)]
        for row in self.serve(slots, statuses):
            world, prompt = (salts[row], self.weights), tokens[row][: lengths[row]]
            hit = self.hit(world, prompt, groups, self.is_recurrent)
            length = cached[row] = hit * self.size
            tables = [
                {
                    n: self.pool.hold(self.pool.index[self.name(world, prompt, g, n)])
                    for n in self.needed(g, length)
                }
                for g in groups
            ]
            holds = self.start_from(world, prompt, length) if hit and self.is_recurrent else {}
            resume = hit, self.hit(world, prompt, full or groups), (len(prompt) - 1) // self.size
            self.seqs[slots[row]] = Sequence(world, prompt[:length], tables, resume, holds)
            self.totals["prompt_tokens"] += len(prompt)
            self.totals["hit_tokens"] += length
            self.stateless_tokens += self.hit(world, prompt, groups) * self.size - length
        return cached, statuses

    def start_from(self, world, prompt, length):
        pool, is_repeat = self.checkpoints, length >= len(prompt) - self.size
        found = {n: c for n in range(length + 1) if (c := pool.index.get((world, *prompt[:n])))}
        holds = {"prompt end" if is_repeat else "latest": length}
        junction = max((n for n, c in found.items() if c.is_junction), default=None)
        if junction and (is_repeat or junction == length):
            holds["junction"] = junction
        found[length].is_passed = False
        found[length].uses += 1
        return {hold: (n, pool.hold(found[n])) for hold, n in holds.items()}

    def allocate(self, slots, tokens, counts, step):
        def error(row):
            if not 0 <= counts[row] <= len(tokens[row]):
                return Status.BAD_LENGTH
            end = len(self.seqs[slots[row]].tokens) + counts[row]
            return end > self.config.max_seq_len and Status.TOO_LONG

        def fresh(row):
            length = len(self.seqs[slots[row]].tokens)
            return range(-(-length // self.size), -(-(length + counts[row]) // self.size))

        statuses = self.statuses(slots, error)
        for row in self.serve(slots, statuses, lambda row, _: len(fresh(row)) * len(self.specs)):
            seq = self.seqs[slots[row]]
            for table in seq.tables:
                table.update({logical_block: self.pool.take() for logical_block in fresh(row)})
            seq.pending, seq.step = tokens[row][: counts[row]], step
        return statuses

    def commit(self, slots, step, trim, accepted=None):
        seqs = {s: self.seqs[s] for s in slots if s in self.seqs}
        seqs = {s: seq for s, seq in seqs.items() if seq.step is step and seq.pending}
        for slot, seq in seqs.items() if accepted else ():
            del seq.pending[accepted[slots.index(slot)] :]
            self.drop_from(seq, -(-len(seq.tokens + seq.pending) // self.size))
        seqs = {s: seq for s, seq in seqs.items() if seq.pending}
        for seq in seqs.values():
            low = len(seq.tokens) // self.size
            seq.tokens, seq.pending = seq.tokens + seq.pending, []
            if seq.publishes:
                for logical_block in range(low, len(seq.tokens) // self.size):
                    self.publish(seq, logical_block)
        if self.is_recurrent:
            self.checkpoint([seq for seq in seqs.values() if len(seq.tokens) % self.size == 0])
        if trim:
            self.trim(list(seqs))

    def publish(self, seq, logical_block):
        for group, table in enumerate(seq.tables):
            name = self.name(seq.world, seq.tokens, group, logical_block)
            if name in self.pool.index:
                self.pool.drop(table[logical_block])
                table[logical_block] = self.pool.hold(self.pool.index[name])
            else:
                self.pool.list(table[logical_block], name)

    def checkpoint(self, seqs):
        """Those that find one hold it. Then all let go of their last, and the rest take one."""
        pool, names = self.checkpoints, [seq.publishes and (seq.world, *seq.tokens) for seq in seqs]
        found = [name in pool.index and pool.hold(pool.index[name]) for name in names]
        places = [{s.resume[1]: "junction", s.resume[2]: "prompt end"} for s in seqs]
        holds = [
            at.get(len(s.tokens) // self.size, "latest") for s, at in zip(seqs, places, strict=True)
        ]
        for seq, hold in zip(seqs, holds, strict=True):
            self.let_go(seq, hold, "latest")
        for seq, hold, name, checkpoint in zip(seqs, holds, names, found, strict=True):
            if not checkpoint and name in pool.index:  # An earlier row has just taken it.
                checkpoint = pool.hold(pool.index[name])
            elif not checkpoint and pool.idle:
                checkpoint = pool.take()
                boundary = len(seq.tokens) // self.size
                earlier = [0, seq.resume[0], *(n // self.size for n, _ in seq.holds.values())]
                checkpoint.cost = boundary - max(n for n in earlier if n < boundary)
                checkpoint.uses += hold == "junction"
                if seq.publishes:
                    pool.list(checkpoint, name)
            if checkpoint:
                seq.holds[hold] = len(seq.tokens), checkpoint
                checkpoint.is_passed &= hold == "latest"
                checkpoint.is_junction |= hold == "junction"

    def trim(self, slots):
        for seq in (self.seqs[slot] for slot in slots if slot in self.seqs):
            firsts = [self.needed(g, len(seq.tokens)).start for g in range(len(seq.tables))]
            entries = [(g, n) for g, table in enumerate(seq.tables) for n in table if n < firsts[g]]
            for group, n in sorted(entries, key=lambda e: (firsts[e[0]] - e[1], e[0])):
                wanted = any(n in self.needed(group, at * self.size) for at in seq.resume)
                self.pool.drop(seq.tables[group].pop(n), spare=not wanted)

    def fork(self, parents, children):
        def error(row):
            if parents[row] not in self.seqs:
                return Status.BAD_SEQ
            return bool(self.seqs[parents[row]].pending) and Status.UNCOMMITTED

        def needs(row, _):
            return len(self.specs) if len(self.seqs[parents[row]].tokens) % self.size else 0

        children = [-1 if p == -1 else c for p, c in zip(parents, children, strict=True)]
        statuses, pool = self.statuses(children, error, live=False), self.pool
        for row in self.serve(children, statuses, needs):
            parent = self.seqs[parents[row]]
            full = len(parent.tokens) // self.size
            tables = [
                {n: pool.hold(block) if n < full else pool.take() for n, block in table.items()}
                for table in parent.tables
            ]
            holds = {hold: (n, self.checkpoints.hold(c)) for hold, (n, c) in parent.holds.items()}
            self.seqs[children[row]] = dataclasses.replace(parent, tables=tables, holds=holds)
        return statuses

    def checkpoint_at(self, seq, length):
        own = [seq.holds[hold] for hold in HOLDS if hold in seq.holds]
        name = seq.publishes and (seq.world, *seq.tokens[:length])
        return dict(own).get(length) or self.checkpoints.index.get(name)

    def rollback(self, slots, lengths):
        def error(row):
            seq, length = self.seqs[slots[row]], lengths[row]
            if not 0 <= length <= len(seq.tokens):
                return Status.BAD_LENGTH
            tables, cut = seq.tables, length // self.size
            is_lost = any(n not in t for g, t in enumerate(tables) for n in self.needed(g, length))
            is_lost |= cut < len(seq.tokens) // self.size and not any(cut in t for t in tables)
            if self.is_recurrent and length < len(seq.tokens):
                is_lost |= not self.checkpoint_at(seq, length)
            return length > 0 and (is_lost or length < len(seq.kept)) and Status.TRIMMED

        def blocks(row, is_wanted):
            tables = self.seqs[slots[row]].tables
            return [block for table in tables for n, block in table.items() if is_wanted(n)]

        def cut(row):
            return blocks(row, lambda n: n * self.size < lengths[row] < (n + 1) * self.size)

        def tail(row):
            return blocks(row, lambda n: n * self.size >= lengths[row])

        def others(blocks, served):
            left = collections.Counter(b for row in served for b in cut(row) + tail(row))
            return [block.holders - left[block] - 1 for block in blocks]

        statuses = self.statuses(slots, error)
        served = self.serve(
            slots,
            statuses,
            needs=lambda row, served: sum(map(bool, others(cut(row), served))),
            frees=lambda row, served: others(tail(row), served).count(0),
        )
        seqs = {row: self.seqs[slots[row]] for row in served}
        self.rewind([(s, lengths[row]) for row, s in seqs.items() if lengths[row] < len(s.tokens)])
        for row, seq in seqs.items():
            seq.tokens = seq.tokens[: lengths[row]]
            if not seq.tokens:
                seq.kept, seq.before = [], []
            self.drop_from(seq, -(-lengths[row] // self.size))
        for row, seq in seqs.items():
            for table, block in zip(seq.tables, cut(row), strict=False):
                if block.holders > 1:
                    self.pool.drop(block)
                    table[lengths[row] // self.size] = self.pool.take()
                else:
                    self.pool.unlist(block)
        return statuses

    def rewind(self, moves):
        found = [self.checkpoint_at(seq, length) for seq, length in moves]
        for checkpoint in filter(None, found):
            self.checkpoints.hold(checkpoint)
        for (seq, length), checkpoint in zip(moves, found, strict=True):
            self.let_go(seq, "latest", *(hold for hold, (n, _) in seq.holds.items() if n > length))
            if checkpoint:
                seq.holds["latest"] = length, checkpoint

    def release(self, slots, keep=False):
        flags = keep or [False] * len(slots)
        keeps = {s: flags[slots.index(s)] for s in slots if s in self.seqs}
        seqs = {self.seqs.pop(slot): is_kept for slot, is_kept in keeps.items()}
        self.keep_trimmed([seq for seq, is_kept in seqs.items() if is_kept and seq.publishes])
        for seq in filter(seqs.get, seqs):
            for block in [b for table in seq.tables for b in table.values()]:
                block.is_kept = True
            for _, checkpoint in seq.holds.values():
                checkpoint.is_kept = True
        self.let_go_of_all(seqs)
        for pool in self.pool, self.checkpoints:
            pool.limit_kept(self.pool.evictions, endings.TURNOVERS_A_REVIEW * self.pool.size)

    def let_go_of_all(self, seqs):
        for seq in seqs:
            for _, checkpoint in seq.holds.values():
                checkpoint.is_passed = False
        for seq in seqs:
            self.drop_from(seq, 0)
            self.let_go(seq, *HOLDS)

    def keep_trimmed(self, seqs):
        """All sequences go back from their ends together, each until no group has a block."""
        walks = []
        for seq in seqs:
            end, groups = len(seq.tokens) // self.size, range(len(seq.tables))
            points = [n * self.size for n in (*seq.resume, end) if n <= end]
            walks.append([])
            for n in reversed(range(end)):
                found = [
                    self.pool.index.get(self.name(seq.world, seq.tokens, g, n)) for g in groups
                ]
                is_needed = [any(n in self.needed(g, at) for at in points) for g in groups]
                trimmed = [g for g in groups if n not in seq.tables[g] and is_needed[g]]
                walks[-1].append([found[g] for g in trimmed if found[g]])
                if not any(found):
                    break
        for blocks in itertools.zip_longest(*walks, fillvalue=[]):
            for block in [self.pool.hold(block) for own in blocks for block in own]:
                block.is_kept = True
                self.pool.drop(block)

    def compact(self, slots, kept, counts):
        def error(row):
            places = [-1, *kept[row][: counts[row]], len(self.seqs[slots[row]].tokens)]
            is_sound = 0 <= counts[row] <= len(kept[row]) and places == sorted(set(places))
            return not is_sound and Status.BAD_LENGTH

        def demand(row):
            held = [block for table in self.seqs[slots[row]].tables for block in table.values()]
            unshared = sum(block.holders == 1 for block in held)
            return -(-counts[row] // self.size) * len(self.specs) - unshared

        statuses = self.statuses(slots, error)
        served = self.serve(
            slots, statuses, lambda row, _: max(demand(row), 0), lambda row, _: max(-demand(row), 0)
        )
        self.let_go_of_all([self.seqs[slots[row]] for row in served])
        for row in served:
            seq, places = self.seqs[slots[row]], kept[row][: counts[row]]
            seq.kept, seq.before = list(map(seq.seen_by, places)), seq.history(len(seq.tokens))
            seq.tokens, seq.resume, seq.publishes = [seq.tokens[p] for p in places], (0,) * 3, False
            for table in seq.tables:
                table.update({n: self.pool.take() for n in range(-(-len(places) // self.size))})
        return statuses

    def evict(self, count):
        self.pool.evict(count)

    def invalidate(self):
        self.pool.invalidate()
        self.checkpoints.invalidate()
        self.weights += 1
        for seq in self.seqs.values():
            seq.publishes = False
