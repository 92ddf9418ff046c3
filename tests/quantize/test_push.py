import json
import shlex
import shutil

import pytest
from click.testing import CliRunner
from huggingface_hub import constants

from quantkit import QuantkitError, quantize
from quantkit.cli import main

OLD = dict.fromkeys(("config.json", "quantkit.json", "model.safetensors.index.json"), b"old")
OLD |= {f"model-0000{i}-of-00002.safetensors": b"old" for i in (1, 2)}
OLD |= {"quantkit.scales": b"old", "additional_chat_templates/tools.jinja": b"old"}
OWNERS = dict.fromkeys(("LICENSE", "notes.md", "models/model.safetensors"), b"mine")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_new_repository_is_private_and_gets_the_checkpoint_alone(hub, tiny, tmp_path):
    out = tmp_path / "out"
    out.mkdir()

    def stray(*report):
        (out / "diary.txt").write_text("private")

    result = quantize(tiny(), "rtn", out=out, push="small", progress=stray)
    (out / "diary.txt").unlink()
    assert hub.repos == {"me/small": contents(out) | {".gitattributes": b""}}
    assert (hub.private, result.pushed_to) == ({"me/small"}, f"{hub.endpoint}/me/small")
    assert "vllm serve me/small" in (out / "README.md").read_text()


def test_an_earlier_checkpoint_is_replaced_whole_in_one_commit(hub, convert, tiny, caplog):
    hub.repos["me/small"] = OLD | OWNERS
    out = convert(tiny(), "rtn", push="me/small")
    assert hub.repos["me/small"] == contents(out) | OWNERS
    assert (sum("/commit/" in path for path in hub.writes), hub.private) == (1, set())
    assert "will replace the checkpoint" in caplog.text


@pytest.mark.parametrize(
    ("name", "token", "message"),
    [
        ("me/a/b", "hf_write", "no name on the Hub"),
        ("me/small", None, "no token.*hf auth login"),
        ("me/small", "hf_wrong", "does not let this token write.*invalid"),
        ("me/small", "hf_read", "can only read"),
        ("others/new", "hf_write", "does not let this token write"),
        ("others/checkpoint", "hf_write", "does not let this token write"),
        ("me/original", "hf_write", "holds config.json.*no checkpoint of quantkit's"),
        ("me/adapter", "hf_write", "holds adapter_config.json"),
    ],
)
def test_a_push_that_cannot_work_is_refused_before_the_run(
    hub, convert, tiny, tmp_path, monkeypatch, name, token, message
):
    repos = {"me/original": {"config.json": b""}, "others/checkpoint": OLD}
    repos["me/adapter"] = {"adapter_config.json": b"", "quantkit.json": b""}
    hub.repos |= repos
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(QuantkitError, match=message):
        convert(tiny(), "rtn", push=name, progress=lambda *report: pytest.fail("It began."))
    assert (hub.repos, list(tmp_path.glob("out*"))) == (repos, [])


def test_the_model_is_never_replaced_by_its_own_checkpoint(hub, convert, tiny):
    hub.repos["me/pruned"] = contents(tiny()) | {"quantkit.json": b'{"format_version": 1}'}
    with pytest.raises(QuantkitError, match="the model that is being quantized"):
        convert("me/pruned", "rtn", push="pruned")


def test_offline_it_is_refused_at_once(hub, convert, tiny, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(QuantkitError, match=r"Cannot push.*HF_HUB_OFFLINE"):
        convert(tiny(), "rtn", push="me/small")


def test_a_dry_run_and_a_refused_run_create_nothing(hub, convert, tiny, tmp_path):
    words = ["quantize", str(tiny()), "-r", "rtn", "--push", "small", "--dry-run", "--json"]
    plan = json.loads(CliRunner().invoke(main, words).stdout)
    assert plan["push"] == "me/small, a new private repository"
    ignore = shutil.ignore_patterns("*.safetensors")
    with pytest.raises(QuantkitError, match=r"has no model\.safetensors"):
        convert(shutil.copytree(tiny(), tmp_path / "empty", ignore=ignore), "rtn", push="small")
    assert (hub.repos, hub.writes) == ({}, [])


def test_after_a_failed_upload_the_advice_finishes_it(hub, convert, tiny, tmp_path):
    from huggingface_hub.cli.hf import app

    hub.repos["me/small"], hub.refuses_commits = dict(OLD), True
    with pytest.raises(QuantkitError, match=r"Storage limit.*is kept in") as failure:
        convert(tiny(), "rtn", push="me/small", out=(out := tmp_path / "two words"))
    assert hub.repos["me/small"] == OLD
    hub.refuses_commits = False
    program, *words = shlex.split(str(failure.value).partition("run: ")[2])
    app(words, prog_name=program, standalone_mode=False)
    assert hub.repos["me/small"] == contents(out)
