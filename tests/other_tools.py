"""Checkpoints in other tools' layouts, packed here from their descriptions."""

import shutil

import torch
from checkpoints import edit_json, rewrite


def convert(source, folder, encode, stated, wanted=lambda module: "proj" in module):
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


def awq(source, folder):
    def encode(weight):
        codes, scales, zeros = _asymmetric(weight, torch.arange(weight.shape[1]) // 32)
        order = 0, 2, 4, 6, 1, 3, 5, 7
        packed = {"qweight": _words(codes.T, order), "qzeros": _words(zeros.T, order)}
        return packed | {"scales": scales.T}

    stated = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True}
    return convert(source, folder, encode, stated | {"version": "gemm"})
