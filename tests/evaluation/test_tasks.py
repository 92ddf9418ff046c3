"""lm-eval's tasks on the engine, against lm-eval's own model for transformers."""

import json
import math
import random
import shutil
import sys

import datasets
import lm_eval
import pytest
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tiny import save_tiny

from quantkit.evaluation import tasks
from quantkit.evaluation.baseline import TaskScores
from quantkit.evaluation.comparison import Limits, compare_tasks
from quantkit.evaluation.tasks.results import Metric

CONTEXT = 96
ACC = {"metric": "acc", "aggregation": "mean", "higher_is_better": True}
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [ACC, ACC | {"metric": "acc_norm"}, {"metric": "mcc"}],
    },
    "score": {"output_type": "loglikelihood", "doc_to_target": "{{choices[0]}}"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{(question + ' ') * 8}}"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "written",
        "generation_kwargs": {"until": ["e", "tt"], "max_gen_toks": 6},
    },
}


@pytest.fixture(autouse=True, scope="module")
def _offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    def edit(model):
        model.lm_head.weight.mul_(-1.5)

    return save_tiny(tmp_path_factory.mktemp("other"), edit=edit, max_position_embeddings=CONTEXT)


def write_tasks(folder, rows):
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    common |= {"test_split": "test", "doc_to_text": "question"}
    for name, settings in TASKS.items():
        (folder / f"{name}.yaml").write_text(yaml.dump({"task": name} | common | settings))


