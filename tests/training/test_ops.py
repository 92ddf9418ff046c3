import pytest
import torch
from tiny import FAMILIES, load_in_transformers, random_tokens
from torch.nn import functional

from quantkit.models.model import Model
from quantkit.training.ops import TrainingOps


@pytest.mark.parametrize(
    ("family", "recompute"),
    [
        *((name, False) for name in FAMILIES),
        ("gemma4-per-layer", False),
        ("gemma4-per-layer", True),
    ],
)
def test_the_loss_and_its_gradient_are_those_of_transformers(tiny, family, recompute, monkeypatch):
    if recompute:
        monkeypatch.setattr("quantkit.training.ops._KEPT_BYTES", 0)
    tokens = random_tokens(41)
    inputs, targets = tokens[:-1], torch.tensor(tokens[1:])
    ops, oracle = TrainingOps(Model(tiny(family))), load_in_transformers(tiny(family))
    name = f"{ops.spec.sublayers[0].norms[0].name}.weight"
    gain, stored = ops.parameter(name).clone().requires_grad_(), ops.parameter
    ops.parameter = lambda each: gain if each == name else stored(each)

    def loss_of(logits, rows=slice(None)):
        return functional.cross_entropy(logits, targets[rows], reduction="sum")

    ours = ops.head_loss(ops.hidden([inputs]), loss_of)
    theirs = loss_of(oracle(torch.tensor([inputs])).logits[0])
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-4)
    (found,), (expected,) = (
        torch.autograd.grad(ours, gain),
        torch.autograd.grad(theirs, oracle.get_parameter(name)),
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
