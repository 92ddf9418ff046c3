"""What Python and sampling add to a decoding step, with real clients streaming over HTTP.

`engine` is the share of a step that its thread spends outside the kernels. `http` is the CPU time
of the other thread, which runs beside the kernels, as a share of the time of all their cores.
"""

import multiprocessing
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from arguments import script_parser
from client import Case, Client

from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.threads import default_threads
from quantkit.kernels.select import choose_build, choose_device
from quantkit.runtime.engine import Engine
from quantkit.runtime.server.serve import Server, bind
from quantkit.runtime.startup import EngineConfig

LOADS = {
    "1 request, greedy": Case(1, 4, 65),
    "1 request, top-p 0.9": Case(1, 4, 65, {"temperature": 1, "top_p": 0.9}),
    "64 requests, greedy": Case(64, 4, 12),
}


@dataclass(frozen=True)
class Mark:
    """The clocks at the end of a step."""

    wall: float
    kernels: float
    http: float
    running: int


class Recorder:
    def __init__(self) -> None:
        self.marks: list[Mark] = []
        self.http_clock = time.CLOCK_THREAD_CPUTIME_ID
        self._kernels = 0.0

    def time_kernels(self, run: Callable[..., int]) -> Callable[..., int]:
        def timed(*arguments: Any) -> int:
            start = time.perf_counter()
            status = run(*arguments)
            self._kernels += time.perf_counter() - start
            return status

        return timed

    def mark_steps(self, engine: Engine) -> None:
        step = engine.step

        def marked() -> Any:
            requests = step()
            clocks = time.perf_counter(), self._kernels, time.clock_gettime(self.http_clock)
            self.marks.append(Mark(*clocks, len(engine.scheduler.running)))
            return requests

        engine.step = marked  # type: ignore[method-assign]

    def take(self, running: int) -> tuple[float, float, float]:
        """Seconds a step, and the two shares, over the steps that ran this many requests."""
        steady = [mark for mark in self.marks if mark.running == running][1:]
        self.marks = []
        first, last = steady[0], steady[-1]
        wall = last.wall - first.wall
        http = (last.http - first.http) / wall / default_threads()
        return wall / (len(steady) - 1), 1 - (last.kernels - first.kernels) / wall, http


def drive(server: Server, recorder: Recorder, port: int, vocabulary: int, rounds: int) -> None:
    try:
        client = Client(port, vocabulary)
        http = next(thread for thread in threading.enumerate() if thread.name == "http")
        recorder.http_clock = time.pthread_getcpuclockid(http.ident or 0)
        found: dict[str, list[tuple[float, float, float]]] = {name: [] for name in LOADS}
        with multiprocessing.get_context("spawn").Pool(1) as elsewhere:  # with its own GIL
            for _ in range(rounds):
                for name, case in LOADS.items():
                    elsewhere.apply(client.rate, (case,))
                    found[name].append(recorder.take(case.clients))
        print(f"{'':22} {'ms a step':>9} {'engine':>7} {'http':>6}")
        for name, runs in found.items():
            step, engine, http_share = map(statistics.median, zip(*runs, strict=True))
            print(f"{name:22} {step * 1e3:9.2f} {engine:7.1%} {http_share:6.1%}")
    finally:
        recorder.http_clock = time.CLOCK_THREAD_CPUTIME_ID  # that thread is about to end
        server.stop()


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5, help="the median is printed")
    args = parser.parse_args()

    recorder, kernels = Recorder(), library.load(choose_build(choose_device("cpu")))
    kernels.qk_run = recorder.time_kernels(kernels.qk_run)  # type: ignore[attr-defined]
    engine = EngineConfig(args.model, device="cpu", speculate="off").start()
    recorder.mark_steps(engine)
    with bind("127.0.0.1", 0) as listener:
        server = Server(engine, listener, args.model, None, 0)
        load = server, recorder, listener.getsockname()[1], engine.vocabulary, args.rounds
        threading.Thread(target=drive, args=load).start()
        server.run_engine()


if __name__ == "__main__":
    main()
