import logging

import pytest
import torch
from tiny import VARIANTS, random_tokens, transformers_logits

from quantkit import QuantkitError
from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.threads import cgroup_cores, default_threads
from quantkit.kernels.select import open_backend
from quantkit.models.model import Model
from quantkit.models.ops import Chunk


def served_logits(backend, tokens, pieces):
    backend.allocate(8).fill_(0xFF)
    results, start = [], 0
    for size in pieces:
        hidden = backend.forward([Chunk(tokens[start : start + size], start, [5, 0, 7, 2], size)])
        results.append(backend.logits(hidden).clone())
        start += size
    return torch.cat(results)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_back_end_matches_transformers(tiny, variant, monkeypatch):
    tokens = random_tokens(50)
    expected = transformers_logits(tiny(variant), tokens)
    for build in [*library.available(), "reference"]:
        monkeypatch.setenv("QUANTKIT_KERNELS", build)
        backend = open_backend(Model(tiny(variant)))
        assert build in backend.name
        actual = served_logits(backend, tokens, [17, 1, 1, 31])
        torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)  # the cache is 16-bit


def test_only_the_rows_asked_for_come_back(tiny):
    backend = open_backend(Model(tiny()))
    backend.allocate(3)

    def run(*outputs):
        chunks = [Chunk(random_tokens(5, i), 0, [i], count) for i, count in enumerate(outputs)]
        return backend.forward(chunks).clone()

    assert torch.equal(run(2, 0, 1), run(5, 5, 5)[[3, 4, 14]])


def test_a_missing_compiler_is_announced(tiny, monkeypatch, caplog):
    monkeypatch.setattr(library, "available", list)
    with caplog.at_level(logging.WARNING):
        assert "reference" in open_backend(Model(tiny())).name
    assert "slow reference back end" in caplog.text


def test_forcing_an_unknown_build_lists_the_choices(tiny, monkeypatch):
    monkeypatch.setenv("QUANTKIT_KERNELS", "sse9")
    with pytest.raises(QuantkitError, match=r"'sse9'.*portable, reference"):
        open_backend(Model(tiny()))


def test_an_fp8_cache_is_refused_without_scales(tiny):
    with pytest.raises(QuantkitError, match="--kv fp8"):
        open_backend(Model(tiny()), kv_cache="fp8")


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
