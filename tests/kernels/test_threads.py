import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import psutil
import pytest

from quantkit import LLM, SamplingParams
from quantkit.kernels.cpu.threads import ThreadCount


def sizes(most, free_cores):
    """The count of threads at each step of 20 ms. With too few cores, threads mostly wait."""
    clock, found = [0.0], []
    count = ThreadCount(most, lambda: clock[0])
    for free in free_cores:
        found.append(count.size)
        clock[0] += 0.02 * count.size * (0.97 if count.size <= free else 0.5)
        count.record(0.02)
    return found


def test_an_idle_machine_keeps_every_thread():
    assert set(sizes(8, [8] * 200)) == {8}


def test_threads_give_way_to_a_neighbour_and_come_back():
    found = sizes(8, [5] * 1000 + [8] * 300)
    assert 5 <= mean(found[200:1000]) < 5.1
    assert set(found[-100:]) == {8}


def test_a_short_disturbance_costs_little():
    found = sizes(2, [2] * 20 + [1] * 6 + [2] * 100)
    assert 0 < found.count(1) <= 12


def test_one_thread_always_stays():
    assert min(sizes(2, [0] * 200)) == 1


FORKING = """
import os, sys, torch
from quantkit import LLM, SamplingParams
torch.set_num_threads(1)  # its own pool does not survive a fork
llm = LLM(sys.argv[1], threads=3)
def answer():
    return llm.generate([1, 2, 3], SamplingParams(max_tokens=20, temperature=0))[0].token_ids
expected = answer()
for uses_them in True, False:
    if not (child := os.fork()):
        sys.exit(uses_them and (answer() != expected or len(os.listdir("/proc/self/task")) < 2))
    assert os.waitpid(child, 0)[1] == 0
assert answer() == expected
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_the_kernels_threads_survive_a_fork(tiny):
    subprocess.run([sys.executable, "-c", FORKING, tiny()], check=True, timeout=300)


def test_each_caller_has_helpers_that_end_with_it(tiny):
    params, process = SamplingParams(max_tokens=30, temperature=0), psutil.Process()
    models = [LLM(tiny(), threads=count) for count in (1, 3, 4)]

    def answer(llm):
        return llm.generate([1, 2, 3], params)[0].token_ids, process.num_threads()

    expected, before = answer(models[0])
    for _ in range(10):
        with ThreadPoolExecutor(2) as pool:
            answers, counts = zip(*pool.map(answer, models[1:]), strict=True)
        assert answers == (expected, expected)
    assert before < max(counts) < before + 20  # those of the last round or two
