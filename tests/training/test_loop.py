from dataclasses import replace

import pytest
import torch
from tiny import random_tokens

from quantkit.models.model import Model
from quantkit.training import loop
from quantkit.training.loop import Training, train
from quantkit.training.ops import TrainingOps

_generator = torch.Generator().manual_seed(0)
TRUTH = torch.randn(4, generator=_generator)
# Examples of uneven lengths, so that a mean of means would differ from the mean.
INPUTS = [torch.randn(1 + i % 5, 4, generator=_generator) for i in range(24)]
EXAMPLES = [(x, x @ TRUTH) for x in INPUTS]


@pytest.fixture(autouse=True)
def _in_float32(monkeypatch):
    monkeypatch.setattr(loop, "has_bf16", lambda device: False)


def regression(optimizer=torch.optim.AdamW, rate=0.2, **changes):
    weight = torch.zeros(4, requires_grad=True)

    def loss(examples):
        x, y = map(torch.cat, zip(*examples, strict=True))
        return (torch.nn.functional.linear(x, weight[None])[:, 0] - y).square().sum(), len(x)

    training = Training(
        parameters={"weight": weight},
        optimizers=[optimizer([weight], rate, weight_decay=0)],
        loss=loss,
        examples=EXAMPLES[:20],
        held_out=EXAMPLES[20:],
        steps=80,
        batch=6,
        micro_batch=2,
    )
    return replace(training, **changes), weight


def stop_after(step):
    def progress(stage, done, total):
        if done == step:
            raise KeyboardInterrupt

    return progress


@pytest.mark.parametrize("bf16", [False, True])
def test_training_finds_the_answer_and_leaves_the_random_state(monkeypatch, bf16):
    monkeypatch.setattr(loop, "has_bf16", lambda device: bf16)
    (training, weight), before, kinds = regression(), torch.get_rng_state(), set()

    def loss(examples):
        kinds.add((torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")))
        return training.loss(examples)

    outcome = train(replace(training, loss=loss))
    torch.testing.assert_close(weight.detach(), TRUTH, atol=0.03, rtol=0)
    unexplained = torch.cat([y for _, y in EXAMPLES[20:]]).square().mean()
    assert outcome.first_loss == pytest.approx(unexplained.item())
    assert outcome.best_loss < 0.01
    assert kinds == {(True, bf16), (False, False)}
    assert torch.equal(torch.get_rng_state(), before)


def test_micro_batches_add_up_to_the_mean_gradient():
    training, weight = regression(torch.optim.SGD, 0.1, steps=1, batch=20, micro_batch=3, clip=1e9)
    train(training)
    x, y = map(torch.cat, zip(*EXAMPLES[:20], strict=True))
    torch.testing.assert_close(weight.detach(), 0.1 * 2 * x.T @ y / len(x))


def test_the_start_is_kept_when_training_only_harms():
    training, weight = regression(examples=[(x, -y) for x, y in EXAMPLES])
    outcome = train(training)
    assert (outcome.best_step, outcome.best_loss) == (0, outcome.first_loss)
    assert not weight.any()


def test_a_step_that_is_not_finite_is_skipped(caplog):
    poisoned = [*EXAMPLES[:19], (INPUTS[0], torch.tensor([torch.nan]))]
    training, weight = regression(examples=poisoned, steps=160)
    train(training)
    torch.testing.assert_close(weight.detach(), TRUTH, atol=0.03, rtol=0)
    assert "no finite gradient" in caplog.text


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    whole, expected = regression()
    outcome, file, seen = train(whole), tmp_path / "state", []
    with pytest.raises(KeyboardInterrupt):
        train(regression()[0], state_file=file, progress=stop_after(35))
    training, weight = regression()
    assert train(training, state_file=file, progress=lambda *at: seen.append(at[1])) == outcome
    assert torch.equal(weight, expected)
    assert seen == list(range(31, 81))


@pytest.mark.parametrize("change", [{"seed": 1}, {"rate": 0.1}, {"steps": 40}, {}])
def test_state_of_other_settings_or_cut_short_is_not_used(tmp_path, caplog, change):
    file = tmp_path / "state"
    train(regression()[0], state_file=file)
    if not change:
        file.write_bytes(file.read_bytes()[:-3])
    (fresh, expected), (training, weight) = regression(**change), regression(**change)
    train(fresh)
    train(training, state_file=file)
    assert torch.equal(weight, expected)
    assert "Training afresh" in caplog.text


def test_checkpointing_keeps_the_gradients_and_drops_the_activations(tiny, monkeypatch):
    ops = TrainingOps(Model(tiny()))
    gradients, counts = [], []
    for limit in (10**9, 0):
        monkeypatch.setattr("quantkit.training.ops._KEPT_BYTES", limit)
        x, kept = torch.linspace(-1, 1, 9 * 64).view(9, 64).requires_grad_(), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, kept=kept: kept.append(t) or t, lambda t: t
        ):
            y = ops.hidden([random_tokens(9)], x)
        gradients += torch.autograd.grad(y.square().sum(), x)
        counts.append(len(kept))
    torch.testing.assert_close(*gradients)
    assert counts[1] < counts[0] / 4
