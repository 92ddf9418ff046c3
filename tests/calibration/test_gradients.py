"""The streamed backward pass and its observers, against autograd through transformers."""

import weakref

import pytest
import torch
from tiny import load_in_transformers, random_tokens

from quantkit.calibration import fisher, gradients
from quantkit.calibration.general import gradients as general_gradients
from quantkit.calibration.sensitivity import SensitivityObserver
from quantkit.formats.weight import Scheme
from quantkit.kernels.select import open_any
from quantkit.models.model import Model
from quantkit.passes.grid import Grid
from quantkit.progress import silent

CPU = torch.device("cpu")


def fixed_loss(logits, _=None):
    return logits.sin().sum()


def output_gradients(folder, rows, names):
    oracle, outputs = load_in_transformers(folder), {}
    for name in names:
        hook = lambda _, args, y, name=name: outputs.update({name: y})  # noqa: E731
        oracle.get_submodule(name).register_forward_hook(hook)
    loss = fixed_loss(oracle(torch.tensor(rows)).logits)
    found = torch.autograd.grad(loss, [outputs[name] for name in names])
    return {name: x.flatten(0, 1) for name, x in zip(names, found, strict=True)}


@pytest.mark.parametrize("general", [False, True])
def test_output_hessians_are_those_of_one_backward_pass(tiny, tmp_path, monkeypatch, general):
    rows = [random_tokens(200, seed) for seed in range(5)]
    monkeypatch.setattr(general_gradients if general else gradients, "drawn_loss", fixed_loss)
    monkeypatch.setattr(fisher, "BLOCK_ROWS", 100)
    monkeypatch.setattr(gradients, "ROUND_TOKENS", 400)  # so that sums are added to their files
    monkeypatch.setattr(fisher, "_FIRST_TOKEN_WEIGHTS", (0, 1e9))
    monkeypatch.setenv("QUANTKIT_KERNELS", "transformers" if general else "reference")
    model = open_any(str(tiny()), None)
    observer = fisher.FisherObserver(model.spec, tmp_path)
    if general:
        general_gradients.backpropagate_general(model, rows, [observer], 0, CPU, silent)
    else:
        gradients.backpropagate(model, rows, [observer], 0, tmp_path, CPU, silent)
    observer.finish()

    expected = output_gradients(tiny(), rows, [x.name for x in model.spec.site_projections])
    for site in model.spec.sites:
        g = torch.cat([expected[layer.name] for layer in site.projections], 1)
        energy = g.square().sum(1).view(5, 200)
        weight = (energy[:, 0].mean() / energy[:, 1:].mean()).item()
        assert observer.first_token_weights[site.name] == pytest.approx(weight, rel=1e-2)
        g, skipped = g / g.norm(dim=1, keepdim=True).sqrt(), site.projections[0].outputs
        for layers, own in (site.projections, g), (site.projections[1:], g[:, skipped:]):
            blocks = observer.read(site, layers)
            assert sorted(row for x in blocks for row in x.rows.tolist()) == [*range(own.shape[1])]
            for block in blocks:
                exact = own[:, block.rows].T @ own[:, block.rows]
                assert block.matrix.dist(exact) < 1e-3 * exact.norm(), site.name


def test_gradients_pass_through_borrowed_keys_and_reach_the_tables(tiny, tmp_path, monkeypatch):
    folder, rows, seen = tiny("gemma4-per-layer"), [random_tokens(40)], {}
    model, lender = Model(folder), "model.layers.1.self_attn.v_proj"
    monkeypatch.setattr(gradients, "drawn_loss", fixed_loss)

    class Recorder:
        def linear(self, layer, x, gradient, first):
            seen[layer.name] = gradient

        def lookup(self, table, tokens, gradient, column):
            seen.setdefault(table, torch.zeros(table.rows, table.width))
            seen[table][:, column : column + gradient.shape[1]].index_add_(0, tokens, gradient)

    gradients.backpropagate(model, rows, [Recorder()], 0, tmp_path, CPU, silent)
    expected = output_gradients(folder, rows, [lender])[lender]
    assert seen[lender].dist(expected) < 1e-3 * expected.norm()
    oracle, table = load_in_transformers(folder), model.spec.per_layer.table
    fixed_loss(oracle(torch.tensor(rows)).logits).backward()
    expected = oracle.get_parameter(table.tensor_name).grad
    expected[0] = seen[table][0]  # the padding token, to which transformers gives none
    assert seen[table].dist(expected) < 1e-3 * expected.norm()


def test_sensitivity_predicts_the_divergence_that_transformers_measures(tiny, tmp_path):
    folder, rows = tiny(), [random_tokens(64, seed) for seed in range(32)]
    model, observer = Model(folder), SensitivityObserver(64 * 32)
    gradients.backpropagate(model, rows, [observer], 0, tmp_path, CPU, silent)
    oracle = load_in_transformers(folder).requires_grad_(False)
    p = oracle(torch.tensor(rows)).logits.double().log_softmax(-1)
    tables = model.spec.embedding.tokens.projection, model.spec.head.projection
    for layer in {*tables, *(site.projections[0] for site in model.spec.sites[-3:])}:
        scheme, weight = (
            Scheme(6, symmetric=False, group_size=32),
            oracle.get_submodule(layer.name).weight,
        )
        predicted = observer.noise(layer, weight, scheme, scalable=False) / 63**2
        error = Grid.covering(weight, scheme, torch.float32).error(weight).flatten(1)
        weight += error
        q = oracle(torch.tensor(rows)).logits.double().log_softmax(-1)
        weight -= error
        measured = (p.exp() * (p - q)).sum(-1).mean().item()
        assert predicted == pytest.approx(measured, rel=0.3), layer.name


def test_one_token_cannot_decide_a_sensitivity(tiny):
    spec, generator = Model(tiny()).spec, torch.Generator().manual_seed(0)
    layer, table = spec.sites[0].projections[0], spec.embedding.tokens

    def noises(largest):
        observer, first = SensitivityObserver(2000), torch.arange(2000) == 0
        x, g = (
            torch.randn(2000, n, generator=generator.manual_seed(0))
            for n in (layer.inputs, layer.outputs)
        )
        x[1] *= largest
        observer.linear(layer, x, g, first)
        observer.lookup(table, torch.arange(2000) % 7, x, 0)
        for each in layer, table.projection:
            weight = torch.randn(each.outputs, each.inputs, generator=generator)
            yield observer.noise(each, weight, Scheme(4, group_size=32), scalable=False)

    assert [*noises(1000)] == pytest.approx([*noises(1)], rel=0.1)


def test_gradients_of_part_of_a_site_are_not_kept(tiny, tmp_path):
    spec, first = Model(tiny()).spec, torch.arange(4) == 0
    observer, kept = fisher.FisherObserver(spec, tmp_path), []
    for layer in (each.sites[0].projections[0] for each in spec.sublayers):
        kept.append(weakref.ref(gradient := torch.ones(4, layer.outputs)))
        observer.linear(layer, torch.ones(4, layer.inputs), gradient, first)
    assert not any(each() is not None for each in kept[:-1])


def test_tokens_are_drawn_by_their_probabilities():
    logits = torch.tensor([0.0, 0.2, 0.0, 0.7, 0.1]).log().repeat(5000, 1).requires_grad_()
    gradients.drawn_loss(logits, torch.Generator().manual_seed(0)).backward()
    shares = (logits.grad < -0.01).float().mean(0)
    torch.testing.assert_close(shares, torch.tensor([0.0, 0.2, 0.0, 0.7, 0.1]), atol=0.02, rtol=0)
