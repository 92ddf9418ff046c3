"""This CPU's two limits: bytes read from memory, and int8 multiply-adds, each a second."""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_int64, c_void_p
from dataclasses import dataclass

from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.memory import reserve
from quantkit.kernels.cpu.threads import default_threads

_BYTES = 1 << 30


@dataclass(frozen=True)
class Ceilings:
    bytes_per_second: float
    multiply_adds_per_second: float

    def __str__(self) -> str:
        reading, multiplying = self.bytes_per_second / 1e9, self.multiply_adds_per_second / 1e9
        return f"{reading:.1f} GB/s, and {multiplying:.0f} G int8 multiply-adds/s"


def _best_rate(threads: int, work: Callable[[int], float]) -> float:
    """`work(thread)` releases the GIL, and returns how much it did."""

    def pinned(thread: int) -> float:  # or two may share a core for all of so short a run
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [sorted(os.sched_getaffinity(os.getpid()))[thread]])
        return work(thread)

    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(12):
            start = time.perf_counter()
            rates.append(sum(pool.map(pinned, range(threads))) / (time.perf_counter() - start))
    return max(rates)


def measure_ceilings() -> Ceilings:
    kernels, threads = library.load(library.available()[0]), default_threads()
    kernels.qk_read.argtypes = (c_void_p, c_int64, c_int)
    kernels.qk_multiply.argtypes, kernels.qk_multiply.restype = (c_int64,), c_int64
    data, share = reserve(_BYTES).fill_(1), _BYTES // threads // 64 * 64

    def read_rate(streams: int) -> float:
        def read(thread: int) -> float:
            kernels.qk_read(data.data_ptr() + thread * share, share, streams)
            return share

        return _best_rate(threads, read)

    return Ceilings(
        max(map(read_rate, (1, 2, 4, 8))),
        _best_rate(threads, lambda _: kernels.qk_multiply(30_000_000)),
    )


if __name__ == "__main__":
    print(measure_ceilings())
