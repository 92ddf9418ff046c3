"""The file that `quantkit check` compares against: small JSON, with a line for each window."""

import json
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    FiniteFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from quantkit.errors import QuantkitError
from quantkit.evaluation.serving import Serving
from quantkit.evaluation.tasks.results import Metric
from quantkit.evaluation.tasks.suite import Suite
from quantkit.formats.files import check_version, read_json, write_atomic
from quantkit.phrases import name_some

_log = logging.getLogger(__name__)
_VERSION = 2
_SINCE_2 = ("serving", "base", "tasks")


def _check_name(name: str) -> str:
    if not name or "\0" in name:
        raise ValueError("no file can have this name")
    return name


_Name = Annotated[str, AfterValidator(_check_name)]  # of a file, or of something on the Hub


class Settings(BaseModel):
    """What decides the windows, by the names of the options."""

    column: str | None
    seq_len: PositiveInt
    stride: PositiveInt
    windows: PositiveInt | None


class WindowLoss(BaseModel):
    """Means for a token. The last two need a base."""

    tokens: PositiveInt
    loss: FiniteFloat
    kl: FiniteFloat | None = None
    top1: Annotated[float, Field(ge=0, le=1)] | None = None


class Base(BaseModel):
    """The model that KL is measured from."""

    name: _Name  # a path from the baseline's folder, or a model on the Hub
    revision: str | None  # the commit, if it is on the Hub
    weights_xxh3: str
    perplexity: Annotated[FiniteFloat, Field(gt=0)]
    kl_deviation: Annotated[FiniteFloat, Field(ge=0)]  # the standard one, over tokens


class Text(BaseModel):
    """The scores on `--data`. In the file, these keys are at the top."""

    perplexity: float  # for people
    data: _Name  # a path from the baseline's folder, or a data set on the Hub
    data_on_hub: bool
    data_sha256: str
    tokenizer_sha256: str
    token_ids_sha256: str | None = None  # quantkit 0.1.0 neither writes nor reads it
    settings: Settings
    base: Base | None = None
    windows: Annotated[list[WindowLoss], Field(min_length=1)]

    @model_validator(mode="after")
    def _has_distances(self) -> Self:
        if self.base and any(None in (window.kl, window.top1) for window in self.windows):
            raise ValueError("a window lacks kl or top1")
        return self

    def find_data(self, path: Path) -> str | Path:
        """For the baseline stored at `path`."""
        return self.data if self.data_on_hub else find_file(self.data, path)


class TaskScores(BaseModel):
    """One metric of one task."""

    task: str
    metric: str
    value: FiniteFloat
    examples_sha256: str
    scores: list[FiniteFloat]  # of each example, or none if the metric is no mean of such

    @field_validator("scores", mode="before")
    @classmethod
    def _from_bits(cls, scores: Any) -> Any:
        return list(scores) if isinstance(scores, str) else scores

    @field_serializer("scores")
    def _as_bits(self, scores: list[float]) -> str | list[float]:
        return "".join(str(int(each)) for each in scores) if {*scores} <= {0, 1} else scores


class Tasks(BaseModel):
    names: Annotated[list[_Name], Field(min_length=1)]  # lm-eval's, or paths that start with a dot
    limit: PositiveInt | None
    num_fewshot: NonNegativeInt | None
    apply_chat_template: bool
    metrics: Annotated[list[TaskScores], Field(min_length=1)]

    def find(self, path: Path) -> list[str]:
        return [str(find_file(name, path)) if name.startswith(".") else name for name in self.names]


class Baseline(BaseModel):
    model: str  # for people
    kv_cache: Literal["auto", "float", "fp8", "int8"]
    serving: Serving | None = None  # version 1 has none
    tasks: Tasks | None = None
    text: Text | None = None


_KEYS = {"format_version", *Baseline.model_fields, *Text.model_fields} - {"text"}


def find_file(name: str, path: Path) -> Path:
    """What the baseline at `path` calls `name`."""
    return Path(os.path.normpath(path.resolve().parent / name))


def name_file(file: str | Path, path: Path) -> str:
    """For the baseline at `path`, a name that holds in any checkout."""
    file = Path(os.path.abspath(Path(file).expanduser()))  # noqa: PTH100
    return os.path.relpath(file.parent.resolve() / file.name, path.resolve().parent)


