import json
import shutil
from dataclasses import replace

import pytest
import torch
from checkpoints import INT4, TOKENS, config, divergence, rewrite, tensors
from click.testing import CliRunner
from tiny import random_tokens, save_tiny

from quantkit import QuantkitError, Recipe
from quantkit.cli import main
from quantkit.evaluation.quality import QualityReport
from quantkit.formats.weight import Scheme
from quantkit.models.model import Model
from quantkit.passes.grid import Grid
from quantkit.training import loop, qat
from quantkit.training.distillation import Student, Teacher
from quantkit.training.finetune import finetune
from quantkit.training.rounding import learn_rounding

BLANK = QualityReport(kl=0, kl_stderr=0, top1=0, perplexity=0, base_perplexity=0, tokens=0, text="")


@pytest.fixture
def heal(tmp_path, text, monkeypatch):
    """A short `qat`, with no quality report."""
    monkeypatch.setattr(qat, "evaluate_checkpoint", lambda *args: replace(BLANK, previous=BLANK))

    def call(model, **options):
        defaults = {"out": tmp_path / "healed", "data": str(text), "steps": 12, "seq_len": 64}
        return finetune(model, method="qat", **defaults | options)

    return call


def same_weights(one, other):
    a, b = tensors(one), tensors(other)
    return a.keys() == b.keys() and all(a[name].equal(b[name]) for name in a)


@pytest.mark.parametrize("sign", [1, -1])
def test_learnt_codes_beat_the_nearest_on_correlated_inputs(sign):
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 64, generator=generator) for rows in (16, 500))
    x += 3 * x[:, :4] @ torch.randn(4, 64, generator=generator)
    grid = Grid.covering(weight, Scheme(4, group_size=32), torch.bfloat16)
    nearest = grid.encode(grid.steps(sign * weight))
    nearest = replace(nearest, scales=sign * nearest.scales)
    learnt = learn_rounding(nearest, weight, x.T @ x, torch.zeros_like(weight))
    before, after = ((x @ (q.dequantize() - weight).T).square().sum(0) for q in (nearest, learnt))
    assert (after <= before).all()
    assert after.sum() < before.sum() / 3
    assert not learnt.codes.equal(nearest.codes)
    assert not learnt.scales.equal(nearest.scales)


def test_the_gradient_of_a_scale_is_the_slope_of_the_loss(tiny, convert):
    student = Student(Model(convert(tiny(), "rtn")), Teacher(Model(tiny()), []))
    student.loss([tuple(TOKENS)])[0].backward()
    for name in ("model.layers.0.mlp.up_proj.weight_scale", "model.norm.weight"):
        powers, losses = student.trained[name], []
        direction = powers.grad / powers.grad.norm()
        with torch.no_grad():
            for step in (0.01, -0.01, 0):
                powers.copy_(step * direction)
                losses.append(student.loss([tuple(TOKENS)])[0].item())
        assert (losses[0] - losses[1]) / 0.02 == pytest.approx(powers.grad.norm().item(), rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("llama-mqa-bias", "rtn"),
        ("llama", Recipe(scheme={"bits": 3, "symmetric": False}, passes="rtn")),
        ("phi3", Recipe(scheme=INT4, passes=["awq"], ignore=["layers.1.o"])),
        ("gemma3-multimodal", Recipe(scheme={"bits": 4}, passes=[{"clip": {"signed": True}}])),
    ],
)
def test_transformers_computes_what_training_measured(
    tmp_path, convert, heal, monkeypatch, family, recipe
):
    source, held = save_tiny(tmp_path / "source", family, torch.bfloat16), []
    monkeypatch.setattr(qat, "Teacher", lambda *args: held.extend(args[1]) or Teacher(*args))
    given = convert(source, recipe)
    result = heal(given)
    assert result.loss_after < 0.7 * result.loss_before
    for folder, loss in ((given, result.loss_before), (result.out, result.loss_after)):
        total = sum(divergence(source, folder, list(row)) * len(row) for row in held)
        assert total / sum(map(len, held)) == pytest.approx(loss, rel=0.05)
    assert config(result.out) == config(given)
    assert (result.out / "quantkit.scales").exists() == (given / "quantkit.scales").exists()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8-block"])
def test_scales_that_are_not_free_stay_as_they_are(tiny, convert, heal, caplog, recipe):
    caplog.set_level("INFO", "quantkit")
    given = convert(tiny(), recipe, samples=2)
    before, after = tensors(given), tensors(heal(given, steps=4).out)
    assert "Only the checkpoint's norms will learn" in caplog.text
    assert all(x.float().equal(after[k].float()) for k, x in before.items() if "norm" not in k)


@pytest.mark.slow
def test_a_mixture_learns_only_its_scales_and_norms(tmp_path, convert, heal, monkeypatch, caplog):
    source, held = save_tiny(tmp_path / "source", "qwen3_moe", torch.bfloat16), []
    monkeypatch.setattr(qat, "Teacher", lambda *args: held.extend(args[1]) or Teacher(*args))
    caplog.set_level("INFO", "quantkit")
    result = heal(given := convert(source, Recipe(scheme={"bits": 4})), steps=24)
    assert "experts cannot learn layer by layer" in caplog.text
    assert result.loss_after < result.loss_before
    total = sum(divergence(source, result.out, list(row)) * len(row) for row in held)
    assert total / sum(map(len, held)) == pytest.approx(result.loss_after, rel=0.05)
    before, after = tensors(given), tensors(result.out)
    changed = {name for name in before if not before[name].equal(after[name])}
    assert "model.layers.1.mlp.experts.3.down_proj.weight_scale" in changed
    assert all(name.endswith(("norm.weight", "weight_scale")) for name in changed)


