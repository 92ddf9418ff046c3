"""What lm-eval found, example by example, so that two models' answers can be paired."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

_QUOTED = 120  # characters of a prompt or an answer
_DIGITS = 5  # of an example's score
_OVER_LENGTHS = ("weighted_perplexity", "bits_per_byte")  # aggregations of (logprob, length)
_Sample = Mapping[str, Any]


@dataclass(frozen=True)
class Answer:
    example: int  # lm-eval's doc_id
    prompt: str  # its end, since the start is often the same for all
    answer: str
    expected: str


@dataclass(frozen=True)
class Flip(Answer):
    now: str  # "right" or "wrong"


@dataclass(frozen=True, kw_only=True)
class Metric:
    task: str  # or group
    metric: str  # with its filter, if it has one
    value: float
    stderr: float | None
    examples: int
    higher_is_better: bool | None
    digest: str  # of the prompts and targets
    scores: list[float]  # of each example, or none if the value is no mean of such
    weights: list[float]  # for a perplexity, whose scores are losses. Otherwise none
    answers: list[Answer]
    is_group: bool = False

    @property
    def name(self) -> str:
        return f"{self.task} {self.metric}"

    @property
    def is_accuracy(self) -> bool:
        return bool(self.scores) and not self.weights and {*self.scores} <= {0, 1}

    def report(self, reference: float | None, flips: Sequence[Flip] | None) -> dict[str, Any]:
        """For JSON, beside the value of the base or the baseline."""
        keys = ("task", "metric", "value", "stderr", "examples")
        lost, gained = (None, None) if flips is None else count_flips(flips)
        listed = [] if self.is_group else [asdict(flip) for flip in flips or ()]
        against = {"reference": reference, "turned_wrong": lost, "turned_right": gained}
        return {key: getattr(self, key) for key in keys} | against | {"flips": listed}


def find_flips(before: Sequence[float], after: Metric) -> list[Flip] | None:
    """None unless each answer is either right or wrong."""
    if not (after.is_accuracy and len(before) == len(after.scores) and {*before} <= {0, 1}):
        return None
    return [
        Flip(**asdict(answer), now="right" if (new == 1) == after.higher_is_better else "wrong")
        for old, new, answer in zip(before, after.scores, after.answers, strict=True)
        if old != new
    ]


def count_flips(flips: Sequence[Flip]) -> tuple[int, int]:
    """Those that turned wrong, and those that turned right."""
    lost = sum(flip.now == "wrong" for flip in flips)
    return lost, len(flips) - lost


def first_flips(
    found: Sequence[tuple[Metric, Sequence[Flip] | None]], most: int
) -> list[tuple[str, Flip]]:
    """Some to show, each with its task and metric. Those that turned wrong come first."""
    named = [
        (metric.name, flip)
        for metric, flips in found
        for flip in flips or ()
        if not metric.is_group
    ]
    return sorted(named, key=lambda pair: pair[1].now != "wrong")[:most]


def _digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=lambda other: type(other).__name__)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _length(choice: str, metric: str) -> int:
    """What the metric divides a choice's logprob by."""
    return {"acc_norm": len(choice), "acc_bytes": len(choice.encode())}.get(metric) or 1


def _answer(task: Any, sample: _Sample, metric: str) -> Answer:
    requests, replies, expected = sample["arguments"], sample["filtered_resps"], sample["target"]
    prompt, answer = requests[0][0], replies[0]
    if task.OUTPUT_TYPE == "multiple_choice" and task.config.doc_to_choice is not None:
        choices = task.doc_to_choice(sample["doc"])
        logprobs = [x[0] / _length(c, metric) for x, c in zip(replies, choices, strict=False)]
        answer = choices[int(np.argmax(logprobs))]
        if task.multiple_input:  # the choices are then contexts, and the target follows each
            expected = task.doc_to_text(sample["doc"])
        if isinstance(expected, int) and 0 <= expected < len(choices):
            expected = choices[expected]
    elif task.OUTPUT_TYPE == "loglikelihood":
        answer = expected if answer[1] else "(something else)"
    texts = str(prompt)[-_QUOTED:], str(answer)[:_QUOTED], str(expected)[:_QUOTED]
    return Answer(sample["doc_id"], *texts)


