"""Version 1 of everything that quantkit stores, spelt out here and not by its own writers.

Users keep these files, so a change that fails here needs a new format_version beside this one.
"""

import hashlib
import json
import shutil

import pytest
import torch
from checkpoints import edit_json, tensors
from click.testing import CliRunner
from safetensors.torch import save_file

from quantkit.cli import main
from quantkit.models.adapter import open_model

DOWN = "model.layers.0.mlp.down_proj"
ROW = torch.arange(128) % 8 - 8.0  # what the words 0x76543210 hold
SCALES = torch.linspace(0.5, 2, 128)
SOURCE = {"name": "someone/model", "revision": "12fd25f"}
RECIPE = """\
format_version: 1
name: everything
scheme: {bits: 4, type: int, symmetric: false, group_size: 32, activations: null}
overrides: [{sites: [down], scheme: {bits: 8, type: float, activations: static}}]
ignore: [lm_head]
mean_bits: 6.5
kv_cache: fp8
passes:
  - prune: {channels: 0.5, layers: 1}
  - compensate: {strength: 0.5}
  - awq: {clip: false}
  - clip: {narrowest: 0.7, signed: true}
  - gptq: {damping: 0.01, act_order: true}
"""
BASELINE = {
    "model": "model",
    "perplexity": 22026.466,
    "data": "text.txt",
    "data_on_hub": False,
    "data_sha256": hashlib.sha256(b"one two three").hexdigest(),
    "tokenizer_sha256": "0867703026c4f295b79ef04577a99242384c092e38d9782dfd2f16d5342b915f",
    "kv_cache": "auto",
    "settings": {"column": None, "seq_len": 8, "stride": 8, "windows": None},
    "windows": [{"tokens": 7, "loss": 10.0}, {"tokens": 4, "loss": 10.0}],
}


def store(path, **content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"format_version": 1, **content}))


def write_checkpoint(folder):
    """One packed layer, into which channel scales were folded."""
    stored = {name: each.clone() for name, each in tensors(folder).items()}
    del stored[f"{DOWN}.weight"]
    stored |= {
        f"{DOWN}.weight_packed": torch.full((64, 16), 0x76543210, dtype=torch.int32),
        f"{DOWN}.weight_shape": torch.tensor([64, 128]),
        f"{DOWN}.weight_scale": torch.full((64, 4), 0.25),
        f"{DOWN}.weight_zero_point": torch.full((8, 4), 0x44444444, dtype=torch.int32),
    }
    save_file(stored, folder / "model.safetensors")
    grid = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 32}
    group = {"targets": [DOWN], "format": "pack-quantized", "weights": grid}
    stated = {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}
    edit_json(folder / "config.json", quantization_config=stated)
    save_file({DOWN: SCALES}, folder / "quantkit.scales")
    store(folder / "quantkit.json", source=SOURCE, channel_scales="quantkit.scales")


def write_adapter(folder, table):
    """Its base has another name, so only the sample of the embedding says that it fits."""
    sample = [table[i * len(table) // 32, i].item() for i in range(32)]
    store(folder / "quantkit.json", source=SOURCE, channel_scales=None, embedding_sample=sample)
    config = {"peft_type": "LORA", "base_model_name_or_path": "a/b", "r": 1, "lora_alpha": 1}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    terms = {"A": torch.ones(1, 128), "B": torch.ones(64, 1)}
    stored = {f"base_model.model.{DOWN}.lora_{side}.weight": x for side, x in terms.items()}
    save_file(stored, folder / "adapter_model.safetensors")


def write_heads(folder, table, method):
    signs = hashlib.sha256(table[::2].signbit().numpy().tobytes()).hexdigest()
    model = {"family": "llama", "width": 64, "vocabulary": 272, "embedding_signs": signs}
    sizes = {"attention_heads": 1, "head_dim": 32, "rotary_dim": 8, "window": 256}
    layers = {"intake": (64, 128), "mlp.in": (64, 64), "mlp.out": (64, 32)}
    norms = {"intake.norm": 64, "mlp.norm": 64, "norm": 64}
    if method == "eagle":
        layers |= {"attention.in": (96, 128), "attention.out": (64, 32)}
        norms |= {"attention.q_norm": 32, "attention.k_norm": 32}
    else:
        sizes = dict.fromkeys(sizes, 0)
    store(folder / "draft.json", method=method, heads=1, inner=32, **sizes, model=SOURCE | model)
    shapes = {f"{name}.weight": size for name, size in (layers | norms).items()}
    shapes |= {f"{name}.bias": outputs for name, (outputs, _) in layers.items()}
    stored = {f"heads.0.{name}": torch.ones(size).bfloat16() for name, size in shapes.items()}
    shortlist = torch.arange(3, 99, dtype=torch.int32)
    save_file(stored | {"shortlist": shortlist}, folder / "draft.safetensors")


@pytest.fixture(autouse=True)
def files(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny(), "float")
    write_checkpoint(shutil.copytree(tiny(), tmp_path / "model"))
    table = tensors(tiny())["model.embed_tokens.weight"]
    write_adapter(tmp_path / "adapter", table)
    for method in ("eagle", "medusa"):
        write_heads(tmp_path / method, table, method)
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    (tmp_path / "text.txt").write_text("one two three")
    store(tmp_path / "baseline.json", **BASELINE)
    store(tmp_path / "out.partial" / "run.json", seed=0)
    (tmp_path / "out.partial" / "quantkit.lock").touch()


def run(command):
    return CliRunner().invoke(main, [*command.split(), "--threads", "1"], catch_exceptions=False)


GENERATE = "generate model Hello --max-tokens 2"
READERS = {
    "model/quantkit.json": GENERATE,
    "adapter/quantkit.json": f"{GENERATE} --adapter adapter",
    "eagle/draft.json": f"{GENERATE} --speculate eagle",
    "medusa/draft.json": f"{GENERATE} --speculate medusa",
    "baseline.json": "check model --baseline baseline.json",
    "recipe.yaml": "quantize float -r recipe.yaml --dry-run",
    "out.partial/run.json": "quantize float -r rtn -o out",
}


@pytest.mark.parametrize("name", READERS)
def test_version_1_opens_and_a_later_one_is_refused_and_kept(tmp_path, name):
    path = tmp_path / name
    first = path.read_text()
    path.write_text(later := first.replace("1", "9", 1))  # the version comes first
    refused = run(READERS[name])
    assert (refused.exit_code, path.read_text()) == (2, later)
    assert "Upgrade quantkit" in " ".join(refused.stderr.split())
    path.write_text(first)
    opened = run(READERS[name])
    assert opened.exit_code == 0, opened.output


def test_codes_and_channel_scales_mean_what_they_did():
    model = open_model("model", adapter="adapter")
    site = model.spec.sublayers[1].block.down
    weight, down, up = (model.linear(each).dense for each in (*site.projections, *site.adapter))
    assert torch.equal(weight, ((ROW + 4) * 0.25).expand(64, -1))
    torch.testing.assert_close(up @ down, SCALES.expand(64, -1), rtol=2e-3, atol=0)
