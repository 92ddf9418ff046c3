"""Carrying the samples through a model, one sublayer at a time.

The hidden states of the model as quantized so far (and of the float model, where a pass needs
them) wait in files between sublayers. No product is computed twice, and a run can start again
from any boundary whose files are there.
"""

from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor

from quantkit.calibration.spool import Spool
from quantkit.calibration.statistics import Detail, Statistics
from quantkit.calibration.streaming import SLICE_TOKENS, Rows, slice_rows
from quantkit.kernels.reference import ReferenceOps
from quantkit.models import forward
from quantkit.models.ops import Batch, Chunk, pack
from quantkit.models.spec import Attention, ModelSpec, Sublayer
from quantkit.models.weights import Weights

_EMPHASIS_FLOOR = 0.02  # of the weight of a row's median token


def walk_bytes(spec: ModelSpec, tokens: int, detail: Detail) -> int:
    """Of its files at their largest. Each stream is there twice, before and after a sublayer."""
    streams = 2 if detail >= Detail.FLOAT_OUTPUTS else 1
    inner = max(sublayer.linear_out.inputs for sublayer in spec.sublayers)
    return 4 * tokens * (2 * streams * spec.width + inner) if detail else 0


def _emphasis(normed_next: Tensor, batch: Batch[Tensor]) -> Tensor:
    """The next norm divides each token by its size, so a few huge ones must not own the sums."""
    power = normed_next.square().mean(-1).clamp(min=1e-20)
    rows = power.split([len(chunk.tokens) for chunk in batch.chunks])
    capped = [row.clamp(max=row.median() / _EMPHASIS_FLOOR) for row in rows]
    return torch.cat(capped).rsqrt()[:, None]


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """The mean over tokens, so that a huge one counts no more than the others."""
    return float(((actual - exact).norm(dim=1) / exact.norm(dim=1).clamp(min=1e-20)).mean())


class KvRanges(ReferenceOps):
    """Notes max |x| of each channel that would go into the KV cache."""

    keys: Tensor | None = None
    values: Tensor | None = None

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, batch: Batch[Tensor]
    ) -> Tensor:
        self.note(k.abs().amax(0), v.abs().amax(0))
        return super().attend(q, k, v, attention, batch)

    def note(self, keys: Tensor, values: Tensor) -> None:
        self.keys = keys if self.keys is None else keys.maximum(self.keys)
        self.values = values if self.values is None else values.maximum(self.values)


