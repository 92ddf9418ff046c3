"""Checkpoints in other tools' layouts, packed here from their descriptions."""

import json
import re
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
from checkpoints import edit_json, rewrite


def is_projection(module):
    return "proj" in module


def convert(source, folder, encode, stated, wanted=is_projection):
    """`encode` gives a weight's tensors by their names in the module. `stated` is the config."""

    def change(stored):
        for name in [x for x in stored if x.endswith(".weight") and stored[x].dim() == 2]:
            if wanted(module := name.removesuffix(".weight")):
                coded = encode(stored.pop(name))
                stored |= {f"{module}.{key}": x.contiguous() for key, x in coded.items()}

    rewrite(shutil.copytree(source, folder), change)
    if stated:
        edit_json(folder / "config.json", quantization_config=stated)
    return folder


def _words(codes, order=range(8)):
    """Eight neighbours of each row in a word, the first of `order` lowest."""
    nibbles = codes.long().unflatten(1, (-1, 8))[..., list(order)]
    return (nibbles << torch.arange(0, 32, 4)).sum(-1).int()


def _asymmetric(weight, homes):
    groups = weight[:, homes.argsort(stable=True)].unflatten(1, (-1, 32))
    scales = ((groups.amax(-1) - groups.amin(-1)) / 15).half()
    zeros = (-groups.amin(-1) / scales).round().clamp(1, 15)
    return (weight / scales[:, homes] + zeros[:, homes]).round().clamp(0, 15), scales, zeros


def gptq(source, folder):
    """In the first version of the format, and in activation order."""

    def encode(weight):
        homes = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0)) // 32
        codes, scales, zeros = _asymmetric(weight, homes)
        packed = {"qweight": _words(codes).T, "qzeros": _words(zeros.T - 1)}
        return packed | {"scales": scales.T, "g_idx": homes.int()}

    stated = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": True}
    return convert(source, folder, encode, stated | {"checkpoint_format": "gptq"})


def _by_block(weight, block, powers):
    """Scales in a grid whose last row and column may be short."""
    rows, columns = block
    grid = [[x.abs().max() / 448 for x in part.split(columns, 1)] for part in weight.split(rows)]
    scales = torch.tensor(grid).log2().ceil().exp2() if powers else torch.tensor(grid)
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    return weight / spread[: len(weight), : weight.shape[1]], scales


def fp8_tensors(weight, block=None, static=False, scale="weight_scale_inv", dtype=torch.float32):
    codes, scales = _by_block(weight, block or weight.shape, powers=dtype.itemsize == 1)
    coded = {"weight": codes.to(torch.float8_e4m3fn), scale: scales.to(dtype)}
    if not block:
        coded[scale] = coded[scale].reshape(())
    inputs = "input_scale" if scale == "weight_scale" else "activation_scale"
    return coded | ({inputs: torch.tensor(0.05)} if static else {})


def fp8(source, folder, block=(32, 32), static=False, wanted=is_projection, **options):
    stated = {"quant_method": "fp8", "activation_scheme": "static" if static else "dynamic"}
    stated |= {"weight_block_size": block, "fmt": "e4m3"}
    encode = partial(fp8_tensors, block=block, static=static, **options)
    return convert(source, folder, encode, stated, wanted)


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def nvfp4_tensors(weight):
    overall = weight.abs().max() / (6 * 448)
    groups = weight.unflatten(1, (-1, 16))
    scales = (groups.abs().amax(-1) / 6 / overall).to(torch.float8_e4m3fn)
    values = (groups / (scales.float() * overall)[..., None]).flatten(1)
    nibbles = (values.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (values < 0)
    packed = (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)
    coded = {"weight": packed, "weight_scale": scales, "weight_scale_2": overall}
    return coded | {"input_scale": torch.tensor(0.01)}


def modelopt(source, folder, beside=True):
    """Attention in FP8, with KV scales, and the rest but for one layer in NVFP4."""

    def static(weight):
        return fp8_tensors(weight, static=True, scale="weight_scale")

    with tempfile.TemporaryDirectory() as scratch:
        half = convert(source, Path(scratch, "half"), static, None, lambda x: "attn" in x)
        convert(half, folder, nvfp4_tensors, None, lambda x: re.search(r"0\.mlp.*proj|head", x))
    attentions = [f"model.layers.{i}.self_attn" for i in range(2)]
    scales = {f"{x}.{side}_proj.{side}_scale": 0.02 for x in attentions for side in "kv"}
    rewrite(folder, lambda stored: stored.update({k: torch.tensor(x) for k, x in scales.items()}))
    layers = {f"{x}.{part}_proj": {"quant_algo": "FP8"} for x in attentions for part in "qkvo"}
    four_bits = {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    layers |= dict.fromkeys(["model.layers.0.mlp", "lm_head"], four_bits)
    stated = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    if beside:
        stated |= {"kv_cache_quant_algo": "FP8", "exclude_modules": ["model.layers.1.mlp*"]}
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stated}))
    else:
        stated |= {"kv_cache_scheme": {"num_bits": 8, "type": "float"}, "quant_method": "modelopt"}
        edit_json(folder / "config.json", quantization_config=stated)
    return folder


def awq(source, folder):
    def encode(weight):
        codes, scales, zeros = _asymmetric(weight, torch.arange(weight.shape[1]) // 32)
        order = 0, 2, 4, 6, 1, 3, 5, 7
        packed = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
        return packed | {"scales": scales.T}

    stated = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
    return convert(source, folder, encode, stated | {"version": "gemm"})
