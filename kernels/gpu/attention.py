"""Planning attention: short tiles with split keys for decoding, and long ones for prompts."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.flash import attend, merge
from quantkit.kernels.gpu.launch import Launch
from quantkit.kernels.gpu.step import MOST_SPLITS, SHORT_TILE, Shape, Step
from quantkit.kernels.gpu.target import Target
from quantkit.models.layers import Attention


def _tile(target: Target, queries: int, layer: dict[str, Any]) -> dict[str, int]:
    """As many keys as registers and shared memory take.

    Looking up blocks is a pipeline stage of its own, so five stages load two tiles ahead.
    """
    if queries < 128:
        keys = 64
    elif not target.hopper or layer["KIND"] == "int8":
        keys = 32
    else:
        keys = 128 if layer["KIND"] == "float" and not layer["WINDOW"] else 64
    if layer["LANES"] > 128:
        keys = min(keys // 2, 32)
    warps = 4 if queries < 128 else 8
    return {"QUERIES": queries, "KEYS": keys, "num_warps": warps, "num_stages": 5}


class PagedAttention:
    """Plans the launches of attention, and holds what split programs leave for the merge."""

    def __init__(self, target: Target, cache: PagedCache, step: Step, layer: Attention) -> None:
        self._target, self._cache, self._step = target, cache, step
        parts, lanes = step.programs * layer.kv_heads * SHORT_TILE, cache.arguments(layer)["LANES"]
        self._parts = {
            "partials": torch.empty(parts, lanes, device=target.device),
            "masses": torch.empty(parts, device=target.device),
        }

    def launches(self, layer: Attention, q: Tensor, out: Tensor, shape: Shape) -> Iterator[Launch]:
        target, step = self._target, self._step
        cached = self._cache.arguments(layer)
        common: dict[str, Any] = cached | {
            "q": q,
            "out": out,
            "tables": step.tables,
            "scale": float(layer.scale),
            "cap": layer.soft_cap and layer.soft_cap / (layer.scale * cached["k_scale"]),
            "Q_STRIDE": q.stride(0),
            "OUT_STRIDE": out.stride(0),
            "WINDOW": layer.window,
            "NATIVE_FP8": target.fp8,
            **target.early_start,
        }
        if shape.long_tasks:
            long = {"tasks": step.long_tasks, **dict.fromkeys(self._parts)}
            arguments = common | long | _tile(target, step.long_tile, common)
            yield Launch(attend, (layer.kv_heads, shape.long_tasks), arguments)
        if shape.short_tasks:
            short = {"tasks": step.short_tasks, **self._parts}
            arguments = common | short | _tile(target, SHORT_TILE, common)
            yield Launch(attend, (layer.kv_heads, shape.short_tasks), arguments)
            grid = layer.kv_heads, min(shape.short_tasks, step.programs)
            known = arguments | {"MOST_SPLITS": MOST_SPLITS}
            needed = {name: known[name] for name in merge.arg_names}
            yield Launch(merge, grid, needed | target.early_start)
