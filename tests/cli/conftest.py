import json
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from quantkit.cli import main

# Longer than a line, with spaces to break at and brackets that rich would take for markup.
HOME = "[red]/a folder with spaces in its name, which goes on for more than one line/[/]/[/path]"
_DATA = ["--data", f"{HOME}/data.jsonl", "--column", "[/b]", "--seq-len", "16"]
_LINES = {
    "quantize": [f"{HOME}/float", "-r", "gptq", *_DATA, "--samples", "2", "-o", f"{HOME}/out"],
    "generate": [f"{HOME}/int4", "[/]", "--max-tokens", "4"],
    "chat": [f"{HOME}/int4", "--max-tokens", "4"],
    "serve": [f"{HOME}/int4", "--port", "0"],
    "eval": [f"{HOME}/int4", "--base", f"{HOME}/float", *_DATA, "--windows", "2"],
    "check": [f"{HOME}/int4", *_DATA, "--windows", "2", "--update", "--baseline", f"{HOME}/out"],
    "bench": [f"{HOME}/int4", "--input-len", "4", "--output-len", "2"],
    "inspect": [f"{HOME}/int4", "--graph", "--tp", "2"],
    "export": [f"{HOME}/int4", "--format", "dense", "-o", f"{HOME}/out"],
    "finetune": [f"{HOME}/int4", "--method", "qlora", *_DATA, "--steps", "1", "-o", f"{HOME}/out"],
    "train-draft": [f"{HOME}/int4", "--steps", "1", "-o", f"{HOME}/out"],
}


@pytest.fixture(scope="session")
def inputs(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copytree(tiny(), folder / "float")
    rows = (json.dumps({"[/b]": f"Row {i} says [red]{i * i}[/] and ends here."}) for i in range(40))
    (folder / "data.jsonl").write_text("\n".join(rows))
    words = ["quantize", str(tiny()), "-r", "rtn", "-o", str(folder / "int4"), "--threads", "1"]
    assert CliRunner().invoke(main, words).exit_code == 0
    return folder


@pytest.fixture
def home(inputs, tmp_path, monkeypatch):
    """Holds the inputs of every `line`, and then its output, which is called out."""
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(inputs, HOME))


@pytest.fixture
def line(home):
    """line(command) is the words of a quick, sound use of it."""
    return lambda name: [name, *_LINES[name], *["--threads", "1"] * (name != "inspect")]
