"""What a checkpoint says of itself: its card, its licence, and nothing of this machine."""

import html
import json
import re
import shlex
import shutil
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import gguf
import pytest
from checkpoints import INT4, config, edit_json
from click.testing import CliRunner
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from stand_in_hub import COMMIT
from tiny import save_tiny

from quantkit import QuantkitError, Recipe, quantize
from quantkit.cli import main
from quantkit.evaluation.quality import QualityReport
from quantkit.evaluation.reading import read_kl
from quantkit.export import run as exporter
from quantkit.formats.licence import read_licence
from quantkit.formats.paths import relative_path
from quantkit.models.adapter import open_model
from quantkit.models.identity import find_source
from quantkit.models.model import Model
from quantkit.pipeline import duration

LICENCE = {"license": "other", "license_name": "tiny-1.0", "license_link": "LICENSE.md"}
THEIR_CARD = (
    "---\r\nlicense: other\r\nlicense_name: tiny-1.0\r\nlicense_link: LICENSE.md\r\n---\r\n"
)
TERMS = ("LICENSE.md", "MODEL_LICENSE", "Notice.txt", "USE_POLICY.md", "licence")
SMALL = "--samples 4 --seq-len 32"


@pytest.fixture(autouse=True)
def _quick(tmp_path, monkeypatch):
    """Cards are written, but nothing is scored or drawn."""
    scores = {"kl": 0.05, "kl_stderr": 0, "top1": 0.9, "perplexity": 2, "base_perplexity": 2}
    report = QualityReport(**scores, tokens=1, text="")
    for module in ("pipeline.run", "training.qat"):
        target = f"quantkit.{module}.evaluate_checkpoint"
        monkeypatch.setattr(target, lambda *given: replace(report, previous=report))
    monkeypatch.setattr("quantkit.evaluation.card._draw", lambda *given: None)
    monkeypatch.setattr(exporter, "compare", lambda *given: None)
    monkeypatch.setattr("quantkit.formats.paths._links", lambda: tmp_path / "links")
    monkeypatch.chdir(tmp_path)


def run(line):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def card(folder):
    return Path(folder, "README.md").read_text()


def block(folder, heading):
    return re.search(rf"# {heading}\n.*?```\w+\n(.*?)```", card(folder), re.DOTALL)[1]


def assert_repeats(folder):
    with chdir(folder):
        for line in block(".", "How to repeat it").splitlines():
            run(line.removeprefix("quantkit "))
        assert (
            Path("repeated/model.safetensors").read_bytes()
            == Path("model.safetensors").read_bytes()
        )


def licensed(source, folder):
    shutil.copytree(source, folder)
    for name in (*TERMS, "license_key.txt"):
        (folder / name).write_text(name)
    (folder / "README.md").write_bytes(THEIR_CARD.encode())
    return folder


@pytest.fixture
def rows(tmp_path, text):
    """A file and a column that a shell would split."""
    (tmp_path / "my data").mkdir()
    lines = text.read_text().replace('{"text"', '{"text": "other", "it\'s $HOME"')
    (tmp_path / "my data" / "rows.jsonl").write_text(lines)
    return shlex.join(["--data", "my data/rows.jsonl", "--column", "it's $HOME"])


@pytest.mark.parametrize(
    "options",
    [
        "-r gptq --size 150kB --group-size 32 --seed 3 {rows}",
        "-r awq --bits 3 --kv fp8 --seed 5",
        "-r prune --group-size 32 {rows}",
        "-r w8a16 {rows}",
    ],
)
def test_the_command_repeats_the_run_as_typed(tiny, rows, options):
    shutil.copytree(tiny(), "-models/a model")
    run(f"quantize './-models/a model' {SMALL} -o out/first {options.format(rows=rows)}")
    assert_repeats("out/first")


@pytest.mark.slow
def test_the_commands_of_a_trained_checkpoint_start_from_the_original(tiny, rows):
    shutil.copytree(tiny(), "model")
    run(f"quantize model -r gptq {SMALL} {rows} -o out/first")
    run(f"finetune out/first --method qat --steps 3 --seq-len 32 --seed 2 {rows} -o second")
    training = "--method qat --steps 2 --seq-len 32 --learning-rate 0.01 --base model"
    run(f"finetune second {training} -o a/b/third")
    Path("out/first/recipe.yaml").unlink()  # without which its own command cannot be repeated
    run(f"finetune out/first {training} -o alone")
    assert_repeats("alone")
    assert len({Path(x, "model.safetensors").read_bytes() for x in ("out/first", "second")}) == 2
    shutil.rmtree("out")
    shutil.rmtree("second")
    assert_repeats("a/b/third")


