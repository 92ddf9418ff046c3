import json
from itertools import count

import pytest

from quantkit import quantize
from quantkit.evaluation.verdict import Verdict
from quantkit.pipeline import run

SENTENCE = "the a model rounds each weight to its nearest code and moves on, 42 times (or more)."


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """A JSONL file of eight rows of a few hundred bytes."""
    words = SENTENCE.split()
    rows = [" ".join(words[(i * j * j + j) % len(words)] for j in range(60)) for i in range(8)]
    path = tmp_path_factory.mktemp("data") / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
    return path


@pytest.fixture
def convert(tmp_path, text, monkeypatch):
    """`quantize` with a small calibration, giving the folder. It skips the verdict and the card,
    which take most of a tiny run and have tests of their own."""
    blank = Verdict(kl=0, kl_stderr=0, top1=0, perplexity=0, base_perplexity=0, tokens=0, text="")
    monkeypatch.setattr(run, "judge", lambda *args, **options: blank)
    monkeypatch.setattr(run, "write_card", lambda *args, **options: None)
    folders = (tmp_path / f"out-{i}" for i in count())

    def call(model, recipe="int4", **options):
        defaults = {"out": next(folders), "data": text, "samples": 8, "seq_len": 64}
        return quantize(model, recipe, **defaults | options).out

    return call
