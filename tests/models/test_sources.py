"""Every way that a MODEL can be wrong ends in one message and exit status 2."""

import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from checkpoints import edit_json, rewrite
from click.testing import CliRunner
from huggingface_hub import snapshot_download
from tiny import save_tiny

from quantkit.cli import main
from quantkit.formats import source


def refusal(model, command=("inspect",)):
    result = CliRunner().invoke(main, [command[0], str(model), *command[1:]])
    assert result.exit_code == 2, result.output
    assert result.stdout == ""
    return result.stderr


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 0}, "num_key_value_heads to 0"),
        ({"rope_parameters": {"rope_type": "linear", "factor": "4"}}, "not valid"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "ignore": ["re:*"]}},
            "not valid",
        ),
        ({"tie_word_embeddings": True}, "Set tie_word_embeddings to false"),
        ({"intermediate_size": 256}, "calls for [256, 64]"),
    ],
)
def test_a_config_that_we_cannot_honour(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    assert named in refusal(folder)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "evil.Config"}}, "never run"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),  # which transformers ignores
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_what_nothing_here_runs_is_refused_and_inspect_says_why(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    assert named in refusal(folder, ("generate", "Hello"))
    facts = json.loads(CliRunner().invoke(main, ["inspect", str(folder), "--json"]).stdout)
    assert not facts["quantize"]["supported"]
    assert not facts["serve"]["supported"]
    assert named in facts["serve"]["reason"]


def test_a_missing_folder_or_config(folder):
    assert "There is no folder" in refusal(folder / "a" / "b")
    assert "Cannot open" in refusal("a prompt given as the model " * 20)
    assert "is a file" in refusal(folder / "config.json")
    (folder / "config.json").write_text("{")
    assert "Cannot read" in refusal(folder)
    (folder / "config.json").unlink()
    assert "no config.json" in refusal(folder)
    for name, option in ("draft.json", "--speculate"), ("adapter_config.json", "--adapter"):
        (folder / name).touch()
        assert f"with {option}" in refusal(folder)


def test_pickled_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickle" in refusal(folder, ("generate", "Hello"))


def test_a_truncated_or_missing_shard(tmp_path):
    shard = sorted(save_tiny(tmp_path, shard="100kB").glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{shard.name} is truncated" in refusal(tmp_path)
    shard.unlink()
    assert f"lacks {shard.name}" in refusal(tmp_path)
    edit_json(tmp_path / "model.safetensors.index.json", weight_map=[])
    assert "has no weight_map" in refusal(tmp_path)


def test_a_missing_tensor(folder):
    rewrite(folder, lambda stored: stored.pop("model.norm.weight"))
    assert "lacks model.norm.weight" in refusal(folder)


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(403, "GatedRepo", "Accept its terms"), (404, "RepoNotFound", "Check the name")],
)
def test_a_model_that_the_hub_withholds(tmp_path, monkeypatch, status, code, advice):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        download = partial(snapshot_download, endpoint=endpoint, cache_dir=tmp_path, token=False)
        monkeypatch.setattr(source, "snapshot_download", download)
        try:
            assert advice in refusal("someone/model")
        finally:
            hub.shutdown()
