import re
from pathlib import Path

import pytest
from checkpoints import config, edit_json
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from gguf import LlamaFileType
from tiny import save_tiny

from quantkit import QuantkitError, Recipe
from quantkit.export.gguf.blocks import type_for
from quantkit.formats.table import write_config
from quantkit.models.model import Model
from quantkit.pipeline.plan import make_plan
from quantkit.recipe import resolve

FILE_TYPES = [x.name.partition("_")[2] for x in LlamaFileType if re.match("MOSTLY|ALL", x.name)]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("wide"))
    edit_json(folder / "config.json", hidden_size=256, intermediate_size=256, head_dim=64)
    return Model(folder)


def schemes(model, name):
    """Of the layers, or None if the name is refused for commands of ours that work."""
    try:
        plan = make_plan(model, resolve(name, None, None, None))
    except QuantkitError as error:
        advice = str(error).partition("The nearest is ")[2]
    else:
        return {x.name: plan.schemes[x.name] for x in model.spec.site_projections}
    assert "`" in advice, name
    for nearest in re.findall(r"`-r ([\w-]+)", advice):
        Recipe.load(nearest)
    return None


def form(stated):
    fields = {
        "num_bits",
        "type",
        "symmetric",
        "strategy",
        "group_size",
        "block_structure",
        "dynamic",
    }
    return stated and QuantizationArgs.model_validate(stated).model_dump(include=fields)


def test_a_preset_is_stored_as_compressed_tensors_defines_it_or_is_refused(wide):
    taken = {name: chosen for name in PRESET_SCHEMES if (chosen := schemes(wide, name))}
    for name, chosen in taken.items():
        [group] = write_config(chosen, ["embedding"], False, [], False)["config_groups"].values()
        for part in ("weights", "input_activations"):
            assert form(group.get(part)) == form(PRESET_SCHEMES[name].get(part)), name
    assert {"W4A16", "W4A16_ASYM", "W8A8", "W8A16", "FP8_DYNAMIC", "NVFP4A16"} <= taken.keys()


def test_a_type_of_llama_cpp_is_exported_as_that_type_or_is_refused(wide):
    names = [*FILE_TYPES, "Q3_K", "Q4_K", "Q5_K"]
    taken = {name: chosen for name in names if (chosen := schemes(wide, name))}
    for name, chosen in taken.items():
        assert {type_for(scheme, 256).name for scheme in chosen.values()} == {name}
    assert {"Q4_0", "Q4_1", "Q8_0", "Q6_K"} <= taken.keys()


@pytest.mark.parametrize("name", ["nf4", "bnb-4bit", "AutoRound", "gptq_marlin", "UD-Q4_K_XL"])
def test_other_names_are_refused_for_one_of_ours(wide, name):
    assert schemes(wide, name) is None


def test_any_case_works_and_the_run_says_what_it_took(convert, tiny, caplog):
    caplog.set_level("INFO", "quantkit")
    assert Recipe.load("w4a16-asym") == Recipe.load("INT4") == Recipe.load("int4")
    [group] = config(convert(tiny(), "w4a16"))["quantization_config"]["config_groups"].values()
    assert group["weights"]["symmetric"]
    assert "Taking w4a16 as symmetric 4-bit weights" in caplog.text


def test_a_file_wins_but_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("W8A8").mkdir()
    for name in ("W4A16", "nf4"):
        Path(name).write_text("kv_cache: fp8")
        assert Recipe.load(name) == Recipe(name=name, kv_cache="fp8")
    assert Recipe.load("W8A8") == Recipe.load("smoothquant")


def test_a_recipe_file_of_llm_compressor_is_named(tmp_path):
    (tmp_path / "recipe.yaml").write_text("default_stage: {default_modifiers: {GPTQModifier: {}}}")
    with pytest.raises(QuantkitError, match="recipe of llm-compressor"):
        Recipe.load(tmp_path / "recipe.yaml")


def test_a_group_size_in_a_name_is_turned_into_the_option():
    with pytest.raises(QuantkitError, match="-r W4A16 --group-size 64"):
        Recipe.load("w4a16-g64")
