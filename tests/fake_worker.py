"""A scheduler's fake worker, whose cache holds a digest of each token and all before it.

Each block of a recurrent state holds its place in the state, and the digest of the last token.
"""

import itertools

from quantkit.kernels.layer_groups import LayerGroups
from quantkit.runtime.cache.manager import CacheManager
from quantkit.runtime.scheduler import ScheduledSequence, Scheduler


def digests(tokens):
    state, result = 0, []
    for token in tokens:
        state = hash((state, token))
        result.append(state)
    return result


# The windows of each group of layers: none, all, mixed, and of two sizes.
WINDOWS = [(None,), (1,), (17,), (None, 8), (None, None, 33), (40, 16)]


class FakeSequence(ScheduledSequence):
    def __init__(self, prompt, new=1, priority=0, score=False):
        super().__init__(prompt, priority, 0 if score else len(prompt) - 1)
        self.limit = len(prompt) + new
        self.positions_due = list(range(0 if score else len(prompt) - 1, self.limit - 1))


class Rig:
    def __init__(
        self, blocks, slots=0, budget=64, max_running=8, idle_limit=None, windows=(None,), state=0
    ):
        """A recurrent state takes `state` blocks."""
        self.groups, self.state = LayerGroups(windows), state
        self.context = self.groups.longest(blocks - state, budget, 200)
        cache = CacheManager(blocks, slots, idle_limit, self.groups, budget, state)
        self.pool, self.swap = cache.pool, cache.swap
        self.scheduler = Scheduler(cache, budget, max_running)
        self.cache = [[None] * 16 for _ in range(blocks)]
        self.swapped = [None] * slots
        self.finished = []
        self.tokens_run = 0
        self.drafts = itertools.repeat([])  # for each sequence that could have some, in turn

    def add(self, *args, **options):
        sequence = FakeSequence(*args, **options)
        self.scheduler.add(sequence)
        return sequence

    def step(self):
        plan = self.scheduler.schedule()
        self.draft(plan)
        size = sum(len(chunk.tokens) for chunk in plan.chunks)
        assert 0 < size <= self.scheduler.budget
        assert plan.sequences == self.scheduler.running, "a running sequence was left out"
        self.tokens_run += size
        saved = self.check_states(plan)
        for out, block, slot in plan.swaps:
            if out:
                self.swapped[slot] = list(self.cache[block])
            else:
                assert self.pool.references(block) == 1 or block in saved, "swapped into another's"
                self.cache[block] = list(self.swapped[slot])
        new = [self.run(*pair) for pair in zip(plan.sequences, plan.chunks, strict=True)]
        self.scheduler.update(plan, new)
        for sequence in plan.sequences:
            if len(sequence.tokens) == sequence.limit:
                assert not sequence.positions_due
                self.scheduler.remove(sequence)
                self.finished.append(sequence)
        return plan

    def draft(self, plan):
        spare = self.scheduler.budget - sum(len(chunk.tokens) for chunk in plan.chunks)
        for i, (sequence, chunk) in enumerate(zip(plan.sequences, plan.chunks, strict=True)):
            known = len(sequence.tokens)
            if chunk.start + len(chunk.tokens) == known:
                for token in next(self.drafts)[: min(spare, sequence.limit - known - 1)]:
                    spare -= self.scheduler.extend(plan, i, token)

    def check_states(self, plan):
        """The chunks of a step run at once. Returns the blocks of the states that one alone has."""
        sources = [{*chunk.state.source} for chunk in plan.chunks]
        saved = [[*itertools.chain(*chunk.state.saves.values())] for chunk in plan.chunks]
        assert sum(map(len, saved)) == len({*itertools.chain(*saved)}), "two saves share a block"
        for (i, own), (j, source) in itertools.product(enumerate(saved), enumerate(sources)):
            assert i == j or source.isdisjoint(own), "saved over another chunk's source"
        own = (each for each in sources if sources.count(each) == 1)
        return {*itertools.chain(*saved, *own)}

    def run_states(self, chunk, states):
        def contents(length):
            return [[("state", i, states[length - 1])] * 16 for i in range(self.state)]

        if chunk.start:
            found = [self.cache[block] for block in chunk.state.source]
            assert found == contents(chunk.start), "the state is that of other tokens"
        for length, blocks in chunk.state.saves.items():
            assert chunk.start < length <= len(states)
            for block, content in zip(blocks, contents(length), strict=True):
                self.cache[block] = content

    def run(self, sequence, chunk):
        stop = chunk.start + len(chunk.tokens)
        states = digests([*sequence.tokens[: chunk.start], *chunk.tokens])
        for group, (table, window) in enumerate(
            zip(chunk.tables, self.groups.windows, strict=True)
        ):
            blocks = dict(enumerate(table.blocks, table.first))
            seen = range(max(chunk.start + 1 - (window or stop), 0), chunk.start)
            read = {blocks[p // 16] for p in seen}
            assert all(map(self.pool.references, read)), "read a freed block"
            found = [self.cache[blocks[p // 16]][p % 16] for p in seen]
            assert found == [(group, states[p]) for p in seen], "the cache holds other tokens"
            for p in range(chunk.start, stop):
                assert self.pool.references(blocks[p // 16]) == 1, "wrote a shared block"
                self.cache[blocks[p // 16]][p % 16] = group, states[p]
        self.run_states(chunk, states)
        new = []
        for position in range(stop - chunk.outputs, stop):
            assert sequence.positions_due.pop(0) == position, "logits lost or repeated"
            if position >= len(sequence.tokens) - 1:
                new.append(states[position] % 2)
                if position + 1 < stop and chunk.tokens[position + 1 - chunk.start] != new[-1]:
                    break
        return new

    def drain(self, steps=5000):
        for _ in range(steps):
            if not self.scheduler.sequences:
                return
            self.step()
        raise AssertionError("some request never ended")


def hit(rig, prompt, new=1):
    """How much of a prompt was cached, and all the tokens once it is answered."""
    before, sequence = rig.scheduler.counts.cached_tokens, rig.add(prompt, new)
    rig.drain()
    return rig.scheduler.counts.cached_tokens - before, sequence.tokens
