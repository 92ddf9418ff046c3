"""A model's description is kept between runs, which spares them importing transformers."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tiny import VARIANTS

from quantkit import LLM, SamplingParams
from quantkit.models import description
from quantkit.models.model import Model

GENERATE = """
import sys
from quantkit import LLM, SamplingParams
(answer,) = LLM(sys.argv[1]).generate("Hello", SamplingParams(max_tokens=8, temperature=0))
print([answer.token_ids, int("transformers" in sys.modules)])
"""


@pytest.fixture
def described(monkeypatch, tmp_path):
    """As in a new process. It lists the configs that are really read."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    others = {name: each for name, each in sys.modules.items() if name != "transformers"}
    monkeypatch.setattr(description, "sys", SimpleNamespace(modules=others))
    read, configs = description._read, []
    monkeypatch.setattr(description, "_read", lambda *x: configs.append(x) or read(*x))
    return configs


@pytest.mark.slow
def test_the_second_run_answers_without_transformers(tiny, tmp_path):
    (answer,) = LLM(tiny()).generate("Hello", SamplingParams(max_tokens=8, temperature=0))
    command = [sys.executable, "-c", GENERATE, tiny()]
    for imported in 1, 0:
        output = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": tmp_path})
        assert json.loads(output) == [answer.token_ids, imported]


@pytest.mark.slow
def test_every_family_comes_back_as_it_was_read(tiny, described):
    for variant in VARIANTS:
        first = Model(tiny(variant)).spec
        described.clear()
        assert (Model(tiny(variant)).spec, described) == (first, []), variant


def test_another_config_or_context_is_read_anew(tiny, tmp_path, described):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    assert [Model(folder, context=each).spec.context for each in (32, 48)] == [32, 48]
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.5}))
    assert Model(folder, context=32).spec.head.norm.eps == 0.5


def test_a_damaged_or_unwritable_cache_costs_only_time(tiny, tmp_path, described, monkeypatch):
    expected = Model(tiny()).spec
    (entry,) = (tmp_path / "quantkit").iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert Model(tiny()).spec == expected
    monkeypatch.setenv("XDG_CACHE_HOME", str(entry))  # a file
    assert Model(tiny()).spec == expected
    assert len(described) == 3


def test_an_entry_cannot_call_anything_else(tiny, tmp_path, described):
    expected, made = Model(tiny()).spec, tmp_path / "made"
    (entry,) = (tmp_path / "quantkit").iterdir()
    entry.write_text(
        json.dumps({"module": "os", "class": "mkdir", "fields": [["path", str(made)]]})
    )
    assert (Model(tiny()).spec, made.exists()) == (expected, False)


def test_only_the_latest_are_kept(tiny, tmp_path, described, monkeypatch):
    monkeypatch.setattr(description, "_MOST_KEPT", 2)
    for context in range(20, 25):
        Model(tiny(), context=context)
    assert len([*(tmp_path / "quantkit").iterdir()]) == 2
