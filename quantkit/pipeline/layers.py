"""Choosing each site's bits, and quantizing a model's sublayers in turn."""

import logging
from functools import partial

import torch
from torch import Tensor

from quantkit.calibration.sensitivity import measure_sensitivity
from quantkit.calibration.sweep import Layers, SublayerOutput, Sweep
from quantkit.calibration.walk import Walk
from quantkit.models.model import Model
from quantkit.models.spec import Projection
from quantkit.passes.grid import Grid
from quantkit.pipeline.plan import Plan
from quantkit.pipeline.sublayer import SublayerJob

_log = logging.getLogger(__name__)


def spend_bits(model: Model, plan: Plan, sweep: Sweep, seed: int) -> Plan:
    """Give the spare bits to the sites whose plain rounding, each alone, would cost most KL."""
    if not plan.needs_ranking:
        return plan.spend({})

    def rounding(projection: Projection, weight: Tensor) -> Tensor:
        scheme = plan.schemes.get(projection.name)
        if scheme is None:
            return torch.zeros_like(weight)
        return Grid.covering(weight, scheme, torch.float32).error(weight).flatten(1)

    measure = partial(
        measure_sensitivity,
        model,
        sweep.rows,
        rounding,
        seed=seed,
        folder=sweep.workspace.folder,
        device=sweep.device,
        progress=sweep.progress,
    )
    return plan.spend(sweep.workspace.once("ranking", measure))


def quantize_layers(model: Model, plan: Plan, sweep: Sweep) -> Layers:
    def job(index: int, walk: Walk | None) -> SublayerOutput:
        return SublayerJob(model, plan, model.spec.sublayers[index], sweep.device).run(walk)

    layers = sweep.run("Quantizing", model, plan.detail, job)
    static = {site: e for record in layers.records.values() for site, e in record["static"].items()}
    if static:
        worst = max(static, key=static.__getitem__)
        _log.warning(
            f"Static activation scales lose most at {worst}, whose inputs change by "
            f"{static[worst]:.0%}. If the KL is high, use dynamic ones, as `smoothquant` does."
        )
    return layers
