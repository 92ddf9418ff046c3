"""All that a command prints. Results go to stdout; notes, warnings and progress to stderr.

Only this module uses rich, and only for colour and bars. Text is never read as markup or cut.
"""

import io
import json
import logging
import math
import os
import re
import select
import shutil
import signal
import sys
import textwrap
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from typing import IO, Any

from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console

from quantkit.errors import QuantkitError
from quantkit.progress import Progress

_LOG_SECONDS = 30  # between lines of progress, when stderr is not a terminal
_LABEL_WIDTH = 15
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_FOR_COPYING = re.compile(r"[/`\n]|^quantkit ")  # marks of a path, a command or a listing


class _Stderr(Console):
    def on_broken_pipe(self) -> None:
        """Work goes on when nobody reads its notes any more."""
        _discard(self.file)


_stderr = _Stderr(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Notes(logging.Handler):
    """Shows each note once, though a command may open several back ends that all raise it."""

    def __init__(self) -> None:
        super().__init__()
        self._shown: set[str] = set()
        self._lost = 0

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        if record.name == "quantkit.requests":
            self._log_request(text)
        elif record.levelno >= logging.ERROR:
            error(text)
        elif text not in self._shown:
            self._shown.add(text)
            (warn if record.levelno == logging.WARNING else note)(text)

    def _log_request(self, text: str) -> None:
        """These have no end, so none is remembered, and none may wait for a pipe that is full."""
        if _would_block(_stderr.file):
            self._lost += 1
            return
        if self._lost:
            warn(f"{self._lost} lines were left out, because nothing was reading this log.")
            self._lost = 0
        with suppress(OSError):  # a full disk is no reason to fail a request
            print(text, file=_stderr.file, flush=True)


def set_log_level(level: str) -> None:
    logging.getLogger("quantkit").setLevel(level.upper())


def set_up() -> None:
    """Show what the library logs, quieten the libraries under it, and let any text be printed."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    if not _animated():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("quantkit")
    logger.handlers = [_Notes()]
    logger.setLevel(logging.INFO)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # UTF-8 lacks only the stray bytes of a file's name, which then go out as they came in.
        whole = sys.stdout.encoding.lower() == "utf-8"
        sys.stdout.reconfigure(errors="surrogateescape" if whole else "backslashreplace")


def note(text: str) -> None:
    _tell(text, "dim")


def aside(text: str) -> None:
    """A model's reasoning, which is no part of the result: to stderr, with no line end."""
    if text:
        _stderr.print(_harmless(text, sys.stderr), style="dim", end="")


def warn(text: str) -> None:
    _tell(f"Warning: {text}", "yellow")


def error(text: str) -> None:
    _tell(f"Error: {text}", "red")


def interrupted() -> None:
    if _is_terminal(_stderr.file):
        _stderr.show_cursor()  # the signal may have come while the bars were being put away
        _stderr.line()  # past the echoed ^C, or an unfinished answer
    note("Interrupted.")


def write(text: str) -> None:
    """To stdout, at once and with no line end."""
    try:
        print(_harmless(text, sys.stdout), end="", flush=True)
    except OSError as failure:
        _discard(sys.stdout)
        if isinstance(failure, BrokenPipeError):  # the reader has had enough, as `head` does
            sys.exit(128 + signal.SIGPIPE)
        raise QuantkitError(
            f"Cannot write to stdout: {failure.strerror}. Send it somewhere else."
        ) from None


def print_line(text: str = "") -> None:
    write(_wrapped(text, sys.stdout) + "\n")


def print_json(result: Mapping[str, Any]) -> None:
    # JSON has no NaN or infinity, so a ruined model's scores become null.
    finite = json.loads(json.dumps(result, default=str), parse_constant=lambda name: None)
    write(json.dumps(finite, indent=2) + "\n")


def print_facts(facts: Mapping[str, str | None]) -> None:
    """A label beside each value that is not None."""
    for label, value in facts.items():
        if value is not None:
            lines = (_wrapped(line, sys.stdout, _LABEL_WIDTH) for line in value.split("\n"))
            text = "\n".join(lines).replace("\n", "\n" + " " * _LABEL_WIDTH)
            write(f"{label:<{_LABEL_WIDTH}}{text}\n")


def print_result(result: Any, as_json: bool, facts: Mapping[str, str | None]) -> None:
    """The fields of the dataclass `result` for --json, and otherwise the `facts`."""
    if as_json:
        print_json(asdict(result))
    else:
        print_facts(facts)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Names, then figures, under the headings of the first row.

    In a terminal that is too narrow, each name goes above its figures.
    """
    first, *widths = (max(map(cell_len, column)) for column in zip(*rows, strict=True))
    room = shutil.get_terminal_size().columns if _is_terminal(sys.stdout) else math.inf
    fits = first + sum(2 + width for width in widths) <= room
    for name, *cells in rows:
        gap = " " * (first - cell_len(name)) if fits else "\n"
        figures = "".join(cell.rjust(2 + width) for cell, width in zip(cells, widths, strict=True))
        write(f"{name}{gap}{figures}".rstrip() + "\n")


def plus_minus() -> str:
    return "±" if sys.stdout and sys.stdout.encoding.lower() == "utf-8" else "+/-"


@contextmanager
def show_progress() -> Iterator[Progress]:
    """A bar for each stage with the time left, or a line now and then in a log."""
    display = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        console=_stderr,
        speed_estimate_period=3600,
    )
    tasks: dict[str, bars.Task] = {}
    animated, logged = _animated(), 0.0

    def report(stage: str, done: int, total: int) -> None:
        nonlocal logged
        if new := stage not in tasks:
            display.add_task(stage, total=total, completed=done)
            tasks[stage] = display.tasks[-1]
        task = tasks[stage]
        last = done >= total > task.completed
        display.update(task.id, completed=done, total=total)
        if animated and new:
            display.start()  # no sooner, or it would garble the bars of a download
        elif not animated and (new or last or time.monotonic() - logged > _LOG_SECONDS):
            logged, left = time.monotonic(), task.time_remaining
            estimate = f", about {left / 60:.1f} min left" if left else ""
            note(f"{stage}: {done} of {total}{estimate}")

    try:
        yield report
    finally:
        if animated and tasks:
            display.stop()


def _tell(text: str, style: str) -> None:
    _stderr.print(_harmless(_wrapped(text, _stderr.file), _stderr.file), style=style)


def _is_terminal(stream: IO[str]) -> bool:
    return bool(stream) and stream.isatty()  # a stream that the shell closed is None


def _would_block(stream: IO[str]) -> bool:
    try:
        return not select.select([], [stream], [], 0)[1]
    except (OSError, TypeError, ValueError):  # it is no file
        return False


def _animated() -> bool:
    """Not where FORCE_COLOR makes rich take a log for a terminal."""
    return _is_terminal(_stderr.file) and _stderr.is_interactive


def _harmless(text: str, stream: IO[str]) -> str:
    """A terminal would obey the control codes in a model's output."""
    if not _is_terminal(stream):
        return text
    return _CONTROL.sub(lambda code: f"\\x{ord(code[0]):02x}", text)


def _wrapped(text: str, stream: IO[str], indent: int = 0) -> str:
    """Prose breaks between words to fit a terminal. What one might copy stays a single line."""
    if not _is_terminal(stream) or _FOR_COPYING.search(text):
        return text
    width = max(shutil.get_terminal_size().columns - indent, 20)
    return textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)


def _discard(stream: IO[str]) -> None:
    """Or Python would fail again, when it flushes the stream at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