def in_transformers(model, folder, names, **options):
    # The engine's context holds the last token of a text too.
    reference = HFLM(str(model), dtype="float32", device="cpu", max_length=CONTEXT - 1)
    reference.get_model_info = dict  # which would ask the Hub about the folder
    manager = TaskManager(include_path=folder, include_defaults=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it runs pip
        return lm_eval.simple_evaluate(
            reference, tasks=names, task_manager=manager, bootstrap_iters=0, **options
        )


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    """Tasks whose right answers are mostly those that transformers gives."""
    folder, draw = tmp_path_factory.mktemp("tasks"), random.Random(0)

    def word(least, most):
        return "".join(draw.choices("etaoinshrdlu", k=draw.randint(least, most)))

    rows = [
        {"question": word(5, 30), "choices": [word(4, 4) for _ in "abc"], "label": 0, "written": ""}
        for _ in range(16)
    ]
    write_tasks(folder, rows)
    samples = in_transformers(model, folder, ["choose", "write"])["samples"]
    for row, chosen, written in zip(
        rows[2:], samples["choose"][2:], samples["write"][2:], strict=True
    ):
        logprobs = [logprob for logprob, _ in chosen["filtered_resps"]]
        row |= {"label": logprobs.index(max(logprobs)), "written": written["filtered_resps"][0]}
    write_tasks(folder, rows)
    return folder


def by_name(result):
    return {(row["task"], row["metric"]): row for row in json.loads(result.stdout)["tasks"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "options", "flags"),
    [
        (list(TASKS), {}, ""),
        (
            ["choose", "score"],
            {"num_fewshot": 1, "limit": 5, "apply_chat_template": True},
            "--num-fewshot 1 --limit 5 --apply-chat-template",
        ),
    ],
)
def test_every_metric_is_that_of_transformers(model, folder, run, names, options, flags):
    files = ",".join(str(folder / f"{name}.yaml") for name in names)
    state = random.getstate()
    found = by_name(run("eval", model, "--tasks", files, "--json", *flags.split()))
    assert random.getstate() == state
    results = in_transformers(model, folder, names, **options)["results"]
    expected = {
        (name, key.removesuffix(",none")): value
        for name, row in results.items()
        for key, value in row.items()
        if key.endswith(",none") and "stderr" not in key
    }
    assert {key: row["value"] for key, row in found.items()} == pytest.approx(expected, rel=5e-3)
    assert options or expected["write", "exact_match"] > 0.8


@pytest.mark.slow
def test_flips_are_the_answers_that_differ_from_the_base(model, other, folder, text, run):
    given = "eval", other, "--base", model, "--tasks", folder / "choose.yaml"
    found = by_name(run(*given, "--json"))["choose", "acc"]
    old, new = (in_transformers(x, folder, ["choose"])["samples"]["choose"] for x in (model, other))
    flipped = [b for a, b in zip(old, new, strict=True) if a["acc"] != b["acc"]]
    assert found["turned_wrong"] == sum(not sample["acc"] for sample in flipped) > 5
    for flip, sample in zip(found["flips"], flipped, strict=True):
        doc, logprobs = sample["doc"], [logprob for logprob, _ in sample["filtered_resps"]]
        assert flip == {
            "example": sample["doc_id"],
            "prompt": doc["question"],
            "answer": doc["choices"][logprobs.index(max(logprobs))],
            "expected": doc["choices"][doc["label"]],
            "now": "right" if sample["acc"] else "wrong",
        }
    shown = run(*given, "--data", text, "--windows", 1).stdout
    assert all(part in shown for part in ("A KL of", "Turned wrong", "Now wrong: choose acc"))


@pytest.mark.slow
def test_the_gate_on_tasks_alone(model, other, folder, tmp_path, run):
    own = shutil.copytree(folder, tmp_path / "repo" / "tasks")
    group = {"group": "both", "task": ["choose"], "aggregate_metric_list": [{"metric": "acc"}]}
    (own / "both.yaml").write_text(yaml.dump(group))
    run("check", model, "--baseline", tmp_path / "repo/a.json", "--tasks", own, "--update")
    moved = (tmp_path / "repo").rename(tmp_path / "moved")
    baseline = "--baseline", moved / "a.json"
    assert "Not tested: choose mcc" in run("check", model, *baseline).stdout
    found = run("check", other, *baseline, "--json", "--markdown", tmp_path / "a.md", status=1)
    failed = {name for name, test in json.loads(found.stdout)["tests"].items() if not test["held"]}
    assert failed >= {"both acc", "choose acc", "write exact_match", "roll word_perplexity"}
    assert "Flipped answers" in (tmp_path / "a.md").read_text()
    assert "no --limit, not 3" in run("check", model, *baseline, "--limit", 3, status=2).stderr
    fewer = "--tasks", moved / "tasks/roll.yaml"
    assert "has the task both, choose" in run("check", model, *baseline, *fewer, status=2).stderr


def test_a_ruined_model_is_worse_and_other_examples_are_refused(model, folder, tmp_path, run):
    own, baseline = shutil.copytree(folder, tmp_path / "own"), ("--baseline", tmp_path / "a.json")
    run("check", model, *baseline, "--tasks", own / "choose.yaml", "--limit", 3, "--update")
    ruined = save_tiny(tmp_path / "nan", edit=lambda model: model.model.norm.weight.fill_(math.nan))
    assert "NaN" in run("check", ruined, *baseline, status=1).stdout
    (own / "rows.jsonl").write_text((own / "rows.jsonl").read_text().replace('n": "', 'n": "A', 1))
    assert "examples or prompts of choose" in run("check", model, *baseline, status=2).stderr


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        ("unsafe_code: true", "runs code that the model writes"),
        ("doc_to_text: '{{absent}}'", "'absent' is undefined"),
        ("dataset_kwargs: {data_files: {test: none.jsonl}}", "none.jsonl"),
        ("doc_to_text: null", "in doc_to_text"),
        ("[", "could not load"),
    ],
)
def test_a_bad_task_says_why(model, folder, tmp_path, run, edit, said):
    own = shutil.copytree(folder, tmp_path / "own")
    (own / "bad.yaml").write_text(f"include: choose.yaml\ntask: bad\n{edit}\n")
    assert said in run("eval", model, "--tasks", own / "bad.yaml", status=2).stderr


