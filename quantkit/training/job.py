"""What both methods of `finetune` are given, and what they give back."""

import logging
import math
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from quantkit.distributed.group import ProcessGroup
from quantkit.errors import QuantkitError
from quantkit.formats.workspace import Workspace
from quantkit.models.model import Model
from quantkit.models.provenance import model_identity
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress, silent
from quantkit.training.loop import Loss, Training, mean_loss, train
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


def _plain(examples: Sequence[Any]) -> list[Any]:
    return [each if isinstance(each, tuple) else astuple(each) for each in examples]


def _loss(group: ProcessGroup, learner: Learner[E]) -> Loss[E] | Pipeline[E]:
    return Pipeline(learner, group) if group.size > 1 else learner.loss


def measure(
    group: ProcessGroup, workspace: Workspace, learner: Learner[E], held_out: Sequence[E]
) -> float:
    """Each rank's part of `Job.measure`."""
    return mean_loss(_loss(group, learner), held_out, 1)


def fit(
    group: ProcessGroup,
    workspace: Workspace,
    learner: Learner[E],
    rate: float,
    progress: Progress = silent,
    **settings: Any,
) -> tuple[Outcome, dict[str, Tensor]]:
    """Each rank's part of `Job.train`."""
    optimizer = torch.optim.Adam(learner.trained.values(), rate, (0.9, 0.99), 1e-12, fused=True)
    loss = _loss(group, learner)
    training = Training(parameters=learner.trained, optimizers=[optimizer], loss=loss, **settings)
    outcome = train(training, state_file=workspace.folder / "training.state", progress=progress)
    stages = group.gather_tensors(learner.learnt())
    return outcome, {name: tensor for stage in stages for name, tensor in stage.items()}


def find_workspace(group: ProcessGroup, workspace: Workspace) -> None:
    """Another rank's part of `Job.check_shared_folder`."""
    group.all_gather((workspace.folder.parent / "run.json").exists())


@dataclass(frozen=True, kw_only=True)
class Job:
    """Options that are None take the method's default."""

    model: Model
    tokenizer: Tokenizer
    workspace: Workspace
    data: str | None
    column: str | None
    steps: int | None
    batch_size: int
    seq_len: int
    learning_rate: float | None
    seed: int
    group: ProcessGroup
    progress: Progress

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

    def claim(self, **identity: object) -> AbstractContextManager[None]:
        """`identity` holds all that decides the result and that the loop cannot see."""
        shared = {"model": model_identity(self.model), "seed": self.seed}
        return self.group.claim(self.workspace, shared | identity)

    def measure(self, learner: Learner[E], held_out: Sequence[E]) -> float:
        self.group.order(measure, making=learner.making, held_out=_plain(held_out))
        return measure(self.group, self.workspace, learner, held_out)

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
        """How it went, and what all the stages have learnt."""
        settings: dict[str, Any] = {"rate": rate, "examples": examples, "held_out": held_out}
        settings |= {"steps": steps, "batch": batch, "micro_batch": micro_batch, "seed": self.seed}
        settings["checks"] = min(_MOST_CHECKS, math.ceil(steps / _STEPS_BETWEEN_CHECKS))
        plain = {"examples": _plain(examples), "held_out": _plain(held_out)}
        self.group.order(fit, making=learner.making, **settings | plain)
        outcome, learnt = fit(
            self.group, self.workspace, learner, progress=self.progress, **settings
        )
        if not outcome.best_loss < torch.inf:
            raise QuantkitError(
                f"{self.model.source.name} predicts NaN or infinity on this data. Check that it "
                "runs, with `quantkit eval`."
            )
        return outcome, learnt

    def record(self, data: str, steps: int, rate: float) -> dict[str, Any]:
        """The options that the run ended up with, for the metadata file."""
        record = {"data": data, "steps": steps, "batch_size": self.batch_size}
        return record | {"learning_rate": rate, "seq_len": self.seq_len, "seed": self.seed}

    def check_shared_folder(self) -> None:
        """For work that leaves a model in the workspace, of which every rank reads a stage."""
        self.group.order(find_workspace)
        if not all(found := self.group.all_gather(True)):
            raise QuantkitError(
                f"Rank {found.index(False)} cannot see {self.workspace.folder}, where the layers "
                "that it trains will be. Give -o a folder on a file system that all hosts share."
            )

    def warn_of_no_gain(self) -> None:
        _log.warning(
            f"Training did not lower the held-out loss, so {self.workspace.out} changes nothing. "
            "Try more data, more --steps or a lower --learning-rate."
        )
