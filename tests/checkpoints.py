"""Looking into checkpoint folders without quantkit's own readers, and running them."""

import json
import shutil
from unittest import mock

import torch
from safetensors.torch import load_file, save_file
from tiny import random_tokens, transformers_logits

from quantkit.kernels.reference import ReferenceOps
from quantkit.kernels.select import open_backend
from quantkit.models.adapter import open_model
from quantkit.models.model import Model
from quantkit.models.ops import BlockTable, Chunk, StateBlocks, pack

INT4 = {"bits": 4, "symmetric": False, "group_size": 32}
TOKENS = random_tokens(48)


def without_report():
    """Within it, `quantize` skips the quality report and the card, which are most of a tiny run."""
    from quantkit.evaluation.quality import (
        QualityReport,  # the engine's tests need no recipe's packages
    )

    blank = QualityReport(
        kl=0, kl_stderr=0, top1=0, perplexity=0, base_perplexity=0, tokens=0, text=""
    )
    stubs = {"evaluate_checkpoint": mock.Mock(return_value=blank), "write_card": mock.Mock()}
    return mock.patch.multiple("quantkit.pipeline.run", **stubs)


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


def restate(folder, **changes):
    stated = config(folder)["quantization_config"] | changes
    edit_json(folder / "config.json", quantization_config=stated)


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


def reference_logits(folder):
    model = Model(folder)
    ops = ReferenceOps(model.load(*model.spec.parts))
    return model.spec.head.forward(ops, model.spec.forward(ops, pack([Chunk(TOKENS)])))


def with_pool(backend):
    """For `read_logits`, and full of NaN, which a slot that was never written must not spread."""
    backend.allocate(8 + backend.state_blocks).fill_(0xFF)
    return backend


def read_logits(backend, tokens, pieces, features=None, groups=1):
    """Of up to 64 tokens, run in `pieces` of so many, on blocks that are out of order."""
    results, start = [], 0
    tables = [BlockTable(0, [8 * group + i for i in (5, 0, 7, 2)]) for group in range(groups)]
    held = range(8 * groups, 8 * groups + backend.state_blocks)
    for size in pieces:
        state = StateBlocks(held, {start + size: held})
        part = slice(start, start + size)
        given = [] if features is None else [features[part].to(backend.device)]
        hidden = backend.forward([Chunk(tokens[part], start, (), size, tables, state)], *given)
        results.append(backend.logits(hidden).to("cpu", copy=True))
        start += size
    return torch.cat(results)


def served_logits(model, adapter):
    backend = open_backend(open_model(model, adapter=adapter), "cpu", threads=1)
    return read_logits(with_pool(backend), TOKENS, [len(TOKENS)])


def kl(expected, actual):
    p, q = expected.log_softmax(-1), actual.log_softmax(-1)
    return torch.sum(p.exp() * (p - q), -1).mean().item()


def divergence(base, folder, tokens=TOKENS):
    return kl(*(transformers_logits(name, tokens) for name in (base, folder)))
