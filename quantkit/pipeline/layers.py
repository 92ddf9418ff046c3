"""Choosing each site's bits, and quantizing a model's sublayers in turn."""

import logging
from functools import partial

import torch
from torch import Tensor

from quantkit.calibration.sensitivity import measure_sensitivity
from quantkit.calibration.sequential import Calibration, SequentialPipeline
from quantkit.models.layers import Projection
from quantkit.models.model import Model
from quantkit.passes.grid import Grid
from quantkit.pipeline.plan import Plan
from quantkit.pipeline.sublayer import SublayerJob

_log = logging.getLogger(__name__)


def spend_bits(model: Model, plan: Plan, calibration: Calibration, seed: int) -> Plan:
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
        calibration.rows,
        rounding,
        seed=seed,
        folder=calibration.workspace.folder,
        device=calibration.device,
        progress=calibration.progress,
    )
    return plan.spend(calibration.group.on_driver(calibration.workspace.once, "ranking", measure))


def quantize_layers(model: Model, plan: Plan, calibration: Calibration) -> SequentialPipeline:
    layers = SequentialPipeline(calibration, model, plan.detail, "Quantizing")
    for sublayer in layers:
        layers.save(
            sublayer, SublayerJob(model, plan, sublayer, calibration.device).run(layers.runner)
        )
    static = {site: e for record in layers.records.values() for site, e in record["static"].items()}
    if static:
        worst = max(static, key=static.__getitem__)
        _log.warning(
            f"Static activation scales lose most at {worst}, whose inputs change by "
            f"{static[worst]:.0%}. If the KL is high, use dynamic ones, as `smoothquant` does."
        )
    return layers
