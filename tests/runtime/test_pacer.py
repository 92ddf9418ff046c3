from quantkit.runtime.jobs import Job
from quantkit.runtime.server.serve import Pacer


def open_job():
    job = Job(stream=True)
    job.choices = [object()]
    return job


def test_quick_steps_are_gathered_but_the_first_and_last_are_not():
    pacer, job = Pacer(), open_job()
    heard = [step for step in range(10) if pacer.release([job], 1 + 0.007 * step)]
    assert heard == [0, 5]
    job.choices = []
    assert pacer.release([job], 1.064) == [job]


def test_slow_steps_are_never_held():
    pacer, job = Pacer(), open_job()
    assert all(pacer.release([job], 1 + 0.05 * step) == [job] for step in range(5))


def test_a_newcomer_is_heard_at_once_and_takes_held_news_along():
    pacer, old, new = Pacer(), open_job(), open_job()
    pacer.release([old], 1.0)
    assert pacer.release([old], 1.001) == []
    assert set(pacer.release([new], 1.002)) == {old, new}


def test_held_news_goes_out_even_if_its_job_has_no_more():
    pacer, job = Pacer(), open_job()
    pacer.release([job], 1.0)
    pacer.release([job], 1.001)
    assert pacer.release([], 1.5) == [job]
