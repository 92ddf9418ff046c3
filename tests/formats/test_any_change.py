"""A valid checkpoint with any one thing changed is refused, warned of, or answers as before."""

import copy
import random
import shutil
from functools import cache, partial
from importlib.resources import files

import other_tools
import pytest
import torch
from checkpoints import TOKENS, config, edit_json, reference_logits, tensors, without_report
from safetensors.torch import save_file

from quantkit import QuantkitError, quantize
from quantkit.formats.checksums import FILE
from quantkit.kernels.general.backend import TransformersBackend
from quantkit.models.general.model import GeneralModel
from quantkit.models.model import Model
from quantkit.models.ops import Chunk

RECIPES = sorted(
    x.name.removesuffix(".yaml")
    for x in (files("quantkit") / "recipes").iterdir()
    if ".yaml" in x.name
)
FOREIGN = {"gptq-file": other_tools.gptq, "awq-file": other_tools.awq}
FOREIGN |= {
    "fp8-file": other_tools.fp8,
    "modelopt-file": partial(other_tools.modelopt, beside=False),
}
KINDS = ["float", *FOREIGN, *(pytest.param(x, marks=pytest.mark.slow) for x in RECIPES)]
KEYS = [
    *("weight", "bias", "weight_scale", "weight_zero_point", "weight_packed", "weight_g_idx"),
    *("weight_scale_inv", "input_scale", "qzeros", "g_idx", "lora_A.weight", "k_scale", "novel"),
]
DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.float8_e5m2, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
]
WORDS = [
    *("int", "float", "tensor", "channel", "group", "token", "block", "pack-quantized", "dense"),
    *("int-quantized", "gptq", "gptq_v2", "awq", "gemv", "fp8", "frozen", "static", "novel"),
]


@pytest.fixture(scope="module")
def valid(tiny, tmp_path_factory):
    text = tmp_path_factory.mktemp("data") / "text.txt"
    text.write_text(" ".join(f"row {i * i} of {i % 7} codes" for i in range(40)))

    @cache
    def make(kind):
        folder = tmp_path_factory.mktemp("valid") / kind
        if kind == "float" or kind in FOREIGN:
            return FOREIGN.get(kind, shutil.copytree)(tiny(), folder)
        options = {"samples": 2, "seq_len": 64, "group_size": 32 if kind == "prune" else None}
        with without_report():
            return quantize(tiny(), kind, out=folder, data=text, **options).out

    return make


def family_answer(folder):
    model = Model(folder)
    scaled = model.spec.attentions if model.quantization.kv_scales else ()
    scales = [scale for each in scaled for scale in model.kv_scales(each)]
    return torch.cat([reference_logits(folder).flatten(), torch.tensor(scales).log()])


def general_answer(folder):
    backend = TransformersBackend(GeneralModel(folder), torch.device("cpu"), 1, 10**8)
    backend.allocate(3)
    return backend.logits(backend.forward([Chunk(TOKENS, 0, [0, 1, 2], len(TOKENS))]))


def assert_never_silent(folder, changes, caplog, answer=family_answer):
    """`changes` alters the folder before each description that it yields."""
    caplog.clear()
    before, silent = answer(folder), []
    assert not caplog.text
    for what in changes:
        caplog.clear()
        try:
            after = answer(folder)
        except QuantkitError:
            continue
        # A float that is cast to 16 bits is rounded, and means what it did.
        if not (caplog.text or torch.allclose(after, before, atol=0.03)):
            silent.append(what)
    assert not silent, silent


def tensor_changes(folder, chance, count):
    stored = {name: each.clone() for name, each in tensors(folder).items()}
    for _ in range(count):
        changed, name = dict(stored), chance.choice(sorted(stored))
        how, dtype = chance.choice(["add", "remove", "cast", "relabel"]), chance.choice(DTYPES)
        if how == "add":
            new = f"{name.rpartition('.')[0]}.{chance.choice(KEYS)}"
            new = chance.choice([new, new, name.replace(".1.", ".2."), f"extra.{name}"])
            changed.setdefault(new, stored[name].clone())
            name = new
        elif how == "remove":
            del changed[name]
        elif how == "cast":
            changed[name] = stored[name].to(dtype)
        else:
            dtype = chance.choice([x for x in DTYPES if x.itemsize == stored[name].itemsize])
            changed[name] = stored[name].view(dtype)
        (folder / "model.safetensors").unlink()  # the last model may still map it
        save_file(changed, folder / "model.safetensors")
        yield how, name, dtype


def places(settings, path=()):
    yield (*path, "novel")
    for key, value in settings.items():
        yield (*path, key)
        if isinstance(value, dict):
            yield from places(value, (*path, key))


def setting_changes(folder, chance, each):
    stated = config(folder)["quantization_config"]
    for *path, key in places(stated):
        changed = holder = copy.deepcopy(stated)
        for step in path:
            holder = holder[step]
        old = holder.get(key)
        others = WORDS if isinstance(old, str) else [True, False, -1, 2, 8, 16, 64, [], ["lm_head"]]
        for value in [None, *chance.sample(others, min(each, len(others)))]:
            holder[key] = value
            edit_json(folder / "config.json", quantization_config=changed)
            yield *path, key, value


@pytest.mark.parametrize("kind", KINDS)
def test_any_one_tensor_added_removed_or_retyped(valid, kind, tmp_path, caplog):
    folder = shutil.copytree(valid(kind), tmp_path / "model")
    (folder / FILE).unlink(missing_ok=True)  # which would warn of every change
    assert_never_silent(
        folder, tensor_changes(folder, random.Random(kind), 100 if kind == "float" else 25), caplog
    )


@pytest.mark.parametrize("kind", KINDS[1:])
def test_any_one_setting_changed(valid, kind, tmp_path, caplog):
    folder = shutil.copytree(valid(kind), tmp_path / "model")
    if "quantization_config" not in config(folder):
        edit_json(folder / "config.json", quantization_config={})
    each = len(WORDS) if kind in ("gptq-file", "awq-file") else 1
    assert_never_silent(folder, setting_changes(folder, random.Random(kind), each), caplog)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["float", "rtn"])
def test_any_one_tensor_on_the_general_path(valid, kind, tmp_path, caplog):
    folder = shutil.copytree(valid(kind), tmp_path / "model")
    (folder / FILE).unlink(missing_ok=True)
    changes = tensor_changes(folder, random.Random(0), 15)
    assert_never_silent(folder, changes, caplog, general_answer)
