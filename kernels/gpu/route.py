"""A router's choice: from one row of logits to [experts | their weights]."""

import triton
import triton.language as tl
from torch import Tensor

from quantkit.kernels.gpu.launch import Launch, take_turn
from quantkit.kernels.gpu.target import Target, power_of_two
from quantkit.models.layers import Routing


@triton.jit
def _rank(values: tl.tensor, index: tl.tensor, real: tl.tensor, BEST: tl.constexpr) -> tl.tensor:
    """0 for the largest of the `real` values, 1 for the next, and `BEST` for all after the best.

    Each place goes to exactly one, whatever the values, since later kernels index by them.
    """
    values = tl.where(values == values, values, float("-inf"))  # NaN would equal no maximum
    ranks = tl.full(values.shape, BEST, tl.int32)
    for place in range(BEST):
        free = real & (ranks == BEST)
        top = tl.max(tl.where(free, values, float("-inf")))
        first = tl.min(tl.where(free & (values == top), index, 1 << 30))
        ranks = tl.where(free & (index == first), place, ranks)
    return ranks


@triton.jit
def route(
    x: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    SCORING: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,  # experts in a group
    GROUP_LANES: tl.constexpr,
    SIZE_LANES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    group, member = tl.arange(0, GROUP_LANES)[:, None], tl.arange(0, SIZE_LANES)[None, :]
    expert, real = group * SIZE + member, (group < GROUPS) & (member < SIZE)
    take_turn(EARLY)
    logits = tl.load(x + row * X_STRIDE + expert, real, float("-inf"))
    if SCORING == "softmax":
        odds = tl.exp(logits - tl.max(logits))
        scores = odds / tl.sum(odds)
    else:
        scores = 1 / (1 + tl.exp(-logits))
    merit = scores
    if bias is not None:
        merit += tl.load(bias + expert, real, 0.0)
    if TOP_GROUPS < GROUPS:
        merit = tl.where(real, merit, float("-inf"))
        best = tl.max(merit, 1, keep_dims=True)
        first = tl.min(tl.where(merit == best, member, SIZE), 1, keep_dims=True)
        second = tl.max(tl.where(member == first, float("-inf"), merit), 1, keep_dims=True)
        kept = _rank(best + second, group, group < GROUPS, TOP_GROUPS) < TOP_GROUPS
        merit = tl.where(kept, merit, float("-inf"))
    ranks = _rank(merit, expert, real, TOP_K)
    chosen = ranks < TOP_K
    weights = scores * scale
    if RENORMALIZE:
        weights /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if gain is not None:
        weights *= tl.load(gain + expert, real, 0.0)
    places = out + row * OUT_STRIDE + ranks
    tl.store(places, expert.to(tl.float32), chosen)
    tl.store(places + TOP_K, weights, chosen)


def launch_route(
    target: Target,
    routing: Routing,
    out: Tensor,
    rows: int,
    *,
    x: Tensor,
    bias: Tensor | None = None,
    gain: Tensor | None = None,
) -> Launch:
    size = routing.experts // routing.groups
    arguments = {
        "x": x,
        "bias": bias,
        "gain": gain,
        "out": out,
        "scale": float(routing.scale),
        "X_STRIDE": x.stride(0),
        "OUT_STRIDE": out.stride(0),
        "TOP_K": routing.top_k,
        "SCORING": routing.scoring,
        "RENORMALIZE": routing.renormalize,
        "GROUPS": routing.groups,
        "TOP_GROUPS": routing.top_groups,
        "SIZE": size,
        "GROUP_LANES": power_of_two(routing.groups),
        "SIZE_LANES": power_of_two(size),
        "num_warps": 1,  # its many reductions then need no barrier
    }
    return Launch(route, (rows,), arguments | target.early_start)
