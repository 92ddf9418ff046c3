"""Baselines whose token ids change, or do not, when text is split as tokenizer.json says."""

import json
import shutil

import pytest
from tiny import SPECIAL
from tokenizers import Tokenizer as Core
from tokenizers import decoders, models, normalizers, pre_tokenizers

from quantkit.evaluation import gate
from quantkit.models.tokenizer import Tokenizer
from quantkit.models.tokenizer_files import load_by_class


def save_tokenizer(folder, **steps):
    """It names GPT-2's class, which has none of `steps`."""
    letters = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Core(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    for name, step in steps.items():
        setattr(core, name, step)
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture
def check(model, text, tmp_path, run):
    def call(*options, status=0):
        given = ("--baseline", tmp_path / "baseline.json", "--data", text, "--seq-len", 100)
        return " ".join(run("check", model, *given, *options, status=status).stderr.split())

    return call


@pytest.fixture
def record_as_0_2_0(check, tmp_path, monkeypatch):
    def call():
        with monkeypatch.context() as patch:
            patch.setattr(gate, "Tokenizer", lambda folder: Tokenizer(folder, load_by_class))
            check("--update")
        content = json.loads((tmp_path / "baseline.json").read_text())
        del content["token_ids_sha256"], content["serving"]
        (tmp_path / "baseline.json").write_text(json.dumps(content | {"format_version": 1}))

    return call


def test_an_old_baseline_with_as_many_other_ids_says_why(model, check, record_as_0_2_0):
    save_tokenizer(model, normalizer=normalizers.Replace("e", "E"))
    record_as_0_2_0()
    said = check(status=2)
    assert "The tokenizer itself has not changed" in said
    assert "--update" in said
    check("--update")
    check()


def test_an_old_baseline_with_the_same_ids_holds(model, check, record_as_0_2_0):
    """The class adds <|endoftext|> to the vocabulary, so the tokenizer's digest does change."""
    save_tokenizer(model, normalizer=normalizers.Replace("Z", "z"))
    record_as_0_2_0()
    check()


def test_an_old_baseline_still_notices_another_tokenizer(model, check, record_as_0_2_0):
    record_as_0_2_0()
    save_tokenizer(model, normalizer=normalizers.Replace("e", "E"))
    assert "is not that of" in check(status=2)


def test_a_new_baseline_tells_other_ids_from_another_vocabulary(model, check):
    save_tokenizer(model)
    check("--update")
    save_tokenizer(model, normalizer=normalizers.Replace("e", "E"))
    assert "gives the data other token ids" in check(status=2)
    save_tokenizer(model, decoder=decoders.Fuse())
    assert "same token ids, but the vocabulary differs" in check(status=2)
