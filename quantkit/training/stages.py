"""Training with a stage of the layers on each rank, on the 1F1B schedule of torch's pipelining."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.distributed.group import ProcessGroup
from quantkit.errors import QuantkitError

E = TypeVar("E")
E_contra = TypeVar("E_contra", contravariant=True)
Autocast = Callable[[], AbstractContextManager[Any]]
_ROUND = 4  # micro-batches for each stage, at most, in one run that only measures


class Learner(Protocol[E_contra]):
    """A rank's stage of what is trained. `x` is what the stage before gave, if there is one."""

    @property
    def trained(self) -> Mapping[str, Tensor]: ...

    def activation_shape(self, examples: Sequence[E_contra], /) -> tuple[int, int]:
        """Of `x`: tokens, and the width of each."""

    def forward_stage(self, examples: Sequence[E_contra], x: Tensor | None, /) -> Tensor:
        """The activations that any stage but the last sends on."""

    def loss(
        self, examples: Sequence[E_contra], x: Tensor | None = None, /
    ) -> tuple[Tensor, float]:
        """On the last stage: the summed loss, and how many tokens it covers."""

    def learnt(self) -> dict[str, Tensor]: ...


class _Stage(torch.nn.Module, Generic[E]):
    """The schedule wants one shape for all micro-batches, so they travel padded with zeros.

    Every rank has the examples, so a micro-batch is named by its number. Padding is never computed.
    """

    def __init__(
        self, pipeline: "Pipeline[E]", batches: Sequence[Sequence[E]], autocast: Autocast
    ) -> None:
        super().__init__()
        self.learner, self.group = pipeline.learner, pipeline.group
        self.batches, self.autocast = batches, autocast
        self.shape = max(self.learner.activation_shape(batch) for batch in batches if batch)
        self.losses: list[tuple[Tensor, float]] = []

    def forward(self, x: Tensor, *, number: Tensor) -> Tensor:
        examples, group = self.batches[int(number)], self.group
        if not examples:
            if not group.rank:
                x = torch.zeros(self.shape, device=group.device, requires_grad=True)
            return (x.sum()[None] if group.is_last else x) * 0
        tokens, _ = self.learner.activation_shape(examples)
        arrived = x[:tokens] if group.rank else None
        with self.autocast():
            if not group.is_last:
                y = self.learner.forward_stage(examples, arrived)
                return functional.pad(y.float(), (0, 0, 0, self.shape[0] - tokens))
            loss, count = self.learner.loss(examples, arrived)
        self.losses.append((loss.detach(), count))
        return loss[None]


@dataclass(frozen=True)
class Pipeline(Generic[E]):
    """Every rank makes the same calls, and gets the same answers."""

    learner: Learner[E]
    group: ProcessGroup

    def measure(self, batches: Sequence[Sequence[E]]) -> list[tuple[float, float]]:
        """The summed loss of each micro-batch, and its tokens."""
        size = _ROUND * self.group.size  # the schedule keeps a buffer for each
        rounds = (batches[start : start + size] for start in range(0, len(batches), size))
        with torch.no_grad():
            return [part for some in rounds for part in self._run(some, nullcontext)]

    def backward(self, batches: Sequence[Sequence[E]], autocast: Autocast) -> float:
        """Add the gradient of the summed loss to this stage's tensors, and give its tokens."""
        return sum(count for _, count in self._run(batches, autocast))

    def _run(self, batches: Sequence[Sequence[E]], autocast: Autocast) -> list[tuple[float, float]]:
        from torch.distributed import pipelining  # its import takes a second

        group, training = self.group, torch.is_grad_enabled()
        batches = [*batches, *[()] * (group.size - len(batches))]  # 1F1B needs one a stage
        module, numbers = _Stage(self, batches, autocast), torch.arange(len(batches))
        between = torch.empty(module.shape, device="meta", requires_grad=training)
        # Unless it is given both shapes, a stage learns them from pickles.
        stage = pipelining.PipelineStage(
            module,
            group.rank,
            group.size,
            group.device,
            input_args=between if group.rank else numbers[:1],
            output_args=between[0, :1] if group.is_last else between,
        )
        schedule = pipelining.Schedule1F1B(
            stage, len(batches), (lambda loss, _: loss) if training else None, scale_grads=False
        )
        first = () if group.rank else (numbers,)
        try:
            schedule.step(*first, number=numbers, target=numbers, return_outputs=False)
        except RuntimeError as error:  # it wraps whatever a stage raises
            if isinstance(error.__cause__, QuantkitError | torch.OutOfMemoryError):
                raise error.__cause__ from None
            raise
        losses = [(loss.item(), count) for loss, count in module.losses]
        return list(group.all_gather(losses)[-1])
