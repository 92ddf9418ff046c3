"""All that one run of the gate found."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from quantkit.evaluation.baseline import TaskScores, Text, WindowLoss
from quantkit.evaluation.comparison import (
    Finding,
    Limits,
    compare_distances,
    compare_losses,
    compare_tasks,
    mean_of,
)
from quantkit.evaluation.tasks.results import Flip, Metric, find_flips
from quantkit.phrases import name_some

_log = logging.getLogger(__name__)
_WORST_WINDOWS = 5


@dataclass(frozen=True)
class WorseWindow:
    number: int  # from 1
    before: WindowLoss
    after: WindowLoss
    start: str

    def rise(self, score: str) -> float:
        rise: float = getattr(self.after, score) - getattr(self.before, score)
        return math.inf if math.isnan(rise) else rise


@dataclass(frozen=True)
class TaskOutcome:
    metric: Metric
    baseline: float
    finding: Finding | None  # if the metric can be tested
    flips: list[Flip] | None  # if its answers are right or wrong


@dataclass
class Outcome:
    changes: list[str]  # of the chat template, end tokens and generation config
    fault: str | None = None  # why the model could not finish the tasks
    perplexity: Finding | None = None
    kl: Finding | None = None
    top1: Finding | None = None
    windows: int = 0
    tokens: int = 0
    worst: list[WorseWindow] = field(default_factory=list)
    tasks: list[TaskOutcome] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        every = self.perplexity, self.kl, self.top1, *(task.finding for task in self.tasks)
        return [finding for finding in every if finding]

    @property
    def held(self) -> bool:
        return not (self.changes or self.fault) and all(each.held for each in self.findings)

    def add_text(self, old: Text, new: Text, starts: Sequence[str], limits: Limits) -> None:
        losses = [window.loss for window in new.windows]
        kl = mean_of(old, "kl") if old.base else 0.0
        self.perplexity = compare_losses(old.windows, losses, limits.tolerance, limits.noise, kl)
        if old.base:
            self.kl, self.top1 = compare_distances(old, new, limits)
        self.windows, self.tokens = len(losses), sum(window.tokens for window in old.windows)
        rows = enumerate(zip(old.windows, new.windows, starts, strict=True), 1)
        # KL is the steadier guide, unless only perplexity failed.
        score = "kl" if self.kl and (self.perplexity.held or not self.kl.held) else "loss"
        worse = (window for i, row in rows if (window := WorseWindow(i, *row)).rise(score) > 0)
        self.worst = sorted(worse, key=lambda window: -window.rise(score))[:_WORST_WINDOWS]

    def add_tasks(self, pairs: Sequence[tuple[TaskScores, Metric]], limits: Limits) -> None:
        findings = iter(compare_tasks([pair for pair in pairs if pair[1].scores], limits))
        for old, new in pairs:
            finding = next(findings) if new.scores else None
            self.tasks.append(TaskOutcome(new, old.value, finding, find_flips(old.scores, new)))

    def warn_of_noise(self) -> None:
        if self.perplexity and self.perplexity.is_doubtful:
            _log.warning(
                "The change is over the tolerance, but may be noise. Use more text to tell."
            )
        if names := [x.name for x in self.findings if x.is_doubtful and x is not self.perplexity]:
            _log.warning(
                f"The change in {name_some(names)} is over the tolerance, but may be noise. "
                "Use more text or examples to tell."
            )