def test_a_model_from_the_hub_brings_its_licence_and_its_revision(hub, tiny, tmp_path):
    source = licensed(tiny(), tmp_path / "source")
    hub.repos["someone/tiny"] = {path.name: path.read_bytes() for path in source.iterdir()}
    run("quantize someone/tiny -r rtn -o out")
    assert [Path("out", name).read_text() for name in TERMS] == list(TERMS)
    assert not Path("out/license_key.txt").exists()
    stated = ModelCard.load("out/README.md").data.to_dict()
    link = f"https://huggingface.co/someone/tiny/blob/{COMMIT}/LICENSE.md"
    assert (
        LICENCE | {"license_link": link, "base_model": "someone/tiny"}
    ).items() <= stated.items()
    assert f"someone/tiny --revision {COMMIT}" in card("out")
    assert_repeats(shutil.move("out", tmp_path / "elsewhere"))


def test_exports_carry_the_licence(tiny, tmp_path):
    run(f"quantize {licensed(tiny(), tmp_path / 'source')} -r rtn -o out")
    run("export out --format dense -o dense")
    run("export dense --format gguf -o model.gguf")
    assert Path("dense/Notice.txt").exists()
    fields = gguf.GGUFReader("model.gguf").fields
    for key, value in LICENCE.items():
        assert fields[f"general.{key.replace('_', '.')}"].contents() == value


@pytest.mark.parametrize(
    ("text", "licence"),
    [
        ("\ufeff---\nlicense: [mit, gemma]\nlicense_name:\n---", {"license": ["mit", "gemma"]}),
        ("---\nlicense: {a: b}\n---\n", {}),
        ("---\n- a\n---\n", {}),
        ("---\nlicense: [\n---\n", {}),
        ("# Title\n---\nlicense: mit\n---\n", {}),
    ],
)
def test_an_odd_card_stops_nothing(tmp_path, text, licence):
    (tmp_path / "README.md").write_text(text, encoding="utf-8")
    assert read_licence(tmp_path) == licence


@pytest.mark.parametrize(
    ("variant", "recipe", "able"),
    [
        ("llama", {"scheme": {"bits": 8, "type": "float"}}, "transformers vLLM SGLang llama.cpp"),
        ("llama", {"scheme": INT4 | {"bits": 3}}, "transformers vLLM llama.cpp"),
        ("llama-mha-tied", {"head": {"bits": 8}}, "transformers llama.cpp"),
        ("qwen3_moe", {"scheme": {"bits": 8, "activations": "dynamic"}}, "vLLM llama.cpp"),
        ("gpt_oss", {"scheme": {"bits": 3}}, "vLLM"),
    ],
)
def test_the_card_shows_only_the_runtimes_that_can_load_it(tiny, tmp_path, variant, recipe, able):
    odd = {"swiglu_limit": 3.0} if variant == "gpt_oss" else {}  # which llama.cpp cannot state
    source = save_tiny(tmp_path / "source", variant, **odd) if odd else tiny(variant)
    out = quantize(source, Recipe(**recipe), out="out").out
    assert re.findall(r"^### (.*)", card(out), re.MULTILINE) == ["quantkit", *able.split()]


def test_names_and_licences_stay_text(tiny):
    name, terms = "<img src=a> *b* `[c](d)\n```\n# e", "a`<img src=b>`\n\n# c"
    source = shutil.copytree(tiny(), Path(name))
    (source / "README.md").write_text(f"---\nlicense: {json.dumps(terms)}\n---\n")
    (source / "LICENSE] <img src=c>").touch()
    quantize(source, "rtn", out="out")
    loaded = ModelCard.load("out/README.md")
    page = MarkdownIt("commonmark").render(loaded.text)
    assert loaded.data.license == terms
    assert [page.count(tag) for tag in ("<img", "<em>", "<h1>", "<a ")] == [1, 0, 1, 1]  # the chart
    script = re.findall(r'language-sh">(.*?)</code>', page, re.DOTALL)[-1]
    assert f"../{name}" in shlex.split(html.unescape(script))


def test_the_examples_run_as_typed(tiny, capsys):
    run(f"quantize {tiny()} -r rtn -o out")
    with chdir("out"):
        exec(block(".", "transformers"))
        run(block(".", "llama.cpp").splitlines()[0].removeprefix("quantkit "))
    assert "The sky is blue because" in capsys.readouterr().out
    assert Path("out/model.gguf").exists()


