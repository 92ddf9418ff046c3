"""Training on checkpoints whose embedding and head are packed."""

import json

import pytest
from checkpoints import INT4, served_logits, tensors

from quantkit import Recipe
from quantkit.models.draft import open_heads
from quantkit.models.model import Model
from quantkit.training.draft import samples
from quantkit.training.draft.run import train_draft
from quantkit.training.finetune import finetune

pytestmark = pytest.mark.slow

TIED = "llama-mha-tied"
PACKED = Recipe(scheme=INT4, embedding=INT4 | {"bits": 5}, head={"bits": 6})


@pytest.fixture
def packed(convert, tiny):
    return lambda variant: convert(tiny(variant), PACKED)


def test_qat_lowers_the_loss_and_keeps_the_table(packed, text, tmp_path):
    folder, name = packed(TIED), "model.embed_tokens.weight_packed"
    result = finetune(folder, method="qat", data=str(text), out=tmp_path / "q", steps=4, seq_len=64)
    assert result.loss_after < 0.8 * result.loss_before
    assert tensors(result.out)[name].equal(tensors(folder)[name])
    assert "tied to the head" in (result.out / "README.md").read_text()


def test_qlora_learns_an_adapter_that_fits_the_original(packed, tiny, tmp_path):
    rows = (json.dumps({"prompt": f"Is {i} odd?", "completion": "[ok]"}) for i in range(24))
    (data := tmp_path / "chats.jsonl").write_text("\n".join(rows))
    options = {"data": str(data), "out": tmp_path / "adapter", "steps": 8, "learning_rate": 0.01}
    result = finetune(packed("llama"), method="qlora", **options)
    assert result.loss_after < 0.8 * result.loss_before
    assert not served_logits(tiny(), result.out).allclose(served_logits(tiny(), None), atol=0.1)


def test_draft_heads_learn_from_it_and_fit_the_original(packed, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_TOKENS", 64)
    result = train_draft(str(packed(TIED)), method="eagle", out=tmp_path / "h", steps=2, threads=1)
    assert open_heads(result.out, Model(tiny(TIED))).method == "eagle"
