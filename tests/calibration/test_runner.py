import pytest
import torch
from tiny import load_in_transformers, random_tokens

from quantkit.calibration.activations import batch_rows
from quantkit.calibration.runner import Runner
from quantkit.calibration.statistics import StatsLevel
from quantkit.models.model import Model

CPU = torch.device("cpu")
EOS = 2  # also the pad token
ROWS = [[*random_tokens(4, 1), EOS], [EOS, *random_tokens(39, 2)], random_tokens(200, 3)]


def gather(folder, rows, work, detail=StatsLevel.HESSIAN, slice_tokens=1024):
    """The statistics of every site of the float model, by the name of its first layer."""
    model, found = Model(folder), {}
    runner = Runner(model.spec, batch_rows(rows, slice_tokens, CPU), detail, work, CPU)
    runner.start(model.load(model.spec.embedding))
    for sublayer in model.spec.sublayers:
        weights = model.load(sublayer)
        for site in sublayer.sites:
            found[site.projections[0].name] = runner.observe(site, weights, weights)
        assert runner.advance(weights, weights) < 1e-5
    return found


@torch.no_grad()
def padded_inputs(folder, names, side):
    """What transformers feeds each layer in one padded batch, less the pads."""
    model, seen = load_in_transformers(folder), {}

    def padded(rows, value):
        rows = [torch.tensor(row) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, side)

    mask = padded([[1] * len(row) for row in ROWS], 0)
    for name in names:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, name=name: seen.update({name: args[0][mask.bool()]})
        )
    positions = padded([list(range(len(row))) for row in ROWS], 0)
    model(padded(ROWS, EOS), attention_mask=mask, position_ids=positions)
    return seen


@pytest.mark.parametrize(("slice_tokens", "side"), [(1, "left"), (1024, "right")])
@pytest.mark.parametrize("variant", ["llama", "gemma3", "gpt2", "olmo3"])
def test_statistics_count_every_token_and_no_pad(tiny, tmp_path, variant, slice_tokens, side):
    found = gather(tiny(variant), ROWS, tmp_path, slice_tokens=slice_tokens)
    for name, x in padded_inputs(tiny(variant), found, side).items():
        assert found[name].tokens == 245
        torch.testing.assert_close(found[name].hessian(), x.T @ x, atol=1e-2, rtol=1e-3)
        torch.testing.assert_close(found[name].peak, x.abs().amax(0), atol=1e-4, rtol=1e-3)
        torch.testing.assert_close(found[name].magnitude, x.abs().sum(0), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("changed", range(3))
def test_every_row_reaches_every_site(tiny, tmp_path, changed):
    rows = [[*row[:-1], 77] if i == changed else row for i, row in enumerate(ROWS)]
    before, after = (gather(tiny(), given, tmp_path) for given in (ROWS, rows))
    assert not any(torch.allclose(before[name].hessian(), after[name].hessian()) for name in before)


@pytest.mark.parametrize("variant", ["llama-mqa-bias", "gemma3", "gpt2", "granite", "olmo3"])
def test_with_nothing_quantized_the_weights_already_meet_their_targets(tiny, tmp_path, variant):
    model = Model(tiny(variant))
    whole = gather(tiny(variant), ROWS, tmp_path, StatsLevel.FLOAT_OUTPUTS)
    apart = gather(tiny(variant), ROWS, tmp_path, StatsLevel.FLOAT_OUTPUTS, slice_tokens=1)
    for sublayer in model.spec.sublayers:
        [projection] = sublayer.sites[-1].projections
        expected = model.linear(projection).dense @ whole[projection.name].hessian()
        for found in (whole, apart):
            assert found[projection.name].cross.dist(expected) < 1e-4 * expected.norm()
