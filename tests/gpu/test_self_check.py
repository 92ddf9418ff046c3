"""What `--device auto` does the first time that a GPU meets a model's shape."""

import pytest
from gpu_table import HERE
from tiny import save_tiny

from quantkit.kernels.gpu import self_check, target
from quantkit.kernels.gpu.backend import GpuBackend
from quantkit.kernels.gpu.self_check import SelfCheck
from quantkit.kernels.select import open_backend
from quantkit.models.model import Model

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def first_time(monkeypatch, tmp_path):
    monkeypatch.setattr(self_check, "_records", lambda: tmp_path / "records")
    monkeypatch.setattr(target, "_kept_plain", set())
    monkeypatch.setattr(self_check, "_failed", set())
    if HERE.interpreted:
        monkeypatch.setattr(self_check, "_PROMPT", 4)
        monkeypatch.setattr(self_check, "_DECODED", 1)


@pytest.fixture
def runs(monkeypatch):
    """runs(spoil) lists the back ends that are checked. `spoil` may change their hidden states."""

    def watch(spoil=lambda target, hidden: hidden):
        class Watched(GpuBackend):
            def __init__(self, model, *arguments, **options):
                super().__init__(model, *arguments, **options)
                seen.append((len(model.spec.sublayers), self._target.hopper))

            def forward(self, chunks):
                return spoil(self._target, super().forward(chunks))

        seen = []
        monkeypatch.setattr(self_check, "GpuBackend", Watched)
        return seen

    return watch


def choose(folder):
    return SelfCheck(Model(folder), "float", [], 1).choose(HERE)


def test_sound_kernels_are_checked_once_for_each_shape(tiny, tmp_path, runs, caplog):
    seen = runs()
    deeper = save_tiny(tmp_path / "deeper", num_hidden_layers=3)
    wider = save_tiny(tmp_path / "wider", intermediate_size=256)
    assert [choose(folder) for folder in (tiny(), deeper, wider)] == [HERE] * 3
    assert seen == [(2, HERE.hopper)] * 2
    assert not caplog.text


@pytest.mark.skipif(not HERE.hopper, reason="other GPUs have no second choice")
def test_hoppers_own_paths_are_dropped_if_only_they_are_wrong(tiny, runs, caplog):
    seen = runs(lambda target, hidden: hidden.roll(1, 1) if target.hopper else hidden)
    for _ in range(2):
        caplog.clear()
        assert not choose(tiny()).hopper
        assert "without TMA" in caplog.text
    assert seen == [(2, True), (2, False)]


@pytest.mark.skipif(not HERE.hopper, reason="other GPUs keep no fault")
def test_a_passing_error_is_not_held_against_the_next_start(tiny, runs):
    errors = [OSError("No space left on device")]

    def fail_once(target, hidden):
        if errors:
            raise errors.pop()
        return hidden

    runs(fail_once)
    assert [choose(tiny()).hopper for _ in range(2)] == [False, True]


def fail(target, hidden):
    raise RuntimeError("CUDA error: an illegal memory access")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(fail, "illegal memory access"), (lambda target, hidden: hidden / 0, "nan%")],
)
def test_kernels_that_are_wrong_either_way_give_way_to_the_cpu(tiny, runs, caplog, spoil, cause):
    runs(spoil)
    assert choose(tiny()) is None
    assert cause in caplog.records[-1].message
    assert "runs on the CPU" in caplog.records[-1].message
    runs()
    assert choose(tiny("qwen3")) is None  # or the models of one run would be on two devices
    if not HERE.interpreted:
        assert open_backend(Model(tiny())).device.type == "cpu"
        assert open_backend(Model(tiny()), "cuda").device.type == "cuda"
