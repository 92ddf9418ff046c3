"""CUDA graphs: launching a step's hundreds of kernels from Python takes longer than they run."""

import gc
import threading
from collections.abc import Callable, Sequence

import torch

# A capture is spoilt if any thread waits for the whole device or gives memory back to it, and
# starting a capture does both.
_capturing = threading.RLock()


def release_memory() -> None:
    """Give the device what closed models and finished work still hold."""
    with _capturing:
        gc.collect()
        torch.cuda.empty_cache()


def record(launches: Sequence[Callable[[], object]], device: torch.device) -> Callable[[], None]:
    """A function that makes `launches`. They must have run once, and are not run now."""

    def launch_all() -> None:
        for launch in launches:
            launch()

    if device.type != "cuda":
        return launch_all
    with _capturing:
        graph, stream, collecting = torch.cuda.CUDAGraph(), torch.cuda.Stream(), gc.isenabled()
        gc.disable()  # freeing another graph would spoil the capture
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                launch_all()
        finally:
            if collecting:
                gc.enable()
    return graph.replay
