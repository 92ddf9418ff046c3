"""`quantkit check`: a gate for CI."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from quantkit.cli import options, terminal
from quantkit.errors import QuantkitError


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


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise QuantkitError(f"Cannot write {path}: {reason}. Name another file.") from None


def _prepare(outputs: list[Path], inputs: list[Path | str | None]) -> None:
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
    from quantkit.evaluation.gate import Gate

    _prepare([path := given["path"]], [given["data"]])
    with terminal.show_progress() as progress:
        new = Gate(progress=progress, **given).record()
    tokens = sum(window.tokens for window in new.windows)
    if as_json:
        terminal.print_json({"status": "recorded", "perplexity": new.perplexity, "tokens": tokens})
    else:
        terminal.print_line(
            f"Recorded perplexity {new.perplexity:.3f}, on {tokens:,} tokens, in {path}."
        )


def _compare(
    tolerance: float,
    junit: Path | None,
    markdown: Path | None,
    as_json: bool,
    given: dict[str, Any],
) -> None:
    from quantkit.evaluation import reports
    from quantkit.evaluation.baseline import read_baseline
    from quantkit.evaluation.gate import Gate, Outcome

    forms = (junit, reports.junit), (markdown, reports.markdown)
    wanted = [(file, form) for file, form in forms if file]
    inputs = [given["path"], given["data"]]
    with suppress(QuantkitError):  # the gate will find that fault too, and it goes in the reports
        inputs.append(read_baseline(given["path"]).find_data(given["path"]))
    _prepare([file for file, _ in wanted], inputs)
    outcome: Outcome | QuantkitError
    try:
        with terminal.show_progress() as progress:
            outcome = Gate(progress=progress, **given).check(tolerance)
    except QuantkitError as error:
        outcome = error
    for file, form in wanted:
        with _writing(file):
            file.write_text(form(given["model"], outcome), encoding="utf-8", errors="replace")
    if isinstance(outcome, QuantkitError):
        if as_json:
            terminal.print_json({"status": "not comparable", "reason": str(outcome)})
        raise outcome
    if as_json:
        figures = asdict(outcome)
        del figures["held"], figures["losses"]
        terminal.print_json({"status": "held" if outcome.held else "worse", **figures})
    else:
        terminal.print_line(reports.sentence(outcome))
    sys.exit(0 if outcome.held else 1)


@options.subcommand("check", "Fail if a model is worse than a recorded baseline.")
@options.model
@options.option(
    "--baseline",
    "path",
    type=_file,
    metavar="FILE",
    required=True,
    help="The recorded losses, in JSON.",
)
@options.option("--update", is_flag=True, help="Record MODEL as the baseline.")
@options.option(
    "--tolerance",
    type=_fraction,
    metavar="RISE",
    default="1%",
    help="The rise in perplexity to allow, beyond noise: as 1% or 0.01.",
)
@options.option("--junit", type=_file, metavar="FILE", help="Write the outcome as JUnit XML.")
@options.option("--markdown", type=_file, metavar="FILE", help="Write a summary in Markdown.")
@options.data(unset="the baseline's")
@options.base(also="For a GGUF file, which then takes its config and tokenizer.")
@options.windows
@options.adapter
@options.loading
@options.kv_cache(unset="the baseline's")
@options.json
def command(
    update: bool,
    tolerance: float,
    junit: Path | None,
    markdown: Path | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Fail if MODEL is worse than a recorded baseline.

    The exit status is 0 if it held, 1 if it is worse, and 2 if it cannot be compared.
    Once there is a baseline, the window options default to those in it.
    MODEL may be a GGUF file.
    """
    given["settings"] = {key: given.pop(key) for key in ("column", "seq_len", "stride", "windows")}
    if not update:
        _compare(tolerance, junit, markdown, as_json, given)
        return
    if junit or markdown:
        terminal.warn("--update compares nothing, so no report is written.")
    _record(as_json, given)
