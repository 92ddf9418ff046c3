"""The whole `quantkit` program on a terminal of 80 columns, forked after the slow imports."""

import multiprocessing
import os
import pkgutil
import pty
import runpy
import signal
import sys
from contextlib import suppress
from types import SimpleNamespace

import forked_ranks  # noqa: F401 (it tells the fork server what to import)


def _signal_before(place, numbers):
    owner, _, name = place.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    usual = getattr(owner, name)

    def signalled(*arguments, **options):
        setattr(owner, name, usual)
        try:
            signal.raise_signal(numbers[0])
        finally:
            for number in numbers[1:]:
                signal.raise_signal(number)
        return usual(*arguments, **options)

    setattr(owner, name, signalled)


def _program(words, folder, device, signals, unread):
    os.chdir(folder)
    os.environ.update(TERM="xterm", COLUMNS="80")
    for number in 0, 1, 2:
        os.dup2(os.open(device, os.O_RDWR | os.O_NOCTTY), number)
    if unread:
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
    sys.stdin, sys.stdout, sys.stderr = os.fdopen(0), os.fdopen(1, "w"), os.fdopen(2, "w", 1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    for place, numbers in signals.items():
        _signal_before(place, numbers)
    sys.argv[:] = "quantkit", *words
    runpy.run_module("quantkit", run_name="__main__")


def on_terminal(words, folder, *, typed="", signals=None, unread=False):
    """Its exit `status`, and all that the terminal was `shown`.

    `signals` maps a function's dotted name to those that arrive at its first call.
    With `unread`, stdout is a pipe whose reader has gone.
    """
    screen, device = pty.openpty()
    arguments = [*map(str, words)], folder, os.ttyname(device), signals or {}, unread
    process = multiprocessing.get_context("forkserver").Process(target=_program, args=arguments)
    process.start()
    os.write(screen, typed.encode())
    os.set_blocking(screen, False)
    shown, running = b"", True
    while running:
        process.join(0.02)
        running = process.is_alive()
        with suppress(BlockingIOError):
            while True:
                shown += os.read(screen, 1 << 16)
    os.close(screen)
    os.close(device)
    return SimpleNamespace(status=process.exitcode, shown=shown.decode().replace("\r\n", "\n"))
