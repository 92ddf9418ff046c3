"""What QAT and QLoRA have in common: their options, the steps of a run, and its result."""

import logging
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from quantkit.distributed.group import ProcessGroup
from quantkit.errors import QuantkitError
from quantkit.formats.workspace import Workspace
from quantkit.models.identity import file_stamps
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress
from quantkit.training.loop import Loss, Training, train
from quantkit.training.stages import Learner, Pipeline
from quantkit.training.state import Outcome

_log = logging.getLogger(__name__)
E = TypeVar("E")
H = TypeVar("H", bound=Hashable)
Split = tuple[Sequence[E], Sequence[E]]  # examples to train on, and those held out
_MOST_CHECKS, _STEPS_BETWEEN_CHECKS = 8, 16  # of the held-out loss


@dataclass(frozen=True, kw_only=True)
class FinetuneResult:
    out: Path
    method: str
    steps: int
    best_step: int  # whose state was kept; 0 is the one before the first step
    examples: int
    tokens: int  # in those examples
    # On examples that were held out, in nats a token: KL for qat, and cross-entropy for qlora.
    loss_before: float
    loss_after: float
    # For qat, on the general text that `quantize` scores its result on.
    kl_before: float | None = None
    kl: float | None = None
    top1: float | None = None
    kl_reading: str | None = None  # how large a loss `kl` is, for people
    calibration_warning: str | None = None  # if there was too little data, with the fix


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions:
    """Those of `quantkit finetune`. Where one is None, the method chooses."""

    method: str
    out: str | Path
    data: str | None = None
    column: str | None = None
    steps: int | None = None
    batch_size: int | None = None
    seq_len: int = 512
    learning_rate: float | None = None
    rank: int | None = None  # of the adapter
    base: str | None = None
    base_revision: str | None = None
    seed: int = 0
    revision: str | None = None
    device: str = "auto"
    threads: int | None = None
    pp: int = 1


@dataclass(frozen=True, kw_only=True)
class FinetuneRun(FinetuneOptions):
    """One rank's run, with checked options."""

    batch_size: int
    model: Model
    workspace: Workspace
    group: ProcessGroup
    progress: Progress

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.source.folder)

    def hold_out(self, examples: Sequence[H], count: int) -> tuple[list[H], list[H]]:
        """Split into examples to train on, and up to `count` distinct ones to hold out."""
        distinct = list(dict.fromkeys(examples))
        if len(distinct) < 2:
            raise QuantkitError(
                f"{self.data} gives only one example, which leaves none to hold out. "
                "Give more data, or a smaller --seq-len."
            )
        held = distinct[: max(1, min(count, len(distinct) // 4))]
        taken = set(held)
        return [example for example in examples if example not in taken], held

    @contextmanager
    def claim(self, **identity: object) -> Iterator["FinetuneRun"]:
        """This run, in the rank's own workspace.

        `identity` holds all that decides the result and that the loop cannot see.
        """
        self.group.check_copies(self.model)
        common = {"model": file_stamps(self.model), "seed": self.seed}
        with self.group.claim(self.workspace, common | identity) as workspace:
            yield replace(self, workspace=workspace)

    def loss(self, learner: Learner[E]) -> Loss[E] | Pipeline[E]:
        return Pipeline(learner, self.group) if self.group.size > 1 else learner.loss

    def train(
        self, learner: Learner[E], rate: float, steps: int, split: Split[E], **sizes: int
    ) -> tuple[Outcome, dict[str, Tensor]]:
        """The losses, and on the driver every stage's tensors. `sizes` are those of `Training`."""
        optimizer = torch.optim.Adam(learner.trained.values(), rate, (0.9, 0.99), 1e-12, fused=True)
        training = Training(
            parameters=learner.trained,
            optimizers=[optimizer],
            loss=self.loss(learner),
            examples=split[0],
            held_out=split[1],
            steps=steps,
            checks=min(_MOST_CHECKS, math.ceil(steps / _STEPS_BETWEEN_CHECKS)),
            seed=self.seed,
            **sizes,
        )
        state_file = self.workspace.folder / "training.state"
        outcome = train(training, state_file=state_file, progress=self.progress)
        if not outcome.best_loss < torch.inf:
            raise QuantkitError(
                f"{self.model.source.name} predicts NaN or infinity on this data. Check that it "
                "runs, with `quantkit eval`."
            )
        stages = self.group.gather(learner.learnt())
        return outcome, {name: tensor for stage in stages for name, tensor in stage.items()}

    def record(self, data: str, steps: int, rate: float) -> dict[str, Any]:
        """The options that the run ended up with, for the metadata file."""
        record = {"data": data, "steps": steps, "batch_size": self.batch_size}
        return record | {"learning_rate": rate, "seq_len": self.seq_len, "seed": self.seed}

    def result(self, steps: int, outcome: Outcome, rows: Sequence[Sequence[int]]) -> FinetuneResult:
        return FinetuneResult(
            out=Path(self.out),
            method=self.method,
            steps=steps,
            best_step=outcome.best_step,
            examples=len(rows),
            tokens=sum(map(len, rows)),
            loss_before=outcome.first_loss,
            loss_after=outcome.best_loss,
        )

    def warn_of_no_gain(self) -> None:
        _log.warning(
            f"Training did not lower the held-out loss, so {self.workspace.out} changes nothing. "
            "Try more data, more --steps or a lower --learning-rate."
        )
