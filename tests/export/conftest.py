import os
import shutil
import subprocess
import sys
from functools import cache
from itertools import count
from pathlib import Path

import pytest
from checkpoints import INT4, without_report
from tiny import save_tiny

from quantkit import Recipe, quantize
from quantkit.export import run as exporter

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
RECIPES = {
    "int4": {"scheme": INT4},
    "int4-64": {"scheme": INT4 | {"group_size": 64}},
    "int4-sym-64": {"scheme": {"bits": 4, "group_size": 64}},
    "int4-row": {"scheme": INT4 | {"group_size": "row"}},
    "int8": {"scheme": {"bits": 8}},
    "int8-zeros": {"scheme": INT4 | {"bits": 8}},
    **{f"int{bits}-sym": {"scheme": {"bits": bits, "group_size": 32}} for bits in (2, 3, 5, 6)},
    **{f"int{bits}": {"scheme": INT4 | {"bits": bits}} for bits in (2, 3, 5, 6)},
    **{f"int{bits}-row": {"scheme": {"bits": bits, "group_size": "row"}} for bits in (3, 6)},
    **{f"Q{bits}_K": {"scheme": {"bits": bits, "type": "k-quant"}} for bits in range(2, 7)},
    "tables": {"scheme": {"bits": 4}, "embedding": {"bits": 4}, "head": {"bits": 5}},
    "plain-nvfp4": {"scheme": {"bits": 4, "type": "float"}},
    "plain-mxfp4": {"scheme": {"bits": 4, "type": "float", "group_size": 32}},
    "w8a8": {"scheme": {"bits": 8, "activations": "dynamic"}},
    "w8a8-static": {"scheme": {"bits": 8, "activations": "static"}},
    "fp8": {"scheme": {"bits": 8, "type": "float"}},
    "kv": {"scheme": INT4, "kv_cache": "fp8"},
    "float-experts": {"scheme": INT4, "ignore": ["experts"]},
    "pruned": {"scheme": INT4, "passes": ["prune"]},
    "mixed": {
        "scheme": INT4,
        "overrides": [{"sites": ["down"], "scheme": {"bits": 8}}],
        "ignore": ["layers.1.self_attn.k_proj"],
    },
}


@pytest.fixture(scope="session")
def quantized(tiny, tmp_path_factory):
    """quantized(variant or folder, recipe) is a shared checkpoint, with no quality report."""
    text = tmp_path_factory.mktemp("data") / "text.txt"
    text.write_text(" ".join(f"row {i * i} of {i % 7} codes" for i in range(100)))

    @cache
    def make(variant="llama", recipe="int4"):
        source = tiny(variant) if isinstance(variant, str) else variant
        recipe = Recipe(**RECIPES[recipe]) if recipe in RECIPES else recipe
        options = {"out": tmp_path_factory.mktemp("quantized"), "samples": 4, "seq_len": 64}
        with without_report():
            return quantize(source, recipe, data=text, **options).out

    return make


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """A folder with a checkpoint for each case of packers.py."""
    root = tmp_path_factory.mktemp("packed")
    source = save_tiny(root / "source", intermediate_size=192, attention_bias=True)
    command = [sys.executable, Path(__file__).parents[1] / "packers.py", source, root]
    done = subprocess.run(command, capture_output=True, text=True, cwd=root, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return root


@pytest.fixture
def export(tmp_path, monkeypatch):
    """`export` to a new place. It skips the closing comparison unless it is asked for."""
    places, compare = (tmp_path / f"export-{i}" for i in count()), exporter.compare

    def call(model, kind, compared=False, **options):
        monkeypatch.setattr(exporter, "compare", compare if compared else lambda *_: None)
        return exporter.export(model, kind, next(places), **options)

    return call


@pytest.fixture
def copy(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")
