"""Where recurrent states are kept for the prefix cache, with a fake worker."""

import itertools

import pytest
from fake_worker import Rig, hit

STATE = 10  # blocks
SYSTEM = [2] * 100
# A hybrid model, and one with no attention.
both_kinds = pytest.mark.parametrize("windows", [(None,), (1,)], ids=str)


def roomy(windows=(None,), **options):
    return Rig(2000, windows=windows, state=STATE, **options)


@both_kinds
@pytest.mark.parametrize("length", [16, 17, 64, 65, 75])
def test_a_repeat_hits_its_last_full_block(windows, length):
    rig = roomy(windows)
    assert [hit(rig, [2] * length, 40)[0] for _ in range(3)] == [0, *[(length - 1) // 16 * 16] * 2]


@both_kinds
@pytest.mark.parametrize("draft", [[], [0, 1, 0, 1]], ids=["plain", "drafts"])
def test_a_chat_hits_the_last_full_block_of_its_last_answer(windows, draft):
    rig, chat = roomy(windows, idle_limit=60 + 4 * STATE), []
    rig.drafts = itertools.repeat(draft)
    for turn in range(16):
        known = len(chat)
        cached, chat = hit(rig, [*chat, *[turn + 2] * 10], 41)
        assert cached == max(known - 1, 0) // 16 * 16


@both_kinds
@pytest.mark.parametrize("length", range(96, 112, 3))
def test_a_turn_that_drops_the_reasoning_and_its_opening_hits(windows, length):
    rig = roomy(windows, idle_limit=STATE)
    hit(rig, [*[2] * (length - 4), 3, 3, 3, 3], 300)
    assert hit(rig, [*[2] * (length - 4), *[4] * 50])[0] >= (length - 8) // 16 * 16


@both_kinds
def test_a_system_prompt_hits_from_the_third_request(windows):
    rig = roomy(windows)
    assert [hit(rig, [*SYSTEM, *[token] * 90])[0] for token in (3, 4, 5, 6)] == [0, 0, 96, 96]


@both_kinds
@pytest.mark.parametrize("budget", [16, 200])
@pytest.mark.parametrize(("tokens", "shared"), [((3, 4, 5, 6), 96), ((3, 3, 3, 3), 144)], ids=str)
def test_requests_that_arrive_together_compute_what_they_share_once(
    windows, budget, tokens, shared
):
    rig = roomy(windows, budget=budget)
    for token in tokens:
        rig.add([*SYSTEM, *[token] * 50])
    rig.drain()
    assert rig.tokens_run == shared + 4 * (150 - shared)


@both_kinds
def test_a_long_prompt_hits_part_of_the_way_and_takes_few_snapshots(windows):
    rig = roomy(windows, budget=512)
    hit(rig, [2] * 5000, 100)
    assert rig.pool.cached_states == 2 + 1 + 1  # along it, at its end, and in the answer
    assert hit(rig, [*[2] * 4500, 3])[0] == 4096


def test_a_long_answer_leaves_one_snapshot_and_touches_no_more_memory():
    rig = roomy()
    hit(rig, [2] * 5, 500)
    assert (rig.pool.cached_states, rig.pool.touched) == (1, 32 + 2 * STATE)


def test_the_least_recently_used_snapshot_is_evicted_first():
    rig = Rig(3 * (2 + STATE) + 1, state=STATE)
    assert [hit(rig, [token] * 44)[0] for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 32, 0, 32, 0]


def test_a_pool_with_room_for_one_state_hands_it_from_turn_to_turn():
    rig = Rig(STATE + 6, state=STATE)
    _, chat = hit(rig, [2] * 20, 13)
    assert hit(rig, [*chat, 3, 3], 20)[0] == 32


def test_a_snapshot_is_not_taken_over_while_another_request_copies_it():
    rig = Rig(3 * STATE + 4, state=STATE)
    hit(rig, [2] * 44)
    for _ in range(2):
        rig.add([2] * 44, 2)
    assert [chunk.start for chunk in rig.step().chunks] == [32, 32]
    rig.drain()


def test_snapshots_and_drafts_preempt_nobody():
    """The pool ends with no block to spare, and the urgent one hits while the others need some."""
    rig = Rig(3 * (STATE + 7), state=STATE)
    rig.drafts = itertools.repeat([0] * 8)
    hit(rig, [2] * 44)
    for token in (3, 4):
        rig.add([token] * 44, 68)
    rig.step()
    rig.add([2] * 44, 68, priority=-1)
    rig.drain()
    assert rig.scheduler.counts.swapped == rig.scheduler.counts.dropped == 0


def test_a_hit_takes_over_its_snapshot_sooner_than_preempt_a_less_urgent_request():
    rig = Rig(3 * STATE + 3 + 4, budget=80, state=STATE)
    hit(rig, [2] * 44)
    rig.scheduler.budget = 15
    rig.add([3] * 70)
    rig.step()
    rig.scheduler.budget = 80
    rig.add([2] * 44, priority=-1)
    rig.drain()
    counts = rig.scheduler.counts
    assert (counts.cached_tokens, counts.dropped) == (32, 0)


@pytest.mark.parametrize("states", [1, 2, 4])
def test_a_draft_is_as_long_as_there_is_room_for_its_states(states):
    rig = Rig(2 + states * STATE, state=STATE)
    rig.drafts = itertools.repeat([0] * 8)
    rig.add([2], 12)
    assert len(rig.step().chunks[0].tokens) == states


@both_kinds
@pytest.mark.parametrize("slots", [0, 2 * STATE])
def test_a_preempted_sequence_goes_on_from_its_state_or_its_last_snapshot(windows, slots):
    rig = roomy(windows, slots=slots, max_running=1)
    rig.add([2] * 20, 100)
    for _ in range(51):
        rig.step()
    rig.add([3] * 5, priority=-1)
    rig.drain()
    assert rig.tokens_run == 119 + 5 + (0 if slots else 70 - 64)
