"""What quantkit says about loading its checkpoints in transformers, against what then happens."""

import pytest
import torch
import yaml
from any_tiny import save_any
from checkpoints import INT4, TOKENS, config, kl, reference_logits
from compressed_tensors.utils.match import match_name
from tiny import MIXTURES, load_in_transformers, transformers_logits
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from quantkit import Recipe, quantize
from quantkit.export.folders import Dense
from quantkit.models.in_transformers import Outcome, checkpoint_fault
from quantkit.models.model import Model
from quantkit.pipeline.plan import make_plan
from quantkit.progress import silent
from quantkit.recipe import resolve

INT8, FP8 = {"bits": 8}, {"bits": 8, "type": "float"}
NVFP4, MXFP4 = ({"bits": 4, "type": "float", "group_size": size} for size in (16, 32))
FUSED = "self_attn.qkv_proj", "mlp.gate_up_proj"
INT3, INT6 = INT4 | {"bits": 3}, INT4 | {"bits": 6, "symmetric": True}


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
    "nvfp4": Recipe(scheme=NVFP4),
    "mxfp4": Recipe(scheme=MXFP4),
    "int6": Recipe(scheme=INT6),
    "a-head": Recipe(scheme=INT4, head=INT6),
    "tables": Recipe(scheme=INT6, embedding=INT6, head=INT6),
    "wider-tables": Recipe(scheme=INT4, embedding=INT6),
}
DENSE_RECIPES = {
    "3-and-6": Recipe(scheme=INT3, overrides=[{"sites": ["down"], "scheme": INT6}]),
    "nvfp4-and-int": override("down", NVFP4),
    "only-tables": Recipe(embedding=INT3, head=INT3),
}
LOADING = ["int4", "rtn", "int4-sym", "gptq", "awq", "fp8"]
QUICK = [("qwen3_moe", "plain"), ("granitemoe", "plain"), ("llama-mha-tied", "tables")]
CASES = {
    *(("qwen3_moe", name) for name in (*RECIPES, "kv-fp8", "smoothquant")),
    *((variant, name) for variant in MIXTURES for name in ("plain", "fp8", "float-experts")),
    *(("llama", name) for name in (*DENSE_RECIPES, "nvfp4", "mxfp4", "fp8-block", "wider-tables")),
    *((variant, "tables") for variant in ("gemma3-multimodal", "gemma4-per-layer", "gpt2")),
    ("llama-mha-tied", "wider-tables"),
    ("qwen3_moe", "only-tables"),
    ("gpt2", "only-tables"),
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
    out = convert(tiny(variant), (RECIPES | DENSE_RECIPES).get(recipe, recipe))
    fault, found = checkpoint_fault(Model(out)), observed(out, tmp_path / "dense")
    if fault is None:
        assert found is None
        assert "Stock transformers" not in caplog.text
    else:
        assert found is not None
        said = Outcome.RANDOM if fault.outcome is Outcome.WRONG else fault.outcome
        assert said in (found, Outcome.ERRATIC)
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
    assert ("| transformers | yes" in card) == (library == "transformers")
    for said in ("random weights", "--format dense"):
        assert (said in card) == (library == "quantkit")


def test_the_config_names_no_single_expert(convert, tiny):
    stated = config(convert(tiny("mixtral"), RECIPES["a-float-layer"]))["quantization_config"]
    assert len(stated["config_groups"]) == 2
    assert "experts.0" not in str(stated)


def loads_in(folder, recipe):
    return make_plan(Model(folder), resolve(recipe, None, None, None)).loads_in


def test_the_option_that_loads_wrong_weights_is_warned_of(convert, tiny):
    source, recipe = tiny("llama-mha-tied"), Recipe(scheme=INT6 | {"bits": 4}, embedding=INT6)
    out, option = convert(source, recipe), CompressedTensorsConfig(dequantize=True)
    theirs = transformers_logits(out, TOKENS, quantization_config=option)
    assert kl(reference_logits(out), theirs) > 0.1
    assert "Never pass dequantize=True" in loads_in(source, recipe)["transformers"]
    assert loads_in(source, RECIPES["tables"])["transformers"] == "yes"


@pytest.mark.parametrize(
    ("variant", "settings", "said"),
    [
        ("llama", {"embedding": INT8, "head": INT4}, "takes the format. "),
        ("llama", {"head": INT6}, "on CUDA only"),
        ("llama", {"head": INT6}, "Marlin, its fast kernel, does not take int6"),
        ("llama", {"embedding": INT6}, "of 2, 4 or 8 bits"),
        ("llama", {"embedding": INT4}, "unless it is symmetric"),
        ("llama", {"ignore": ["k_proj"]}, "layers.0.qkv"),
        ("llama-mha-tied", {"embedding": INT8}, "tied to the head"),
        ("mixtral", {"embedding": INT8}, "embedding of mixtral"),
    ],
)
def test_what_vllm_would_refuse_is_named(tiny, variant, settings, said):
    assert said in loads_in(tiny(variant), Recipe(scheme=INT4, **settings))["vLLM"]


@pytest.mark.parametrize(
    ("group_size", "said"),
    [(None, "can be 1, 2: more GPUs"), (64, "can be 1, 2, 4: more"), (32, "can be 1, 2, 4, 8. ")],
)
def test_the_gpus_that_vllm_can_divide_llama_2_between_are_named(tmp_path, group_size, said):
    (tmp_path / "config.json").write_text('{"model_type": "llama", "intermediate_size": 11008}')
    plan = make_plan(Model(tmp_path), resolve("int4", group_size, None, None))
    assert said in plan.loads_in["vLLM"]
    assert "Marlin" not in plan.loads_in["vLLM"]


def test_targets_match_sglangs_fused_layers_and_none_is_idle_in_transformers(convert, tiny):
    source = tiny()
    stated = config(convert(source, override("layers.1", INT8)))["quantization_config"]
    modules = dict(AutoModelForCausalLM.from_pretrained(source).named_modules())
    for layer, group in enumerate(stated["config_groups"].values()):
        fused = [f"model.layers.{n}.{x}" for n in (0, 1) for x in FUSED]
        matched = [x for x in fused if any(match_name(x, each) for each in group["targets"])]
        assert matched == fused[2 * layer :][:2]
        assert all(any(match_name(x, each) for x in modules) for each in group["targets"])


@pytest.mark.slow
def test_a_model_that_needs_dequantize_raises_if_its_schemes_differ(convert, tmp_path, caplog):
    out = convert(save_any(tmp_path / "source", "mamba"), override("out_proj", INT8))
    assert f"several schemes: {Outcome.RAISES}" in caplog.text
    with pytest.raises(AttributeError, match="weight"):
        load_in_transformers(out)
