"""The size that is promised before quantizing, against that of the files."""

import shutil

import pytest
import torch
from any_tiny import save_any
from checkpoints import INT4
from tiny import save_tiny

from quantkit import Recipe
from quantkit.kernels.select import open_any
from quantkit.pipeline.plan import make_plan
from quantkit.pipeline.stored_size import checkpoint_bytes
from quantkit.recipe import resolve

INT3 = INT4 | {"bits": 3}
PLAIN = Recipe(scheme=INT3, ignore=["layers.0"])
WHOLE = Recipe(scheme=INT3, embedding=INT3, head={"bits": 6}, kv_cache="fp8")
SLOW = [
    *((variant, WHOLE) for variant in ("gpt2", "gpt_oss", "deepseek_v3", "qwen3_next")),
    ("llama", Recipe(scheme=INT4, head=INT4, passes=[{"prune": {"layers": 1}}])),
    *((variant, PLAIN) for variant in ("qwen3_moe", "granitemoe", "gemma4-experts")),
]


def promised(source, recipe):
    model = open_any(str(source))
    return checkpoint_bytes(model, make_plan(model, resolve(recipe, None, None, None)))


def size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("variant", "recipe"),
    [
        ("gemma3-multimodal", WHOLE),
        ("gemma4-per-layer", WHOLE),
        ("mixtral", PLAIN),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW),
    ],
)
def test_it_is_exact(convert, tiny, variant, recipe):
    assert promised(tiny(variant), recipe) == size(convert(tiny(variant), recipe, samples=1))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["nvfp4", "mxfp4", "fp8-block", "smoothquant-static", "q4_k"])
def test_it_is_exact_for_each_format_in_16_bits(convert, tmp_path, recipe):
    source = save_tiny(tmp_path / "source", dtype=torch.bfloat16, hidden_size=256)
    assert promised(source, recipe) == size(convert(source, recipe, samples=1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["olmo", "olmoe", "gpt_neox"])
def test_it_is_exact_on_the_general_path(convert, tmp_path, kind):
    source = save_any(tmp_path / "source", kind, torch.bfloat16)
    assert promised(source, PLAIN) == size(convert(source, PLAIN))


def test_the_config_is_enough_for_a_model_with_no_other_parts(convert, tmp_path):
    source = save_tiny(tmp_path / "source", dtype=torch.bfloat16)
    bare = shutil.copytree(
        source, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors")
    )
    assert promised(bare, WHOLE) == size(convert(source, WHOLE, samples=1))
