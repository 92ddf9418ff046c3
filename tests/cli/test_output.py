"""What every command prints, on a terminal and into a pipe."""

import json
import re
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner
from program import on_terminal

from quantkit import cli
from quantkit.cli import main, terminal
from quantkit.kernels.cpu import library
from quantkit.training.draft import samples

WITH_RESULTS = [
    name
    for name in main.list_commands(None)
    if any("--json" in each.opts for each in main.get_command(None, name).params)
]
NAMING_NO_PATH = ("generate", "bench")
ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@pytest.fixture(autouse=True)
def _short_texts(monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_TOKENS", 48)


def test_only_one_module_prints_or_can_meet_markup():
    printing = re.compile(r"\brich\b|\bprint\(|\bs?echo\(|std(out|err)\.write")
    files = Path(cli.__file__).parent.glob("*.py")
    assert [file.name for file in files if printing.search(file.read_text())] == ["terminal.py"]


@pytest.mark.parametrize("name", WITH_RESULTS)
def test_json_is_one_object(name, line):
    result = CliRunner().invoke(main, [*line(name), "--json"], catch_exceptions=False)
    assert isinstance(json.loads(result.stdout, parse_constant=pytest.fail), dict)


@pytest.mark.parametrize("name", WITH_RESULTS)
def test_a_log_in_ascii_is_plain_and_has_whole_paths(name, line, home):
    result = CliRunner(charset="ascii").invoke(main, line(name), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    assert name in NAMING_NO_PATH or str(home) in result.stdout
    assert not re.search(r"\x1b|\r", result.stderr)
    for command in re.findall(r"Try it +(.*)", result.stdout):
        assert Path(shlex.split(command)[-1]).is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(set(WITH_RESULTS) - {"train-draft"}))  # which is slow
def test_a_terminal_gets_lines_that_fit_and_whole_paths(name, line, home):
    words = [word for word in line(name) if word != "--graph"]
    done = on_terminal(words, Path.cwd())
    assert done.status == 0, done.shown
    rows = re.split(r"[\r\n]", ESCAPE.sub("", done.shown))
    assert name in NAMING_NO_PATH or any(str(home) in row for row in rows)
    for row in rows:
        assert str(home) in row or (len(row) <= 80 and "[red]" not in row)


def test_a_reader_that_leaves_early_is_no_error(line):
    done = on_terminal(line("inspect"), Path.cwd(), unread=True)
    assert (done.status, done.shown) == (141, "")


def test_an_answer_keeps_its_brackets_and_cannot_steer_a_terminal(capsys, monkeypatch):
    terminal.write(text := "[red]a[/] :smile: [/path] \x1b[?25l")
    assert capsys.readouterr().out == text
    monkeypatch.setattr(terminal, "_is_terminal", lambda stream: True)
    terminal.write(text)
    assert capsys.readouterr().out == text.replace("\x1b", "\\x1b")


def test_a_warning_shows_once_however_many_back_ends_open(line, monkeypatch):
    monkeypatch.delenv("QUANTKIT_KERNELS", raising=False)
    monkeypatch.setattr(library, "available", list)
    assert CliRunner().invoke(main, line("eval")).stderr.count("Install a C++ compiler") == 1


def test_the_graph_is_that_of_the_kernels_that_would_run(line, monkeypatch):
    def graph():
        return json.loads(CliRunner().invoke(main, [*line("inspect"), "--json"]).stdout)["graph"]

    pytest.importorskip("triton")
    on_cpu = graph()
    monkeypatch.setenv("QUANTKIT_KERNELS", "triton")
    on_gpu = graph()
    assert "Triton" in on_gpu["target"]
    assert on_gpu["before"]["body"] == on_cpu["before"]["body"]
    assert on_gpu["after"]["body"] != on_cpu["after"]["body"]
