"""Every way that a MODEL can be wrong ends in one message and exit status 2."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from click.testing import CliRunner
from safetensors.torch import load_file, save_file
from tiny import save_tiny

from quantkit.cli import main


def refusal(model):
    result = CliRunner().invoke(main, ["inspect", str(model)])
    assert result.exit_code == 2, result.output
    assert result.stdout == ""
    return result.stderr


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}, "MixtralForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassification"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "evil.Config"}}, "'custom'"),
        ({"hidden_act": "mish"}, "hidden_act"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "'dynamic'"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_key_value_heads": 0}, "num_key_value_heads to 0"),
        ({"rope_parameters": {"rope_type": "linear", "factor": "4"}}, "not valid"),
        (
            {"quantization_config": {"quant_method": "compressed-tensors", "ignore": ["re:*"]}},
            "not valid",
        ),
        ({"tie_word_embeddings": True}, "Set tie_word_embeddings to false"),
        ({"intermediate_size": 256}, "calls for [256, 64]"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_config_that_we_cannot_honour(folder, changes, named):
    edit_config(folder, **changes)
    assert named in refusal(folder)


def test_a_missing_folder_or_config(folder):
    assert "There is no folder" in refusal(folder / "a" / "b")
    assert "Cannot open" in refusal("a prompt given as the model " * 20)
    assert "is a file" in refusal(folder / "config.json")
    (folder / "config.json").write_text("{")
    assert "Cannot read" in refusal(folder)
    (folder / "config.json").unlink()
    assert "no config.json" in refusal(folder)


def test_pickled_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert "pickle" in refusal(folder)


def test_a_truncated_or_missing_shard(tmp_path):
    shard = sorted(save_tiny(tmp_path, shard="100kB").glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{shard.name} is truncated" in refusal(tmp_path)
    shard.unlink()
    assert f"lacks {shard.name}" in refusal(tmp_path)


def test_a_missing_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    assert "lacks model.norm.weight" in refusal(folder)


def test_a_checkpoint_from_a_later_release(folder):
    (folder / "quantkit.json").write_text('{"format_version": 99}')
    assert "Upgrade quantkit" in refusal(folder)


@pytest.mark.parametrize(
    ("status", "code", "advice"),
    [(403, "GatedRepo", "Accept its terms"), (404, "RepoNotFound", "Check the name")],
)
def test_a_model_that_the_hub_withholds(tmp_path, status, code, advice):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        command = [sys.executable, "-m", "quantkit", "inspect", "someone/model"]
        result = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
        hub.shutdown()
    assert result.returncode == 2
    assert advice in result.stderr
    assert "Traceback" not in result.stderr
