"""Going through a model's sublayers, saving each as it is finished."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from quantkit.calibration.sensitivity import measure_sensitivity
from quantkit.calibration.statistics import Detail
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
    records: list[dict[str, Any]]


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


def _finished(workspace: Workspace, folder: Path, keys: list[str]) -> list[dict[str, Any]]:
    records = []
    for key in keys:
        record = workspace.recall(key)
        if record is None:
            break
        sizes = ((folder / file, size) for file, size in record["files"].items())
        if not all(path.exists() and path.stat().st_size == size for path, size in sizes):
            break
        records.append(record)
    return records


def run_jobs(
    stage: str,
    job: Callable[[int], SublayerJob],
    model: Model,
    detail: Detail,
    rows: Rows,
    workspace: Workspace,
    device: torch.device,
    progress: Progress,
    subfolder: str = ".",
) -> Layers:
    """Run `job(index)` for each sublayer, carrying on from whatever an earlier attempt finished."""
    names, folder = [sub.name for sub in model.spec.sublayers], workspace.folder / subfolder
    folder.mkdir(exist_ok=True)
    keys = [f"{subfolder}/{name}" for name in names]
    walk = Walk(model, rows, detail, folder, device) if detail else None
    records = _finished(workspace, folder, keys)
    if walk and len(records) < len(names) and not (records and walk.resume(len(records))):
        records = []
        walk.start()
    if records:
        _log.info(f"Resuming: {len(records)} of {len(names)} sublayers are already done.")
    for index in range(len(records), len(names)):
        progress(stage, index, len(names))
        name, outcome = names[index], job(index).run(walk)
        contents = {f"{name}.weights": outcome.tensors, f"{name}.scales": outcome.channel_scales}
        sizes = {file: (folder / file).write_bytes(save(part)) for file, part in contents.items()}
        for file in sizes:
            sync(folder / file)
        figures = {"error": outcome.error, "static": outcome.static_errors}
        records.append({"files": sizes, **figures, **outcome.notes})
        workspace.record(keys[index], records[-1])
        del outcome, contents
        if walk:
            walk.forget(index)
    if walk:
        walk.forget(len(names))
    progress(stage, len(names), len(names))
    return Layers(
        [folder / f"{name}.weights" for name in names],
        [folder / f"{name}.scales" for name in names],
        {name: record["error"] for name, record in zip(names, records, strict=True)},
        records,
    )


def quantize_layers(
    model: Model,
    plan: Plan,
    rows: Rows,
    workspace: Workspace,
    device: torch.device,
    progress: Progress,
) -> Layers:
    def job(index: int) -> SublayerJob:
        return SublayerJob(model, plan, model.spec.sublayers[index], device)

    layers = run_jobs("Quantizing", job, model, plan.detail, rows, workspace, device, progress)
    static = {site: error for record in layers.records for site, error in record["static"].items()}
    if static:
        worst = max(static, key=static.__getitem__)
        _log.warning(
            f"Static activation scales lose most at {worst}, whose inputs change by "
            f"{static[worst]:.0%}. If the verdict is poor, use dynamic ones, as `smoothquant` does."
        )
    return layers
