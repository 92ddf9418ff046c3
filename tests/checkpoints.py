"""Looking into checkpoint folders without quantkit's own readers."""

import json

import torch
from safetensors.torch import load_file, save_file
from tiny import random_tokens, transformers_logits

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


def logits(folder):
    return transformers_logits(folder, TOKENS)


def divergence(base, folder, tokens=TOKENS):
    p, q = (transformers_logits(name, tokens).log_softmax(-1) for name in (base, folder))
    return torch.sum(p.exp() * (p - q), -1).mean().item()