@pytest.mark.slow
def test_no_stored_file_holds_an_absolute_path(tiny, text, tmp_path, monkeypatch):
    home = tmp_path / "alice"
    source, data = licensed(tiny(), home / "models" / "tiny"), shutil.copy(text, home)
    extra = {"tower": "C:\\alice\\clip", "listed": [str(data), "/think"]}
    edit_json(source / "config.json", _name_or_path=str(source), extra=extra)
    left = {"name_or_path": str(source), "tokenizer_file": str(source / "tokenizer.json")}
    edit_json(source / "tokenizer_config.json", **left)
    (home / "mine.yaml").write_text("scheme: {bits: 4}\npasses: [equalize, gptq]")
    out = tmp_path / "out"
    run(f"quantize {source} -r {home}/mine.yaml --data {data} {SMALL} -o {out}/int4")
    early = shutil.copytree(out / "int4", home / "early")
    edit_json(early / "quantkit.json", source={"name": str(source), "revision": None})
    training = f"--data {data} --steps 1 --seq-len 32"
    for name, model in ("new", out / "int4"), ("early", early):
        for method in ("qat", "qlora"):
            said = run(f"finetune {model} --method {method} {training} -o {out}/{name}-{method}")
        assert f"names its base ./{model.name}" in said.stderr
        open_model(model, adapter=out / f"{name}-qlora")
    for kind in ("gguf", "onnx", "dense", "compressed-tensors"):
        run(f"export {early} --format {kind} -o {out}/{kind}")
    monkeypatch.setattr("quantkit.training.draft.samples.SAMPLE_TOKENS", 32)
    run(f"train-draft {early} --data {data} --steps 1 -o {out}/heads")
    files = [path for path in out.rglob("*") if path.is_file()]
    private = (b"alice", tmp_path.name.encode())
    assert not [path for path in files if any(word in path.read_bytes() for word in private)]
    assert config(out / "int4")["_name_or_path"] == "tiny"
    assert config(out / "int4")["extra"]["listed"] == ["rows.jsonl", "/think"]
    assert "`./tiny` and `./rows.jsonl`" in card(out / "int4")


@pytest.mark.parametrize(
    ("typed", "way"),
    [
        ("data/a.txt", "../../data/a.txt"),
        ("out/b", "../b"),
        (".", "../.."),
        ("{here}/a.txt", "../../a.txt"),
        ("{here}/private/a.txt", "./a.txt"),
        ("link/a.txt", "./a.txt"),
        ("{here}/models--a--b/snapshots/0123", "./b"),
    ],
)
def test_a_relative_path_names_only_folders_that_were_typed(tmp_path, typed, way):
    Path("link").symlink_to(tmp_path / "private")
    assert relative_path(typed.format(here=tmp_path), Path("out/a")) == way


def test_a_local_source_is_found_by_its_link_or_else_by_its_name(tiny, tmp_path):
    source = shutil.copytree(tiny(), tmp_path / "far" / "away" / "tiny")
    model = Model(quantize(source, "rtn", out="near/out").out)
    assert find_source(model) == (str(source), None)
    shutil.rmtree("links")
    save_tiny(tmp_path / "tiny", edit=lambda other: other.model.embed_tokens.weight.neg_())
    with pytest.raises(QuantkitError, match="the folder tiny"):
        find_source(model)
    shutil.move(source, "near")
    assert find_source(model) == (str(tmp_path / "near" / "tiny"), None)


def test_each_band_of_kl_has_its_own_reading():
    """These are of smoothquant, int4, rtn and prune in docs/quality.md."""
    readings = [read_kl(kl) for kl in (0.0077, 0.0505, 0.265, 1.23, float("nan"))]
    words = ["very small", "is a small", "clear", "large", "NaN"]
    assert all(word in reading for word, reading in zip(words, readings, strict=True))


def test_reports_read_the_kl_and_warn_of_too_little_data(tiny):
    first = run(f"quantize {tiny()} -r gptq {SMALL} -o first")
    second = run("finetune first --method qat --steps 1 --seq-len 32 -o second")
    for report in first.stdout, second.stdout, card("first"), card("second"):
        assert read_kl(0.05) in report
        assert "Too little calibration data" in report


def test_too_little_depends_on_the_widest_layer_and_the_fix_works(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(duration, "measure_rates", lambda threads: None)
    monkeypatch.setattr(duration, "estimate_seconds", lambda *work: 1)

    def warning(model, options):
        plan = json.loads(run(f"quantize {model} {options} --dry-run --json").stdout)
        return plan["calibration_warning"]

    wide = save_tiny(tmp_path / "wide", intermediate_size=2048)
    [samples] = re.findall(r"--samples to (\d+)", warning(wide, "--samples 16 --seq-len 64"))
    assert not warning(wide, f"--samples {samples} --seq-len 64")
    assert not warning(tiny(), "--samples 16 --seq-len 64")
    assert not warning(wide, "-r kv-fp8 --samples 16 --seq-len 64")
    assert not warning(wide, "-r rtn --samples 1 --seq-len 2")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (" ".join(str(i * i) for i in range(600)), None),
        ("A few words, and no more.", "ran out"),
        ("Again and so again. " * 500, "are repeats"),
    ],
    ids=["enough", "short", "repeated"],
)
def test_data_that_runs_out_or_repeats_is_too_little(tiny, content, said):
    Path("data.txt").write_text(content)
    result = quantize(tiny(), "kv-fp8", out="out", data="data.txt", samples=32, seq_len=61)
    assert said in result.calibration_warning if said else result.calibration_warning is None
