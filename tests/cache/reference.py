"""The contract in plain Python: lists and dictionaries, one row and one block at a time."""

import dataclasses

from jaxkv import Status
from jaxkv.config import groups_of


@dataclasses.dataclass(eq=False)
class Block:
    holders: int = 1
    name: tuple | None = None  # Set while the block is findable.


@dataclasses.dataclass
class Sequence:
    world: tuple  # The salt and the weights.
    tokens: list
    tables: list  # For each group, from number to Block.
    resume: tuple
    pending: list = dataclasses.field(default_factory=list)
    step: object = None


class Reference:
    def __init__(self, config):
        self.config, self.size = config, config.block_size
        self.windows = [spec.window for spec in groups_of(config).specs]
        self.seqs, self.index, self.weights = {}, {}, 0
        self.blank, self.spare, self.cached = config.num_blocks, [], []
        self.totals = dict.fromkeys(("prompt_tokens", "hit_tokens", "evictions", "refusals"), 0)

    @property
    def idle(self):
        return self.blank + len(self.spare) + len(self.cached)

    def name(self, world, tokens, group, number):
        return world, group, tuple(tokens[: (number + 1) * self.size])

    def needed(self, group, length):
        """The numbers that a group needs in order to go on from `length`."""
        first = max(0, length - (self.windows[group] or length + 1) + 1)
        return range(first // self.size, -(-length // self.size))

    # Blocks

    def unlist(self, block):
        self.index.pop(block.name, None)
        block.name = None

    def evict(self, count):
        for _ in range(min(count, len(self.spare) + len(self.cached))):
            self.unlist((self.spare or self.cached).pop(0))
            self.blank += 1
            self.totals["evictions"] += 1

    def take(self):
        self.evict(0 if self.blank else 1)
        self.blank -= 1
        return Block()

    def hold(self, block):
        if not block.holders:
            (self.spare if block in self.spare else self.cached).remove(block)
        block.holders += 1
        return block

    def drop(self, block, spare=False):
        block.holders -= 1
        if not block.holders and block.name:
            (self.spare if spare else self.cached).append(block)
        elif not block.holders:
            self.blank += 1

    def drop_from(self, seq, lowest):
        cells = [(n, g) for g, table in enumerate(seq.tables) for n in table if n >= lowest]
        for number, group in sorted(cells, key=lambda cell: (-cell[0], cell[1])):
            self.drop(seq.tables[group].pop(number))

    # Rows

    def judge(self, slots, fault, live=True):
        """Each row's status: that of its slot, or else `fault(row)`."""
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
                statuses.append(fault(row) or Status.OK)
        return statuses

    def serve(self, slots, statuses, needs=lambda row: 0, frees=lambda row: 0):
        """Refuses rows for want of blocks, and returns those that are left."""
        idle, short, served = self.idle, False, []
        for row, slot in enumerate(slots):
            if slot != -1 and statuses[row] == Status.OK:
                idle += frees(row) - needs(row)
                short = short or idle < 0
                if short and needs(row):
                    statuses[row] = Status.OUT_OF_BLOCKS
                else:
                    served.append(row)
        self.totals["refusals"] += sum(map(bool, statuses))
        return served

    # The calls

    def hit(self, world, prompt, groups):
        def resumes(blocks):
            cells = [(g, n) for g in groups for n in self.needed(g, blocks * self.size)]
            return all(self.name(world, prompt, *cell) in self.index for cell in cells)

        return max(filter(resumes, range((len(prompt) - 1) // self.size + 1)))

    def admit(self, slots, tokens, lengths, salts):
        def fault(row):
            if not 0 < lengths[row] <= len(tokens[row]):
                return Status.BAD_LENGTH
            return lengths[row] > self.config.max_seq_len and Status.TOO_LONG

        statuses, cached = self.judge(slots, fault, live=False), [0] * len(slots)
        groups = range(len(self.windows))
        for row in self.serve(slots, statuses):
            world, prompt = (salts[row], self.weights), tokens[row][: lengths[row]]
            hit = self.hit(world, prompt, groups)
            full_hit = self.hit(world, prompt, [g for g in groups if not self.windows[g]])
            cached[row] = hit * self.size
            tables = [
                {
                    n: self.hold(self.index[self.name(world, prompt, g, n)])
                    for n in self.needed(g, cached[row])
                }
                for g in groups
            ]
            resume = (hit, full_hit, (len(prompt) - 1) // self.size)
            self.seqs[slots[row]] = Sequence(world, prompt[: cached[row]], tables, resume)
            self.totals["prompt_tokens"] += len(prompt)
            self.totals["hit_tokens"] += cached[row]
        return cached, statuses

    def allocate(self, slots, tokens, counts, step):
        def fault(row):
            if not 0 <= counts[row] <= len(tokens[row]):
                return Status.BAD_LENGTH
            end = len(self.seqs[slots[row]].tokens) + counts[row]
            return end > self.config.max_seq_len and Status.TOO_LONG

        def fresh(row):
            length = len(self.seqs[slots[row]].tokens)
            return range(-(-length // self.size), -(-(length + counts[row]) // self.size))

        statuses = self.judge(slots, fault)
        for row in self.serve(slots, statuses, lambda row: len(fresh(row)) * len(self.windows)):
            seq = self.seqs[slots[row]]
            for table in seq.tables:
                table.update({number: self.take() for number in fresh(row)})
            seq.pending, seq.step = tokens[row][: counts[row]], step
        return statuses

    def commit(self, slots, step, trim):
        seqs = {s: self.seqs[s] for s in slots if s in self.seqs}
        seqs = {s: seq for s, seq in seqs.items() if seq.step is step and seq.pending}
        for seq in seqs.values():
            low = len(seq.tokens) // self.size
            seq.tokens, seq.pending = seq.tokens + seq.pending, []
            if seq.world[1] == self.weights:
                for number in range(low, len(seq.tokens) // self.size):
                    self.publish(seq, number)
        if trim:
            self.trim(list(seqs))

    def publish(self, seq, number):
        for group, table in enumerate(seq.tables):
            name = self.name(seq.world, seq.tokens, group, number)
            if name in self.index:
                self.drop(table[number])
                table[number] = self.hold(self.index[name])
            else:
                self.index[name], table[number].name = table[number], name

    def trim(self, slots):
        for seq in (self.seqs[slot] for slot in slots if slot in self.seqs):
            firsts = [self.needed(g, len(seq.tokens)).start for g in range(len(seq.tables))]
            cells = [(g, n) for g, table in enumerate(seq.tables) for n in table if n < firsts[g]]
            for group, number in sorted(cells, key=lambda c: (firsts[c[0]] - c[1], c[0])):
                wanted = any(number in self.needed(group, at * self.size) for at in seq.resume)
                self.drop(seq.tables[group].pop(number), spare=not wanted)

    def fork(self, parents, children):
        def fault(row):
            if parents[row] not in self.seqs:
                return Status.BAD_SEQ
            return bool(self.seqs[parents[row]].pending) and Status.UNCOMMITTED

        def needs(row):
            return len(self.windows) if len(self.seqs[parents[row]].tokens) % self.size else 0

        children = [-1 if p == -1 else c for p, c in zip(parents, children, strict=True)]
        statuses = self.judge(children, fault, live=False)
        for row in self.serve(children, statuses, needs):
            parent = self.seqs[parents[row]]
            full = len(parent.tokens) // self.size
            tables = [
                {n: self.hold(block) if n < full else self.take() for n, block in table.items()}
                for table in parent.tables
            ]
            self.seqs[children[row]] = dataclasses.replace(parent, tables=tables)
        return statuses

    def rollback(self, slots, lengths):
        def fault(row):
            seq = self.seqs[slots[row]]
            if not 0 <= lengths[row] <= len(seq.tokens):
                return Status.BAD_LENGTH
            cells = [(t, n) for g, t in enumerate(seq.tables) for n in self.needed(g, lengths[row])]
            return any(number not in table for table, number in cells) and Status.TRIMMED

        def cut(row):
            if slots[row] == -1 or statuses[row] or not lengths[row] % self.size:
                return []
            return [table[lengths[row] // self.size] for table in self.seqs[slots[row]].tables]

        def needs(row):
            left = [block for earlier in range(row) for block in cuts[earlier]]
            return sum(block.holders - left.count(block) > 1 for block in cuts[row])

        def frees(row):
            tail = [(n, b) for table in self.seqs[slots[row]].tables for n, b in table.items()]
            return sum(n * self.size >= lengths[row] and b.holders == 1 for n, b in tail)

        statuses = self.judge(slots, fault)
        cuts = [cut(row) for row in range(len(slots))]
        served = self.serve(slots, statuses, needs, frees)
        for row in served:
            seq = self.seqs[slots[row]]
            seq.tokens = seq.tokens[: lengths[row]]
            self.drop_from(seq, -(-lengths[row] // self.size))
        for row in served:
            for table, block in zip(self.seqs[slots[row]].tables, cuts[row], strict=False):
                if block.holders > 1:
                    self.drop(block)
                    table[lengths[row] // self.size] = self.take()
                else:
                    self.unlist(block)
        return statuses

    def release(self, slots):
        for slot in slots:
            if slot in self.seqs:
                self.drop_from(self.seqs.pop(slot), 0)

    def invalidate(self):
        for block in list(self.index.values()):
            self.unlist(block)
        self.blank, self.spare, self.cached = self.idle, [], []
        self.weights += 1
