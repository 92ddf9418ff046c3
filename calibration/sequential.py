"""The sequential pipeline: it hands out a model's sublayers in turn, and saves each result."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save
from torch import Tensor

from quantkit.calibration.activations import Rows
from quantkit.calibration.distributed import ShardedRunner
from quantkit.calibration.general.runner import GeneralRunner
from quantkit.calibration.statistics import StatsLevel
from quantkit.distributed.group import ProcessGroup
from quantkit.formats.files import sync
from quantkit.formats.table import PackedTable
from quantkit.formats.workspace import Workspace
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.general.model import GeneralModel
from quantkit.models.model import Model
from quantkit.models.spec import Sublayer
from quantkit.models.weights import Weights
from quantkit.progress import Progress

_log = logging.getLogger(__name__)


class Calibration(NamedTuple):
    """The samples of a run, and where it works."""

    rows: Rows
    workspace: Workspace
    group: ProcessGroup
    progress: Progress


@dataclass
class SublayerOutput:
    """What is kept of one sublayer."""

    tensors: dict[str, Tensor] = field(default_factory=dict)  # by the source's names
    channel_scales: dict[str, Tensor] = field(default_factory=dict)  # by module
    error: float = 0.0  # relative: of the output, or with no data, of the weights
    notes: dict[str, Any] = field(default_factory=dict)  # anything else, as JSON


class SequentialPipeline:
    """Iterate over it, take each sublayer through the `runner`, and `save` the result.

    What an earlier attempt finished is skipped. There is no runner if no statistics are wanted.
    Every rank must iterate, but only the driver is handed sublayers to solve and to save.
    """

    def __init__(
        self,
        calibration: Calibration,
        model: Model,
        level: StatsLevel,
        stage: str,
        folder: str = ".",
        embedding: PackedTable | None = None,
    ) -> None:
        """`stage` is its name in progress reports, and `folder` lies within the workspace.

        If the driver has a quantized `embedding`, the quantized stream starts from that.
        """
        rows, self._workspace, self._group, self._progress = calibration
        self._rows, self._embedding = rows, embedding
        self._model, self._stage, self._subfolder = model, stage, folder
        self.folder = self._workspace.folder / folder
        self.folder.mkdir(exist_ok=True)
        self.records = dict(self._finished())  # by sublayer: its error and its notes
        self.runner: ShardedRunner | GeneralRunner | None = None
        if level and isinstance(model, GeneralModel):
            self.runner = GeneralRunner(model, rows, level, self.folder, self._group.device)
        elif level:
            self.runner = ShardedRunner(self._group, model.spec, rows, level, self.folder)

    def __iter__(self) -> Iterator[Sublayer]:
        runner, spec, group, progress = self.runner, self._model.spec, self._group, self._progress
        done, total = group.broadcast(len(self.records)), len(spec.sublayers)
        if runner and done < total and not (done and runner.resume(done)):
            self.records, done = {}, 0
            self._start(runner)
        if done:
            _log.info(f"Resuming: {done} of {total} sublayers are already done.")
        for index in range(done, total):
            progress(self._stage, index, total)
            if runner:
                runner.embed_per_layer(self._model)
            if group.is_driver:
                yield spec.sublayers[index]
            elif runner:
                original, changed = Weights(), Weights()
                for site in runner.sublayer.block.calibrated:
                    runner.observe(site, original, changed)
                runner.advance(changed)
            if runner:
                group.barrier()  # the driver has saved it, so no rank will resume before it
                runner.forget(index)
        if runner:
            runner.forget(total)
        progress(self._stage, total, total)

    def _start(self, runner: ShardedRunner | GeneralRunner) -> None:
        embedding, group = self._model.spec.embedding, self._group
        weights = self._model.load(*[embedding] * group.is_driver, device=runner.device)
        runner.start(weights)
        if not group.broadcast(self._embedding is not None):
            return
        assert isinstance(runner, ShardedRunner), "the general path quantizes no table"
        # The ranks get only the rows of the tokens that the samples have.
        tokens = torch.tensor(sorted({token for row in self._rows for token in row}))
        rows = group.broadcast(self._embedding and self._embedding[tokens])
        weights.tensors[embedding.tokens.tensor_name] = rows.to(runner.device)
        ops, cache = ReferenceOps(weights, device=runner.device), runner.hidden_states(0)
        cache.clear()
        for batch in runner.batches:
            places = torch.searchsorted(tokens.to(runner.device), batch.tokens)
            cache.append(embedding.forward(ops, replace(batch, tokens=places)))

    def save(self, sublayer: Sublayer, output: SublayerOutput) -> None:
        name, sizes = sublayer.name, {}
        for kind, tensors in ("weights", output.tensors), ("scales", output.channel_scales):
            path = self.folder / f"{name}.{kind}"
            sizes[path.name] = path.write_bytes(save(tensors))
            sync(path)
        self.records[name] = {"files": sizes, "error": output.error, **output.notes}
        self._workspace.record(f"{self._subfolder}/{name}", self.records[name])

    def files(self, kind: str) -> list[Path]:
        """Each sublayer's "weights", or its "scales"."""
        return [self.folder / f"{name}.{kind}" for name in self.records]

    @property
    def errors(self) -> dict[str, float]:
        return {name: record["error"] for name, record in self.records.items()}

    def _finished(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for sublayer in self._model.spec.sublayers:
            record = self._workspace.recall(f"{self._subfolder}/{sublayer.name}")
            if record is None:
                return
            sizes = ((self.folder / file, size) for file, size in record["files"].items())
            if not all(path.exists() and path.stat().st_size == size for path, size in sizes):
                return
            yield sublayer.name, record
