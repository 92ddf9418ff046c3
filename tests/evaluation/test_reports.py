"""JUnit and Markdown, as an XML parser and a Markdown renderer read them."""

import html
import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from tiny import save_tiny

from quantkit.evaluation.markup import code, table

HOSTILE = "<img src=x> `a` ``b|\\|c [d](e) *f* &amp; \x01\x1b\uffff\n# g"


def render(markdown):
    page = MarkdownIt("commonmark").enable("table").render(markdown)
    return ElementTree.fromstring(f"<page>{page}</page>")


@pytest.mark.parametrize("text", ["`", "a|b", "\\|", "``a` ", "<b>&lt;", "|`|"])
def test_a_cell_holds_its_text(text):
    cells = render(table("ll", [["a", "b"], [code(text), "end"]])).findall(".//td")
    assert ["".join(cell.itertext()) for cell in cells] == [text, "end"]


@pytest.mark.parametrize(("more", "status"), [(("--tolerance", "900%"), 0), ((), 1)])
def test_reports_have_the_warnings_and_the_worst_windows(tiny, tmp_path, run, more, status):
    name = tmp_path / "`m` <b>\x02```"
    model = save_tiny(name, edit=lambda model: model.lm_head.weight.mul_(1.5))
    shutil.copy(model / "model.safetensors", model / "model-spare.safetensors")
    (tmp_path / "text.txt").write_text(f"{HOSTILE} and then some plain words " * 3)
    baseline = "--baseline", tmp_path / "a.json"
    run("check", tiny(), *baseline, "--data", tmp_path / "text.txt", "--seq-len", 100, "--update")
    reports = "--junit", tmp_path / "a.xml", "--markdown", tmp_path / "a.md"
    result = run("check", model, *baseline, *reports, *more, "--kv-cache", "fp8", status=status)
    warnings = [line for line in result.stderr.splitlines() if line.startswith("Warning: ")]
    assert len(warnings) == 2
    page, case = render((tmp_path / "a.md").read_text()), ElementTree.parse(tmp_path / "a.xml")
    for found in page.find("pre/code"), case.find(".//system-err"):
        assert found.text.strip().replace("\\x02", "\x02").splitlines() == warnings
    assert page.find("h3/code").text == str(name).replace("\x02", "\\x02")
    assert not {"img", "a", "em", "b", "h1"} & {each.tag for each in page.iter()}
    start = "<img src=x> `a` ``b|\\|c [d](e) *f* &amp; \\x01\\x1b\\uffff\\n# g"
    assert any(each.text.startswith(start) for each in page.findall(".//td/code"))
    assert "<img src=x>" in html.unescape((tmp_path / "a.xml").read_text())


def test_warnings_are_reported_when_nothing_can_be_compared(tiny, text, tmp_path, run):
    baseline = "--baseline", tmp_path / "a.json"
    run("check", tiny(), *baseline, "--data", text, "--seq-len", 32, "--windows", 1, "--update")
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    (tmp_path / "other.txt").write_text("other words")
    options = "--data", tmp_path / "other.txt", "--markdown", tmp_path / "a.md"
    run("check", model, *baseline, *options, status=2)
    error, warning = render((tmp_path / "a.md").read_text()).findall("pre/code")
    assert "is not the text" in error.text
    assert "chat template is gone" in warning.text


def test_reports_hold_no_path_of_the_project_or_of_the_home(tiny, text, tmp_path, run, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "alice"))
    model = shutil.copytree(tiny(), home / "model")
    (home / "R&D").mkdir()
    monkeypatch.chdir(home / "R&D")
    options = "--baseline", "a.json", "--seq-len", 32, "--windows", 1
    assert (
        "Warning"
        not in run("check", model, *options, "--data", shutil.copy(text, "."), "--update").stderr
    )
    (home / "R&D" / text.name).unlink()
    run("check", model, *options, "--junit", "a.xml", "--markdown", "a.md", status=2)
    for report in (home / "R&D" / name for name in ("a.xml", "a.md")):
        assert "alice" not in report.read_text()
        assert "~/model" in report.read_text()
        assert f"folder {text.name}" in report.read_text()
    far = run("check", model, *options, "--data", text, "--update")
    assert "shows this machine's folders" in far.stderr
