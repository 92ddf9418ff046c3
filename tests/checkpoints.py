"""Looking into checkpoint folders without quantkit's own readers, and running them."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tiny import random_tokens, transformers_logits

from quantkit.kernels.select import open_backend
from quantkit.models.adapter import open_model
from quantkit.models.ops import Chunk

INT4 = {"bits": 4, "symmetric": False, "group_size": 32}
TOKENS = random_tokens(48)


def tensors(folder):
    return {k: v for path in folder.glob("*.safetensors") for k, v in load_file(path).items()}


def rewrite(folder, change):
    """Let `change` edit the dict of a one-file checkpoint's tensors."""
    stored = {name: tensor.clone() for name, tensor in tensors(folder).items()}
    change(stored)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})


def config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def with_kv_scales(source, folder, scale):
    shutil.copytree(source, folder)
    names = [f"model.layers.{i}.self_attn.{side}_scale" for i in range(2) for side in "kv"]
    scales = {name: torch.tensor([scale]) for name in names}
    save_file(load_file(source / "model.safetensors") | scales, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    config["quant_method"] = "compressed-tensors"
    config["kv_cache_scheme"] = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    edit_json(folder / "config.json", quantization_config=config)
    return folder


def logits(folder):
    return transformers_logits(folder, TOKENS)


def served_logits(model, adapter):
    backend = open_backend(open_model(model, adapter=adapter), "cpu", threads=1)
    backend.allocate(3)
    return backend.logits(backend.forward([Chunk(TOKENS, 0, [0, 1, 2], len(TOKENS))])).clone()


def divergence(base, folder, tokens=TOKENS):
    p, q = (transformers_logits(name, tokens).log_softmax(-1) for name in (base, folder))
    return torch.sum(p.exp() * (p - q), -1).mean().item()
