"""What both methods of `finetune` are given on every rank, and what they give back."""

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


@dataclass(frozen=True, kw_only=True)
class Job:
    """Options that are None take the method's default."""

    method: str
    model: Model
    workspace: Workspace
    data: str | None
    column: str | None
    steps: int | None
    batch_size: int
    seq_len: int
    learning_rate: float | None
    lora_rank: int | None
    base: str | None
    base_revision: str | None
    seed: int
    group: ProcessGroup
    progress: Progress

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.source.folder)

    def hold_out(self, examples: Sequence[H], count: int) -> tuple[list[H], list[H]]:
        """Those to train on, and `count` different ones that are not among them."""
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
    def claim(self, **identity: object) -> Iterator["Job"]:
        """The job in this rank's own workspace.

        `identity` holds all that decides the result and that the loop cannot see.
        """
        self.group.check_copies(self.model)
        common = {"model": file_stamps(self.model), "seed": self.seed}
        with self.group.claim(self.workspace, common | identity) as workspace:
            yield replace(self, workspace=workspace)

    def loss(self, learner: Learner[E]) -> Loss[E] | Pipeline[E]:
        return Pipeline(learner, self.group) if self.group.size > 1 else learner.loss

    def train(
        self,
        learner: Learner[E],
        rate: float,
        examples: Sequence[E],
        held_out: Sequence[E],
        *,
        steps: int,
        batch: int,
        micro_batch: int,
    ) -> tuple[Outcome, dict[str, Tensor]]:
        """How it went, and on the driver what all the stages have learnt."""
        optimizer = torch.optim.Adam(learner.trained.values(), rate, (0.9, 0.99), 1e-12, fused=True)
        training = Training(
            parameters=learner.trained,
            optimizers=[optimizer],
            loss=self.loss(learner),
            examples=examples,
            held_out=held_out,
            steps=steps,
            batch=batch,
            micro_batch=micro_batch,
            checks=min(_MOST_CHECKS, math.ceil(steps / _STEPS_BETWEEN_CHECKS)),
            seed=self.seed,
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

    def check_shared_folder(self) -> None:
        """For work that leaves a model in the workspace, of which every rank reads a stage."""
        seen = self.group.is_driver or (self.workspace.folder.parent / "run.json").exists()
        if not all(found := self.group.gather(seen)):
            raise QuantkitError(
                f"Rank {found.index(False)} cannot see {self.workspace.folder}, where the layers "
                "that it trains will be. Give -o a folder on a file system that all hosts share."
            )

    def warn_of_no_gain(self) -> None:
        _log.warning(
            f"Training did not lower the held-out loss, so {self.workspace.out} changes nothing. "
            "Try more data, more --steps or a lower --learning-rate."
        )
