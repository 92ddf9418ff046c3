"""The pipeline's scheduler with a fake worker, which runs each step as late as it may."""

import random
from collections import deque
from dataclasses import replace
from unittest import mock

import pytest
from fake_worker import WINDOWS, Rig

from quantkit.runtime.parallel.scheduler import PipelineScheduler
from quantkit.runtime.scheduler import StepPlan


class Pipeline(Rig):
    def __init__(self, blocks, stages, slots=0, max_running=8, windows=(None,), state=0):
        blocks, slots = blocks * len(windows) + blocks // 2 * state, slots * len(windows)
        super().__init__(blocks, slots, windows=windows, state=state)
        limits = 64, max_running, stages, 24
        self.scheduler = PipelineScheduler(self.scheduler.cache, *limits)
        self.flights = deque()

    def step(self):
        while (plan := self.scheduler.schedule()).chunks:
            self.draft(plan)
            assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.scheduler.budget
            self.check_states(plan)
            for out, block, slot in plan.swaps:
                assert not self.flights, "a swap overtook a step"
                if out:
                    self.swapped[slot] = list(self.cache[block])
                else:
                    self.cache[block] = list(self.swapped[slot])
            plan.chunks = [
                replace(each, tables=[replace(t, blocks=t.blocks[:]) for t in each.tables])
                for each in plan.chunks
            ]
            self.flights.append(plan)
        self.in_flight = [[len(chunk.tokens) for chunk in each.chunks] for each in self.flights]
        plan, live, new = self.flights.popleft(), StepPlan(), []
        for sequence, chunk in zip(plan.sequences, plan.chunks, strict=True):
            tokens = self.run(sequence, chunk)
            if sequence in self.scheduler.sequences:
                live.sequences.append(sequence)
                live.chunks.append(chunk)
                new.append(tokens)
        self.scheduler.update(live, new)
        for sequence in live.sequences:
            if len(sequence.tokens) == sequence.limit:
                assert not sequence.positions_due
                self.scheduler.remove(sequence)
                self.finished.append(sequence)

    def run(self, sequence, chunk):
        """A block that it has given up may be another's by now, who will write it later."""
        with mock.patch.object(self.pool, "references", return_value=1):
            return super().run(sequence, chunk)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(150))
def test_every_request_reads_its_own_tokens_and_ends(seed):
    rng = random.Random(seed)
    blocks = rng.randint(2, 12)
    rig = Pipeline(
        blocks,
        rng.randint(2, 4),
        rng.choice([0, 3, 12]),
        rng.randint(1, 6),
        windows=WINDOWS[seed % len(WINDOWS)],
        state=(0, 0, 1, 3, 3)[seed % 5],
    )
    rig.drafts = iter(lambda: rng.choices([0, 1], k=rng.choice([0, 0, 2, 9])), None)
    accepted = set()
    for _ in range(25):
        prompt = [kind for kind in rng.choices([0, 1], k=6) for _ in range(16)]
        prompt = prompt[: min(rng.choice([1, 15, 16, 17, 33, 48, 90]), rig.context - 1)]
        new = min(rng.randint(1, 40), rig.context - len(prompt))
        for _ in range(rng.randint(1, 2)):
            accepted.add(rig.add(prompt, new, rng.randint(-1, 1), rng.random() < 0.2))
        for _ in range(rng.randint(0, 12)):
            if rig.scheduler.sequences:
                rig.step()
        if rig.scheduler.running and rng.random() < 0.3:
            accepted.remove(cancelled := rng.choice(rig.scheduler.running))
            rig.scheduler.remove(cancelled)
    rig.drain()
    assert set(rig.finished) == accepted
    assert rig.pool.held == rig.swap.held == 0


@pytest.mark.parametrize("stages", [2, 3])
def test_sequences_that_arrive_together_spread_evenly_over_the_stages(stages):
    rig = Pipeline(40, stages)
    for token in range(6):
        rig.add([token] * 2, 50)
    for _ in range(20):
        rig.step()
    assert rig.in_flight == [[1] * (6 // stages)] * stages


def test_sequences_that_wait_for_room_do_not_count_towards_a_step():
    rig = Pipeline(4, 2, max_running=16)
    for token in range(16):
        rig.add([token] * 2, 14)
    for _ in range(8):
        rig.step()
    assert rig.in_flight == [[1, 1], [1, 1]]


def test_the_chunks_of_one_prompt_follow_each_other_through_the_stages():
    rig = Pipeline(40, 3)
    rig.add(list(range(100)))
    rig.step()
    assert [sum(step) for step in rig.in_flight] == [24, 25, 25]
