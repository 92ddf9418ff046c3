"""The state of torch during long work, put back as the caller had it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from quantkit.errors import QuantkitError


@contextmanager
def torch_session(threads: int | None) -> Iterator[None]:
    if threads is not None and threads < 1:
        raise QuantkitError(f"threads is {threads}. Give 1 or more.")
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        yield
    except torch.OutOfMemoryError:
        raise QuantkitError(
            "The GPU ran out of memory. Free it and repeat the command, or use --device cpu."
        ) from None
    finally:
        torch.set_num_threads(before)
