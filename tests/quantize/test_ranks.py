"""`quantize` on several ranks, against one process."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import torch
from checkpoints import without_report
from forked_ranks import hosts, on_ranks
from safetensors.torch import load_file, save_file

from quantkit import QuantkitError, Recipe, quantize
from quantkit.calibration import distributed
from quantkit.calibration.distributed import ShardedRunner
from quantkit.calibration.runner import Runner
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.distributed.group import given_ranks, open_group
from quantkit.formats.workspace import Workspace
from quantkit.models.model import Model

pytestmark = pytest.mark.slow


def sharded(rank, model, recipe="int4", kill=None, **options):
    """As the fixture `convert`. `kill` is a rank, and the sublayer during which it dies."""
    advance, advanced = Runner.advance, []

    def watched(self, *args):
        if not self.level:  # it ranks sites or layers, which rank 0 does alone
            return advance(self, *args)
        if kill == (rank, self.index):
            os.kill(os.getpid(), signal.SIGKILL)
        advanced.append((self.index, sum(len(batch.tokens) for batch in self.batches)))
        return advance(self, *args)

    Runner.advance = watched
    options = {"out": "out", "samples": 8, "seq_len": 64, "threads": 1} | options
    with without_report():
        return quantize(model, recipe, device="cpu", distributed=True, **options), advanced


def gather(rank, folder, rows):
    """The statistics of the first two sublayers, whose weights stay as they are."""
    model, seen = Model(folder), []
    with (
        open_group(given_ranks()[1], "cpu", 1) as group,
        group.claim(Workspace(f"ranks-{group.size}"), {}) as workspace,
    ):
        own = ShardedRunner(group, model.spec, rows, StatsLevel.FLOAT_OUTPUTS, workspace.folder)
        own.start(model.load(model.spec.embedding))
        for sublayer in model.spec.sublayers[:2]:
            weights = model.load(sublayer)
            first, second = (own.observe(site, weights, weights) for site in sublayer.sites)
            own.advance(weights, weights)
            for s in first, second:
                seen += [s.hessian(), s.cross, s.magnitude, s.peak, s.sample]
            seen += second.kv_peaks.values()
        own.forget(own.index)
    return seen


@pytest.mark.parametrize("lengths", [(5, 500, 200, 411, 3, 512, 77, 490), (300, 9)])
def test_the_sums_of_three_ranks_are_those_of_one_process(tiny, tmp_path, lengths):
    """The first rows are too many to sample every token. The second leave a rank with none."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 259, (n,), generator=generator).tolist() for n in lengths]
    [expected] = on_ranks([tmp_path], gather, tiny(), rows)
    found, *_ = on_ranks([tmp_path] * 3, gather, tiny(), rows)
    assert len(expected) == 22
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max())


def exactly(rank, *args, **options):
    """With statistics on so coarse a grid that their sums are exact in any order.

    Otherwise a weight that is nearly a tie may round the other way, and change all after it.
    """
    add = Statistics.add

    def coarsely(statistics, x, target=None, emphasis=None):
        weight = 1 if emphasis is None else emphasis
        coarse = [
            (8 * weight * y).clamp(-127, 127).round() / 8 for y in (x, target) if y is not None
        ]
        add(statistics, *coarse)

    Statistics.add = coarsely
    distributed.BATCH_TOKENS = 1
    return sharded(rank, *args, **options)


