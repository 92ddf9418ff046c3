"""Ctrl-C and SIGTERM: no traceback, a visible cursor, and no half-written output."""

import subprocess
import sys
from pathlib import Path
from signal import SIGINT, SIGTERM

import pytest
from click.testing import CliRunner
from program import on_terminal

from quantkit.cli import main

pytestmark = pytest.mark.slow

LOADING = "quantkit.models.model.Model.__init__"
STEPPING = "quantkit.runtime.engine.Engine.step"
BARS_SHOWN = "rich.live.Live.refresh"
WRITING = "quantkit.formats.workspace.Workspace.publish"
MOMENTS = [
    *((name, BARS_SHOWN) for name in ("quantize", "eval", "check", "bench", "export")),
    *((name, BARS_SHOWN) for name in ("finetune", "train-draft")),
    *((name, WRITING) for name in ("quantize", "export", "finetune")),
    *((name, LOADING) for name in ("chat", "serve", "inspect")),
    ("generate", STEPPING),
]
RESUMING = ("quantize", "finetune", "train-draft")


@pytest.mark.parametrize("numbers", [(SIGINT, SIGINT), (SIGTERM,)], ids=["twice", "terminated"])
@pytest.mark.parametrize(("name", "moment"), MOMENTS)
def test_a_signal_ends_a_command_cleanly(name, moment, numbers, line, home):
    before = set(home.iterdir())
    done = on_terminal(line(name), Path.cwd(), signals={moment: numbers})
    assert done.status == 128 + numbers[0], done.shown
    assert "Interrupted." in done.shown.splitlines()[-1]
    assert "Traceback" not in done.shown
    assert done.shown.rfind("\x1b[?25h") >= done.shown.rfind("\x1b[?25l")
    kept = {home / "out.partial"} if name in RESUMING else set()
    assert set(home.iterdir()) - before == kept
    assert ("Repeat the command" in done.shown) == bool(kept)


def test_a_terminated_run_resumes(line, home):
    on_terminal(line("quantize"), Path.cwd(), signals={WRITING: (SIGTERM,)})
    assert "Resuming" in CliRunner().invoke(main, line("quantize")).stderr
    assert (home / "out" / "config.json").exists()


@pytest.mark.parametrize(("number", "status", "prompts"), [(SIGINT, 0, 3), (SIGTERM, 143, 1)])
def test_chat_outlasts_only_ctrl_c_in_an_answer(number, status, prompts, line):
    typed = "Hi\nAgain\n/exit\n"
    done = on_terminal(line("chat"), Path.cwd(), typed=typed, signals={STEPPING: (number,)})
    assert (done.status, done.shown.count("> ")) == (status, prompts), done.shown


@pytest.mark.parametrize(
    "awkward",
    [
        "import slow",
        "type('', (), {'__del__': lambda self: stop()})()",
        "try: stop()\n    except BaseException: raise QuantkitError('from C code')",
    ],
    ids=["in an import", "in a finalizer", "turned into an error"],
)
def test_a_signal_at_an_awkward_place_is_still_heard(awkward, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, __main__\ntry: __main__.stop()\nexcept BaseException: os.abort()"
    )
    script = (
        "import signal, sys; from quantkit import QuantkitError, __main__\n"
        "from quantkit.cli.inspect import command\n"
        "def stop(): signal.raise_signal(signal.SIGTERM)\n"
        f"def work(**options):\n    {awkward}\n"
        "command.callback = work; sys.argv[1:] = 'inspect', 'model'; __main__.run()"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (143, b"Interrupted.\n")
