"""The reference ops on a checkpoint whose weights stay as they are stored, with gradients."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from quantkit.distributed.group import SINGLE_PROCESS, ProcessGroup
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.weight import QuantizedWeight
from quantkit.kernels.reference import ReferenceOps, fake_quantize, straight_through
from quantkit.models.layers import Attention, Projection, Table
from quantkit.models.model import Model
from quantkit.models.ops import Chunk, normalize, pack
from quantkit.models.spec import ModelSpec, Sublayer
from quantkit.models.weights import Weights
from quantkit.runtime.parallel.layout import divide_stages

_BLOCK_WEIGHTS = 1 << 21  # in float32 at a time, on a CPU
_HELD_BYTES = 2_000_000  # a smaller tensor takes longer to map than to multiply
_LOGITS = 1 << 23  # in memory at a time
_KEPT_BYTES = 10**9  # of weights and activations. Beyond it, the backward pass recomputes them
Criterion = Callable[[Tensor, slice], Tensor]
"""The summed loss of some logits, which are those of these rows."""


def _blocks(weight: Tensor | QuantizedWeight, dtype: torch.dtype) -> Iterator[Tensor]:
    matrix = weight.codes if isinstance(weight, QuantizedWeight) else weight
    size = max(1, _BLOCK_WEIGHTS // matrix.shape[1]) if matrix.is_cpu else len(matrix)
    for start in range(0, len(matrix), size):
        if isinstance(weight, QuantizedWeight):
            yield weight.rows(start, start + size).dequantize().to(dtype)
        else:
            yield weight[start : start + size].to(dtype)


class _PackedProduct(torch.autograd.Function):
    """x @ weight', which unpacks the weight in each direction and keeps no copy of it.

    `powers` stands for the logarithms of the weight's scales, and gets their gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, powers: Tensor | None, unpack: Callable[[], Tensor | QuantizedWeight]
    ) -> Tensor:
        # Autocast does not reach a backward pass, which must be told.
        ctx.dtype = torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else torch.float32
        ctx.unpack, x = unpack, x.to(ctx.dtype)
        ctx.save_for_backward(None if powers is None else x, powers)
        parts = [x @ block.T for block in _blocks(unpack(), ctx.dtype)]
        return (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, powers = ctx.saved_tensors
        by_input, by_power, start = None, [], 0
        for block in _blocks(ctx.unpack(), ctx.dtype):
            part = gradient[:, start : (start := start + len(block))].to(ctx.dtype)
            term = (part @ block).float()
            by_input = term if by_input is None else by_input.add_(term)
            if powers is not None:
                by_weight = (part.T @ x).float().mul_(block)
                by_power.append(by_weight.view(len(block), powers.shape[1], -1).sum(-1))
        return by_input, torch.cat(by_power) if by_power else None, None


class TrainingOps(ReferenceOps):
    """Fake-quantizes activations and the KV cache where the checkpoint says, as a server would.

    In a group it is this rank's stage of the model, and reads no other weights.
    """

    def __init__(self, model: Model, group: ProcessGroup = SINGLE_PROCESS) -> None:
        super().__init__(Weights(), device=group.device)
        self.model, self.spec, self.group = model, model.spec, group
        self._stage = divide_stages(model.spec, group.size)[group.rank]
        self._held: dict[str, Tensor] = {}
        # A process may have only so many mappings, and a large mixture has more tensors than that.
        self._routed = {p.name for s in model.spec.sites if s.experts for p in s.projections}
        self._input_scale = cache(model.input_scale)
        self._kv_scales = cache(model.kv_scales)
        self._packed_table = cache(lambda table: model.table(table).to(self.device))
        self._kept_bytes = _kept_bytes(model.spec)

    @property
    def sublayers(self) -> list[Sublayer]:
        return [self.spec.sublayers[index] for index in self._stage]

    def stored(self, name: str) -> Tensor:
        """On a CPU a large tensor is mapped anew each time, so that its pages can leave memory."""
        if (tensor := self._held.get(name)) is None:
            tensor = self.model.tensor(name).to(self.device)
            routed = name.rpartition(".")[0] in self._routed
            if not tensor.is_cpu or (tensor.nbytes <= _HELD_BYTES and not routed):
                self._held[name] = tensor
        return tensor

    def parameter(self, name: str) -> Tensor:
        return self.stored(name).float()

    def lookup(self, table: Table, index: Tensor) -> Tensor:
        if self.model.scheme(table.projection):
            return self._packed_table(table)[index]
        return self.stored(table.tensor_name)[index].float()

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        scheme = self.model.scheme(projection)
        if scheme and scheme.activations:
            scale = self._input_scale(projection) if scheme.activations == "static" else None
            x = fake_quantize(x.float(), scheme.input_number, scale, scheme.input_group)
        unpack = partial(self.unpack, projection)
        powers = self.scale_powers(projection)
        y: Tensor = _PackedProduct.apply(x, powers, unpack)  # type: ignore[no-untyped-call]
        return y + self.parameter(f"{projection.name}.bias") if projection.bias else y

    def as_cached(self, attention: Attention, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        if not self.model.quantization.kv_scales:
            return k, v
        k_scale, v_scale = self._kv_scales(attention)
        return fake_quantize(k, FP8, k_scale), fake_quantize(v, FP8, v_scale)

    def hidden(self, rows: Sequence[Sequence[int]], x: Tensor | None = None) -> Tensor:
        """What the head's projection reads, for every token of the rows.

        A stage takes `x` from the one before it, and gives what the next takes.
        """
        spec, batch = self.spec, pack([Chunk(row) for row in rows], self.device)
        x = spec.embedding.forward(self, batch) if x is None else x
        spec.embed_per_layer(self, batch)
        kept = self.model.files.size + len(x) * self._kept_bytes
        recompute = torch.is_grad_enabled() and kept > _KEPT_BYTES
        for sublayer in self.sublayers:
            run = partial(sublayer.forward, self, batch=batch)
            if recompute:  # gradient checkpointing
                run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
            x = run(x)
        return normalize(self, spec.head.norm, x) if self.group.is_last else x

    def head_loss(self, hidden: Tensor, criterion: Criterion) -> Tensor:
        """Each slice of logits gives its gradient at once, so that only one is ever in memory."""
        total = hidden.new_zeros(())
        gradients: list[Tensor] = []
        size = max(64, _LOGITS // self.spec.vocabulary)
        for start in range(0, len(hidden), size):
            rows = slice(start, start + size)
            part = hidden[rows].detach().requires_grad_(hidden.requires_grad)
            loss = criterion(self.spec.head.logits(self, part), rows)
            gradients += torch.autograd.grad(loss, part) if part.requires_grad else ()
            total += loss.detach()
        if not gradients:
            return total
        return straight_through((hidden * torch.cat(gradients)).sum(), total)

    def scale_powers(self, projection: Projection) -> Tensor | None:
        """The learnt log-multipliers of a layer's scales, if it has any."""
        return None

    def unpack(self, projection: Projection) -> Tensor | QuantizedWeight:
        def read(key: str) -> Tensor:
            return self.stored(f"{projection.name}.{key}")

        if coding := self.model.coding(projection):
            return coding.decode(read)
        return read("weight").T if projection.transposed else read("weight")


def _kept_bytes(spec: ModelSpec) -> int:
    """Roughly, what a backward pass needs of one token."""
    sites = [site for site in spec.sites if not site.experts]
    sites += [site for each in spec.experts for site in each.routed[0].sites * each.routing.top_k]
    return 4 * sum(2 * site.inputs + site.outputs for site in sites)
