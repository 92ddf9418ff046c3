"""How long a run will take on this CPU: its work by kind, at rates that are measured now."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import starmap
from statistics import median

import torch
from torch.nn import functional

from quantkit.calibration.activations import BATCH_TOKENS
from quantkit.calibration.fisher import hessian_names, site_bytes
from quantkit.calibration.statistics import StatsLevel
from quantkit.kernels.eager import torch_threads
from quantkit.kernels.products import product
from quantkit.models.spec import ModelSpec
from quantkit.passes.base import Stage
from quantkit.pipeline.plan import Plan

_REPORT_TOKENS = 3000
# Work that is no matrix product, in sweeps: the time that torch takes to add two floats in memory.
_ACTIVATION_SWEEPS = 5.0  # for each value that a site reads or gives, in each stream
_LOGIT_SWEEPS = 8.0
_STORING_SWEEPS = 60.0  # for each weight: reading, packing, saving, and loading it to be scored
_PASS_SWEEPS = {Stage.COMPENSATE: 20.0, Stage.SCALE: 25.0, Stage.CLIP: 60.0, Stage.ROUND: 60.0}
_BEAM_SWEEPS = 30.0  # for each weight and each path
# Against calibration's products: the int8 kernels' rate in a batch, and their attention's.
_INT8_RATE, _CACHE_RATE = 1.3, 0.1
_START_SECONDS = 8.0
_ROUNDS, _SUSTAINED = 8, 0.85  # the second is the share of its best rate that a long run keeps up


@dataclass(frozen=True)
class Rates:
    """In a second: multiply-adds by `product`, by torch and in its attention, and sweeps."""

    product: float
    torch: float
    attention: float
    sweep: float


def _rate(work: int, run: Callable[[], object]) -> float:
    def seconds() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return work / median(seconds() for _ in range(3))


@cache
def measure_rates(threads: int) -> Rates:
    """The best of a few rounds, since a process's first moments can be several times too slow."""
    x, wide = torch.ones(BATCH_TOKENS, 1024), torch.ones(BATCH_TOKENS, 4096)
    heads, attend = x.view(2, 512, 16, 64).transpose(1, 2), functional.scaled_dot_product_attention
    trials = (
        (len(x) * wide.numel(), lambda: product(x, wide)),
        (len(x) * x.numel(), lambda: x @ x),
        (512 * x.numel(), lambda: attend(heads, heads, heads, is_causal=True)),
        (wide.numel(), lambda: wide + wide),
    )
    with torch_threads(threads):
        rounds = [[*starmap(_rate, trials)] for _ in range(_ROUNDS)]
    return Rates(*(_SUSTAINED * max(each) for each in zip(*rounds, strict=True)))


def _attention_work(spec: ModelSpec, seq_len: int) -> float:
    """For one token, which on average sees half of its sample."""
    return sum(
        x.heads * x.head_dim * min(seq_len, 2 * (x.window or seq_len)) for x in spec.attentions
    )


def _shares(spec: ModelSpec) -> list[float]:
    """For each site, the share of the tokens that reach it."""
    routed = min((x.routing.top_k / len(x.routed) for x in spec.experts), default=1.0)
    return [routed if site.experts else 1.0 for site in spec.sites]


def _forward(spec: ModelSpec, seq_len: int, rates: Rates) -> float:
    """For one token through the layers."""
    pairs = zip(spec.sites, _shares(spec), strict=True)
    values = sum(share * (site.inputs + site.outputs) for site, share in pairs)
    return (
        spec.active_parameters / rates.product
        + _attention_work(spec, seq_len) / rates.attention
        + _ACTIVATION_SWEEPS * values / rates.sweep
    )


def _calibrating(plan: Plan, seq_len: int, rates: Rates) -> float:
    """For one token."""
    spec, level = plan.spec, plan.stats_level
    paired, pairs = level >= StatsLevel.FLOAT_OUTPUTS, zip(spec.sites, _shares(spec), strict=True)
    sums = sum(x * site.inputs * (site.inputs / 2 + paired * spec.width) for site, x in pairs)
    seconds = (1 + paired) * _forward(spec, seq_len, rates) if level else 0.0
    return seconds + (level >= StatsLevel.HESSIAN) * sums / rates.product


def _gradients(plan: Plan, seq_len: int, rates: Rates) -> float:
    """For one token, which goes forwards twice and backwards once."""
    spec, head = plan.spec, plan.spec.head.site
    sums = sum(site_bytes(site) / 8 for site in hessian_names(spec) if not site.experts)
    products = 2 * head.parameters + bool(plan.two_sided) * sums
    logits = _LOGIT_SWEEPS * head.outputs / rates.sweep
    return 3.5 * _forward(spec, seq_len, rates) + products / rates.product + logits


def _solving(plan: Plan, rates: Rates) -> float:
    spec, level = plan.spec, plan.stats_level
    sweeps = _STORING_SWEEPS + sum(_PASS_SWEEPS[x.stage] for x in plan.passes if x.stats_level)
    sweeps += _BEAM_SWEEPS * plan.two_sided.beam if plan.two_sided else 0
    seconds = sweeps * spec.site_parameters / rates.sweep
    for site in spec.sites if level >= StatsLevel.HESSIAN else ():
        feedback = site.parameters * site.inputs
        solves = 1 + (site.inputs == spec.width) if level >= StatsLevel.FLOAT_OUTPUTS else 0
        seconds += (site.inputs**3 / 6 + solves * feedback) / rates.torch
        seconds += feedback / 2 / rates.product
    return seconds


def _writing(spec: ModelSpec, seq_len: int, rates: Rates) -> float:
    """For one token."""
    weights = (spec.active_parameters + spec.head.site.parameters) / _INT8_RATE
    cached = _attention_work(spec, seq_len) / _CACHE_RATE
    return (weights + cached) / rates.product + _LOGIT_SWEEPS * spec.vocabulary / rates.sweep


def estimate_seconds(plan: Plan, tokens: int, seq_len: int, writes: bool, rates: Rates) -> float:
    """Without the download. `writes` is whether the model makes its own samples."""
    spec = plan.spec
    each = _calibrating(plan, seq_len, rates) + writes * _writing(spec, seq_len, rates)
    each += _forward(spec, seq_len, rates) if plan.pruning else 0
    head = spec.head.site.parameters / rates.torch + _LOGIT_SWEEPS * spec.vocabulary / rates.sweep
    return (
        _START_SECONDS
        + tokens * each
        + plan.gradient_tokens(tokens) * _gradients(plan, seq_len, rates)
        + _solving(plan, rates)
        + _REPORT_TOKENS * (1.5 * _forward(spec, seq_len, rates) + head)
    )
