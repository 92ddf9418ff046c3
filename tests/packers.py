"""Has auto-round pack a tiny model in each of its layouts: `packers.py MODEL OUT`.

It runs as a program, because importing auto-round patches transformers. Beside each checkpoint
goes `meant.pt`: by module, the [outputs, inputs] weights that auto-round says the codes stand for.
"""

import gc
import json
import shutil
import sys
from pathlib import Path

import torch
from auto_round import AutoRound
from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

ASYMMETRIC = {"bits": 4, "group_size": 32, "sym": False}
SYMMETRIC = ASYMMETRIC | {"sym": True}
MIXED = {
    "model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64},
    "model.layers.1.self_attn.o_proj": {"bits": 16},
}
CASES = {
    "awq": ("auto_awq", ASYMMETRIC),
    "awq-symmetric": ("auto_awq", SYMMETRIC),
    "gptq": ("auto_gptq", ASYMMETRIC),
    "gptq-symmetric": ("auto_gptq", SYMMETRIC),
    "gptq-8-bit": ("auto_gptq", SYMMETRIC | {"bits": 8}),
    "gptq-by-row": ("auto_gptq", ASYMMETRIC | {"group_size": -1}),
    "gptq-short-group": ("auto_gptq", ASYMMETRIC | {"group_size": 128}),
    "gptq-mixed": ("auto_gptq", SYMMETRIC | {"layer_config": MIXED}),
    "auto-round": ("auto_round", SYMMETRIC),
    "auto-round-v2": ("auto_round:gptqmodel", ASYMMETRIC),
}


def pack(source, out, layout, settings, shuffled=False):
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    plain = {"iters": 0, "disable_opt_rtn": True, "amp": False, "enable_torch_compile": False}
    packer = AutoRound(model, tokenizer, **plain, **settings)
    model, names = packer.quantize()
    layers = {name: model.get_submodule(name) for name in names}
    meant = {name: layer.weight.detach().clone() for name, layer in layers.items()}
    grids = {name: (each.scale, each.zp) for name, each in layers.items() if hasattr(each, "zp")}
    packer.save_quantized(str(out), format=layout)
    if shuffled:
        shuffle_inputs(out, meant, grids)
    torch.save(meant, out / "meant.pt")


def shuffle_inputs(folder, meant, grids):
    """auto-round has no act-order, but packs its codes if each input is given its own group."""
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    for name, (scales, zeros) in grids.items():
        outputs, inputs = meant[name].shape
        torch.manual_seed(name.endswith("up_proj"))  # q, k and v share an order; gate and up do not
        order = torch.randperm(inputs)
        groups = tensors[f"{name}.g_idx"] = tensors[f"{name}.g_idx"][order]
        dense = torch.nn.Linear(inputs, outputs, bias=False)
        dense.weight.data = meant[name] = meant[name][:, order]
        layer = QuantLinear(4, 1, inputs, outputs, bias=False)
        layer.pack(dense, scales.float()[:, groups], zeros[:, groups], None, "cpu")
        tensors[f"{name}.qweight"] = layer.qweight
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def restate(source, out, **settings):
    shutil.copytree(source, out)
    config = json.loads((out / "config.json").read_text())
    config["quantization_config"] |= settings
    (out / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    gc.freeze()  # auto-round collects again and again, and each time would walk all of its imports
    source, root = map(Path, sys.argv[1:])
    for case, (layout, settings) in CASES.items():
        pack(source, root / case, layout, settings)
    # GPTQ's second version is the layout that auto-round writes for GPTQModel.
    v2 = {"quant_method": "gptq", "checkpoint_format": "gptq_v2"}
    restate(root / "auto-round-v2", root / "gptq-v2", **v2)
    for size, case in ((32, "gptq-act-order"), (128, "gptq-act-order-short-group")):
        pack(source, root / case, "auto_gptq", ASYMMETRIC | {"group_size": size}, shuffled=True)
