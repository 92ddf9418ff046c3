"""Scoring windows on the kernels that serve a model, alone or against a base model.

The base runs first and leaves its final hidden states on disk. Only its head is loaded again, to
turn them into logits beside each model under test, so two models are never in memory together.
"""

import gc
import shutil
import tempfile
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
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

States = Sequence[Tensor] | None  # for a later stage of a model, what it reads for each window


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
        needed = 4 * base.spec.width * sum(window.scored for window in self.windows)
        if needed > shutil.disk_usage(tempfile.gettempdir()).free:
            raise QuantkitError(
                f"The base model's hidden states need {format_bytes(needed)} in "
                f"{tempfile.gettempdir()}. Score fewer --windows, or set TMPDIR to a larger disk."
            )
        with tempfile.TemporaryFile() as file:
            width = 0  # which on transformers is not always the model's
            for rows in hidden:
                width = rows.shape[1]
                file.write(rows.cpu().numpy().tobytes())
            # The same kernels give the logits, so a model against itself has a KL of exactly 0.
            yield Reference(self._open_head(base, "float"), file, width)

    def hidden(self, base: Model, stage: str = "Running the base model") -> Iterator[Tensor]:
        """The base's final states, with a float KV cache so that a quantized one counts as loss."""
        for _, slices in self._run(base, self._open(base, "float"), stage):
            yield from (rows for rows, _ in slices)

    def check(self, model: Model, kv_cache: str) -> None:
        """Fail now on missing weights or a wrong option, not after another model's long run."""
        self._open_head(model, kv_cache)

    def score_in_stages(self, model: Model, reference: Reference, stage: str) -> Scores:
        """As `score`, with part of a large model loaded at a time, and all hidden states held."""
        *earlier, last = in_stages(model)
        states = None
        for part in earlier:
            states = self._all_states(part, states, stage)
        return self.score(last, "auto", reference, stage, states)

    def _all_states(self, model: Model, states: States, stage: str) -> list[Tensor]:
        whole = [replace(window, scored=len(window.tokens) - 1) for window in self.windows]
        runs = replace(self, windows=whole)._run(model, self._open(model, "auto"), stage, states)
        return [torch.cat([rows.clone() for rows, _ in slices]) for _, slices in runs]

    def score(
        self,
        model: Model,
        kv_cache: str,
        reference: Reference | None,
        stage: str,
        states: States = None,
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
                    p = reference.logits(len(hidden)).log_softmax(-1)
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
        self, model: Model, backend: Backend, stage: str, states: States = None
    ) -> Iterator[tuple[Window, Iterator[tuple[Tensor, Tensor]]]]:
        model.check_ids(max(max(window.tokens) for window in self.windows))
        sequence = OneSequence(backend, max(len(window.tokens) for window in self.windows))
        for done, window in enumerate(self.windows):
            self.progress(stage, done, len(self.windows))
            yield window, _slices(backend, window, sequence, states[done] if states else None)
        self.progress(stage, len(self.windows), len(self.windows))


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
