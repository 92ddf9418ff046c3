import logging

import pytest
import torch
from checkpoints import read_logits, with_kv_scales, with_pool
from tiny import VARIANTS, random_tokens, transformers_logits

from quantkit import QuantkitError
from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.threads import cgroup_cores, default_threads
from quantkit.kernels.reference import ReferenceOps
from quantkit.kernels.select import open_backend
from quantkit.models.model import Model
from quantkit.models.ops import Chunk


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_back_end_matches_transformers(tiny, variant, monkeypatch):
    tokens = random_tokens(50)
    expected = transformers_logits(tiny(variant), tokens)
    for build in [*library.available(), "reference"]:
        monkeypatch.setenv("QUANTKIT_KERNELS", build)
        backend = open_backend(Model(tiny(variant)))
        assert build in backend.name
        actual = read_logits(with_pool(backend), tokens, [17, 1, 1, 31])
        torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)  # the cache is 16-bit


def test_only_the_rows_asked_for_come_back(tiny):
    backend = open_backend(Model(tiny()))
    backend.allocate(3)

    def run(*outputs):
        chunks = [Chunk(random_tokens(5, i), 0, [i], count) for i, count in enumerate(outputs)]
        return backend.forward(chunks).clone()

    assert torch.equal(run(2, 0, 1), run(5, 5, 5)[[3, 4, 14]])


@pytest.mark.parametrize("variant", ["qwen3_5", "deepseek_v3"])
@pytest.mark.parametrize("build", ["portable", "reference"])
def test_a_chunk_with_no_tokens_changes_nothing(tiny, monkeypatch, variant, build):
    monkeypatch.setenv("QUANTKIT_KERNELS", build)
    backend, chunk = with_pool(open_backend(Model(tiny(variant)))), Chunk([5, 6, 7], 0, [0])
    expected = backend.forward([chunk]).clone()
    assert torch.equal(backend.forward([Chunk([], 0, [1], 0), chunk]), expected)


def test_a_missing_compiler_is_announced(tiny, monkeypatch, caplog):
    monkeypatch.setattr(library, "available", list)
    with caplog.at_level(logging.WARNING):
        assert "reference" in open_backend(Model(tiny())).name
    assert "slow reference back end" in caplog.text


def test_forcing_an_unknown_build_lists_the_choices(tiny, monkeypatch):
    monkeypatch.setenv("QUANTKIT_KERNELS", "sse9")
    with pytest.raises(QuantkitError, match=r"'sse9'.*portable, reference"):
        open_backend(Model(tiny()))


def test_an_fp8_cache_with_no_calibration_takes_a_scale_of_1_and_says_so(tiny, tmp_path, caplog):
    def logits(folder):
        backend = open_backend(Model(folder), kv_cache="fp8")
        return read_logits(with_pool(backend), random_tokens(20), [19, 1])

    expected = logits(with_kv_scales(tiny(), tmp_path / "scaled", 1.0))
    assert not caplog.text
    assert torch.equal(logits(tiny()), expected)
    assert "no calibrated KV scales" in caplog.text


def test_the_reference_back_end_runs_on_the_threads_asked_for(tiny, monkeypatch):
    before, seen, linear = torch.get_num_threads(), set(), ReferenceOps.linear

    def watched(*arguments):
        seen.add(torch.get_num_threads())
        return linear(*arguments)

    monkeypatch.setenv("QUANTKIT_KERNELS", "reference")
    monkeypatch.setattr(ReferenceOps, "linear", watched)
    read_logits(with_pool(open_backend(Model(tiny()), threads=before + 1)), [5], [1])
    assert seen == {before + 1}
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        (
            "4:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            0.5,
        ),
    ],
)
def test_cgroup_quotas_are_read(tmp_path, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_cores(tmp_path / "sys/fs/cgroup", tmp_path / "proc/self/cgroup") == cores


@pytest.mark.parametrize(("mask", "quota", "threads"), [(3, 8, 3), (64, 4, 4), (64, 0.2, 1)])
def test_threads_follow_affinity_and_quota(monkeypatch, mask, quota, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(mask)), raising=False)
    monkeypatch.setattr("quantkit.kernels.cpu.threads.cgroup_cores", lambda: quota)
    assert default_threads() == threads
