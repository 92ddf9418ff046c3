import random
from itertools import islice

import pytest
import torch
from tiny import save_tiny, transformers_logits

from quantkit import QuantkitError
from quantkit.calibration.requests import requests
from quantkit.calibration.scripts import Script, make_scripts
from quantkit.calibration.transcripts import Transcriber, read_transcripts, save_transcripts
from quantkit.kernels.select import open_backend
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer

FRAME, HANDOVER = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"


def transcribe(folder, scripts, rows=8, first=1):
    model = Model(folder)
    transcriber = Transcriber(open_backend(model), model.spec, Tokenizer(folder), rows, seed=0)
    return transcriber.write(scripts, first)


@pytest.mark.parametrize("variant", ["llama", "gpt2", "gemma3"])
def test_a_transcript_holds_what_transformers_computes(tiny, tmp_path, variant):
    folder = tiny(variant)
    tokenizer, backend = Tokenizer(folder), open_backend(Model(folder))
    script = Script(tokenizer.encode(f"{FRAME}Why"), 5, tokenizer.encode(HANDOVER), greedy=True)
    # Number 16 is written whole, and the others start from a copy of the template's cache.
    save_transcripts(tmp_path / "text", transcribe(folder, [script] * 2, first=15))
    shortened, whole = read_transcripts(tmp_path / "text")
    for text, start in ((shortened, tokenizer.encode(FRAME)), (whole, [])):
        tokens = start + text.tokens[1:].tolist()
        assert tokens[: len(script.opening)] == script.opening
        expected = transformers_logits(folder, tokens)[len(start) :]
        torch.testing.assert_close(text.logits[1:], expected.topk(8).values, atol=0.01, rtol=0)
        from_features = backend.logits(text.features[1:33].float()).cpu()
        torch.testing.assert_close(from_features, expected[:32], atol=0.03, rtol=0)
        reply = text.reply.nonzero()[:, 0]
        assert tokenizer.decode(text.tokens[: reply[0]].tolist()).endswith(HANDOVER)
        assert text.tokens[reply].tolist() == text.likeliest[reply - 1, 0].tolist()
    assert not whole.features[0].any()
    assert torch.equal(shortened.features[0], whole.features[len(tokenizer.encode(FRAME))])


def test_a_text_does_not_depend_on_its_neighbours_and_fits_the_context(tmp_path):
    folder = save_tiny(tmp_path, max_position_embeddings=70)
    scripts = make_scripts(Tokenizer(folder), 14, seed=0)[0]
    together, apart = transcribe(folder, scripts, rows=14), transcribe(folder, scripts, rows=3)
    assert [text.tokens.tolist() for text in together] == [text.tokens.tolist() for text in apart]
    assert max(len(text.tokens) - 1 for text in together) <= 70


def test_a_model_that_gives_nan_is_named(tmp_path):
    folder = save_tiny(tmp_path, edit=lambda model: model.model.norm.weight.fill_(torch.nan))
    with pytest.raises(QuantkitError, match="NaN"):
        transcribe(folder, [Script([5, 6])])


def test_no_whole_request_comes_twice():
    whole = [each.text for each in islice(requests(random.Random(0)), 20_000) if not each.room]
    assert len(set(whole)) == len(whole) > 1000


def test_the_users_data_is_answered_or_continued_and_some_is_held_out(tiny):
    tokenizer = Tokenizer(tiny())
    texts = [f"Text {i}" for i in range(8)] + [f"{FRAME}Chat {i}" for i in range(8)]
    endings = ["", "<|im_end|>\n", f"{HANDOVER}Hello.<|im_end|>\n"]  # all leave one request
    rows = texts * 2 + [chat + ending for chat in texts[8:] for ending in endings]
    scripts, held_out = make_scripts(tokenizer, 40, 0, list(map(tokenizer.encode, rows)))
    seen, unseen = (
        {tokenizer.decode([*script.opening, *script.handover]) for script in part}
        for part in (scripts, held_out)
    )
    kept = [text for text in texts if not any(text in other for other in unseen)]
    assert (len(scripts), len(kept)) == (40, 14)
    answered = {FRAME + text.removeprefix(FRAME) + HANDOVER for text in kept}
    assert seen == answered | {text for text in kept if "Text" in text}
    assert all(script.greedy for script in held_out)
