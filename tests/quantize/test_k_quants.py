"""Quantizing to llama.cpp's K-quants, and running the checkpoints."""

import logging

import pytest
import torch
from checkpoints import TOKENS, read_logits, reference_logits, with_pool, without_report
from click.testing import CliRunner
from tiny import save_tiny
from transformers import AutoModelForCausalLM

from quantkit import QuantkitError, Recipe, quantize
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.cli import main
from quantkit.formats import compressed
from quantkit.formats.k_quants import K_QUANTS, scale_rows
from quantkit.formats.layouts import written_layout
from quantkit.kernels.select import open_backend
from quantkit.models.general.model import GeneralModel
from quantkit.models.model import Model
from quantkit.passes.clip import Clip
from quantkit.passes.problem import Problem
from quantkit.passes.rounding import Gptq, Rtn
from quantkit.pipeline.plan import make_plan
from quantkit.recipe import resolve

BITS = pytest.mark.parametrize("bits", K_QUANTS)
GENERATOR = torch.Generator().manual_seed(0)
WEIGHT = torch.randn(24, 512, generator=GENERATOR) / 50 + 0.005
INPUTS = torch.randn(1024, 512, generator=GENERATOR).cumsum(1) / 20


def rounded(bits, *passes, weight=WEIGHT):
    statistics = Statistics(512, 0, len(INPUTS), StatsLevel.HESSIAN, torch.device("cpu"))
    statistics.add(INPUTS)
    problem = Problem(
        "site", weight.clone(), K_QUANTS[bits], torch.bfloat16, statistics, None, False, 0.01, True
    )
    for step in passes:
        step.apply(problem)
    return problem.result


@BITS
def test_each_pass_lowers_the_error(bits):
    def error(inputs, *passes):
        return (inputs @ (rounded(bits, *passes).dequantize() - WEIGHT).T).norm()

    plain = error(torch.eye(512), Rtn())
    assert plain < 1.7 / 2**bits * WEIGHT.norm()
    assert error(torch.eye(512), Clip(), Rtn()) < 0.98 * plain
    assert error(INPUTS, Clip(), Gptq()) < 0.5 * error(INPUTS, Clip(), Rtn())
    # Feedback that forgot the minimums would move whole groups.
    assert error(torch.eye(512), Clip(), Gptq()) < 1.6 * plain


@BITS
def test_odd_rows_stay_finite_and_survive_storage(bits):
    weight = WEIGHT.clone()
    weight[0], weight[1], weight[2], weight[3, :32] = 0, 0.3, -0.3, 0
    weight[4] *= 1e-9
    weight[5, 7] = 900
    coded = scale_rows(rounded(bits, Clip(), Rtn(), weight=weight), torch.full((24,), 1.7))
    stored = written_layout(coded.scheme).unpack(24, 512, compressed.encode(coded).__getitem__)
    assert torch.equal(stored.dequantize(), coded.dequantize())
    torch.testing.assert_close(coded.dequantize()[:3], 1.7 * weight[:3], atol=1e-6, rtol=0.05)
    assert not coded.dequantize()[0].any()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """256 divides the inputs of every site but down."""
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_hidden_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("source"), dtype=torch.bfloat16, **sizes)


def quantized(source, out, bits=4, *also):
    schemes = {key: {"bits": bits, "type": "k-quant"} for key in ("scheme", *also)}
    with without_report():
        return quantize(source, Recipe(**schemes), out=out).out


@pytest.mark.parametrize(("bits", "other"), [(3, 4), (4, 4), (5, 5), (6, 8)])
def test_other_widths_take_blocks_of_32(source, tmp_path, caplog, bits, other):
    with caplog.at_level(logging.INFO, "quantkit"):
        model = Model(quantized(source, tmp_path / "out", bits))
    schemes = [str(model.scheme(site.projections[0])) for site in model.spec.sites]
    assert schemes == [f"Q{bits}_K"] * 3 + [f"int{other}, group 32"]
    assert f"layers.0.down will be Q{other}_0" in caplog.text


def test_the_kernels_run_it_decoded(source, tmp_path, caplog):
    folder = quantized(source, tmp_path / "out", 4, "embedding", "head")
    with caplog.at_level(logging.INFO, "quantkit"):
        backend = with_pool(open_backend(Model(folder), "cpu", 1))
    expected = reference_logits(folder)
    assert (read_logits(backend, TOKENS, [48]) - expected).norm() < 0.02 * expected.norm()
    assert "decoded to fp16" in caplog.text


def test_transformers_refuses_it_loudly(source, tmp_path):
    with pytest.raises(ValueError, match="k-quant"):
        AutoModelForCausalLM.from_pretrained(quantized(source, tmp_path / "out"))


def test_a_model_that_cannot_be_exported_is_refused_at_once(source):
    settings = resolve(Recipe(scheme={"bits": 4, "type": "k-quant"}), None, None, None)
    assert "llama.cpp" in make_plan(Model(source), settings).loads_in
    with pytest.raises(QuantkitError, match="K-quants are for GGUF"):
        make_plan(GeneralModel(source, reason="it is asked for"), settings)


def test_qat_is_refused(source, tmp_path):
    words = "finetune", quantized(source, tmp_path / "out"), "--method", "qat", "-o", tmp_path / "x"
    assert "QAT cannot train" in CliRunner().invoke(main, list(map(str, words))).output


@pytest.mark.parametrize("wrong", [{"bits": 8}, {"group_size": 64}, {"symmetric": False}])
def test_settings_that_the_types_fix_are_refused(wrong):
    with pytest.raises(QuantkitError, match=f"K-quants .* Set {next(iter(wrong))}"):
        Recipe(scheme={"bits": 4, "type": "k-quant"} | wrong)
