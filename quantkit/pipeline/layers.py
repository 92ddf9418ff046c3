"""Going through a model's sublayers, saving each as it is finished."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from quantkit.calibration.sensitivity import measure_sensitivity
from quantkit.calibration.walk import Walk
from quantkit.formats.workspace import Workspace
from quantkit.formats.writer import sync
from quantkit.models.model import Model
from quantkit.models.spec import Projection
from quantkit.passes.grid import Grid
from quantkit.pipeline.plan import Plan
from quantkit.pipeline.sublayer import SublayerJob
from quantkit.progress import Progress

_log = logging.getLogger(__name__)
Rows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Layers:
    weight_files: list[Path]
    scale_files: list[Path]
    errors: dict[str, float]  # by sublayer


def rank_sites(
    model: Model,
    plan: Plan,
    rows: Rows,
    seed: int,
    folder: Path,
    device: torch.device,
    progress: Progress,
) -> dict[str, float]:
    """The KL divergence that plain rounding of each site alone would cause."""

    def rounding(projection: Projection, weight: Tensor) -> Tensor:
        scheme = plan.schemes.get(projection.name)
        if scheme is None:
            return torch.zeros_like(weight)
        return Grid.covering(weight, scheme, torch.float32).error(weight).flatten(1)

    return measure_sensitivity(
        model, rows, rounding, seed=seed, folder=folder, device=device, progress=progress
    )


def _finished(workspace: Workspace, names: list[str]) -> list[dict[str, Any]]:
    records = []
    for name in names:
        record = workspace.recall(name)
        if record is None:
            break
        sizes = ((workspace.folder / file, size) for file, size in record["files"].items())
        if not all(path.exists() and path.stat().st_size == size for path, size in sizes):
            break
        records.append(record)
    return records


def quantize_layers(
    model: Model,
    plan: Plan,
    rows: Rows,
    workspace: Workspace,
    device: torch.device,
    progress: Progress,
) -> Layers:
    """Carries on from whatever an earlier attempt finished."""
    sublayers, folder = model.spec.sublayers, workspace.folder
    names = [sublayer.name for sublayer in sublayers]
    walk = Walk(model, rows, plan.detail, folder, device) if plan.detail else None
    records = _finished(workspace, names)
    if walk and len(records) < len(names) and not (records and walk.resume(len(records))):
        records = []
        walk.start()
    if records:
        _log.info(f"Resuming: {len(records)} of {len(names)} sublayers are already done.")
    for index in range(len(records), len(names)):
        progress("Quantizing", index, len(names))
        name, outcome = names[index], SublayerJob(model, plan, sublayers[index], device).run(walk)
        contents = {f"{name}.weights": outcome.tensors, f"{name}.scales": outcome.channel_scales}
        sizes = {file: (folder / file).write_bytes(save(part)) for file, part in contents.items()}
        for file in sizes:
            sync(folder / file)
        records.append({"files": sizes, "error": outcome.error, "static": outcome.static_errors})
        workspace.record(name, records[-1])
        del outcome, contents
        if walk:
            walk.forget(index)
    if walk:
        walk.forget(len(names))
    progress("Quantizing", len(names), len(names))
    static = {site: error for record in records for site, error in record["static"].items()}
    if static:
        worst = max(static, key=static.__getitem__)
        _log.warning(
            f"Static activation scales lose most at {worst}, whose inputs change by "
            f"{static[worst]:.0%}. If the verdict is poor, use dynamic ones, as `smoothquant` does."
        )
    return Layers(
        [folder / f"{name}.weights" for name in names],
        [folder / f"{name}.scales" for name in names],
        {name: record["error"] for name, record in zip(names, records, strict=True)},
    )
