"""A scheduler's fake worker, whose cache holds a digest of each token and all before it."""

import itertools
from dataclasses import replace

from quantkit.runtime.blocks import BlockPool
from quantkit.runtime.scheduler import Scheduler, Track


def digests(tokens):
    state, result = 0, []
    for token in tokens:
        state = hash((state, token))
        result.append(state)
    return result


class Request(Track):
    def __init__(self, prompt, new=1, priority=0, score=False):
        super().__init__(prompt, priority, score)
        self.limit = len(prompt) + new
        self.positions_due = list(range(0 if score else len(prompt) - 1, self.limit - 1))


class Rig:
    def __init__(self, blocks, slots=0, budget=64, max_running=8, idle_limit=None):
        self.pool, self.swap = BlockPool(blocks, idle_limit), BlockPool(slots)
        self.scheduler = Scheduler(self.pool, self.swap, budget, max_running)
        self.cache = [[None] * 16 for _ in range(blocks)]
        self.swapped = [None] * slots
        self.finished = []
        self.tokens_run = 0
        self.drafts = itertools.repeat([])  # for each sequence that could have some, in turn

    def add(self, *args, **options):
        request = Request(*args, **options)
        self.scheduler.add(request)
        return request

    def step(self):
        plan = self.scheduler.plan()
        self.draft(plan)
        size = sum(len(chunk.tokens) for chunk in plan.chunks)
        assert 0 < size <= self.scheduler.budget
        assert plan.tracks == self.scheduler.running, "a running sequence was left out"
        self.tokens_run += size
        for out, block, slot in plan.swaps:
            if out:
                self.swapped[slot] = list(self.cache[block])
            else:
                assert self.pool.holders(block) == 1, "swapped into a shared block"
                self.cache[block] = list(self.swapped[slot])
        new = [self.run(*pair) for pair in zip(plan.tracks, plan.chunks, strict=True)]
        self.scheduler.update(plan, new)
        for request in plan.tracks:
            if len(request.tokens) == request.limit:
                assert not request.positions_due
                self.scheduler.remove(request)
                self.finished.append(request)
        return plan

    def draft(self, plan):
        spare = self.scheduler.budget - sum(len(chunk.tokens) for chunk in plan.chunks)
        for i, (request, chunk) in enumerate(zip(plan.tracks, plan.chunks, strict=True)):
            known, tokens = len(request.tokens), list(chunk.tokens)
            if chunk.start + len(tokens) == known:
                for token in next(self.drafts)[: min(spare, request.limit - known - 1)]:
                    if self.scheduler.reserve(request, chunk.start + len(tokens) + 1):
                        tokens.append(token)
                added = len(tokens) - len(chunk.tokens)
                plan.chunks[i] = replace(chunk, tokens=tokens, outputs=chunk.outputs + added)
                spare -= added

    def run(self, request, chunk):
        seen = [self.cache[chunk.blocks[p // 16]][p % 16] for p in range(chunk.start)]
        assert seen == digests(request.tokens[: chunk.start]), "the cache holds other tokens"
        stop = chunk.start + len(chunk.tokens)
        states = digests([*request.tokens[: chunk.start], *chunk.tokens])
        for p in range(chunk.start, stop):
            block = chunk.blocks[p // 16]
            assert self.pool.holders(block) == 1, "wrote a shared block"
            self.cache[block][p % 16] = states[p]
        new = []
        for position in range(stop - chunk.outputs, stop):
            assert request.positions_due.pop(0) == position, "logits lost or repeated"
            if position >= len(request.tokens) - 1:
                new.append(states[position] % 2)
                if position + 1 < stop and chunk.tokens[position + 1 - chunk.start] != new[-1]:
                    break
        return new

    def drain(self, steps=5000):
        for _ in range(steps):
            if not self.scheduler.tracks:
                return
            self.step()
        raise AssertionError("some request never ended")
