from dataclasses import replace

import pytest

pytest.importorskip("triton", reason="Triton runs only on Linux")

import interpreter
from gpu_table import HERE


@pytest.fixture(autouse=True)
def triton_kernels(monkeypatch):
    monkeypatch.setenv("QUANTKIT_KERNELS", "triton")
    if HERE.interpreted:
        interpreter.hasten(monkeypatch)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """A target with bfloat16 and inline PTX."""
    if HERE.interpreted:
        interpreter.complete(monkeypatch)
    return replace(HERE, interpreted=False)
