"""Adapters that peft makes and runs."""

import torch
from checkpoints import TOKENS
from peft import LoraConfig, get_peft_model
from tiny import load_in_transformers


def _targets(model):
    """peft's "all-linear" would take in routed experts, routers and per-layer embeddings too."""
    modules = dict(model.named_modules())
    if model.config.model_type == "nemotron_h":  # peft refuses the out_proj of its Mamba layers
        return r".*\.(in|q|k|v|o|up|down)_proj"
    if not any(name.endswith((".experts", ".per_layer_model_projection")) for name in modules):
        return "all-linear"
    linear = (name for name, module in modules.items() if isinstance(module, torch.nn.Linear))
    return [name for name in linear if ".layers." in name and "router" not in name]


@torch.no_grad()
def adapted(model, **settings):
    """A transformers model with a random adapter, which is the same for the same shapes."""
    config = {"r": 4, "lora_alpha": 6, "target_modules": _targets(model)} | settings
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(**config)).eval()
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(0, 0.1)
    return model


@torch.no_grad()
def save_adapter(base, folder, **settings):
    """Returns peft's logits with it."""
    model = adapted(load_in_transformers(base), **settings)
    model.save_pretrained(folder)
    return model(input_ids=torch.tensor([TOKENS])).logits[0]