class Walk:
    """For each sublayer in turn, call `inputs`, `inner` and `advance`."""

    def __init__(
        self, spec: ModelSpec, rows: Rows, detail: Detail, folder: Path, device: torch.device
    ) -> None:
        self.spec, self.detail, self.folder, self.device = spec, detail, folder, device
        self.batches = slice_rows(rows, SLICE_TOKENS, device)
        self.lengths = [len(batch.tokens) for batch in self.batches]
        self.paired = detail >= Detail.FLOAT_OUTPUTS
        self.index = 0  # of the sublayer that comes next

    def resume(self, index: int) -> bool:
        """Go to the start of a sublayer, if an earlier run left its hidden states."""
        found = all(spool.whole for spool in self._streams(index))
        self.index = index if found else 0
        return found

    def start(self, embedding: Weights) -> None:
        ops = self._ops(embedding)
        self.index = 0
        self.forget(0)
        for batch in self.batches:
            hidden = forward.embed(ops, self.spec.embedding, batch)
            for spool in self._streams(0):
                spool.append(hidden)

    def forget(self, index: int) -> None:
        for spool in self._streams(index):
            spool.clear()

    def inputs(self, original: Weights) -> Statistics:
        """What `linear_in` reads. Its `cross` is with the float model's inputs."""
        sublayer, ops = self._sublayer, self._ops(original)
        statistics = self._statistics(sublayer.linear_in.inputs)
        for _, hidden, exact in self._slices():
            target = None if exact is None else forward.normalize(ops, sublayer.norm, exact)
            statistics.add(forward.normalize(ops, sublayer.norm, hidden), target)
        return statistics

    def inner(self, original: Weights, changed: Weights) -> tuple[Statistics, KvRanges]:
        """What `linear_out` reads from the changed `linear_in`.

        Its `cross` is with the outputs that would bring the stream back to the float model's.
        """
        sublayer, float_ops = self._sublayer, self._ops(original)
        ops = KvRanges(changed, device=self.device)
        statistics = self._statistics(sublayer.linear_out.inputs)
        bias = original.linears[sublayer.linear_out.projections[0].name].bias
        self.forget(self.index + 1)
        self._inner.clear()
        for batch, hidden, exact in self._slices():
            x = self._first_half(ops, hidden, batch)
            self._inner.append(x)
            if exact is None:
                statistics.add(x)
                continue
            output = forward.project(
                float_ops, sublayer.linear_out, self._first_half(float_ops, exact, batch)
            )
            exact = exact + forward.normalize(float_ops, sublayer.post_norm, output)
            self._streams(self.index + 1)[1].append(exact)
            # A post-norm hides the size of the output, so it cannot undo the stream's drift.
            target, normed_next = (
                (output, output) if sublayer.post_norm else (exact - hidden, exact)
            )
            statistics.add(
                x, target if bias is None else target - bias, _emphasis(normed_next, batch)
            )
        return statistics, ops

    def advance(self, original: Weights, changed: Weights, channel_scales: Tensor) -> float:
        """Finish the sublayer. `linear_in` has been divided by `channel_scales` since `inner`.

        Returns the relative error of what it adds to the stream, on the first row.
        """
        sublayer, ops, error = self._sublayer, self._ops(changed), None
        streams = zip(self.batches, self._streams(self.index)[0], self._inner, strict=True)
        for batch, hidden, x in streams:
            output = forward.project(ops, sublayer.linear_out, x.div_(channel_scales))
            output = forward.normalize(ops, sublayer.post_norm, output)
            if error is None:
                error = self._error(original, batch.chunks[0], hidden, output)
            self._streams(self.index + 1)[0].append(hidden.add_(output))
        self._inner.clear()
        self.index += 1
        return error or 0.0  # a rank may have no rows

    def _error(self, original: Weights, row: Chunk, hidden: Tensor, output: Tensor) -> float:
        hidden, output = hidden[: len(row.tokens)], output[: len(row.tokens)]
        batch = pack([row], self.device)
        added = forward.run_sublayers(self._ops(original), [self._sublayer], hidden, batch) - hidden
        return relative_error(output, added)

    def _first_half(self, ops: ReferenceOps, hidden: Tensor, batch: Batch[Tensor]) -> Tensor:
        sublayer = self._sublayer
        x = forward.project(ops, sublayer.linear_in, forward.normalize(ops, sublayer.norm, hidden))
        return forward.mix(ops, sublayer, x, batch)

    def _slices(self) -> Iterator[tuple[Batch[Tensor], Tensor, Tensor | None]]:
        streams = self._streams(self.index)
        exact = iter(streams[1]) if self.paired else repeat(None)
        return zip(self.batches, streams[0], exact, strict=False)

    def _streams(self, index: int) -> list[Spool]:
        names = ("quantized", "float") if self.paired else ("quantized",)
        return [self._spool(f"{name}-{index}", self.spec.width) for name in names]

    @property
    def _inner(self) -> Spool:
        return self._spool("inner", self._sublayer.linear_out.inputs)

    @property
    def _sublayer(self) -> Sublayer:
        return self.spec.sublayers[self.index]

    def _spool(self, name: str, width: int) -> Spool:
        return Spool(self.folder / f"{name}.activations", width, self.lengths, self.device)

    def _statistics(self, width: int) -> Statistics:
        return Statistics(width, sum(self.lengths), self.detail, self.device)

    def _ops(self, weights: Weights) -> ReferenceOps:
        return ReferenceOps(weights, device=self.device)
