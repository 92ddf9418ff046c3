from quantkit.runtime.request import Request
from quantkit.runtime.server.serve import Pacer


def open_request():
    request = Request(stream=True)
    request.sequences = [object()]
    return request


def test_quick_steps_are_gathered_but_the_first_and_last_are_not():
    pacer, request = Pacer(), open_request()
    heard = [step for step in range(10) if pacer.release([request], 1 + 0.007 * step)]
    assert heard == [0, 5]
    request.sequences = []
    assert pacer.release([request], 1.064) == [request]


def test_slow_steps_are_never_held():
    pacer, request = Pacer(), open_request()
    assert all(pacer.release([request], 1 + 0.05 * step) == [request] for step in range(5))


def test_a_newcomer_is_heard_at_once_and_takes_held_outputs_along():
    pacer, old, new = Pacer(), open_request(), open_request()
    pacer.release([old], 1.0)
    assert pacer.release([old], 1.001) == []
    assert set(pacer.release([new], 1.002)) == {old, new}


def test_held_outputs_go_out_even_if_their_request_has_no_more():
    pacer, request = Pacer(), open_request()
    pacer.release([request], 1.0)
    pacer.release([request], 1.001)
    assert pacer.release([], 1.5) == [request]
