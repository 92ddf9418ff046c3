"""The run's one backward pass, which serves both two-sided rounding and the choice of bits."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from quantkit.calibration.activations import spread_rows
from quantkit.calibration.fisher import FisherObserver, OutputHessians
from quantkit.calibration.general.gradients import backpropagate_general
from quantkit.calibration.gradients import Observer, backpropagate
from quantkit.calibration.sensitivity import SensitivityObserver
from quantkit.calibration.sequential import Calibration
from quantkit.kernels.rounding import native_build
from quantkit.models.general.model import GeneralModel
from quantkit.models.general.skeleton import ForwardError
from quantkit.models.model import Model
from quantkit.passes.base import Stage
from quantkit.phrases import first_line
from quantkit.pipeline.budget import Unit
from quantkit.pipeline.plan import Plan

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Curvature:
    """What is known of the KL divergence's second derivatives. Only the driver has the Hessians."""

    hessians: OutputHessians | None
    first_token_weights: Mapping[str, float]  # by site
    noise: Mapping[str, float]  # of the budget's units that gradients reached


UNMEASURED = Curvature(None, {}, {})


def _noise(model: Model, plan: Plan, unit: Unit, observer: SensitivityObserver) -> float:
    scheme = next(option.scheme for option in unit.options[::-1] if option.scheme)
    scalable = not unit.is_table and any(step.stage == Stage.SCALE for step in plan.passes)
    return sum(observer.noise(x, model.linear(x).floats(), scheme, scalable) for x in unit.layers)


def _measure(model: Model, plan: Plan, calibration: Calibration, seed: int) -> dict[str, Any]:
    rows, workspace, group, progress = calibration
    rows = spread_rows(rows, plan.gradient_tokens(sum(map(len, rows))))
    fisher = FisherObserver(model.spec, workspace.folder)
    sensitivity = SensitivityObserver(sum(map(len, rows)))
    observers: list[Observer] = [fisher] if plan.two_sided else []
    observers += [sensitivity] if plan.needs_ranking else []
    if plan.two_sided and plan.two_sided.beam > 1 and not native_build():
        _log.warning("Without the C++ kernels, rounding keeps no beam, and loses a little more.")
    try:
        if isinstance(model, GeneralModel):
            backpropagate_general(model, rows, observers, seed, group.device, progress)
        else:
            backpropagate(model, rows, observers, seed, workspace.folder, group.device, progress)
    except ForwardError as error:
        cause = first_line(error.__cause__ or error)
        _log.warning(
            f"transformers gives no gradients for this model ({cause}). Rounding will be "
            "one-sided, and any choice of bits will be that for a typical model."
        )
        fisher.clear()
        return {"first_token_weights": {}, "noise": {}}
    fisher.finish()
    units = plan.budget.units if plan.budget and plan.needs_ranking else ()
    reached = (unit for unit in units if any(map(sensitivity.reached, unit.layers)))
    noise = {unit.name: _noise(model, plan, unit, sensitivity) for unit in reached}
    return {
        "first_token_weights": fisher.first_token_weights,
        "noise": {name: each for name, each in noise.items() if math.isfinite(each)},
    }


def measure_curvature(model: Model, plan: Plan, calibration: Calibration, seed: int) -> Curvature:
    """Every rank must call it."""
    _, workspace, group, _ = calibration
    if not (plan.two_sided or plan.needs_ranking):
        return UNMEASURED
    measured = group.on_driver(
        workspace.once, "curvature", lambda: _measure(model, plan, calibration, seed)
    )
    return Curvature(OutputHessians(model.spec, workspace.folder), **measured)
