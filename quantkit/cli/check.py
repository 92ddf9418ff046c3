"""`quantkit check`: a gate for CI."""

import logging
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from quantkit.cli import options, terminal
from quantkit.cli.tasks import SETTINGS, print_flips, task_options
from quantkit.errors import QuantkitError
from quantkit.evaluation.reading import read_kl

_LIMITS = ("tolerance", "kl_tolerance", "kl_floor", "top1_tolerance", "task_tolerance", "noise")
_LOGGERS = ("quantkit", "huggingface_hub", "transformers", "datasets")  # that reach the terminal


def _file(text: str) -> Path:
    path = Path(options.name(text)).expanduser()
    if os.path.isdir(path):  # noqa: PTH112
        raise click.BadParameter(f"{text} is a folder. Name a file.")
    return path


def _fraction(text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        value = math.nan
    # A bare 0.5 could mean half of one per cent, or fifty.
    if not 0 <= value < (math.inf if "%" in text else 0.1):
        raise click.BadParameter("Write it as a percentage, such as 0.5%, or a fraction below 0.1.")
    return value


def _amount(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text)) < math.inf:
            return value
    raise click.BadParameter(f"{text!r} will not do. Give a number of 0 or more.")


class _Warnings(logging.Handler):
    """Keeps each warning once, as the terminal shows it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.texts: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.texts[record.getMessage()] = None


@contextmanager
def _keeping_warnings() -> Iterator[dict[str, None]]:
    handler, loggers = _Warnings(), list(map(logging.getLogger, _LOGGERS))
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield handler.texts
    finally:
        for logger in loggers:
            logger.removeHandler(handler)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise QuantkitError(f"Cannot write {path}: {reason}. Name another file.") from None


def _prepare(outputs: list[Path], inputs: Sequence[Path | str | None]) -> None:
    """Make sure now that each output can be written later, and over nothing that is needed."""
    taken = {Path(path).expanduser().resolve() for path in inputs if path}
    for path in outputs:
        if path.resolve() in taken:
            raise QuantkitError(
                f"{path} has another use here, and would be overwritten. Name another."
            )
        taken.add(path.resolve())
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise PermissionError("Permission denied")


def _record(as_json: bool, given: dict[str, Any]) -> None:
    from quantkit.evaluation.comparison import mean_of
    from quantkit.evaluation.gate import Gate

    _prepare([path := given["path"]], [given["data"], *(given["tasks"] or ())])
    with terminal.show_progress() as progress:
        new = Gate(progress=progress, **given).record()
    result: dict[str, Any] = {"status": "recorded"}
    lines = []
    if text := new.text:
        tokens = sum(window.tokens for window in text.windows)
        result |= {"perplexity": text.perplexity, "tokens": tokens}
        scores = f"perplexity {text.perplexity:.3f}"
        if text.base:
            result |= {"kl": mean_of(text, "kl"), "top1": mean_of(text, "top1")}
            scores += f", KL {result['kl']:.5f} and top-1 agreement {result['top1']:.2%}"
        lines.append(f"Recorded {scores}, on {tokens:,} tokens, in {path}.")
        if text.base:
            result["kl_reading"] = read_kl(result["kl"])
            lines.append(result["kl_reading"])
    if new.tasks:
        metrics = new.tasks.metrics
        result["tasks"] = [each.model_dump(include={"task", "metric", "value"}) for each in metrics]
        lines += [f"Recorded {x.task} {x.metric} {x.value:.5g}, in {path}." for x in metrics]
    if as_json:
        terminal.print_json(result)
        return
    for line in lines:
        terminal.print_line(line)


def _compare(
    limits: dict[str, float | None],
    junit: Path | None,
    markdown: Path | None,
    as_json: bool,
    given: dict[str, Any],
) -> None:
    from quantkit.evaluation import reports
    from quantkit.evaluation.baseline import read_baseline
    from quantkit.evaluation.gate import Gate
    from quantkit.evaluation.outcome import Outcome

    forms = (junit, reports.junit), (markdown, reports.markdown)
    wanted = [(file, form) for file, form in forms if file]
    inputs = [path := given["path"], given["data"], *(given["tasks"] or ())]
    with suppress(QuantkitError):  # the gate will find that fault too, and it goes in the reports
        old = read_baseline(path)
        inputs += [
            old.text and old.text.find_data(path),
            *(old.tasks.find(path) if old.tasks else ()),
        ]
    _prepare([file for file, _ in wanted], inputs)
    outcome: Outcome | QuantkitError
    with _keeping_warnings() as warnings:
        try:
            with terminal.show_progress() as progress:
                outcome = Gate(progress=progress, **given).check(**limits)
        except QuantkitError as error:
            outcome = error
    for file, form in wanted:
        with _writing(file):
            file.write_text(form(given["model"], outcome, list(warnings)), encoding="utf-8")
    if isinstance(outcome, QuantkitError):
        if as_json:
            terminal.print_json({"status": "not comparable", "reason": str(outcome)})
        raise outcome
    if as_json:
        terminal.print_json(reports.as_json(outcome))
    else:
        for sentence in reports.sentences(outcome):
            terminal.print_line(sentence)
        print_flips([(task.metric, task.flips) for task in outcome.tasks])
    sys.exit(0 if outcome.held else 1)


@options.subcommand("check", "Fail if a model is worse than a recorded baseline.")
@options.model
@options.option(
    "--baseline",
    "path",
    type=_file,
    metavar="FILE",
    required=True,
    help="The recorded scores, in JSON.",
)
@options.option("--update", is_flag=True, help="Record MODEL as the baseline.")
@options.option(
    "--tolerance",
    type=_fraction,
    metavar="RISE",
    help="The rise in perplexity to allow, beyond noise: as 1% or 0.01.",
    unset="1%, or 5% if the baseline has KL",
)
@options.option(
    "--kl-tolerance", type=_fraction, metavar="RISE", help="The same for KL.", unset="10%"
)
@options.option(
    "--kl-floor",
    type=_amount,
    metavar="NATS",
    help="A rise in KL that is allowed however low the baseline's is.",
    unset="0.001",
)
@options.option(
    "--top1-tolerance",
    type=_fraction,
    metavar="DROP",
    help="The points of top-1 agreement that may be lost, beyond noise.",
    unset="2%",
)
@options.option(
    "--task-tolerance",
    type=_fraction,
    metavar="DROP",
    help="The same for a task's accuracy.",
    unset="1%",
)
@options.option(
    "--noise",
    type=_amount,
    metavar="ERRORS",
    help="How many standard errors count as noise.",
    unset="2",
)
@options.option("--junit", type=_file, metavar="FILE", help="Write the outcome as JUnit XML.")
@options.option("--markdown", type=_file, metavar="FILE", help="Write a summary in Markdown.")
@options.data(unset="the baseline's")
@options.base(
    also="Adds KL divergence and top-1 agreement, and describes a GGUF file.",
    unset="the baseline's",
)
@options.windows
@task_options
@options.adapter
@options.loading
@options.kv_cache(unset="the baseline's")
@options.json
def command(
    update: bool, junit: Path | None, markdown: Path | None, as_json: bool, **given: Any
) -> None:
    """Fail if MODEL is worse than a recorded baseline.

    The exit status is 0 if it held, 1 if it is worse, and 2 if it cannot be compared.
    A changed chat template, end token or generation config counts as worse.
    Once there is a baseline, the base, windows and tasks default to those in it.
    MODEL may be a GGUF file.
    """
    given["settings"] = {key: given.pop(key) for key in options.WINDOW_SETTINGS}
    given["task_settings"] = {key: given.pop(key) for key in SETTINGS}
    limits = {key: given.pop(key) for key in _LIMITS}
    if not update:
        _compare(limits, junit, markdown, as_json, given)
        return
    if junit or markdown:
        terminal.warn("--update compares nothing, so no report is written.")
    if any(value is not None for value in limits.values()):
        terminal.warn("A baseline stores no tolerance. Give it to each check.")
    _record(as_json, given)
