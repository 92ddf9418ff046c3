"""The scheduler with a fake worker."""

import itertools

import pytest
from fake_worker import WINDOWS, Rig, hit
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from quantkit.models.ops import blocks_for
from quantkit.runtime.scheduler import PATIENCE


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(1, 10),
        slots=st.sampled_from([8, 3, 0]),
        budget=st.sampled_from([7, 16, 40, 200]),
        max_running=st.integers(1, 6),
        idle_limit=st.sampled_from([None, 2]),
        windows=st.sampled_from([(None,), *WINDOWS]),
        state=st.sampled_from([3, 0, 1]),  # its blocks
        states=st.integers(1, 8),  # that the pool has room for
    )
    def start(self, blocks, slots, windows, state, states, **options):
        blocks, slots = blocks * len(windows) + states * state, slots * (len(windows) + state // 2)
        self.rig = Rig(blocks, slots, windows=windows, state=state, **options)
        self.accepted = set()

    @rule(
        # Few kinds of block, so that prefixes meet, and equal blocks follow different ones.
        kinds=st.lists(st.integers(0, 1), min_size=6, max_size=6),
        length=st.sampled_from([1, 5, 15, 16, 17, 31, 32, 33, 48, 49, 90]),
        new=st.integers(1, 50),
        priority=st.integers(-1, 1),
        score=st.booleans(),
        copies=st.integers(1, 3),
    )
    def arrive(self, kinds, length, new, priority, score, copies):
        context = self.rig.context
        prompt = [kind for kind in kinds for _ in range(16)][: min(length, context - 1)]
        for _ in range(copies):
            new = min(new, context - len(prompt))
            self.accepted.add(self.rig.add(prompt, new, priority, score))

    @precondition(lambda self: self.rig.scheduler.sequences)
    @rule(which=st.integers(0, 100), swapped_first=st.booleans())
    def cancel(self, which, swapped_first):
        sequences = list(self.rig.scheduler.sequences)
        if swapped_first:  # chance alone seldom picks one
            sequences = [sequence for sequence in sequences if sequence.slots] or sequences
        self.rig.scheduler.remove(sequences[which % len(sequences)])
        self.accepted.remove(sequences[which % len(sequences)])

    @rule(drafts=st.lists(st.lists(st.integers(0, 1), max_size=20), min_size=1, max_size=3))
    def speculate(self, drafts):
        self.rig.drafts = itertools.cycle(drafts)

    @rule(count=st.integers(1, 20))
    def steps(self, count):
        for _ in range(count):
            if self.rig.scheduler.sequences:
                self.rig.step()
                self.every_block_is_accounted_for()

    @invariant()
    def every_block_is_accounted_for(self):
        scheduler = self.rig.scheduler
        assert len(scheduler.running) <= scheduler.max_running
        for sequence in scheduler.running:
            for table, window in zip(sequence.tables, self.rig.groups.windows, strict=True):
                assert table.stop == blocks_for(sequence.computed)
                assert (
                    len(table.blocks) <= blocks_for(window - 1) + 1 if window else not table.first
                )
        running, waiting, stateful = scheduler.running, scheduler.waiting, self.rig.state > 0
        assert all([*each.states] == [each.computed] * stateful for each in running)
        held = [state for each in running for state in each.states.values()]
        swapped = [each.swapped_state for each in waiting if each.swapped_state is not None]
        for pool, tables, states in (
            (self.rig.pool, [table for each in running for table in each.tables], held),
            (self.rig.swap, [table for each in waiting for table in each.slots], swapped),
        ):
            listed = [block for table in tables for block in table.blocks]
            in_states = [block for state in states for block in pool.blocks_of(state)]
            assert pool.held == len({*listed, *in_states}) == len({*listed}) + len(in_states)
            assert all(pool.references(x) == [*listed, *states].count(x) for x in listed + states)

    def teardown(self):
        if hasattr(self, "rig"):
            self.rig.drain()
            assert set(self.rig.finished) == self.accepted
            assert not any(map(self.rig.pool.is_spared, range(self.rig.pool.size)))
            for pool in (self.rig.pool, self.rig.swap):
                assert {pool.allocate() for _ in range(pool.size)} == set(range(pool.size))


TestSchedulerMachine = SchedulerMachine.TestCase
TestSchedulerMachine.settings = settings(max_examples=300, stateful_step_count=30)


def test_a_long_urgent_prompt_goes_in_chunks_beside_decoding():
    rig = Rig(40, budget=32)
    rig.add([1], 50)
    rig.step()
    rig.add([2] * 100, priority=-1)
    sizes = [[len(chunk.tokens) for chunk in rig.step().chunks] for _ in range(4)]
    assert sizes == [[31, 1], [31, 1], [31, 1], [7, 1]]


def test_prompts_that_arrive_together_share_a_step():
    rig = Rig(40)
    for token in range(3):
        rig.add([token] * 20)
    assert len(rig.step().chunks) == 3


def test_choices_compute_and_hold_their_prompt_once():
    rig = Rig(40)
    for _ in range(4):
        rig.add(list(range(100)), 5)
    for _ in range(3):
        rig.step()
    assert rig.pool.held == 6 + 4
    rig.drain()
    assert rig.tokens_run == 96 + 4 * (4 + 4)


@pytest.mark.parametrize(("blocks", "max_running"), [(40, 1), (2, 8)])
def test_an_urgent_arrival_takes_the_place_of_a_running_request(blocks, max_running):
    rig = Rig(blocks, max_running=max_running)
    slow = rig.add([1] * 20, 10, priority=1)
    rig.step()
    usual, urgent = rig.add([2] * 20, 10), rig.add([3] * 20, 10, priority=-1)
    rig.drain()
    assert rig.finished == [urgent, usual, slow]


@pytest.mark.parametrize("slots", [0, 4])
def test_the_least_urgent_is_swapped_or_else_recomputed(slots):
    rig = Rig(4, slots)
    second, first = rig.add([1] * 30, 30, priority=1), rig.add([2] * 30, 30)
    rig.drain()
    counts = rig.scheduler.counts
    assert rig.finished == [first, second]
    assert (counts.swapped, counts.dropped) == ((1, 0) if slots else (0, 1))
    assert rig.tokens_run == 2 * 59 + (0 if slots else 32)


def test_an_endless_flood_of_urgent_requests_starves_nobody():
    rig = Rig(4, max_running=2)
    patient = [rig.add([token] * 50, 10, priority=10**9) for token in range(2)]
    for step in range(2 * (PATIENCE + 20)):
        while len(rig.scheduler.waiting) < 5:
            rig.add([step], 3)
        rig.step()
        assert step > PATIENCE or patient[0] not in rig.finished
    assert all(request in rig.finished for request in patient)


def test_the_least_recently_used_prefix_is_evicted_first():
    rig = Rig(5)
    hits = []
    for token in (1, 2, 1, 3, 1, 2):
        before = rig.scheduler.counts.cached_tokens
        rig.add([token] * 33)
        rig.drain()
        hits.append(rig.scheduler.counts.cached_tokens - before)
    assert hits == [0, 0, 32, 0, 32, 0]


def test_endless_distinct_prompts_touch_a_bounded_part_of_the_pool():
    rig = Rig(1000, idle_limit=10)
    for token in range(100):
        rig.add([token] * 40, 5)
        rig.drain()
    assert rig.pool.touched <= 10 + 3


@pytest.mark.parametrize("windows", [(32,), (None, 32, 32)], ids=str)
def test_a_chat_hits_its_last_turn_long_after_its_start_is_evicted(windows):
    rig, chat = Rig(30 + 60 * (None in windows), windows=windows), []
    for turn in range(8):
        known = len(chat)
        cached, chat = hit(rig, [*chat, *[turn + 2] * 50], 50)
        assert cached == max(known - 1, 0) // 16 * 16


@pytest.mark.parametrize("windows", [(32,), (None, 32, 32)], ids=str)
@pytest.mark.parametrize("idle_limit", [None, 4])
def test_the_window_at_a_prompts_end_outlasts_a_long_answer(windows, idle_limit):
    """A system prompt is shared, and a chat template may drop an answer's reasoning."""
    rig, system = Rig(20 + 60 * (None in windows), 0, 64, 8, idle_limit, windows), [2] * 100
    hit(rig, [*system, *[3] * 20], 700)
    assert hit(rig, [*system, *[4] * 20])[0] == 96


def test_a_window_is_spared_until_the_last_sequence_that_shares_it_ends():
    rig, prompt = Rig(300, 0, 64, 8, 4, (None, 32)), [2] * 120
    rig.add(prompt, 100)
    hit(rig, prompt, 700)
    assert hit(rig, [*prompt, *[4] * 20])[0] == 112


def test_a_prefix_that_lost_its_window_keeps_it_once_a_second_prompt_parts_there():
    rig, system = Rig(300, idle_limit=4, windows=(None, 32)), [2] * 100
    assert [hit(rig, [*system, *[token] * 800])[0] for token in (3, 4, 5, 6)] == [0, 0, 96, 96]


def test_long_sequences_run_side_by_side_in_what_their_windows_need():
    rig = Rig(3 * 7, windows=(32,))
    for token in range(3):
        rig.add([token] * 500, 100)
    rig.drain()
    assert rig.tokens_run == 3 * 599
    assert rig.scheduler.counts.steps < 130
