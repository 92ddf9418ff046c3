"""One planned call of a kernel, and compiling many of them at once."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from quantkit.kernels.cpu.threads import default_threads


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, ...]
    arguments: Mapping[str, Any]  # by name, with Triton's num_warps and num_stages

    def __call__(self) -> None:
        self.kernel[self.grid](**self.arguments)

    def compile(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self.arguments)


def compile_together(calls: Iterable[object]) -> None:
    """On every core, where launching would compile one at a time. An error waits for its launch."""

    def submit(pool: ThreadPoolExecutor) -> None:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            for call in calls:
                if isinstance(call, Launch):
                    call.compile()

    # No compile is cancelled, since Triton 3.7 would cache that as its result.
    with ThreadPoolExecutor(default_threads()) as pool:
        copy_context().run(submit, pool)  # after Ctrl-C, Triton 3.6 would leave its mode on


@triton.jit
def take_turn(EARLY: tl.constexpr) -> None:
    """Wait for the kernel before this one, then let the next one start early.

    Every program of an `EARLY` launch must call it before it touches what kernels write.
    """
    if EARLY:
        gdc_wait()
        gdc_launch_dependents()
