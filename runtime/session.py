"""The state of torch during long work, put back as the caller had it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from quantkit.errors import QuantkitError
from quantkit.kernels.cpu.threads import default_threads
from quantkit.kernels.eager import torch_threads


@contextmanager
def torch_session(threads: int | None) -> Iterator[None]:
    if threads is not None and threads < 1:
        raise QuantkitError(f"threads is {threads}. Give 1 or more.")
    try:
        # Left alone, torch ignores a container's CPU quota.
        with torch_threads(threads or min(torch.get_num_threads(), default_threads())):
            yield
    except torch.OutOfMemoryError:
        raise QuantkitError(
            "The GPU ran out of memory. Free it and repeat the command, or use --device cpu."
        ) from None
