"""quantkit's own quality gate, through the real commands."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from tiny import SMOL

from quantkit.kernels.cpu.library import available

GATE = Path(__file__).parent / "gate"
TEXTS = Path(__file__).parents[2] / "docs/examples"
CALIBRATION = "--data", TEXTS / "calibration.txt", "--samples", 12, "--seq-len", 128

pytestmark = [pytest.mark.slow, pytest.mark.real]


def quantkit(*arguments):
    command = [sys.executable, "-m", "quantkit", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def check(model, *options, baseline=GATE / "baseline.json"):
    """The exit status, and the outcome."""
    done = quantkit("check", model, "--baseline", baseline, "--json", *options)
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    out = tmp_path_factory.mktemp("gate") / "int4"
    done = quantkit("quantize", SMOL, *CALIBRATION, "-o", out)
    assert done.returncode == 0, done.stderr
    return out


def test_the_default_recipe_holds_its_baseline(checkpoint):
    status, outcome = check(checkpoint)
    assert status == 0, outcome


def test_plain_rounding_fails(tmp_path):
    done = quantkit("quantize", SMOL, "-r", "rtn", "-o", tmp_path / "rtn")
    assert done.returncode == 0, done.stderr
    status, outcome = check(tmp_path / "rtn")
    assert (status, outcome["status"]) == (1, "worse")


def test_one_layer_with_doubled_scales_fails(checkpoint, tmp_path):
    damaged = shutil.copytree(checkpoint, tmp_path / "damaged")
    tensors = load_file(checkpoint / "model.safetensors")
    for name in tensors:
        if ".layers.15." in name and name.endswith(".weight_scale"):
            tensors[name] = 2 * tensors[name]
    save_file(tensors, damaged / "model.safetensors")
    status, outcome = check(damaged)
    assert (status, outcome["status"]) == (1, "worse")


def test_every_cpu_build_holds_a_baseline_from_the_fastest(checkpoint, tmp_path, monkeypatch):
    baseline = tmp_path / "baseline.json"
    data = ("--data", TEXTS / "held-out.txt", "--seq-len", 128, "--windows", 4)
    assert check(checkpoint, *data, "--update", baseline=baseline)[0] == 0
    for build in available():
        monkeypatch.setenv("QUANTKIT_KERNELS", build)
        status, outcome = check(checkpoint, baseline=baseline)
        assert status == 0, (build, outcome)
