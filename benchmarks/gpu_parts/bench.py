"""Random weights, a clock and a report."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
import triton
from torch import Tensor

from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.kernels.gpu.launch import Launch
from quantkit.kernels.gpu.replay import record
from quantkit.kernels.gpu.target import Target
from quantkit.models.families import read_family
from quantkit.models.layers import Projection
from quantkit.models.weights import Linear, Weights

INT4 = Scheme(4, symmetric=False, group_size=128)
LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500000.0},
    "bos_token_id": 0,
    "eos_token_id": 1,
}
TINY = LLAMA_3_8B | {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 128,
}
_BEYOND_CACHE = 200e6  # bytes that calls take turns to read, so that L2 holds none of them
_CALLS, _ROUNDS = 96, 5


class Source(Weights):
    """Weights in memory, for the reference and for the compiler."""

    def tensor(self, name: str) -> Tensor:
        return self.tensors[name]

    def linear(self, projection: Projection) -> Linear:
        return self.linears[projection.name]

    def scheme(self, projection: Projection) -> Scheme | None:
        return self.linear(projection).scheme

    def input_scale(self, projection: Projection) -> float:
        return self.linear(projection).weight.input_scale.item()


class Bench:
    def __init__(self, target: Target, dtype: torch.dtype) -> None:
        self.target, self.device, self.dtype = target, target.device, target.half(dtype)
        self.dry = target.interpreted
        self.config = (TINY if self.dry else LLAMA_3_8B) | {"dtype": str(self.dtype)[6:]}
        self.spec = read_family(self.config, None).spec()
        self._checks, self._wrong = 0, 0
        self._goals: list[str] = []
        versions = (f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers))
        print(f"On {target.name}, in {self.config['dtype']}, with {', '.join(versions)}.")
        if self.dry:
            print("A dry run on a tiny shape. Its times say nothing of a GPU, and are not shown.")

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=dtype)

    def weight(self, projection: Projection, scheme: Scheme | None) -> Tensor | QuantizedWeight:
        """It keeps the size of its inputs, roughly."""
        shape, gain = (projection.outputs, projection.inputs), projection.inputs**-0.5
        if scheme is None:
            return self.normal(*shape, dtype=self.dtype).mul_(gain)
        high = scheme.code_range[1]
        groups = shape[0], shape[1] // (scheme.group_size or shape[1])
        zeros = self.normal(*groups).round().clamp(-2, 2) * (not scheme.symmetric)
        codes = self.normal(*shape).mul_(high / 3).clamp_(*scheme.code_range)
        codes = scheme.number.round_(codes).to(scheme.number.dtype)
        scales = (self.normal(*groups).sigmoid() + 0.5) * (gain * 3 / high)
        return QuantizedWeight(codes, scales.to(self.dtype), zeros.to(torch.int8), scheme)

    def check(self, name: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
        """The largest error, as a share of the largest value."""
        error = ((actual - expected).abs().max() / expected.abs().max()).item()
        self.verdict(name, error <= tolerance, f"error {error:.1e}")  # wrong if it is NaN

    def verdict(self, name: str, right: bool, figure: str) -> None:
        self._checks, self._wrong = self._checks + 1, self._wrong + (not right)
        print(f"{'ok   ' if right else 'WRONG'} {name:<52} {figure}", flush=True)

    def copies(self, size: int) -> int:
        """How many copies of `size` bytes it takes to defeat the cache."""
        return 2 if self.dry else min(math.ceil(_BEYOND_CACHE / size), _CALLS)

    def in_turn(self, launches: Sequence[Launch], name: str) -> list[Callable[[], None]]:
        """Calls that each make `launches` on their own copy of one argument."""
        original, copies = launches[0].arguments[name], []
        tensor = original if isinstance(original, Tensor) else original.base  # of a TMA descriptor
        for _ in range(self.copies(tensor.nbytes)):
            copy = tensor.clone()
            own = {name: copy if tensor is original else replace(original, base=copy)}
            copies.append(
                [
                    replace(x, arguments={**x.arguments, **own}) if name in x.arguments else x
                    for x in launches
                ]
            )
        return [lambda own=own: _call_all(own) for own in copies]

    def time(self, calls: Sequence[Callable[[], Any]]) -> float:
        """Seconds for one call: the best of a few replays of a CUDA graph that takes turns."""
        count, rounds = (len(calls), 1) if self.dry else (_CALLS, _ROUNDS)
        calls[0]()
        replay = record([calls[i % len(calls)] for i in range(count)], self.device)
        return min(self.seconds(replay) for _ in range(rounds)) / count

    def seconds(self, work: Callable[[], Any]) -> float:
        wait = torch.cpu.synchronize if self.dry else torch.cuda.synchronize
        wait()
        start = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - start

    def compare(self, name: str, ours: float, peer: str, theirs: float) -> None:
        times = f"{ours * 1e6:9.1f} us, {peer} {theirs * 1e6:9.1f} us"
        result = (
            f"dry, as was the call to {peer}" if self.dry else f"{times}: {theirs / ours:5.2f}x"
        )
        print(f"timed {name:<52} {result}", flush=True)

    def took(self, name: str, seconds: float) -> None:
        print(f"timed {name:<52} {'dry' if self.dry else f'{seconds:9.1f} s'}", flush=True)

    def goal(self, name: str, result: str, met: bool) -> None:
        self._goals.append(f"{'met   ' if met else 'missed'} {name}: {result}")

    def conclude(self) -> int:
        if self._goals and not self.dry:
            print("\nTargets, which are set for an H100:", *self._goals, sep="\n")
        print(f"\n{self._checks - self._wrong} of {self._checks} checks passed.")
        return int(self._wrong > 0)


def _call_all(launches: Sequence[Launch]) -> None:
    for launch in launches:
        launch()
