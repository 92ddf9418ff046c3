"""Planning attention: short tiles with split keys for decoding, and long ones for prompts."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.flash import attend, merge
from quantkit.kernels.gpu.launch import Launch
from quantkit.kernels.gpu.step import Shape, Step
from quantkit.kernels.gpu.target import Target
from quantkit.kernels.gpu.tasks import MOST_SPLITS, SHORT_TILE, Planner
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
    if layer["VALUE_LANES"] > 128:
        keys = min(keys // 2, 32)
    warps = 4 if queries < 128 else 8
    if layer["VALUE_LANES"] > 256:
        keys, warps = 16, 4 if queries == SHORT_TILE else 8
    return {"QUERIES": queries, "KEYS": keys, "num_warps": warps, "num_stages": 5}


class PagedAttention:
    """Plans the launches of attention, and holds what split programs leave for the merge."""

    def __init__(
        self, target: Target, cache: PagedCache, step: Step, layers: Sequence[Attention]
    ) -> None:
        self._target, self._cache, self._step = target, cache, step
        parts = SHORT_TILE * max(Planner.of(target, x).programs * x.kv_heads for x in layers)
        lanes = max(cache.arguments(layer)["VALUE_LANES"] for layer in layers)
        self._parts = {
            "partials": torch.empty(parts, lanes, device=target.device),
            "masses": torch.empty(parts, device=target.device),
        }

    def launches(
        self,
        layer: Attention,
        out: Tensor,
        shape: Shape,
        x: Tensor,
        sinks: Tensor | None = None,
        absorbed: Tensor | None = None,
    ) -> Iterator[Launch]:
        target, step, planner = self._target, self._step, Planner.of(self._target, layer)
        index = step.planners.index(planner)
        counts = shape.tasks[index]
        cached = self._cache.arguments(layer)
        common: dict[str, Any] = cached | {
            "q": x,
            "absorbed": absorbed,
            "out": out,
            "sinks": sinks,
            "tables": step.tables,
            "layer_group": step.groups.of(layer) if len(step.groups) > 1 else None,
            "scale": float(layer.scale),
            "cap": layer.soft_cap and layer.soft_cap / (layer.scale * cached["k_scale"]),
            "Q_STRIDE": x.stride(0),
            "ABSORBED_STRIDE": 0 if absorbed is None else absorbed.stride(0),
            "OUT_STRIDE": out.stride(0),
            "WINDOW": layer.window,
            "NATIVE_FP8": target.fp8,
            **target.early_start,
        }
        if counts.long:
            long = {"tasks": step.long_tasks[index], **dict.fromkeys(self._parts)}
            arguments = common | long | _tile(target, planner.long_tile, common)
            yield Launch(attend, (layer.kv_heads, counts.long), arguments)
        if counts.short:
            short = {"tasks": step.short_tasks[index], **self._parts}
            arguments = common | short | _tile(target, SHORT_TILE, common)
            yield Launch(attend, (layer.kv_heads, counts.short), arguments)
            grid = layer.kv_heads, min(counts.short, planner.programs)
            known = arguments | {"MOST_SPLITS": MOST_SPLITS}
            needed = {name: known[name] for name in merge.arg_names}
            yield Launch(merge, grid, needed | target.early_start)
