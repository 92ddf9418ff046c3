"""Making sure that two runs of the gate scored the same thing, and saying what differs if not."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.evaluation.baseline import Tasks, TaskScores, Text
from quantkit.evaluation.tasks.results import Metric
from quantkit.evaluation.windows import Windows
from quantkit.phrases import name_some

Cut = Callable[[], AbstractContextManager[Windows]]


def not_comparable(cause: str, fix: str) -> QuantkitError:
    return QuantkitError(f"Not comparable: {cause}. {fix}, or record a new baseline with --update.")


def require_options(given: Mapping[str, Any], recorded: object) -> None:
    """Each that was given must be the attribute of that name, if the baseline has such a part."""
    for name, value in given.items():
        kept, option = getattr(recorded, name, None), f"--{name.replace('_', '-')}"
        if value not in (None, kept):
            was = f"no {option}" if kept is None or kept is False else f"{option} {kept}"
            instead = "" if value is True else f", not {value}"
            raise not_comparable(f"the baseline has {was}{instead}", f"Drop {option}")


def require_windows(
    old: Text, windows: Windows, recut: Cut, *, data: str | Path, path: Path, models: Sequence[str]
) -> None:
    """`models` are the names of the baseline's and of the one under test."""
    if windows.data_digest != old.data_sha256:
        cause = f"the data in {data} is not the text that the baseline was recorded on"
        raise not_comparable(cause, "Give that text as --data")
    if windows.tokenizer_digest != old.tokenizer_sha256:
        _explain_tokenizer(old, windows, recut, *models)
    if [window.scored for window in windows] != [window.tokens for window in old.windows]:
        cause = f"the windows in {path} do not follow from its settings"
        raise not_comparable(cause, "Restore the file")


def _explain_tokenizer(old: Text, windows: Windows, recut: Cut, first: str, model: str) -> None:
    """Raise the cause of a changed tokenizer digest, unless the model and ids are the same.

    A baseline of quantkit 0.1.0 has no digest of the ids alone. `recut` reads the tokenizer
    as that version did, and if this gives the baseline's digest, it gives its ids too.
    """
    if old.token_ids_sha256 is None:
        recorded = None
        with suppress(QuantkitError), recut() as before:
            if before.tokenizer_digest == old.tokenizer_sha256:
                recorded = before.ids_digest
        if recorded == windows.ids_digest:
            return
        if recorded:
            raise QuantkitError(
                "Not comparable: the baseline is from an earlier quantkit, which split text "
                "by transformers' tokenizer class. quantkit now splits it as the model's "
                "tokenizer.json says, which gives other token ids for this data. The tokenizer "
                "itself has not changed. Record the baseline again with --update, on a model "
                "that you trust."
            )
    cause = f"the tokenizer or chat template of {model} is not that of {first}"
    if old.token_ids_sha256 is None:
        cause += ", or the earlier quantkit that recorded it split text into other token ids"
    elif old.token_ids_sha256 == windows.ids_digest:
        cause += ": the data has the same token ids, but the vocabulary differs"
    else:
        cause += ": it gives the data other token ids"
    raise not_comparable(cause, "Check a model with the same one")


def require_tasks(old: Tasks, names: Sequence[str]) -> None:
    recorded = sorted({each.task for each in old.metrics})
    if not set(recorded) <= set(names):
        missing = name_some([name for name in recorded if name not in names])
        raise not_comparable(f"the baseline has the task {missing} too", "Give the same --tasks")


def pair_metrics(old: Tasks, new: Sequence[Metric]) -> list[tuple[TaskScores, Metric]]:
    recorded = {(each.task, each.metric): each for each in old.metrics}
    if odd := recorded.keys() ^ {(each.task, each.metric) for each in new}:
        cause = f"only one of the two runs has {name_some([' '.join(key) for key in sorted(odd)])}"
        raise not_comparable(cause, "Give the same --tasks")
    pairs = [(recorded[each.task, each.metric], each) for each in new]
    for before, after in pairs:
        if (before.examples_sha256, len(before.scores)) != (after.digest, len(after.scores)):
            cause = f"the examples or prompts of {after.task} are not those of the baseline"
            raise not_comparable(cause, "Restore the task and its data")
    return pairs
