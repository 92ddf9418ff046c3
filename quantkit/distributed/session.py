"""The state of torch during long work, put back as the caller had it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from quantkit.errors import QuantkitError
from quantkit.kernels.eager import torch_threads
from quantkit.kernels.select import choose_threads


@contextmanager
def torch_session(threads: int | None) -> Iterator[None]:
    most = choose_threads(threads)  # left alone, torch ignores a container's CPU quota
    try:
        with torch_threads(threads or min(torch.get_num_threads(), most)):
            yield
    except torch.OutOfMemoryError:
        raise QuantkitError(
            "The GPU ran out of memory. Free it and repeat the command, or use --device cpu."
        ) from None
