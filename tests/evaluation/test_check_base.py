"""The gate on KL and top-1 agreement, and baselines of version 1."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
from tiny import save_tiny

import quantkit
from quantkit.evaluation.baseline import Base, Text, WindowLoss
from quantkit.evaluation.comparison import Limits, compare_distances
from quantkit.evaluation.reading import read_kl


def disturbed(folder, size, seed):
    def disturb(model):
        torch.manual_seed(seed)
        for weight in model.model.layers.parameters():
            weight.add_(size * torch.randn_like(weight))

    return save_tiny(folder, edit=disturb)


@pytest.fixture
def check(tiny, text, tmp_path, run):
    """For a repository that holds its base model and its text."""
    shutil.copytree(tiny(), tmp_path / "repo" / "base")
    shutil.copy(text, tmp_path / "repo")

    def call(model, *options, status=0, repo="repo"):
        path = tmp_path / repo / "ci" / "baseline.json"
        result = run("check", model, "--baseline", path, "--json", *options, status=status)
        return json.loads(result.stdout or "{}") | {"said": " ".join(result.stderr.split())}

    call.path = tmp_path / "repo/ci/baseline.json"
    call.data = "--data", tmp_path / "repo/text.txt", "--seq-len", 100, "--update"
    call.record = lambda model, *more: call(
        model, *call.data, "--base", tmp_path / "repo/base", *more
    )
    return call


@pytest.mark.slow
def test_more_kl_fails_where_perplexity_holds(check, noisy, tiny, text, tmp_path):
    recorded = check.record(noisy)
    expected = quantkit.evaluate(noisy, text, base=tiny(), seq_len=100, threads=1)
    assert (recorded["kl"], recorded["top1"]) == pytest.approx((expected.kl, expected.top1), 1e-4)
    (tmp_path / "repo").rename(tmp_path / "moved")
    assert check(noisy, repo="moved")["tests"]["KL"]["change"] == 0
    worse = disturbed(tmp_path / "worse", 0.015, seed=1)
    found = check(worse, "--tolerance", "90%", status=1, repo="moved")
    assert [test["held"] for test in found["tests"].values()] == [True, False, False]
    assert found["kl"] > 1.5 * found["baseline_kl"]
    loose = "--tolerance", "90%", "--kl-tolerance", "500%"
    check(worse, *loose, status=1, repo="moved")
    check(worse, *loose, "--top1-tolerance", "50%", repo="moved")


def test_the_base_is_known_by_its_weights(check, noisy, tmp_path):
    check.record(noisy, "--windows", 1)
    check(noisy, "--base", save_tiny(tmp_path / "sharded", shard="100KB"))
    nudged = save_tiny(tmp_path / "other", edit=lambda m: m.model.norm.weight[5].add_(1e-3))
    assert "other weights" in check(noisy, "--base", nudged, status=2)["reason"]
    rescaled = save_tiny(tmp_path / "eps", rms_norm_eps=1.0)
    assert "its config" in check(noisy, "--base", rescaled, status=2)["reason"]
    before = check.path.read_text()
    check(noisy, "--update")
    assert check.path.read_text() == before
    shutil.rmtree(tmp_path / "repo/base")
    assert "Give its place as --base" in check(noisy, status=2)["reason"]


@pytest.mark.slow
def test_a_kl_of_0_allows_only_the_floor(check, tiny, tmp_path):
    assert check.record(tiny())["kl"] == 0
    check(tiny(), "--kl-floor", 0, "--noise", 0)
    assert 0 < check(tiny(), "--kv-cache", "int8", "--top1-tolerance", "5%")["kl"] < 0.001
    assert not check(tiny(), "--kv-cache", "int8", "--kl-floor", 0, status=1)["tests"]["KL"]["held"]
    sharper = save_tiny(tmp_path / "sharper", edit=lambda model: model.lm_head.weight.mul_(1.5))
    assert len(check(sharper, status=1)["worst_windows"]) == 5
    ruined = save_tiny(tmp_path / "nan", edit=lambda model: model.model.norm.weight.fill_(math.nan))
    assert check(ruined, "--markdown", tmp_path / "a.md", status=1)["kl"] is None
    assert "not finite" in check(ruined, "--update", status=2)["said"]
    assert "not finite" in check(tiny(), "--update", "--base", ruined, status=2)["said"]


def test_version_1_gates_on_perplexity_alone_until_it_is_updated(check, tiny, tmp_path):
    check(tiny(), *check.data)
    content = json.loads(check.path.read_text())
    del content["serving"]
    check.path.write_text(json.dumps(content | {"format_version": 1}))
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "chat_template.jinja").write_text("nothing")
    found = check(model, "--kl-tolerance", "1%")
    assert (list(found["tests"]), found["tolerance"]) == (["perplexity"], 0.01)
    assert "--kl-tolerance has no effect" in found["said"]
    check(tiny(), "--base", tiny(), status=2)
    check(tiny(), "--update", "--base", tiny())
    migrated = json.loads(check.path.read_text())
    assert (migrated["format_version"], migrated["settings"]) == (2, content["settings"])
    assert "kl" in check(model, status=1)


def test_a_baseline_that_lost_its_kl_or_its_text_is_refused(check, noisy):
    check.record(noisy, "--windows", 2)
    content = json.loads(check.path.read_text())
    for damage in {"windows": [{"tokens": 99, "loss": 1}]}, {"data": "a\0"}:
        check.path.write_text(json.dumps(content | damage))
        assert "not a sound baseline" in check(noisy, status=2)["reason"]


@pytest.mark.parametrize("windows", [1, 4])
def test_another_rounding_seldom_fails_and_twice_the_kl_does(windows):
    random = np.random.default_rng(0)

    def rounded(hardness, scale):
        kl = scale * hardness * random.gamma(2, 0.5, hardness.shape)
        rows = [WindowLoss(tokens=len(row), loss=3, kl=row.mean(), top1=0.8) for row in kl]
        return Text.model_construct(windows=rows, base=Base.model_construct(kl_deviation=kl.std()))

    def holds(scale):
        hardness = random.lognormal(-3, 0.8, (windows, 255))
        return compare_distances(rounded(hardness, 1), rounded(hardness, scale), Limits())[0].held

    assert np.mean([holds(1) for _ in range(200)]) > 0.98
    assert np.mean([holds(2) for _ in range(200)]) < 0.02


def test_the_kl_is_read_and_an_unknown_key_is_named(check, noisy, tmp_path):
    recorded = check.record(noisy, "--windows", 1)
    assert recorded["kl_reading"] == read_kl(recorded["kl"])
    check.path.write_text(json.dumps(json.loads(check.path.read_text()) | {"tolerance": 0}))
    assert "does not follow: tolerance" in check(noisy, "--markdown", tmp_path / "a.md")["said"]
    assert all(x in (tmp_path / "a.md").read_text() for x in (recorded["kl_reading"], "tolerance."))
