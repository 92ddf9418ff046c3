"""Untrained draft heads for any model."""

import json

import torch
from safetensors.torch import save_file

from quantkit.models.draft import save_heads
from quantkit.models.draft_spec import HeadShape, head_specs
from quantkit.models.model import Model

SHAPES = {
    "eagle": HeadShape(
        method="eagle", heads=1, inner=64, attention_heads=2, head_dim=32, rotary_dim=16, window=24
    ),
    "medusa": HeadShape(method="medusa", heads=3, inner=64),
}


def save_untrained(folder, model, method, tokens=None):
    """Write random heads for the model in the folder `model`. `tokens` is their vocabulary."""
    target, shape = Model(model), SHAPES[method]
    tokens = torch.tensor(sorted(range(2, 259, 2) if tokens is None else tokens))
    generator, tensors = torch.Generator().manual_seed(0), {}
    for spec in head_specs(target.spec, shape, len(tokens)):
        for name, size in spec.stored_shapes().items():
            noise = torch.randn(size, generator=generator)
            gain = name.endswith("norm.weight")
            tensors[name] = gain + noise * (0.2 if len(size) == 1 else size[1] ** -0.5)
    folder.mkdir(parents=True, exist_ok=True)
    save_heads(folder, target, shape, tokens, tensors)
    return folder


def save_eagle3(folder, model, scored=None, **settings):
    """Random weights in the layout of the speculators library, for a model of two layers."""
    spec, generator = Model(model).spec, torch.Generator().manual_seed(0)
    width, scored = spec.width, torch.tensor(scored or [*range(0, spec.vocabulary, 2)])
    layer = {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 96}
    layer |= {"hidden_size": width, "num_attention_heads": 2, "num_key_value_heads": 1}
    layer |= {"head_dim": 16, "vocab_size": spec.vocabulary, "rope_theta": 500.0}
    config = {"speculators_model_type": "eagle3", "architectures": ["Eagle3Speculator"]}
    config |= {"transformer_layer_config": layer, "draft_vocab_size": len(scored)}
    config |= {"eagle_aux_hidden_state_layer_ids": [0, 1, 2], "norm_before_residual": True}
    config |= settings
    own = {"self_attn.q_proj": (32, 2 * width), "self_attn.o_proj": (width, 32)}
    own |= {f"self_attn.{name}_proj": (16, 2 * width) for name in "kv"}
    own |= {"mlp.gate_proj": (96, width), "mlp.up_proj": (96, width), "mlp.down_proj": (width, 96)}
    own |= dict.fromkeys(("input_layernorm", "hidden_norm", "post_attention_layernorm"), (width,))
    shapes = {f"layers.0.{name}": shape for name, shape in own.items()}
    shapes |= {"fc": (width, 3 * width), "norm": (width,), "lm_head": (len(scored), width)}
    shapes |= {"embed_tokens": (spec.vocabulary, width)}
    shapes |= {"input_norm": (3 * width,)} if config.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{i}": (width,) for i in range(3) if config.get("fc_norm")}
    tensors = {"d2t": scored - torch.arange(len(scored))}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        tensors[f"{name}.weight"] = 1 + noise / 4 if len(shape) == 1 else noise / shape[1] ** 0.5
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