def name_data(data: str | Path, path: Path) -> tuple[str, bool]:
    """`data` and `data_on_hub` of a baseline at `path`."""
    local = Path(data).expanduser().exists()
    return (name_file(data, path), False) if local else (str(data), True)


def record_tasks(suite: Suite, metrics: Sequence[Metric], path: Path) -> Tasks:
    """For the baseline at `path`."""
    for each in metrics:
        if not all(map(math.isfinite, [each.value, *each.scores])):
            raise QuantkitError(
                f"{each.task} gives a {each.metric} that is not finite, so it cannot be a "
                "baseline. Check the model with `quantkit eval`, and the task's examples."
            )
    local = {x: name_file(x, path) for x in suite.sources if isinstance(x, Path)}
    dotted = {x: name if name.startswith(".") else f"./{name}" for x, name in local.items()}
    return Tasks(
        names=[dotted[x] if isinstance(x, Path) else x for x in suite.sources],
        limit=suite.limit,
        num_fewshot=suite.num_fewshot,
        apply_chat_template=suite.apply_chat_template,
        metrics=[
            TaskScores(
                task=each.task,
                metric=each.metric,
                value=round(each.value, 6),
                examples_sha256=each.digest,
                scores=each.scores,
            )
            for each in metrics
        ],
    )


def read_baseline(path: Path) -> Baseline:
    if not path.exists():
        raise QuantkitError(f"There is no baseline {path}. Record one with --data FILE --update.")
    content = read_json(path)
    if content.get("format_version") == 1:
        content = {key: value for key, value in content.items() if key not in _SINCE_2}
    else:
        check_version(path, content, _VERSION, "delete the file and record it with --update")
    if unknown := [key for key in content if key not in _KEYS]:
        _log.warning(
            f"{path} has keys that quantkit does not know, and does not follow: "
            f"{name_some(unknown)}. A tolerance is an option of each check."
        )
    only_tasks = content.get("tasks") and not content.keys() & Text.model_fields.keys()
    try:
        text = None if only_tasks else Text.model_validate(content)
        return Baseline.model_validate(content | {"text": text})
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "windows"
        raise QuantkitError(
            f"{path} is not a sound baseline ({place}: {first['msg']}). "
            "Restore it, or delete the file and record it with --update."
        ) from None


def _warn_of_far_files(baseline: Baseline, path: Path) -> None:
    """The way to a file that shares no project with the baseline spells out where that file is."""
    files: list[str | Path] = [*baseline.tasks.find(path)] if baseline.tasks else []
    if text := baseline.text:
        files.append(text.find_data(path))
        files += [find_file(text.base.name, path)] if text.base and not text.base.revision else []
    above = {Path("/"), *Path(os.path.expanduser("~")).parents}  # noqa: PTH111
    for file in filter(os.path.isabs, files):
        if Path(os.path.commonpath([file, path.resolve()])) in above:
            _log.warning(
                f"The path to {file} in the baseline shows this machine's folders, and may not "
                "hold on another. Before you commit it, record it with both in one project."
            )


def _lay_out(value: Any, indent: str = "") -> str:
    """What is short stays on one line, and so does each window and each list of scores."""
    line, inner = json.dumps(value), f"{indent}  "
    if isinstance(value, list) and value and isinstance(value[0], dict):
        rows = [inner + json.dumps(row) for row in value]
    elif isinstance(value, dict) and len(line) > 80:
        rows = [f"{inner}{json.dumps(key)}: {_lay_out(each, inner)}" for key, each in value.items()]
    else:
        return line
    return line[0] + "\n" + ",\n".join(rows) + f"\n{indent}{line[-1]}"


def write_baseline(path: Path, baseline: Baseline) -> None:
    _warn_of_far_files(baseline, path)
    content = {"format_version": _VERSION, **baseline.model_dump(exclude_defaults=True)}
    content |= content.pop("text", {})
    try:
        write_atomic(path, f"{_lay_out(content)}\n".encode())
    except OSError as error:
        raise QuantkitError(f"Cannot write {path}: {error.strerror}. Name another file.") from None
