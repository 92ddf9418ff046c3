"""Quantizing the embedding and the head."""

import pytest
import torch
from any_tiny import save_any
from checkpoints import INT4, TOKENS, kl, logits, reference_logits, tensors, without_report
from forked_ranks import hosts, on_ranks
from tiny import save_tiny

from quantkit import QuantkitError, Recipe, quantize
from quantkit.calibration.runner import Runner
from quantkit.models.identity import ancestor
from quantkit.models.model import Model
from quantkit.pipeline import tables

TIED, PASSES = "llama-mha-tied", ["compensate", "clip", "gptq"]
INT3, INT8 = INT4 | {"bits": 3}, {"bits": 8}
BOTH = Recipe(scheme=INT4, embedding=INT4, head=INT3, passes=PASSES)


def bits_of(folder):
    model = Model(folder)
    layers = tables.table_layers(model.spec)
    return [(scheme := model.scheme(layer)) and scheme.bits for layer in layers]


@pytest.mark.parametrize(
    ("variant", "settings", "bits"),
    [
        ("llama", {}, [None, None]),
        ("llama", {"embedding": INT3}, [3, None]),
        ("llama", {"head": INT3}, [None, 3]),
        (TIED, {"embedding": INT3}, [3]),
        (TIED, {"embedding": INT3, "head": INT8}, [8]),
        ("gemma4-per-layer", {"embedding": INT4, "head": INT8}, [8, 4]),
    ],
)
def test_each_matrix_is_stored_once_in_its_scheme(convert, tiny, variant, settings, bits):
    out = convert(tiny(variant), Recipe(scheme=INT4, **settings))
    assert bits_of(out) == bits
    assert tensors(out).keys() == {name for name, _ in Model(out).shapes()}
    assert ancestor(Model(out)) == ancestor(Model(tiny(variant)))


def test_slices_make_the_same_table(convert, tmp_path, monkeypatch):
    source = save_tiny(tmp_path / "source", vocab_size=301)
    whole = tensors(convert(source, BOTH))
    monkeypatch.setattr(tables, "SLICE_WEIGHTS", 1)
    sliced = tensors(convert(source, BOTH))
    assert all(sliced[name].equal(whole[name]) for name in whole if "embed" in name)
    assert sliced["lm_head.weight_zero_point"].equal(whole["lm_head.weight_zero_point"])
    assert (sliced["lm_head.weight_packed"] == whole["lm_head.weight_packed"]).float().mean() > 0.99


def test_calibration_helps_a_head_whose_inputs_have_huge_channels(convert, tmp_path):
    def shift(model):
        model.transformer.ln_f.bias.data[::16] = 20

    source = save_tiny(tmp_path / "source", "gpt2", edit=shift)
    exact = logits(source)
    plain, ours = (
        kl(exact, reference_logits(convert(source, Recipe(head={"bits": 6}, passes=passes))))
        for passes in ([], ["gptq"])
    )
    assert ours < plain / 4


def test_the_layers_are_calibrated_on_the_rounded_embedding(convert, tiny, monkeypatch):
    seen, observe = [], Runner.observe

    def watched(self, *args):
        streams = (next(iter(self.hidden_states(self.index, x))) for x in ("quantized", "float"))
        seen.append((self.batches[0].tokens, *streams))
        return observe(self, *args)

    monkeypatch.setattr(Runner, "observe", watched)
    models = Model(convert(tiny(), BOTH)), Model(tiny())
    tokens, *states = seen[0]
    for model, found in zip(models, states, strict=True):
        assert found.equal(model.table(model.spec.embedding.tokens)[tokens])


def test_a_stopped_run_keeps_its_tables(convert, tiny, tmp_path):
    def stop(stage, done, total):
        if (stage, done) == ("Quantizing", 1):
            raise KeyboardInterrupt

    stages, out = set(), tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        convert(tiny(), BOTH, out=out, progress=stop)
    next(tmp_path.rglob("model.embed_tokens.weights")).write_bytes(b"damaged")
    convert(tiny(), BOTH, out=out, progress=lambda stage, *_: stages.add(stage))
    assert stages == {"Quantizing the embedding", "Quantizing"}
    found, unbroken = tensors(out), tensors(convert(tiny(), BOTH))
    assert all(found[name].equal(tensor) for name, tensor in unbroken.items())


def on_a_rank(rank, model, text):
    options = {"out": "out", "data": text, "samples": 8, "seq_len": 64, "threads": 1}
    with without_report():
        return quantize(model, BOTH, device="cpu", distributed=True, **options)


@pytest.mark.slow
def test_two_hosts_write_the_tables_of_one_process(convert, tiny, text, tmp_path):
    places = hosts(tmp_path, 2)
    ours, theirs = on_ranks(places, on_a_rank, tiny(TIED), text)
    assert ours == theirs
    out, alone = places[0] / "out", convert(tiny(TIED), BOTH, threads=1)
    name = "model.embed_tokens.weight_packed"
    assert tensors(out)[name].equal(tensors(alone)[name])
    exact = logits(tiny(TIED))
    assert kl(exact, reference_logits(out)) == pytest.approx(
        kl(exact, reference_logits(alone)), 0.2
    )


def test_what_cannot_be_done_is_refused(convert, tiny, tmp_path):
    with pytest.raises(QuantkitError, match="only weight-only integers"):
        Recipe(scheme=INT4, head={"bits": 8, "type": "float"})
    with pytest.raises(QuantkitError, match="does not divide the 64 inputs of lm_head"):
        convert(tiny(), Recipe(head={"bits": 4, "group_size": 128}))

    def damage(model):
        model.model.embed_tokens.weight.data[TOKENS[0], 0] = torch.nan

    with pytest.raises(QuantkitError, match=r"embed_tokens.weight in .* holds NaN"):
        convert(save_tiny(tmp_path / "nan", edit=damage), Recipe(embedding=INT4))
    with pytest.raises(QuantkitError, match="Quantizing the embedding or the head needs"):
        convert(save_any(tmp_path / "other", "olmo"), BOTH)
