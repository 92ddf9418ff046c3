"""Ctrl-C and SIGTERM end a command alike: it unwinds and clears up, with no traceback.

A server that is up has handlers of its own, and finishes its requests.
"""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn

_GRACE_SECONDS = 5  # to clear up in. A download, for one, does not stop when it is asked
_status: int | None = None  # to exit with, once a signal has come


class Stopped(SystemExit):
    """Its code is 128 plus the signal's number, as shells have it."""


def install() -> None:
    for number in signal.SIGINT, signal.SIGTERM:
        if signal.getsignal(number) != signal.SIG_IGN:  # as for a script's background job
            signal.signal(number, _stop)
    sys.unraisablehook = _unraisable


@contextmanager
def signal_overrides_errors() -> Iterator[None]:
    """C code may turn `Stopped` into an error of its own, which must not be reported."""
    try:
        yield
    except Exception:
        if _status:
            raise Stopped(_status) from None
        raise


@contextmanager
def keyboard_interrupts() -> Iterator[None]:
    """Here Ctrl-C raises KeyboardInterrupt, for a command that carries on after it."""
    before = signal.getsignal(signal.SIGINT)
    if before is _stop:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _stop(number: int, frame: FrameType | None) -> None:
    global _status
    if _status:  # a second one must not cut the clearing up short
        return
    _status = 128 + number
    if _importing(frame):  # an exception inside torch's import can abort the process
        _quit()
    deadline = threading.Timer(_GRACE_SECONDS, _quit)
    deadline.daemon = True
    deadline.start()
    raise Stopped(_status)


def _importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


def _unraisable(failure: "sys.UnraisableHookArgs") -> None:
    """In a finalizer or at exit, Python would print the exception and carry on."""
    if issubclass(failure.exc_type, Stopped):
        _quit()
    if not (_status or issubclass(failure.exc_type, KeyboardInterrupt)):
        sys.__unraisablehook__(failure)


def _quit() -> NoReturn:
    """As good as a kill, which outputs and ranks are made to survive."""
    with suppress(OSError):
        tidy = b"\x1b[?25h\n\x1b[J" if os.isatty(2) else b""  # show the cursor, clear any bars
        os.write(2, tidy + b"Interrupted.\n")
    os._exit(_status or 1)