def test_only_the_named_task_runs_its_code(model, folder, tmp_path, run):
    own = shutil.copytree(folder, tmp_path / "own")
    (own / "beside.py").write_text("raise SystemExit(9)")
    (own / "beside.yaml").write_text("task: beside\ndoc_to_text: !function beside.text\n")
    (own / "group.yaml").write_text("group: one\ntask: [score]\n")
    found = by_name(run("eval", model, "--tasks", own / "group.yaml", "--limit", 1, "--json"))
    assert set(found) == {("score", "acc"), ("score", "perplexity")}


def test_options_that_would_do_nothing_are_refused(model, text, run):
    assert "or --tasks" in run("eval", model, status=2).stderr
    assert "only to --tasks" in run("eval", model, "--data", text, "--limit", 1, status=2).stderr
    assert "only to --data" in run("eval", model, "--tasks", "a", "--windows", 1, status=2).stderr
    assert "no task file" in run("eval", model, "--tasks", "none.yaml", status=2).stderr


def test_the_missing_extra_is_named(model, run, monkeypatch):
    monkeypatch.delattr(tasks, "loading", raising=False)
    monkeypatch.delitem(sys.modules, f"{tasks.__name__}.loading", raising=False)
    for name in "lm_eval", "lm_eval.tasks":
        monkeypatch.setitem(sys.modules, name, None)
    said = run("eval", model, "--tasks", "piqa", status=2).stderr
    assert "lm-eval is not installed" in said
    assert "[tasks]" in said


def pair(lost, gained, examples=200):
    same = [1.0, 0.0] * ((examples - lost - gained) // 2)
    names = {"task": "a", "metric": "acc", "value": 0.5}
    before = TaskScores(**names, examples_sha256="", scores=[1] * lost + [0] * gained + same)
    facts = {"stderr": None, "examples": examples, "higher_is_better": True, "digest": ""}
    scores = [0.0] * lost + [1.0] * gained + same
    return before, Metric(**names, **facts, scores=scores, weights=[], answers=[])


def test_the_paired_test_is_mcnemars_and_shares_out_its_false_alarms():
    limits = Limits(task_tolerance=0)
    for lost, gained in [(4, 0), (6, 0), (30, 20), (36, 18), (10, 40), (0, 0)]:
        chi_square = max(lost - gained, 0) ** 2 / max(lost + gained, 1)
        assert compare_tasks([pair(lost, gained)], limits)[0].held == (chi_square <= 4)
    suite = compare_tasks([pair(36, 18), pair(40, 4), *[pair(0, 0)] * 55], limits)
    assert [each.held for each in suite[:2]] == [True, False]


def test_a_misspelt_column_and_a_gate_that_tests_nothing_are_named(model, folder, tmp_path, run):
    shutil.copy(folder / "rows.jsonl", tmp_path)
    task = yaml.safe_load((folder / "choose.yaml").read_text())
    task |= {"doc_to_text": "questoin", "metric_list": [{"metric": "mcc"}]}
    (tmp_path / "a.yaml").write_text(yaml.dump(task))
    baseline = "--baseline", tmp_path / "a.json"
    run("check", model, *baseline, "--tasks", tmp_path / "a.yaml", "--limit", 2, "--update")
    said = run("check", model, *baseline).stderr
    assert "no column questoin" in said
    assert "No score was tested" in said


@pytest.mark.parametrize(
    ("odd", "said"), [({"question": None}, "question is missing"), ({"label": None}, "label is m")]
)
def test_a_bad_row_is_named(model, tmp_path, run, odd, said):
    row = {"question": "a", "choices": ["b", "c"], "label": 0}
    write_tasks(tmp_path, [row, row | odd])
    result = run("eval", model, "--tasks", tmp_path / "choose.yaml", status=2)
    assert f"row 2 of the data of choose, {said}" in result.stderr
    result = run("eval", model, "--tasks", tmp_path / "rows.jsonl", status=2)
    assert "Give a YAML file" in result.stderr
