import json
from itertools import count

import pytest
from checkpoints import without_report

from quantkit import quantize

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
def convert(tmp_path, text):
    """`quantize` with a small calibration and no quality report, giving the folder."""
    folders = (tmp_path / f"out-{i}" for i in count())

    def call(model, recipe="int4", **options):
        defaults = {"out": next(folders), "data": text, "samples": 8, "seq_len": 64}
        return quantize(model, recipe, **defaults | options).out

    with without_report():
        yield call
