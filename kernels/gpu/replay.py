"""CUDA graphs: launching a step's hundreds of kernels from Python takes longer than they run."""

import gc
from collections.abc import Callable, Sequence

import torch


def record(launches: Sequence[Callable[[], object]], device: torch.device) -> Callable[[], None]:
    """A function that makes `launches`. They must have run once, and are not run now."""

    def launch_all() -> None:
        for launch in launches:
            launch()

    if device.type != "cuda":
        return launch_all
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # freeing another graph would spoil the capture
    try:
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            launch_all()
    finally:
        if collecting:
            gc.enable()
    return graph.replay
