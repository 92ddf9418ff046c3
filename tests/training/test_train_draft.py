import json
import shutil
from itertools import count

import pytest
import torch
from click.testing import CliRunner
from heads import SHAPES
from tiny import FAMILIES, save_tiny

from quantkit import QuantkitError
from quantkit.cli import main
from quantkit.formats.workspace import Workspace
from quantkit.kernels.select import open_backend
from quantkit.models.draft import open_heads
from quantkit.models.draft_spec import head_specs
from quantkit.models.model import Model
from quantkit.models.ops import Chunk
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.startup import EngineConfig
from quantkit.training import loop
from quantkit.training.draft import samples
from quantkit.training.draft import trainer as head_trainer
from quantkit.training.draft.acceptance import measure_acceptance
from quantkit.training.draft.run import train_draft
from quantkit.training.draft.seed_prompts import make_prompts
from quantkit.training.draft.shampoo import Shampoo


@pytest.fixture(autouse=True)
def _short_texts(monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_TOKENS", 64)


@pytest.fixture
def run(tiny, tmp_path):
    folders = (tmp_path / f"heads-{i}" for i in count())

    def call(model=None, **options):
        defaults = {"method": "eagle", "out": next(folders), "steps": 2, "threads": 1}
        return train_draft(str(model or tiny()), **defaults | options)

    return call


def greedy_texts(folder, rows):
    prompts = make_prompts(Tokenizer(folder), 0, seed=7)[1][:rows]
    return samples.write_samples(EngineConfig(folder, speculate="off").start(), prompts, 1, seed=7)


def right_guesses(heads, backends, text, place):
    """Drafting done the slow way: every guess from an empty cache, and on the guess before it."""
    tokens, features = text.tokens[1 : place + 1].tolist(), text.hidden_states[:place].float()
    for depth in range(3):
        backend = backends[depth % len(backends)]
        hidden = backend.forward([Chunk(tokens, 0, range(8))], features)
        guess = heads.tokens[backend.logits(hidden).argmax().item()].item()
        if [guess] != text.tokens[place + depth + 1 :][:1].tolist():
            return depth
        if heads.method == "eagle":
            tokens, features = [*tokens, guess], torch.cat([features, hidden.cpu()])
    return 3


@pytest.mark.slow
@pytest.mark.parametrize("method", SHAPES)
def test_training_raises_the_acceptance_that_it_reports(tiny, run, method):
    brief, result = run(method=method), run(method=method, steps=96)
    assert result.acceptance_rate > brief.acceptance_rate + 0.03
    assert result.training_tokens > 1.5 * brief.training_tokens
    assert {path.name for path in result.out.iterdir()} == {"draft.json", "draft.safetensors"}
    assert len({path.stat().st_mode for path in result.out.iterdir()}) == 1

    heads, texts = open_heads(result.out, Model(tiny())), greedy_texts(tiny(), 12)
    backends = [open_backend(model) for model in heads.models]
    for backend in backends:
        backend.allocate(8)
    runs = [
        (right_guesses(heads, backends, text, place), len(text.tokens) - 1 - place)
        for text in texts
        for place in text.reply[:-1].nonzero()[:, 0].tolist()
    ]
    expected = [
        sum(right > depth for right, _ in runs) / sum(r >= depth < left for r, left in runs)
        for depth in range(3)
    ]
    measured = measure_acceptance(heads, texts, "auto", None)
    assert (measured.rates, measured.tokens) == (pytest.approx(expected), len(runs))
    assert 1 < measured.tokens_per_step < 4


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_learns_in_bf16(tiny, monkeypatch, family):
    monkeypatch.setattr(loop, "has_bf16", lambda device: True)
    model, texts = Model(tiny(family)), greedy_texts(tiny(family), 12)
    tokens = head_trainer.frequent_tokens(texts, 272, 200)
    spec = head_specs(model.spec, SHAPES["eagle"], 200)[0]
    trainer = head_trainer.HeadTrainer(model, spec, 0, tokens, torch.device("cpu"))
    # Scored on its own texts: so few say nothing about others of a random recurrent model.
    outcome = loop.train(trainer.prepare(texts, texts, steps=4, seed=0))
    assert outcome.best_loss < outcome.first_loss


def test_a_sample_of_the_draft_vocabulary_stands_for_all_of_it(tiny, monkeypatch):
    model, texts = Model(tiny()), greedy_texts(tiny(), 8)
    tokens = head_trainer.frequent_tokens(texts, 272, 272)
    spec = head_specs(model.spec, SHAPES["medusa"], 272)[0]
    trainer = head_trainer.HeadTrainer(model, spec, 0, tokens, torch.device("cpu"))
    training = trainer.prepare(texts, texts, steps=1, seed=0)

    def mean_loss(common, sampled):
        monkeypatch.setattr(head_trainer, "_COMMON", common)
        monkeypatch.setattr(head_trainer, "_SAMPLED", sampled)
        totals, counts = zip(*(training.loss([text]) for text in texts), strict=True)
        return sum(totals).item() / sum(counts)

    exact = mean_loss(272, 0)
    assert abs(mean_loss(0, 32) - exact) < 0.03 < 0.1 < exact - mean_loss(0, 0)


def test_shampoo_steps_along_the_gradients_orthogonal_factor():
    weight = torch.zeros(24, 6, requires_grad=True)
    weight.grad = torch.randn(24, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(
        1, 7
    )
    Shampoo([weight], lr=0.1, weight_decay=0).step()
    u, _, v = torch.linalg.svd(weight.grad, full_matrices=False)
    torch.testing.assert_close(weight.detach(), -0.1 * 2 * u @ v, atol=0.01, rtol=0)


def stopped(run, stage, at, **options):
    def progress(name, done, total):
        if name.startswith(stage) and done == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(progress=progress, **options)


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_heads(run, tmp_path):
    options, seen = {"method": "medusa", "steps": 20, "out": tmp_path / "out"}, []
    expected = run(method="medusa", steps=20).out
    stopped(run, "Writing", 96, **options | {"method": "eagle", "steps": 40})
    stopped(run, "Training head 2", 7, **options)
    assert not options["out"].exists()
    run(progress=lambda stage, done, total: seen.append((stage, done)), **options)
    assert seen[:2] == [("Writing training text", 160), ("Training head 2 of 3", 6)]
    for name in ("draft.json", "draft.safetensors"):
        assert (options["out"] / name).read_bytes() == (expected / name).read_bytes()
    assert not (tmp_path / "out.partial").exists()


def test_work_is_not_reused_with_other_data(run, tmp_path, caplog):
    data, out = tmp_path / "prompts.jsonl", tmp_path / "out"
    data.write_text("".join(json.dumps({"prompt": f"Count to {i}."}) + "\n" for i in range(9)))
    expected = run(data=str(data)).out
    assert "9 different prompts" in caplog.text
    stopped(run, "Training", 1, out=out)
    run(data=str(data), out=out)
    assert "differs in its data" in caplog.text
    assert (out / "draft.safetensors").read_bytes() == (expected / "draft.safetensors").read_bytes()


def test_a_base_model_with_a_short_context_trains(run, tmp_path):
    folder = save_tiny(tmp_path / "base", "gpt2", n_positions=40)
    (folder / "chat_template.jinja").unlink()
    assert run(folder, seed=2**70).acceptance_rate > 0.2


def test_a_model_that_never_replies_is_not_called_a_success(tiny, run, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "silent")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(272)]}))
    with pytest.raises(QuantkitError, match="nothing to predict"):
        run(folder, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_mistakes_are_refused_before_the_weights_are_read(tiny, run, tmp_path, monkeypatch):
    model = shutil.copytree(tiny(), tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    (tmp_path / "line.txt").write_text("Only this.")
    for options, message in [
        ({"out": tiny()}, "already exists"),
        ({"column": "text"}, "Give --data too"),
        ({"data": str(tmp_path / "line.txt")}, "none to hold out"),
        ({"device": "tpu"}, "no device 'tpu'"),
    ]:
        with pytest.raises(QuantkitError, match=message):
            run(model, **options)
    monkeypatch.setattr(Workspace, "free_bytes", 10**6)
    with pytest.raises(QuantkitError, match="fewer --steps"):
        run(model)
    assert {path.name for path in tmp_path.iterdir()} == {"model", "line.txt"}


def test_the_command_ends_with_the_acceptance_rate(tiny, tmp_path):
    words = ["train-draft", str(tiny()), "--method", "medusa", "--steps", "1", "-o"]
    before = torch.get_rng_state()
    facts = json.loads(CliRunner().invoke(main, [*words, str(tmp_path / "a"), "--json"]).stdout)
    printed = CliRunner().invoke(main, [*words, str(tmp_path / "b")])
    assert f"{facts['acceptance_rate']:.1%} of first draft tokens" in printed.stdout
    assert "Writing training text" in printed.stderr
    assert torch.equal(torch.get_rng_state(), before)