@pytest.mark.parametrize(
    ("variant", "recipe", "options"),
    [
        ("llama", "int4", {"data": None, "samples": 5, "kv": "fp8"}),
        ("llama", "mixed", {"bits": 5}),
        ("llama", "rtn", {}),
        ("llama", "prune", {"group_size": 32}),
        ("llama", Recipe(passes=[{"prune": {"layers": 1}}]), {}),
        ("qwen2", "awq", {}),
        ("glm4_moe", "int4", {}),
        ("gpt_oss", "smoothquant-static", {}),
        ("gpt2", "gptq", {}),
        ("gemma3", "smoothquant-static", {}),
        ("gemma4-per-layer", "int4", {"kv": "fp8"}),
        ("phi3-longrope", "fp8", {"kv": "fp8", "data": None, "samples": 1}),
    ],
)
def test_two_hosts_write_what_one_process_does(tiny, text, tmp_path, variant, recipe, options):
    options, places = {"data": text} | options, hosts(tmp_path, 2)
    (result, ours), (told, theirs) = on_ranks(places, exactly, tiny(variant), recipe, **options)
    assert result == told
    assert [[path.name for path in place.iterdir()] for place in places] == [["out"], []]
    if result.calibration_samples > 1:
        assert ours[0][1] + theirs[0][1] == result.calibration_tokens > 1.5 * ours[0][1]
    on_ranks([tmp_path], exactly, tiny(variant), recipe, **options)
    for path in (tmp_path / "out").iterdir():
        assert (places[0] / "out" / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.mark.parametrize("victim", [0, 1])
def test_a_run_that_lost_a_rank_resumes_to_the_same_bytes(tiny, text, tmp_path, victim):
    places = hosts(tmp_path, 2)
    on_ranks(places, sharded, tiny(), data=text, out="unbroken")
    first, second = on_ranks(places, sharded, tiny(), data=text, kill=(victim, 2))
    assert second is None
    assert "Rank 1 was killed" in str(first) if victim else first is None
    for _, advanced in on_ranks(places, sharded, tiny(), data=text):
        assert [index for index, _ in advanced] == [2, 3]
    out, unbroken = (places[0] / name / "model.safetensors" for name in ("out", "unbroken"))
    assert out.read_bytes() == unbroken.read_bytes()


@pytest.mark.parametrize("change", ["lost files", "more ranks"])
def test_work_that_a_rank_cannot_resume_is_done_again(tiny, text, tmp_path, change):
    places = hosts(tmp_path, 3)
    on_ranks(places[:2], sharded, tiny(), data=text, kill=(0, 2))
    if change == "lost files":
        shutil.rmtree(places[1] / "out.partial")
        places.pop()
    for _, advanced in on_ranks(places, sharded, tiny(), data=text):
        assert [index for index, _ in advanced] == [0, 1, 2, 3]


def test_only_the_driver_needs_the_model_the_recipe_and_the_data(tiny, text, tmp_path):
    places = hosts(tmp_path, 2)
    shutil.copytree(tiny(), places[0] / "model")
    shutil.copy(text, places[0] / "data.txt")
    recipe = Recipe(scheme={"bits": 4}, mean_bits=5, passes=[{"prune": {"layers": 1}}, "gptq"])
    (places[0] / "own.yaml").write_text(str(recipe))
    results = on_ranks(places, sharded, "model", "own.yaml", data="data.txt", group_size=32)
    (result, _), (told, advanced) = results
    assert result == told
    assert [index for index, _ in advanced] == [0, 1, 2, 3, 0, 1]
    assert not any(places[1].iterdir())


def test_a_host_with_other_weights_under_the_same_name_is_named(tiny, tmp_path):
    places = hosts(tmp_path, 2)
    for place in places:
        file = shutil.copytree(tiny(), place / "model") / "model.safetensors"
    save_file({name: x * 2 for name, x in load_file(file).items()}, file, {"format": "pt"})
    error, _ = on_ranks(places, sharded, "model")
    assert isinstance(error, QuantkitError)
    assert "Rank 1 has stopped: model is not the model that rank 0 has" in str(error)


def test_under_torchrun_one_rank_prints_and_writes(tiny, text, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command = ["-m", "quantkit", "quantize", tiny(), "--data", text, "--samples=8", "--seq-len=64"]
    command += ["-o", "out", "--device=cpu", "--json"]
    done = subprocess.run(
        launcher + command, cwd=tmp_path, capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stderr
    assert 0 < json.loads(done.stdout)["kl"] < 0.2
    assert done.stderr.count("2 ranks divide") == done.stderr.count("Using group size") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
