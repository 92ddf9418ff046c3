"""Going through a model's sublayers, saving each as it is finished."""

import logging
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from quantkit.calibration.shared_walk import open_walk
from quantkit.calibration.statistics import Detail
from quantkit.calibration.streaming import Rows
from quantkit.calibration.walk import Walk
from quantkit.distributed.group import ProcessGroup
from quantkit.formats.files import sync
from quantkit.formats.source import INDEX
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.workspace import Workspace
from quantkit.formats.writer import copy_companions, write_shard
from quantkit.models.model import Model
from quantkit.progress import Progress

_log = logging.getLogger(__name__)


@dataclass
class SublayerOutput:
    """What is kept of one sublayer."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # by the source's names
    channel_scales: dict[str, Tensor] = field(default_factory=dict)  # by module
    error: float = 0.0  # relative: of the output, or with no data, of the weights
    notes: dict[str, Any] = field(default_factory=dict)  # anything else, as JSON


@dataclass(frozen=True)
class Layers:
    folder: Path
    records: dict[str, dict[str, Any]]  # by sublayer: its error and its notes

    @property
    def weight_files(self) -> list[Path]:
        return [self.folder / f"{name}.weights" for name in self.records]

    @property
    def scale_files(self) -> list[Path]:
        return [self.folder / f"{name}.scales" for name in self.records]

    @property
    def errors(self) -> dict[str, float]:
        return {name: record["error"] for name, record in self.records.items()}

    def complete(self, source: Model, replaced: Container[str], config: Mapping[str, Any]) -> None:
        """Make the folder a model whose shards are these files, and one with all else."""
        rest = self.folder / "rest.weights"
        write_shard(rest, source.files, [n for n in source.files.entries if n not in replaced])
        entries = TensorFiles([rest, *self.weight_files]).entries
        index = {"weight_map": {name: entry.file.name for name, entry in entries.items()}}
        copy_companions(source.source.folder, self.folder, {INDEX: index, "config.json": config})


@dataclass(frozen=True)
class Sweep:
    rows: Rows
    workspace: Workspace
    group: ProcessGroup
    progress: Progress

    @property
    def device(self) -> torch.device:
        return self.group.device

    def run(
        self,
        stage: str,
        model: Model,
        detail: Detail,
        job: Callable[[int, Walk | None], SublayerOutput],
        subfolder: str = ".",
    ) -> Layers:
        """`job` takes a sublayer's index. What an earlier attempt finished is not done again."""
        names = [sublayer.name for sublayer in model.spec.sublayers]
        folder = self.workspace.folder / subfolder
        folder.mkdir(exist_ok=True)
        keys = [f"{subfolder}/{name}" for name in names]
        records = self._finished(folder, keys)
        with open_walk(self.group, model, self.rows, detail, folder) as walk:
            if walk and len(records) < len(names) and not (records and walk.resume(len(records))):
                records = []
                walk.start(model.load(model.spec.embedding, device=self.device))
            if records:
                _log.info(f"Resuming: {len(records)} of {len(names)} sublayers are already done.")
            for index in range(len(records), len(names)):
                self.progress(stage, index, len(names))
                records.append(_save(job(index, walk), folder, names[index]))
                self.workspace.record(keys[index], records[-1])
                if walk:
                    walk.forget(index)
            if walk:
                walk.forget(len(names))
        self.progress(stage, len(names), len(names))
        return Layers(folder, dict(zip(names, records, strict=True)))

    def _finished(self, folder: Path, keys: list[str]) -> list[dict[str, Any]]:
        records = []
        for key in keys:
            record = self.workspace.recall(key)
            if record is None:
                break
            sizes = ((folder / file, size) for file, size in record["files"].items())
            if not all(path.exists() and path.stat().st_size == size for path, size in sizes):
                break
            records.append(record)
        return records


def _save(output: SublayerOutput, folder: Path, name: str) -> dict[str, Any]:
    contents = {f"{name}.weights": output.tensors, f"{name}.scales": output.channel_scales}
    sizes = {file: (folder / file).write_bytes(save(part)) for file, part in contents.items()}
    for file in sizes:
        sync(folder / file)
    return {"files": sizes, "error": output.error, **output.notes}
