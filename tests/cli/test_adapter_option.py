"""What `--adapter` hands to the engine, once or repeated."""

import pytest
from click.testing import CliRunner

from quantkit.cli import main
from quantkit.runtime.server import serve


@pytest.fixture
def served(tmp_path, monkeypatch):
    """served(*adapters) is what the server was given, or else the command's error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=3").mkdir()
    configs = []
    monkeypatch.setattr(serve, "serve", lambda config, **_: configs.append(config))

    def run(*adapters):
        result = CliRunner().invoke(main, ["serve", "base", *(f"--adapter={x}" for x in adapters)])
        return configs.pop().adapter if result.exit_code == 0 else " ".join(result.output.split())

    return run


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], None),
        (["out/base"], "out/base"),
        (["lr=3"], "lr=3"),
        (["sql=out/a"], {"sql": "out/a"}),
        (["out/a/", "org/b=x=y", "lr=3"], {"a": "out/a/", "org/b": "x=y", "lr=3": "lr=3"}),
    ],
)
def test_serve_names_its_adapters(served, given, expected):
    assert served(*given) == expected


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["one/a", "two/a"], "Two adapters are named 'a'"),
        (["a=x", "out/base"], "the model are both named 'base'"),
        (["=x"], "lacks a name or a folder"),
        (["x="], "lacks a name or a folder"),
    ],
)
def test_names_that_would_not_choose_one_adapter_are_refused(served, given, message):
    assert message in served(*given)


@pytest.mark.parametrize("command", ["generate", "chat", "bench", "eval", "check"])
def test_other_commands_refuse_a_second_adapter(command):
    result = CliRunner().invoke(main, [command, "base", "--adapter", "a", "--adapter", "b"])
    assert "Only serve takes several adapters" in result.output
