"""Every way that a MODEL can be wrong ends in one message and exit status 2."""

import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from checkpoints import edit_json, rewrite
from click.testing import CliRunner
from huggingface_hub import snapshot_download
from tiny import save_tiny

from quantkit import LLM, QuantkitError, SamplingParams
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


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ("model-Q4_K_M.gguf README.md", "holds GGUF"),
        ("config.json Q8_0/model-00001-of-00002.gguf", "holds GGUF"),
        ("params.json consolidated.safetensors tekken.json", "Mistral's own layout"),
        ("config.json params.json consolidated.safetensors", "Mistral's own layout"),
        ("params.json consolidated.00.pth", "Meta's"),
        ("config.json onnx/model.onnx", "an ONNX model"),
        ("config.json openvino_model.bin openvino_model.xml", "OpenVINO"),
        ("config.json model.bin vocabulary.json", "CTranslate2"),
        ("config.json weights.00.safetensors", "MLX"),
        ("config.json output.safetensors", "EXL2"),
        ("model_index.json text_encoder/config.json text_encoder/model.safetensors", "diffusers"),
        ("config.json model-00001-of-00002.safetensors", "shards with no"),
        ("config.json model.fp16.safetensors", "a variant"),
        ("config.json model.safetensors.part", "did not finish"),
        ("config.json adapter_config.json adapter_model.safetensors", "is an adapter"),
        ("step-5/config.json step-5/model.safetensors training_args.bin", "has one in step-5"),
        ("refs/main snapshots/abc/config.json", "has one in snapshots/abc"),
        ("config.json training_args.bin", "has no model.safetensors"),
    ],
)
def test_another_layout_is_named_for_what_it_is(folder, files, named):
    for name in {"config.json", "model.safetensors"} - {*files.split()}:
        (folder / name).unlink()
    for name in files.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    said = " ".join(refusal(folder, ("generate", "Hello")).split())
    assert named in said
    assert "pickle" not in said


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_pointer_in_place_of_a_file(folder, name):
    (folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert "Git LFS pointer" in " ".join(refusal(folder, ("generate", "Hello")).split())


@pytest.mark.parametrize("stated", [True, False])
def test_mlx_is_known_by_its_config_or_its_tensors(folder, stated):
    def pack(stored):
        module = "model.layers.0.mlp.up_proj"
        stored[f"{module}.weight"] = torch.ones(128, 8, dtype=torch.uint32)
        stored |= {f"{module}.{key}": torch.ones(128, 1) for key in ("scales", "biases")}

    rewrite(folder, pack)
    if stated:
        edit_json(folder / "config.json", quantization={"group_size": 64, "bits": 4})
    assert "mlx" in refusal(folder, ("generate", "Hello")).lower()


@pytest.fixture
def cached(tiny, tmp_path, monkeypatch):
    """Makes a cache of the Hub that has some of a repository's files, and turns the Hub off."""

    def make(has, lacks):
        repository, commit = tmp_path / "models--someone--model", "a" * 40
        snapshot = repository / "snapshots" / commit
        for path in (snapshot, repository / "refs", repository / "trees"):
            path.mkdir(parents=True)
        for name in has:
            shutil.copyfile(tiny() / name, snapshot / name)
        (repository / "refs" / "main").write_text(commit)
        files = {name: {"size": 1, "blob_id": commit} for name in (*has, *lacks)}
        listing = json.dumps({"format_version": 1, "files": files})
        (repository / "trees" / f"{commit}.json").write_text(listing)
        download = partial(snapshot_download, cache_dir=tmp_path, local_files_only=True)
        monkeypatch.setattr(source, "snapshot_download", download)
        return "someone/model"

    return make


SMALL = ["config.json", "tokenizer.json", "tokenizer_config.json"]


@pytest.mark.parametrize(("lacks", "warned"), [("LICENSE", False), ("chat_template.jinja", True)])
def test_offline_a_cached_model_loads_without_every_file(cached, lacks, warned, caplog):
    with LLM(cached([*SMALL, "model.safetensors"], [lacks]), threads=1) as llm:
        assert llm.generate("Hi", SamplingParams(max_tokens=1))[0].token_ids
    assert (lacks in caplog.text) == warned


def test_offline_missing_weights_are_not_blamed_on_the_model(cached):
    with pytest.raises(QuantkitError, match=r"cannot be reached.*lacks model\.safetensors"):
        LLM(cached(SMALL, ["model.safetensors"]), threads=1)


@pytest.mark.parametrize("has", [[], SMALL])
def test_a_repository_of_gguf_files(cached, has):
    with pytest.raises(QuantkitError, match="holds GGUF"):
        LLM(cached(has, ["model-Q8_0.gguf"]), threads=1)