def _scores(aggregation: str, items: Sequence[Any]) -> tuple[list[float], list[float]]:
    """Each example's score, and its weight if the score is a loss."""
    if aggregation in _OVER_LENGTHS:
        return [-x / max(length, 1) for x, length in items], [length for _, length in items]
    if not all(isinstance(item, Real | np.bool_) for item in items):
        return [], []
    if aggregation == "perplexity":
        return [-item for item in items], [1.0] * len(items)
    return (list(map(float, items)) if aggregation == "mean" else []), []


def _values(row: Mapping[str, Any]) -> Iterator[tuple[str, str, float]]:
    """The metric, filter and value of each figure in a row of lm-eval's results."""
    for key, value in row.items():
        metric, comma, kept = key.partition(",")
        if comma and not metric.endswith("_stderr") and isinstance(value, Real):
            yield metric, kept, float(value)


def _label(metric: str, kept: str) -> str:
    return metric if kept == "none" else f"{metric},{kept}"


def _stderr(scores: Sequence[float]) -> float | None:
    return float(np.std(scores, ddof=1)) / math.sqrt(len(scores)) if len(scores) > 1 else None


def _of_task(name: str, task: Any, results: Mapping[str, Any]) -> Iterator[Metric]:
    for metric, kept, value in _values(results["results"][name]):
        samples = [x for x in results["samples"][name] if x["filter"] == kept]
        digest = _digest([(x["arguments"], x["target"]) for x in samples])
        samples = [x for x in samples if metric in x["metrics"]]
        function = task.aggregation().get(metric)
        aggregation = getattr(function, "__name__", "") if function else "mean"
        scores, weights = _scores(aggregation, [sample[metric] for sample in samples])
        higher = task.higher_is_better().get(metric)
        if higher is None and not weights:  # so no change can be called worse
            scores = []
        found = Metric(
            task=name,
            metric=_label(metric, kept),
            value=value,
            stderr=None if weights else _stderr(scores),
            examples=len(samples),
            higher_is_better=higher,
            digest=digest,
            scores=[round(float(score), _DIGITS) for score in scores],
            weights=weights,
            answers=[],
        )
        if found.is_accuracy:
            found = replace(found, answers=[_answer(task, sample, metric) for sample in samples])
        yield found


def _of_group(name: str, members: Sequence[Metric], row: Mapping[str, Any]) -> Iterator[Metric]:
    """Its value is lm-eval's, and its examples are those of all its tasks."""
    for metric, kept, value in _values(row):
        if not (parts := [each for each in members if each.metric == _label(metric, kept)]):
            continue
        paired = parts if all(part.scores for part in parts) else []
        scores = [score for part in paired for score in part.scores]
        yield replace(
            parts[0],
            task=name,
            value=value,
            stderr=None,
            examples=sum(part.examples for part in parts),
            digest=_digest([part.digest for part in parts]),
            scores=scores,
            weights=[weight for part in paired for weight in part.weights],
            answers=[answer for part in paired for answer in part.answers],
            is_group=True,
        )


def read_metrics(loaded: Mapping[str, Any], results: Mapping[str, Any]) -> list[Metric]:
    """`loaded` holds lm-eval's tasks and groups, and `results` is what it made of them."""
    metrics = [x for name, task in loaded["tasks"].items() for x in _of_task(name, task, results)]
    pooled: list[Metric] = []
    for name, group in loaded["groups"].items():
        inside = {task.task_name for task in group.get_all_tasks()}
        members = [each for each in metrics if each.task in inside]
        pooled += _of_group(name, members, results["results"].get(name, {}))
    return pooled + metrics
