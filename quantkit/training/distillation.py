"""The second stage of `qat`: all scales and norms learn together, from the base's predictions."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.distributed.group import SINGLE_PROCESS, ProcessGroup
from quantkit.formats.weight import QuantizedWeight
from quantkit.kernels.reference import straight_through
from quantkit.models.layers import Projection
from quantkit.models.model import Model
from quantkit.training.ops import TrainingOps
from quantkit.training.rounding import scaled

Row = tuple[int, ...]


class Teacher:
    """The base model, always in float32. It keeps the hidden states of the `cached` rows."""

    def __init__(
        self, base: Model, cached: Sequence[Row], group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        self._ops, self.width = TrainingOps(base, group), base.spec.width
        self._kept: dict[Row, Tensor | None] = dict.fromkeys(cached)

    @torch.no_grad()
    def hidden(self, row: Row, x: Tensor | None = None) -> Tensor:
        if (hidden := self._kept.get(row)) is None:
            with torch.autocast(self._ops.device.type, enabled=False):
                hidden = self._ops.hidden([row], x)
            if row in self._kept:
                self._kept[row] = hidden
        return hidden

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        with torch.autocast(self._ops.device.type, enabled=False):
            return self._ops.spec.head.logits(self._ops, hidden)


class Student(TrainingOps):
    """Each scale and gain is the stored one times exp(a learnt value), rounded as it is stored.

    The teacher is in stages too, and its hidden states travel beside the student's.
    """

    def __init__(
        self, model: Model, teacher: Teacher, group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        super().__init__(model, group)
        self._teacher = teacher
        norms = [norm for sub in self.sublayers for norm in sub.norms]
        norms += [model.spec.head.norm] if group.is_last else []
        self._offsets = {norm.tensor_names[0]: norm.offset for norm in norms if norm.gain}
        layers = (p for sub in self.sublayers for p in sub.projections)
        coded = (p for p in layers if (scheme := model.scheme(p)) and scheme.free_scales)
        self.trained = {
            name: torch.zeros(self.stored(name).shape, device=self.device, requires_grad=True)
            for name in (*self._offsets, *(f"{p.name}.weight_scale" for p in coded))
        }

    def parameter(self, name: str) -> Tensor:
        if name not in self._offsets:
            return super().parameter(name)
        stored = self.stored(name)
        exact = stored + (stored.float() + self._offsets[name]) * self.trained[name].expm1()
        return straight_through(exact, exact.to(stored.dtype).float())

    def scale_powers(self, projection: Projection) -> Tensor | None:
        return self.trained.get(f"{projection.name}.weight_scale")

    def unpack(self, projection: Projection) -> Tensor | QuantizedWeight:
        weight, powers = super().unpack(projection), self.scale_powers(projection)
        if isinstance(weight, Tensor) or powers is None:
            return weight
        return replace(weight, scales=scaled(weight.scales, powers))

    def activation_shape(self, rows: Sequence[Row]) -> tuple[int, int]:
        return sum(map(len, rows)), self.spec.width + self._teacher.width

    def forward_stage(self, rows: Sequence[Row], x: Tensor | None) -> Tensor:
        return torch.cat(self._both(rows, x), 1)

    def _both(self, rows: Sequence[Row], x: Tensor | None) -> tuple[Tensor, Tensor]:
        """The student's hidden states, and the teacher's."""
        ours = None
        theirs: Sequence[Tensor | None] = [None] * len(rows)
        if x is not None:
            ours, rest = x.tensor_split([self.spec.width], 1)
            theirs = rest.detach().split([len(row) for row in rows])
        targets = torch.cat(list(map(self._teacher.hidden, rows, theirs)))
        return self.hidden(rows, ours), targets

    def loss(self, rows: Sequence[Row], x: Tensor | None = None) -> tuple[Tensor, float]:
        """KL(base || model), summed over every token."""
        hidden, targets = self._both(rows, x)

        def divergence(logits: Tensor, part: slice) -> Tensor:
            p, q = self._teacher.logits(targets[part]), logits
            common = min(p.shape[1], q.shape[1])  # tables are padded to different sizes
            p, q = (each[:, :common].log_softmax(-1) for each in (p, q))
            return functional.kl_div(q, p, reduction="sum", log_target=True)

        return self.head_loss(hidden, divergence), len(targets)

    @torch.no_grad()
    def learnt(self) -> dict[str, Tensor]:
        """The tensors that the forward pass has been using, as they go into the files."""
        tensors = {}
        for name, powers in self.trained.items():
            stored = self.stored(name)
            now = self.parameter(name) if name in self._offsets else scaled(stored, powers)
            tensors[self.model.checkpoint.entry_name(name)] = now.to(
                "cpu", stored.dtype
            ).contiguous()
        return tensors
