"""Choosing a device. GPUs are pretended, as far as torch's questions about them go."""

import logging
import sysconfig

import numpy as np
import pytest
import torch

from quantkit import QuantkitError
from quantkit.kernels.free_memory import free_on
from quantkit.kernels.select import choose_build, serving_device
from quantkit.runtime.sampling import filters
from quantkit.runtime.startup import EngineConfig


@pytest.fixture
def gpus(monkeypatch):
    def pretend(*capabilities):
        for name, answer in {
            "is_available": lambda: bool(capabilities),
            "device_count": lambda: len(capabilities),
            "current_device": lambda: 0,
            "get_device_capability": lambda device: capabilities[device.index],
            "get_device_name": lambda device: "Pretend",
            "mem_get_info": lambda device: (10**9, 2 * 10**9),
        }.items():
            monkeypatch.setattr(torch.cuda, name, answer)
        for name in "TRITON_INTERPRET", "QUANTKIT_KERNELS":
            monkeypatch.delenv(name, raising=False)

    return pretend


@pytest.mark.parametrize(
    ("name", "device"),
    [("auto", "cuda:0"), ("cuda", "cuda:0"), ("cuda:1", "cuda:1"), ("cpu", "cpu")],
)
def test_a_gpu_is_taken_when_there_is_one(gpus, name, device):
    gpus((9, 0), (8, 6))
    assert serving_device(name) == torch.device(device)


@pytest.mark.parametrize("name", ["cuda:1", "cuda:x", "gpu"])
def test_a_device_that_is_not_there_is_refused_with_the_choices(gpus, name):
    gpus((9, 0))
    with pytest.raises(QuantkitError, match="Use auto or cpu or cuda:0"):
        serving_device(name)


def test_without_a_gpu_auto_is_the_cpu(gpus):
    gpus()
    assert serving_device("auto").type == "cpu"
    with pytest.raises(QuantkitError, match="no device 'cuda'"):
        serving_device("cuda")


@pytest.mark.parametrize(
    ("capability", "setting", "cause"),
    [
        ((7, 5), {}, "Ampere"),
        ((9, 0), {"QUANTKIT_KERNELS": "reference"}, "only on the CPU"),
        ((9, 0), {"TRITON_INTERPRET": "1"}, "TRITON_INTERPRET"),
        ((9, 0), {"PATH": "", "CC": ""}, "C compiler"),
    ],
)
def test_an_unusable_gpu_is_never_passed_over_quietly(
    gpus, monkeypatch, caplog, capability, setting, cause
):
    gpus(capability)
    for name, value in setting.items():
        monkeypatch.setenv(name, value)
    with caplog.at_level(logging.WARNING):
        assert serving_device("auto").type == "cpu"
    assert cause in caplog.text
    with pytest.raises(QuantkitError, match=f"{cause}.*--device cpu"):
        serving_device("cuda")


def test_a_python_without_its_headers_takes_the_cpu(gpus, monkeypatch, caplog, tmp_path):
    gpus((9, 0))
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    assert serving_device("auto").type == "cpu"
    assert "Python.h" in caplog.text


def test_triton_on_the_cpu_needs_its_interpreter(gpus, monkeypatch):
    gpus()
    monkeypatch.setenv("QUANTKIT_KERNELS", "triton")
    with pytest.raises(QuantkitError, match="TRITON_INTERPRET=1"):
        choose_build(torch.device("cpu"))


def test_the_pool_is_sized_by_the_gpus_free_memory(gpus, tiny):
    model = tiny()
    gpus((9, 0))
    gpu = torch.device("cuda:0")
    assert 890 < EngineConfig(model)._pool_blocks(gpu, 10**6, 10**7, free_on(gpu)) < 900
    with pytest.raises(QuantkitError, match="MB that are free"):  # sampling needs the rest
        EngineConfig(model, kv_memory="1GB")._pool_blocks(gpu, 10**6, 10**7, free_on(gpu))


def test_the_host_picks_tokens_beside_a_gpu_whose_kernels_were_named(gpus, monkeypatch):
    gpus((9, 0))
    monkeypatch.setenv("QUANTKIT_KERNELS", "triton")
    monkeypatch.setattr(filters, "_kernels", filters._kernels.__wrapped__)
    assert choose_build(serving_device("cuda")) == "triton"
    assert filters.Candidates(None, np.array([0, 1], np.float32)).draw(0.5) == 1
