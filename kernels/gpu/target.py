"""The GPU that kernels are planned for."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

_BUCKET_STEP = 128
_kept_plain: set[torch.device] = set()


@dataclass(frozen=True)
class Target:
    device: torch.device
    capability: int  # 90 for sm_90
    multiprocessors: int
    name: str
    interpreted: bool = False  # by Triton, on the CPU, with no bfloat16 and no inline PTX
    plain: bool = False  # takes none of Hopper's own paths

    @staticmethod
    def of(device: torch.device) -> "Target":
        if device.type == "cpu":  # with few multiprocessors, as it runs one program at a time
            return Target(device, 90, 4, "the CPU, interpreted (slow)", interpreted=True)
        gpu = torch.cuda.get_device_properties(device)
        capability = 10 * gpu.major + gpu.minor
        name = f"{gpu.name} ({device}, sm_{capability})"
        count = gpu.multi_processor_count
        return Target(device, capability, count, name, plain=device in _kept_plain)

    def without_hopper(self) -> "Target":
        """From now on, also for the drafts that join a model on this device."""
        _kept_plain.add(self.device)
        return replace(self, plain=True)

    def current(self) -> AbstractContextManager[Any]:
        """Triton launches on the calling thread's current device."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    @property
    def fp8(self) -> bool:
        """Whether it has FP8 instructions."""
        return self.capability >= 89

    @property
    def hopper(self) -> bool:
        """Whether it has wgmma, TMA and 227 KB of shared memory. Others may have only 99 KB."""
        return self.capability == 90 and not self.plain

    @property
    def early_start(self) -> dict[str, bool]:
        """A launch's arguments to start it before the last one ends, which Hopper can do."""
        return dict.fromkeys(("EARLY", "launch_pdl"), self.hopper and self.device.type != "cpu")

    def half(self, model: torch.dtype) -> torch.dtype:
        """The 16-bit type of matrix products. Only a float16 model is known to fit in float16."""
        return torch.float16 if self.interpreted or model == torch.float16 else torch.bfloat16


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(count: int) -> int:
    """The least that is no less than `count`."""
    return 1 << max(count - 1, 0).bit_length()


def bucket(count: int) -> int:
    """Tiles are of these sizes too, so padding to them costs little."""
    return count and min(power_of_two(count), ceil_div(count, _BUCKET_STEP) * _BUCKET_STEP)


def buckets(most: int) -> list[int]:
    return sorted({bucket(count) for count in range(1, most + 1)})
