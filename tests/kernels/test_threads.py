from statistics import mean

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
