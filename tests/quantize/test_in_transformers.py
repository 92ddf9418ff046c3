"""What quantkit says about loading its checkpoints in transformers, against what then happens."""

import pytest
import torch
import yaml
from checkpoints import INT4, TOKENS, config
from tiny import MIXTURES, load_in_transformers

from quantkit import Recipe, quantize
from quantkit.export.folders import Dense
from quantkit.models.in_transformers import Outcome, checkpoint_fault
from quantkit.models.model import Model
from quantkit.progress import silent

INT8, FP8 = {"bits": 8}, {"bits": 8, "type": "float"}


def override(site, scheme):
    return Recipe(scheme=INT4, overrides=[{"sites": [site], "scheme": scheme}])


RECIPES = {
    "plain": Recipe(scheme=INT4),
    "int8": Recipe(scheme=INT8),
    "w8a8": Recipe(scheme=INT8 | {"activations": "dynamic"}),
    "zero-points": override("experts", INT4),
    "fp8-experts": override("experts", FP8 | {"activations": "static"}),
    "4-then-8": override("layers.1.experts", INT8),
    "8-then-4": override("layers.0.experts", INT8),
    "float-experts": Recipe(scheme=INT4, ignore=["experts"]),
    "a-float-layer": Recipe(scheme=INT4, ignore=["layers.1.experts"]),
    "fp8-float-experts": Recipe(scheme=FP8, ignore=["experts"]),
    "fp8-a-float-layer": Recipe(scheme=FP8, ignore=["layers.1.experts"]),
}
LOADING = ["int4", "rtn", "int4-sym", "gptq", "awq", "fp8"]
QUICK = [("qwen3_moe", "plain"), ("granitemoe", "plain")]
CASES = {
    *(("qwen3_moe", name) for name in (*RECIPES, "kv-fp8", "smoothquant")),
    *((variant, name) for variant in MIXTURES for name in ("plain", "fp8", "float-experts")),
    ("gpt2", "plain"),
    ("granitemoe", "kv-fp8"),
}


def observed(folder, scratch):
    """None if transformers ends up with just the weights that quantkit reads."""
    scratch.mkdir()
    Dense(Model(folder)).write(scratch, silent)
    expected = load_in_transformers(scratch).state_dict()
    try:
        model = load_in_transformers(folder)
        model(torch.tensor([TOKENS]))  # which unpacks them
    except (RuntimeError, AttributeError):
        return Outcome.RAISES
    found = model.state_dict()
    same = all(torch.equal(found[name], weight) for name, weight in expected.items())
    return None if same else Outcome.RANDOM


@pytest.mark.slow
@pytest.mark.parametrize("recipe", LOADING)
def test_the_usual_recipes_load_with_exactly_our_weights(convert, tiny, tmp_path, caplog, recipe):
    assert observed(convert(tiny("qwen3_moe"), recipe), tmp_path / "dense") is None
    assert "Stock transformers" not in caplog.text


@pytest.mark.parametrize(
    ("variant", "recipe"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in sorted(CASES - {*QUICK}))],
)
def test_the_warning_says_what_transformers_does(convert, tiny, tmp_path, caplog, variant, recipe):
    out = convert(tiny(variant), RECIPES.get(recipe, recipe))
    fault, found = checkpoint_fault(Model(out)), observed(out, tmp_path / "dense")
    if fault is None:
        assert found is None
        assert "Stock transformers" not in caplog.text
    else:
        assert found is not None
        assert fault.outcome in (found, Outcome.ERRATIC)
        assert fault.advice in caplog.text


@pytest.mark.slow
def test_mixed_precision_warns_once_it_has_chosen(convert, tiny, caplog):
    out = convert(tiny("qwen3_moe"), "mixed", bits=6.5)
    assert checkpoint_fault(Model(out)).outcome is Outcome.ERRATIC
    assert caplog.text.count("schemes differ between layers") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "library"), [("qwen3_moe", "transformers"), ("granitemoe", "quantkit")]
)
def test_the_card_says_where_it_does_not_load(tiny, tmp_path, variant, library):
    card = (quantize(tiny(variant), "rtn", out=tmp_path / "out").out / "README.md").read_text()
    assert yaml.safe_load(card.split("---")[1])["library_name"] == library
    for said in ("random weights", "--format dense"):
        assert (said in card) == (library == "quantkit")


def test_the_config_names_no_single_expert(convert, tiny):
    stated = config(convert(tiny("mixtral"), RECIPES["a-float-layer"]))["quantization_config"]
    assert len(stated["config_groups"]) == 2
    assert "experts.0" not in str(stated)
