"""`quantkit check`."""

import logging
import math
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from quantkit.cli.eval import DATA_HELP, adapter_option, finite, window_options
from quantkit.cli.options import backend_options, json_option
from quantkit.cli.terminal import print_json, show_progress
from quantkit.errors import QuantkitError

log = logging.getLogger(__name__)

_FILE = click.Path(dir_okay=False, path_type=Path)


def _fraction(context: click.Context, option: click.Parameter, text: str) -> float:
    try:
        value = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        value = math.nan
    # A bare 0.5 could mean half of one per cent, or fifty.
    if not 0 <= value < (math.inf if "%" in text else 0.1):
        raise click.BadParameter("Write it as a percentage, such as 0.5%, or a fraction below 0.1.")
    return value


def _prepare(outputs: list[Path], inputs: list[Path]) -> None:
    """Make sure now that each output can be written later, and over nothing that is needed."""
    taken = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in taken:
            raise QuantkitError(f"{path} is given twice, and would be overwritten. Name another.")
        taken.add(path.resolve())
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.access(path if path.exists() else path.parent, os.W_OK):
                raise PermissionError("Permission denied")
        except OSError as error:
            raise QuantkitError(f"Cannot write {path}: {error}. Name another file.") from None


@click.command("check")
@click.argument("model")
@click.option("--baseline", "path", type=_FILE, required=True, help="The recorded losses, in JSON.")
@click.option("--data", metavar="FILE|DATASET", help=f"{DATA_HELP}  [default: the baseline's]")
@click.option("--update", is_flag=True, help="Record MODEL as the baseline.")
@click.option(
    "--tolerance",
    default="1%",
    show_default=True,
    callback=_fraction,
    help="The rise in perplexity to allow, beyond noise: as 1% or 0.01.",
)
@click.option("--junit", type=_FILE, help="Write the outcome as JUnit XML.")
@click.option("--markdown", type=_FILE, help="Write a summary in Markdown.")
@adapter_option
@window_options
@backend_options
@json_option
def command(
    update: bool,
    tolerance: float,
    junit: Path | None,
    markdown: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Fail if MODEL is worse than a recorded baseline.

    The exit status is 0 if it held, 1 if it is worse, and 2 if it cannot be compared.
    The data, window and KV cache options default to those in the baseline.
    """
    from quantkit.evaluation import reports
    from quantkit.evaluation.gate import Gate, Outcome

    if update and (junit or markdown):
        log.warning("--update compares nothing, so no report is written.")
    if click.get_current_context().get_parameter_source("kv_cache") is ParameterSource.DEFAULT:
        options["kv_cache"] = None
    settings = {name: options.pop(name) for name in ("column", "seq_len", "stride", "windows")}
    path, data = options["path"], [Path(options["data"])] if options["data"] else []
    if update:
        _prepare([path], data)
        with show_progress() as progress:
            new = Gate(settings=settings, progress=progress, **options).record()
        tokens = sum(window.tokens for window in new.windows)
        if as_json:
            print_json({"status": "recorded", "perplexity": new.perplexity, "tokens": tokens})
        else:
            click.echo(
                f"Recorded perplexity {new.perplexity:.3f}, on {tokens:,} tokens, in {path}."
            )
        return
    wanted = [
        (file, form)
        for file, form in ((junit, reports.junit), (markdown, reports.markdown))
        if file
    ]
    _prepare([file for file, _ in wanted], [path, *data])
    outcome: Outcome | QuantkitError
    try:
        with show_progress() as progress:
            outcome = Gate(settings=settings, progress=progress, **options).check(tolerance)
    except QuantkitError as error:
        outcome = error
    for file, form in wanted:
        file.write_text(form(options["model"], outcome), encoding="utf-8")
    if isinstance(outcome, QuantkitError):
        if as_json:
            print_json({"status": "not comparable", "reason": str(outcome)})
        raise outcome
    if as_json:
        figures = {
            key: value for key, value in asdict(outcome).items() if key not in ("held", "losses")
        }
        print_json({"status": "held" if outcome.held else "worse", **finite(figures)})
    else:
        click.echo(reports.sentence(outcome))
    sys.exit(0 if outcome.held else 1)
