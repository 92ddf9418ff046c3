import json

import pytest
import torch
from checkpoints import config, divergence, logits, tensors
from click.testing import CliRunner
from tiny import DENSE_FAMILIES, random_tokens, save_tiny

from quantkit import QuantkitError, Recipe
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.cli import main
from quantkit.models.model import Model
from quantkit.passes.problem import Problem
from quantkit.passes.prune import drop_columns


def pruning(**settings):
    return Recipe(passes=[{"prune": settings}])


def mlps(model):
    named = ((name, m) for name, m in model.named_modules() if "vis" not in name)
    return [m for name, m in named if name.endswith("mlp") or type(m).__name__.endswith("MLP")]


def columns(mlp):
    """A view of the last projection as [outputs, channels]."""
    if hasattr(mlp, "c_proj"):
        return mlp.c_proj.weight.T
    last = (getattr(mlp, name, None) for name in ("down_proj", "output_linear", "w2"))
    return next(filter(None, last)).weight


def test_the_columns_that_stay_are_the_least_squares_fit():
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 24, generator=generator) for rows in (400, 8))
    x[:, 3] = 2 * x[:, 7]  # either can stand in for the other, and only one may go
    weight[:, [3, 7]] *= 5
    statistics = Statistics(24, 0, len(x), StatsLevel.HESSIAN, x.device)
    statistics.add(x)
    problem = Problem(
        "site", weight.clone(), None, torch.float32, statistics, None, True, 1e-4, True
    )
    kept = drop_columns(problem, 6)
    assert len(kept) == 18
    assert len({3, 7} & set(kept.tolist())) == 1
    best = torch.linalg.lstsq(x[:, kept], x @ weight.T).solution.T
    torch.testing.assert_close(problem.weight[:, kept], best, atol=0.01, rtol=0.01)
    assert problem.weight.count_nonzero() == 8 * 18


@pytest.mark.slow
@pytest.mark.parametrize("family", [*DENSE_FAMILIES, "llama-mqa-bias"])
def test_idle_channels_go_and_transformers_sees_no_change(tmp_path, convert, family):
    def silence(model):
        for layer, mlp in enumerate(mlps(model)):
            columns(mlp)[:, layer % 2 :: 2] = 0

    source = save_tiny(tmp_path / "source", family, edit=silence)
    out = convert(source, pruning(channels=0.5))
    assert Model(out).spec.sublayers[1].block.down.inputs == (128 if family == "gpt2" else 64)
    assert "quantization_config" not in config(out)
    # Gated DeltaNet's norms magnify the refit's rounding, as some of its random heads are near 0.
    limit = 5e-3 if family == "qwen3_5" else 2e-3
    torch.testing.assert_close(logits(out), logits(source), atol=limit, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "gemma3"])
def test_an_idle_layer_goes_and_the_others_keep_their_kind(tmp_path, convert, family):
    def silence(model):
        for name, weight in model.named_parameters():
            if ".0." in name and any(part in name for part in ("o_proj", "down_proj", "c_proj")):
                weight.zero_()

    depth = {"n_layer" if family == "gpt2" else "num_hidden_layers": 3}
    source = save_tiny(tmp_path / "source", family, edit=silence, **depth)
    if family != "gpt2":  # as published configs are, which leave the kinds to a pattern
        stated = {key: value for key, value in config(source).items() if key != "layer_types"}
        (source / "config.json").write_text(json.dumps(stated | {"sliding_window_pattern": 2}))
    out = convert(source, pruning(layers=1))
    assert json.loads((out / "quantkit.json").read_text())["pruned"]["removed_layers"] == [0]
    assert not any(".2." in name for name in tensors(out))
    torch.testing.assert_close(logits(out), logits(source), atol=2e-3, rtol=0)


@pytest.mark.parametrize("family", ["granitemoehybrid", "smollm3", "olmo3", "gemma2", "mistral3"])
def test_settings_by_layer_follow_their_layers(tmp_path, convert, family):
    def silence(model):
        for name, weight in model.named_parameters():
            if ".0." in name and any(part in name for part in ("o_proj", "down_proj", "output_l")):
                weight.zero_()

    source = save_tiny(tmp_path / "source", family, edit=silence)
    out = convert(source, pruning(layers=1))
    assert Model(out).spec.depth == Model(source).spec.depth - 1
    torch.testing.assert_close(logits(out), logits(source), atol=2e-3, rtol=0)


def test_it_beats_dropping_the_smallest_weights(tmp_path, convert):
    def mislead(model):
        """Half of the channels have large weights and small activations."""
        for mlp in mlps(model):
            mlp.up_proj.weight[::2] *= 0.02
            mlp.down_proj.weight[:, ::2] *= 4

    def by_magnitude(model):
        mislead(model)
        for mlp in mlps(model):
            columns(mlp)[:, columns(mlp).norm(dim=0).argsort()[:64]] = 0

    source = save_tiny(tmp_path / "source", edit=mislead)
    naive, tokens = save_tiny(tmp_path / "naive", edit=by_magnitude), random_tokens(64, 1)
    out = convert(source, pruning(channels=0.5))
    assert divergence(source, out, tokens) < divergence(source, naive, tokens) / 2


def test_the_recipe_prunes_whole_groups_and_then_quantizes(tmp_path, convert):
    source = save_tiny(tmp_path / "source", intermediate_size=192, dtype=torch.bfloat16)
    out = convert(source, "prune", group_size=32, kv="fp8")
    assert config(out)["intermediate_size"] == 128  # 144 is no multiple of 32
    assert tensors(out)["model.layers.1.mlp.down_proj.weight_scale"].shape == (64, 4)
    assert logits(out).isfinite().all()
    arguments = ["quantize", str(source), "-r", "prune", "--group-size", "32", "--kv", "fp8"]
    arguments += ["--dry-run"]
    planned = json.loads(CliRunner().invoke(main, [*arguments, "--json"]).stdout)["output_bytes"]
    assert planned == (out / "model.safetensors").stat().st_size
    assert "keeps 128 of 192 MLP channels" in CliRunner().invoke(main, arguments).stdout


@pytest.mark.parametrize("stage", ["Pruning", "Quantizing"])
def test_a_stopped_run_resumes_to_the_same_bytes(tiny, convert, tmp_path, stage):
    steps = [{"prune": {"channels": 0.5, "layers": 1}}, "compensate", "gptq"]
    recipe, seen = Recipe(scheme={"bits": 4}, passes=steps), []

    def stop(name, done, total):
        if (name, done) == (stage, 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(tiny(), recipe, out=tmp_path / "resumed", progress=stop)
    out = convert(
        tiny(), recipe, out=tmp_path / "resumed", progress=lambda *at: seen.append(at[:2])
    )
    assert ("Pruning", 0) not in seen
    weights = [folder / "model.safetensors" for folder in (out, convert(tiny(), recipe))]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"channels": 0.01}, "removes none"),
        ({"channels": 0.99}, "removes all"),
        ({"layers": 2}, "cannot remove 2 layers"),
        ({"channels": 0}, "removes nothing"),
        ({"channels": 25}, "less than 1"),
    ],
)
def test_impossible_cuts_are_refused_from_the_config(tiny, convert, tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps(config(tiny())))
    with pytest.raises(QuantkitError, match=message):
        convert(tmp_path, pruning(**settings))


def test_a_mixture_is_refused_from_its_config_alone(tiny, tmp_path, convert):
    (tmp_path / "config.json").write_text(json.dumps(config(tiny("qwen3_moe-mixed"))))
    with pytest.raises(QuantkitError, match="prune does not work on a mixture of experts"):
        convert(tmp_path, pruning(layers=1))
