"""`quantkit eval --tasks`: several models' metrics, beside those of a base."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.evaluation.run import name_base, open_at
from quantkit.evaluation.tasks.results import Flip, Metric, find_flips
from quantkit.evaluation.tasks.suite import Suite
from quantkit.progress import Progress


@dataclass(frozen=True)
class TaskResult:
    metric: Metric
    base: Metric | None
    flips: list[Flip] | None

    def report(self) -> dict[str, Any]:
        return self.metric.report(self.base.value if self.base else None, self.flips)


def run_tasks(
    suite: Suite,
    names: Sequence[str],
    progress: Progress,
    *,
    base: str | None,
    base_revision: str | None,
    revision: str | None,
    adapter: str | None,
    kv_cache: str,
    **machine: Any,
) -> list[list[TaskResult]]:
    """The results of each model. The base runs once, with a float KV cache and no adapter."""
    bases = name_base(base, base_revision)
    models = open_at([*bases, *((name, revision, adapter) for name in names)], None)
    for model in models:
        _ = model.files  # so that missing weights show before another model's long run
    before = {}
    if bases:
        metrics = suite.run(models.pop(0), progress, "Base's tasks", kv_cache="float", **machine)
        before = {(each.task, each.metric): each for each in metrics}
    results = []
    for number, model in enumerate(models, 1):
        stage = f"Tasks of model {number}" if len(models) > 1 else "Tasks"
        metrics = suite.run(model, progress, stage, kv_cache=kv_cache, adapter=adapter, **machine)
        pairs = ((each, before.get((each.task, each.metric))) for each in metrics)
        results.append(
            [TaskResult(x, old, find_flips(old.scores, x) if old else None) for x, old in pairs]
        )
    return results
