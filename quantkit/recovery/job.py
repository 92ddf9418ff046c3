"""What both methods of `finetune` are given, and what they give back."""

import hashlib
import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from quantkit import __version__
from quantkit.errors import QuantkitError
from quantkit.formats.workspace import Workspace
from quantkit.models.lineage import model_identity
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress
from quantkit.recovery.loop import Training, train
from quantkit.recovery.state import Outcome

_log = logging.getLogger(__name__)
E = TypeVar("E")
H = TypeVar("H", bound=Hashable)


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


def digest(examples: Sequence[object]) -> str:
    return hashlib.sha256(repr(examples).encode()).hexdigest()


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
    device: str
    threads: int | None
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
        software = [__version__, torch.__version__]
        shared = {"model": model_identity(self.model), "seed": self.seed, "software": software}
        return self.workspace.claim(shared | identity)

    def train(
        self,
        parameters: Mapping[str, Tensor],
        rate: float,
        loss: Callable[[Sequence[E]], tuple[Tensor, float]],
        examples: Sequence[E],
        held_out: Sequence[E],
        **settings: Any,
    ) -> Outcome:
        optimizer = torch.optim.Adam(parameters.values(), rate, (0.9, 0.99), 1e-12, fused=True)
        training = Training(
            parameters=parameters,
            optimizers=[optimizer],
            loss=loss,
            examples=examples,
            held_out=held_out,
            batch=self.batch_size,
            seed=self.seed,
            **settings,
        )
        state_file = self.workspace.folder / "training.state"
        outcome = train(training, state_file=state_file, progress=self.progress)
        if not outcome.best_loss < torch.inf:
            raise QuantkitError(
                f"{self.model.source.name} predicts NaN or infinity on this data. Check that it "
                "runs, with `quantkit eval`."
            )
        return outcome

    def warn_of_no_gain(self) -> None:
        _log.warning(
            f"Training did not lower the held-out loss, so {self.workspace.out} changes nothing. "
            "Try more data, more --steps or a lower --learning-rate."
        )

    def check_disk(self, needed: int) -> None:
        if needed > (free := self.workspace.free_bytes):
            raise QuantkitError(
                f"This run needs {needed / 1e9:.2f} GB beside {self.workspace.out}, and "
                f"{free / 1e9:.2f} GB is free. Free some space, or give another folder with -o."
            )