@pytest.mark.slow
def test_trained_experts_keep_the_names_that_they_were_stored_under(tiny, convert, heal):
    def rename(stored):
        for name in list(stored):
            stored[name.replace(".w1.", ".gate_proj.")] = stored.pop(name)

    rewrite(given := convert(tiny("mixtral"), "rtn"), rename)
    before, after = tensors(given), tensors(heal(given).out)
    assert before.keys() == after.keys()
    assert any("gate_proj" in name and not before[name].equal(after[name]) for name in before)


@pytest.mark.parametrize("recipe", ["rtn", "fp8"])
def test_the_saved_scales_and_norms_are_those_that_were_simulated(tmp_path, convert, recipe):
    source = save_tiny(tmp_path / "source", "gemma3", torch.bfloat16)
    model, teacher = Model(convert(source, recipe)), Teacher(Model(source), [])
    student = Student(model, teacher)
    for powers in student.trained.values():
        powers.data.normal_(0, 0.05, generator=torch.Generator().manual_seed(0))
    copy = shutil.copytree(model.source.folder, tmp_path / "copy")
    rewrite(copy, lambda stored: stored.update(student.learnt()))
    assert Student(Model(copy), teacher).hidden([TOKENS]).equal(student.hidden([TOKENS]))


@pytest.mark.parametrize("bf16", [False, True])
def test_it_heals_a_pruned_model(tiny, convert, heal, monkeypatch, bf16):
    monkeypatch.setattr(loop, "has_bf16", lambda device: bf16)
    result = heal(convert(tiny(), Recipe(scheme=INT4, passes=[{"prune": {"channels": 0.5}}])))
    assert result.loss_after < 0.95 * result.loss_before
    assert "pruned" in json.loads((result.out / "quantkit.json").read_text())


def test_short_rows_give_as_many_tokens_as_long_ones(tiny, convert, heal, tmp_path):
    data = tmp_path / "short.jsonl"
    data.write_text("".join(f'{{"text": "row {i:04}"}}\n' for i in range(200)))
    assert heal(convert(tiny(), "rtn"), data=str(data), steps=2).tokens >= 4 * 64


def test_training_that_does_harm_returns_the_weights_as_they_came(tiny, convert, heal, caplog):
    given = convert(tiny(), "smoothquant")
    result = heal(given, learning_rate=1.0)
    assert (result.best_step, result.loss_after) == (0, pytest.approx(result.loss_before))
    assert same_weights(given, result.out)
    assert "changes nothing" in caplog.text


def test_a_gain_that_costs_general_text_is_not_kept(tiny, convert, heal, monkeypatch, caplog):
    monkeypatch.setattr(
        qat, "evaluate_checkpoint", lambda *args: replace(BLANK, kl=0.2, previous=BLANK)
    )
    given = convert(tiny(), "rtn")
    assert same_weights(given, heal(given).out)
    assert "more varied --data" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("stop_at", [("Training layer by layer", 2), ("Training", 13)])
def test_a_stopped_run_resumes_to_the_same_weights(tiny, convert, heal, tmp_path, stop_at):
    given, seen, options = convert(tiny(), "rtn"), [], {"steps": 34, "seq_len": 16}

    def stop(stage, done, total):
        if (stage, done) == stop_at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        heal(given, progress=stop, **options)
    assert not (tmp_path / "healed").exists()
    resumed = heal(given, progress=lambda *at: seen.append(at[:2]), **options)
    assert (stop_at[0], 1) not in seen
    assert same_weights(resumed.out, heal(given, out=tmp_path / "unbroken", **options).out)


def test_a_run_that_holds_out_other_rows_does_not_resume(tiny, convert, heal, caplog):
    """Both runs draw 100 samples."""

    def stop(*report):
        raise KeyboardInterrupt

    given = convert(tiny(), "rtn")
    for steps, batch_size in (48, 1), (7, 7):
        with pytest.raises(KeyboardInterrupt):
            heal(given, steps=steps, batch_size=batch_size, progress=stop)
    assert "Starting afresh" in caplog.text


def test_the_command_needs_no_data_and_says_what_it_gained(tiny, convert, tmp_path):
    given, out = convert(tiny(), "rtn"), tmp_path / "healed"
    arguments = ["finetune", given, "--method", "qat", "-o", out, "--steps", 12, "--seq-len", 128]
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert "General text" in result.stdout
    tokens = random_tokens(128, 5)
    assert divergence(tiny(), out, tokens) < 0.9 * divergence(tiny(), given, tokens)
    assert "quantized and trained" in (out / "README.md").read_text()


def test_the_base_must_be_found_and_must_be_float(tiny, convert, heal, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "source")
    given = convert(source, "rtn")
    shutil.rmtree(source)
    for model, options, message in (
        (given, {}, "Cannot open the source.*--base"),
        (given, {"base": str(given)}, "is itself quantized"),
        (tiny(), {}, "no quantized weights"),
        (given, {"rank": 8}, "--rank is used only"),
    ):
        with pytest.raises(QuantkitError, match=message):
            heal(model, **options)
    assert not list(tmp_path.glob("healed*"))
    assert heal(given, base=str(tiny()), steps=1).out.exists()
