"""What `--help` shows, and how a slip on the command line is refused."""

import re
import subprocess
import sys
from collections import defaultdict
from importlib import resources

import click
import pytest
from click.testing import CliRunner

from quantkit.cli import main

COMMANDS = {name: main.get_command(None, name) for name in main.list_commands(None)}


def help_of(*words):
    return CliRunner().invoke(main, [*words, "--help"], terminal_width=78).stdout


def test_help_does_not_import_torch():
    script = (
        "import sys; from quantkit.cli import main\n"
        "for name in ['', *main.list_commands(None)]:\n"
        "    main([*name.split(), '--help'], standalone_mode=False)\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_each_command_has_a_whole_summary_on_one_line():
    listed = help_of().partition("Commands:\n")[2].splitlines()
    assert [row.split()[0] for row in listed] == list(COMMANDS)
    assert all(re.search(r"[^.]\.$", row) for row in listed)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_breaks_no_name(name):
    assert not [row for row in help_of(name).splitlines() if len(row) > 80 or row.endswith("-")]
    assert all(each.help for each in COMMANDS[name].params if isinstance(each, click.Option))


def test_a_shared_option_opens_with_the_same_help_everywhere():
    forms = defaultdict(set)
    for command in COMMANDS.values():
        for each in command.params:
            if isinstance(each, click.Option):
                opening = re.split(r"\.(?: |$)", each.help)[0]
                forms[each.opts[-1]].add((*each.opts, each.metavar, opening))
    assert [flag for flag, seen in forms.items() if len(seen) > 1] == ["--method"]


def test_help_names_every_built_in_recipe():
    files = (resources.files("quantkit") / "recipes").iterdir()
    recipes = {file.name.removesuffix(".yaml") for file in files if file.name.endswith(".yaml")}
    assert recipes <= set(re.split(r"[\s,.]+", help_of("quantize")))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_slip_gets_its_fix_and_writes_nothing(name, line, home):
    _, model, *rest = line(name)
    before = set(home.iterdir())
    slips = {
        f"no folder {model}[/]. Check the path": [f"{model}[/]", *rest],
        "comes from a shell variable": ["", *rest],
        "Start it with ~/": ["~no-such-user/model", *rest],
        "after a bare --": [model, *rest, "- a list"],
    }
    if name != "eval":  # which takes any number of models
        slips["Put quotes around"] = [model, *rest, "more"]
    if name != "inspect":
        slips["whole number from 1 to"] = [model, *rest, "--threads", "0"]
    if "-o" in rest:
        slips["plain letters"] = [model, *rest, "-o", "caf\udce9"]
    if name == "finetune":
        slips["Give 64 or less"] = [model, *rest, "--rank", "65"]
    for fix, words in slips.items():
        result = CliRunner().invoke(main, [name, *words], catch_exceptions=False)
        assert (result.exit_code, result.stdout) == (2, ""), words
        assert fix in result.stderr
    assert set(home.iterdir()) == before


def test_an_unknown_command_gets_the_known_ones():
    result = CliRunner().invoke(main, ["quantise"])
    assert result.exit_code == 2
    assert all(name in result.stderr for name in COMMANDS)


def test_a_report_never_replaces_the_data_of_its_baseline(line, home):
    assert CliRunner().invoke(main, line("check")).exit_code == 0
    text = (data := home / "data.jsonl").read_text()
    words = ["check", f"{home}/int4", "--baseline", f"{home}/out", "--junit", str(data)]
    assert (CliRunner().invoke(main, words).exit_code, data.read_text()) == (2, text)


def test_a_dry_run_warns_of_data_that_cannot_be_read(line):
    result = CliRunner().invoke(main, [*line("quantize"), "--column", "[/i]", "--dry-run"])
    assert "has no column '[/i]'" in result.stderr
