import json
import math
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from tiny import byte_tokenizer, save_tiny

import quantkit
from quantkit.evaluation.baseline import WindowLoss
from quantkit.evaluation.comparison import compare_losses


@pytest.fixture(scope="module")
def worse(tmp_path_factory):
    folder = tmp_path_factory.mktemp("worse")
    return save_tiny(folder, edit=lambda model: model.lm_head.weight.mul_(1.5))


@pytest.fixture
def baseline(tiny, text, tmp_path, run):
    (tmp_path / "repo").mkdir()
    data, path = shutil.copy(text, tmp_path / "repo"), tmp_path / "repo" / "ci" / "baseline.json"
    run("check", tiny(), "--baseline", path, "--data", data, "--seq-len", 100, "--update")
    return path


def held(changes, tolerance=0.01, last=100):
    sizes = [100] * (len(changes) - 1) + [last]
    before = [WindowLoss(tokens=size, loss=3.0 + i % 3) for i, size in enumerate(sizes)]
    after = [window.loss + change for window, change in zip(before, changes, strict=True)]
    return compare_losses(before, after, tolerance).held


def test_the_tolerance_is_a_fraction_of_perplexity():
    assert held([math.log(1.0099)] * 5)
    assert not held([math.log(1.0101)] * 5)
    assert not held([0.02])
    assert held([-1.0] * 5)
    assert not held([0.0, math.nan, 0.0])


def test_noise_seldom_fails_and_damage_beyond_it_does():
    noise = np.random.default_rng(0).normal(0, 0.02, (300, 24))
    assert np.mean([not held(row + 0.01) for row in noise]) < 0.08  # half are over the tolerance
    assert np.mean([not held(row, tolerance=0) for row in noise]) < 0.08
    assert np.mean([not held(row + 0.03) for row in noise]) > 0.97


@pytest.mark.parametrize("changes", [[0.001, -0.001] * 10 + [0.3], [0.5, 2.0], [0.0, 3.0] * 4])
def test_uneven_damage_is_not_taken_for_noise(changes):
    assert not held(changes)


def test_a_scrap_of_a_window_adds_no_noise():
    assert not held([0.018, -0.1], last=2)


@pytest.mark.parametrize("tolerance", ["0.5", "2", "-1%", "nan", "much"])
def test_an_unclear_tolerance_is_refused(run, tolerance):
    result = run("check", "model", "--baseline", "a.json", "--tolerance", tolerance, status=2)
    assert "percentage" in result.stderr


def test_a_baseline_is_small_repeatable_and_true(tiny, text, baseline, run):
    before = baseline.read_text()
    content = json.loads(before)
    expected = quantkit.evaluate(tiny(), text, seq_len=100, threads=1).perplexity
    assert math.exp(np.mean([w["loss"] for w in content["windows"]])) == pytest.approx(
        expected, 1e-4
    )
    assert (content["format_version"], content["data"]) == (2, "../text.txt")
    assert before.count('"loss"') == len(content["windows"]) == 15 > before.count("\n") - 35
    run("check", tiny(), "--baseline", baseline, "--update")
    assert baseline.read_text() == before


def test_the_same_model_holds_in_a_moved_checkout_with_other_line_ends(
    tiny, baseline, tmp_path, run
):
    moved = (tmp_path / "repo").rename(tmp_path / "moved")
    (moved / "text.txt").write_bytes((moved / "text.txt").read_bytes().replace(b"\n", b"\r\n"))
    options = ("--baseline", moved / "ci" / "baseline.json", "--tolerance", 0, "--json")
    result = json.loads(run("check", tiny(), *options, "--junit", tmp_path / "a.xml").stdout)
    assert (result["status"], result["change"]) == ("held", 0)
    suite = ElementTree.parse(tmp_path / "a.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "errors")] == ["1", "0", "0"]


def test_a_worse_model_fails_with_reports(worse, baseline, tmp_path, run):
    reports = ("--junit", tmp_path / "out" / "a.xml", "--markdown", tmp_path / "a.md")
    result = run("check", worse, "--baseline", baseline, *reports, status=1)
    failure = ElementTree.parse(tmp_path / "out" / "a.xml").find("testsuite/testcase/failure")
    assert failure.get("message") == result.stdout.strip()
    assert "is worse" in (tmp_path / "a.md").read_text()
    run("check", worse, "--baseline", baseline, "--tolerance", "90%")


def test_a_ruined_model_fails_and_cannot_be_recorded(baseline, tmp_path, run):
    ruined = save_tiny(tmp_path / "nan", edit=lambda model: model.model.norm.weight.fill_(math.nan))
    before = baseline.read_text()
    run("check", ruined, "--baseline", baseline, "--markdown", tmp_path / "a.md", status=1)
    assert "not finite" in run("check", ruined, "--baseline", baseline, "--update", status=2).stderr
    assert baseline.read_text() == before


def test_what_cannot_be_compared_says_why(tiny, text, baseline, tmp_path, run):
    other = shutil.copytree(tiny(), tmp_path / "other")
    grown = byte_tokenizer()
    grown.add_tokens(["unused"])
    grown.save_pretrained(other)
    (tmp_path / "edited.txt").write_text(text.read_text().replace("e", "a", 1))
    content = json.loads(baseline.read_text())

    def edited(name, **changes):
        (baseline.parent / name).write_text(json.dumps(content | changes))
        return baseline.parent / name

    for model, path, options, reason in [
        (tiny(), baseline, ["--data", tmp_path / "edited.txt"], "is not the text"),
        (other, baseline, [], "the tokenizer"),
        (tiny(), baseline, ["--seq-len", 64], "--seq-len 100, not 64"),
        (tiny(), baseline, ["--windows", 2], "no --windows"),
        (tiny(), edited("new", format_version=3), [], "format_version 3"),
        (tiny(), edited("cut", windows=content["windows"][1:]), [], "do not follow"),
        (tiny(), edited("bad", settings={}), [], "not a sound baseline"),
        (tiny(), tmp_path / "none.json", [], "--update"),
    ]:
        report = ("--junit", tmp_path / "a.xml")
        assert reason in run("check", model, "--baseline", path, *options, *report, status=2).stderr
        assert reason in ElementTree.parse(report[1]).find("testsuite/testcase/error").get(
            "message"
        )


def test_no_other_file_is_overwritten(tiny, text, baseline, tmp_path, run):
    notes = tmp_path / "notes.json"
    notes.write_text('{"mine": true}')
    before = baseline.read_text()
    run("check", tiny(), "--baseline", notes, "--data", text, "--update", status=2)
    run("check", tiny(), "--baseline", baseline, "--markdown", baseline, status=2)
    assert (notes.read_text(), baseline.read_text()) == ('{"mine": true}', before)
