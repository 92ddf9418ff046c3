"""Results go to stdout. Notes, warnings and progress go to stderr."""

import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import click
from rich import progress as bars
from rich.console import Console

from quantkit.progress import Progress

# Brackets in model output and file names are text, never markup.
stdout = Console(markup=False, highlight=False, emoji=False)
stderr = Console(markup=False, highlight=False, emoji=False, stderr=True)
_LOG_SECONDS = 30  # between lines of progress, when stderr is not a terminal


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = ("Warning: " if record.levelno == logging.WARNING else "") + self.format(record)
        stderr.print(text, style="yellow" if warning else "dim", soft_wrap=True)


def set_up_logging() -> None:
    """Show what the library logs, and quieten the libraries under it."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not stderr.is_terminal:
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("quantkit")
    logger.handlers = [_Notes()]
    logger.setLevel(logging.INFO)


def print_json(result: object) -> None:
    click.echo(json.dumps(result, indent=2, default=str))


def format_bytes(count: float) -> str:
    unit, size = next(
        (pair for pair in (("GB", 1e9), ("MB", 1e6)) if count >= pair[1]), ("kB", 1e3)
    )
    return f"{count / size:.{2 if unit == 'GB' else 1}f} {unit}"


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A bar for each stage with the time left, or a line now and then in a log."""
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=stderr,
        disable=not stderr.is_terminal,
        speed_estimate_period=3600,
    )
    tasks: dict[str, bars.TaskID] = {}
    logged = time.monotonic()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal logged
        new = stage not in tasks
        if new:
            tasks[stage] = display.add_task(stage, total=total, completed=done)
        display.update(tasks[stage], completed=done, total=total)
        if display.disable and (new or time.monotonic() - logged > _LOG_SECONDS):
            logged, left = time.monotonic(), display.tasks[tasks[stage]].time_remaining
            estimate = f", about {left / 60:.1f} min left" if left else ""
            stderr.print(f"{stage}: {done} of {total}{estimate}", soft_wrap=True)

    with display:
        yield report
