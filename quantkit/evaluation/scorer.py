"""Scoring windows on the kernels that serve a model, alone or against a base model.

The base runs first and leaves its final hidden states on disk. Only its head is loaded again, to
turn them into logits beside each model under test, so two models are never in memory together.
"""

import gc
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import IO, Protocol

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.evaluation import statistics
from quantkit.evaluation.stages import in_stages
from quantkit.evaluation.windows import Window
from quantkit.kernels.backend import MAX_LOGIT_ROWS, MAX_STEP_TOKENS, Backend, OneSequence
from quantkit.kernels.layer_groups import ONE_GROUP
from quantkit.kernels.select import open_backend
from quantkit.models.model import DerivedModel, Model
from quantkit.phrases import format_bytes
from quantkit.progress import Progress


class _States:
    """For a later stage of a model, what it reads for each window. They wait on disk."""

    def __init__(self, windows: Iterable[Tensor]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._shapes = []
        for rows in windows:
            self._shapes.append(rows.shape)
            self._device = rows.device
            self._file.write(rows.float().cpu().numpy().tobytes())

    def __iter__(self) -> Iterator[Tensor]:
        self._file.seek(0)
        for shape in self._shapes:
            data = bytearray(self._file.read(4 * shape.numel()))
            yield torch.frombuffer(data, dtype=torch.float32).view(shape).to(self._device)


class WindowSet(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Window]: ...


@dataclass
class Scores:
    """An entry for each window. Losses are sums, in nats. The last three need a base."""

    kernels: str
    kv_cache: str
    tokens: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    base_losses: list[float] = field(default_factory=list)
    agreements: list[int] = field(default_factory=list)  # tokens where the likeliest is the same
    divergences: list[Sequence[float]] = field(default_factory=list)  # KL(base || model) by token

    @property
    def kl(self) -> statistics.Estimate:
        return statistics.mean([sum(window) for window in self.divergences], self.tokens)


@dataclass(frozen=True)
class Reference:
    head: Backend
    hidden: IO[bytes]  # float32 [scored tokens, width]
    width: int

    def logits(self, rows: int) -> Tensor:
        """Of the next `rows` tokens."""
        data = bytearray(self.hidden.read(4 * rows * self.width))
        return self.head.logits(torch.frombuffer(data, dtype=torch.float32).view(rows, -1))


@dataclass(frozen=True)
class Scorer:
    windows: WindowSet
    progress: Progress
    device: str = "auto"
    threads: int | None = None
    budget: int | None = None  # as in `open_backend`

    @contextmanager
    def reference(self, base: Model, hidden: Iterable[Tensor]) -> Iterator[Reference]:
        """`hidden` yields the base's final states for the scored tokens, in order."""
        scored = sum(window.scored for window in self.windows)
        _require_disk("The base model's hidden states", 4 * base.spec.width * scored)
        with tempfile.TemporaryFile() as file:
            width = 0  # which on transformers is not always the model's
            for rows in hidden:
                width = rows.shape[1]
                file.write(rows.cpu().numpy().tobytes())
            # The same kernels give the logits, so a model against itself has a KL of exactly 0.
            yield Reference(self._open_head(base, "float"), file, width)

    def hidden(self, base: Model, stage: str = "Running the base model") -> Iterator[Tensor]:
        """The base's final states, with a float KV cache so that a quantized one counts as loss."""
        base, states = self._up_to_last(base, "float", stage) if base.is_decoded else (base, None)
        for _, slices in self._run(base, self._open(base, "float"), stage, states):
            yield from (rows for rows, _ in slices)

    def check(self, model: Model, kv_cache: str) -> None:
        """Fail now on missing weights or a wrong option, not after another model's long run."""
        self._open_head(model, kv_cache)

    def score_in_stages(self, model: Model, reference: Reference, stage: str) -> Scores:
        """As `score`, with part of a large model loaded at a time."""
        return self._score(*self._up_to_last(model, "auto", stage), "auto", reference, stage)

    def score(self, model: Model, kv_cache: str, reference: Reference | None, stage: str) -> Scores:
        last = self._up_to_last(model, kv_cache, stage) if model.is_decoded else (model, None)
        return self._score(*last, kv_cache, reference, stage)

    def _up_to_last(self, model: Model, kv_cache: str, stage: str) -> tuple[Model, _States | None]:
        """Run all of its stages but the last. Returns that one, and what it reads."""
        *earlier, last = in_stages(model)
        if not earlier:
            return last, None
        whole = [replace(window, scored=len(window.tokens) - 1) for window in self.windows]
        tokens = sum(window.scored for window in whole)
        _require_disk("The hidden states between stages", 2 * 4 * model.spec.width * tokens)
        scorer, states = replace(self, windows=whole), None
        for part in earlier:
            states = scorer._all_states(part, states, kv_cache, stage)
        return last, states

    def _all_states(
        self, part: Model, states: _States | None, kv_cache: str, stage: str
    ) -> _States:
        runs = self._run(part, self._open(part, kv_cache), stage, states)
        return _States(torch.cat([rows.clone() for rows, _ in slices]) for _, slices in runs)

    def _score(
        self,
        model: Model,
        states: _States | None,
        kv_cache: str,
        reference: Reference | None,
        stage: str,
    ) -> Scores:
        backend = self._open(model, kv_cache)
        scores = Scores(backend.name, backend.kv_type)
        if reference:
            reference.hidden.seek(0)
        for window, slices in self._run(model, backend, stage, states):
            loss = base_loss = agreement = 0.0
            divergences = array("f")
            for hidden, targets in slices:
                targets = targets.to(hidden.device)
                q = backend.logits(hidden).log_softmax(-1)
                loss -= q.gather(1, targets).double().sum().item()
                if reference:
                    p = reference.logits(len(hidden)).to(q.device).log_softmax(-1)
                    base_loss -= p.gather(1, targets).double().sum().item()
                    agreement += (p.max(-1).indices == q.max(-1).indices).sum().item()
                    divergences.extend(_divergence(p, q).tolist())
            scores.tokens.append(window.scored)
            scores.losses.append(loss)
            if reference:
                scores.base_losses.append(base_loss)
                scores.agreements.append(int(agreement))
                scores.divergences.append(divergences)
        return scores

    def _open(self, model: Model, kv_cache: str) -> Backend:
        gc.collect()  # an earlier model must be gone before this one loads
        return open_backend(model, self.device, self.threads, kv_cache, ONE_GROUP, self.budget)

    def _open_head(self, model: Model, kv_cache: str) -> Backend:
        if model.is_general:  # which reads its layers only when it runs them
            return replace(self, budget=0)._open(model, kv_cache)
        return self._open(_head_of(model), kv_cache)

    def _run(
        self, model: Model, backend: Backend, stage: str, states: _States | None = None
    ) -> Iterator[tuple[Window, Iterator[tuple[Tensor, Tensor]]]]:
        model.check_ids(max(max(window.tokens) for window in self.windows))
        sequence = OneSequence(backend, max(len(window.tokens) for window in self.windows))
        inputs: Iterable[Tensor | None] = states or repeat(None)
        for done, (window, rows) in enumerate(zip(self.windows, inputs, strict=False)):
            self.progress(stage, done, len(self.windows))
            yield window, _slices(backend, window, sequence, rows)
        self.progress(stage, len(self.windows), len(self.windows))


def _require_disk(what: str, needed: int) -> None:
    if needed > shutil.disk_usage(tempfile.gettempdir()).free:
        raise QuantkitError(
            f"{what} need {format_bytes(needed)} in {tempfile.gettempdir()}. "
            "Score fewer --windows, or set TMPDIR to a larger disk."
        )


def _head_of(model: Model) -> Model:
    """The head, with one sublayer so that a back end checks its options against the model."""
    return DerivedModel(model, replace(model.spec, sublayers=model.spec.sublayers[:1]))


def _slices(
    backend: Backend, window: Window, sequence: OneSequence, states: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Hidden states, few enough for one call of `logits`, with the tokens that they predict."""
    inputs, targets = window.tokens[:-1], torch.tensor(window.tokens[1:])[:, None]
    first = len(inputs) - window.scored
    for start in range(0, len(inputs), MAX_STEP_TOKENS):
        stop = min(start + MAX_STEP_TOKENS, len(inputs))
        outputs = max(0, stop - max(start, first))
        chunk = sequence.chunk(inputs[start:stop], start, outputs)
        hidden = backend.forward([chunk], None if states is None else states[start:stop])
        for row in range(0, outputs, MAX_LOGIT_ROWS):
            rows = slice(row, row + MAX_LOGIT_ROWS)
            yield hidden[rows], targets[stop - outputs : stop][rows]


def _divergence(p: Tensor, q: Tensor) -> Tensor:
    """KL(p || q) for each row of log-probabilities. It overwrites both."""
    shared = min(p.shape[1], q.shape[1])  # tables are padded to different sizes
    p, q = p[:, :shared], q[:, :shared]
    return -q.sub_(p).mul_(p.exp_()).sum(-1)
