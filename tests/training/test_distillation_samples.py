import random
from itertools import islice

import pytest
import torch
from tiny import save_tiny, transformers_logits

from quantkit import QuantkitError
from quantkit.kernels.select import open_backend
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.startup import EngineConfig
from quantkit.training.draft.samples import read_samples, save_samples, write_samples
from quantkit.training.draft.seed_prompts import DistillationPrompt, make_prompts, user_turns

PREFIX, SUFFIX = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"


def write(folder, prompts, rows=8, first=1):
    return write_samples(
        EngineConfig(folder, max_requests=rows, speculate="off").start(), prompts, first, seed=0
    )


@pytest.mark.parametrize("variant", ["llama", "gpt2", "gemma3"])
def test_a_sample_holds_what_transformers_computes(tiny, tmp_path, variant):
    folder = tiny(variant)
    tokenizer, backend = Tokenizer(folder), open_backend(Model(folder))
    prompt = DistillationPrompt(
        tokenizer.encode(f"{PREFIX}Why"), 5, tokenizer.encode(SUFFIX), greedy=True
    )
    # Number 16 is written whole, and the others leave out the template's prefix.
    save_samples(tmp_path / "text", write(folder, [prompt] * 2, first=15))
    shortened, whole = read_samples(tmp_path / "text")
    for text, start in ((shortened, tokenizer.encode(PREFIX)), (whole, [])):
        tokens = start + text.tokens[1:].tolist()
        assert tokens[: len(prompt.tokens)] == prompt.tokens
        expected = transformers_logits(folder, tokens)[len(start) :]
        torch.testing.assert_close(
            text.logits[1:], expected.log_softmax(1).topk(8).values, atol=0.01, rtol=0
        )
        from_hidden_states = backend.logits(text.hidden_states[1:33].float()).cpu()
        torch.testing.assert_close(from_hidden_states, expected[:32], atol=0.03, rtol=0)
        reply = text.reply.nonzero()[:, 0]
        assert tokenizer.decode(text.tokens[: reply[0]].tolist()).endswith(SUFFIX)
        assert text.tokens[reply].tolist() == text.likeliest[reply - 1, 0].tolist()
    assert not whole.hidden_states[0].any()
    assert torch.equal(
        shortened.hidden_states[0], whole.hidden_states[len(tokenizer.encode(PREFIX))]
    )


def test_a_text_does_not_depend_on_its_neighbours_and_fits_the_context(tmp_path):
    folder = save_tiny(tmp_path, max_position_embeddings=70)
    prompts = make_prompts(Tokenizer(folder), 14, seed=0)[0]
    together, apart = write(folder, prompts, rows=14), write(folder, prompts, rows=3)
    assert [text.tokens.tolist() for text in together] == [text.tokens.tolist() for text in apart]
    assert max(len(text.tokens) - 1 for text in together) <= 70


def test_samples_run_as_one_batch_and_replies_reuse_the_cache(tiny):
    engine, tokenizer = EngineConfig(tiny(), speculate="off").start(), Tokenizer(tiny())
    tokens, suffix = tokenizer.encode(f"{PREFIX}{'Why not? ' * 4}"), tokenizer.encode(SUFFIX)
    samples = write_samples(engine, [DistillationPrompt(tokens, 5, suffix)] * 8, 1, seed=0)
    counts = engine.scheduler.counts
    assert len({tuple(each.tokens.tolist()) for each in samples}) == 8
    assert counts.steps <= 5 + 161 + 2
    assert counts.cached_tokens >= 8 * (len(tokens) // 16 * 16)  # no reply reads its prompt again


def test_a_model_that_gives_nan_is_named(tmp_path):
    folder = save_tiny(tmp_path, edit=lambda model: model.model.norm.weight.fill_(torch.nan))
    with pytest.raises(QuantkitError, match="NaN"):
        write(folder, [DistillationPrompt([5, 6])])


def test_no_whole_request_comes_twice():
    whole = [text for text, room in islice(user_turns(random.Random(0)), 20_000) if not room]
    assert len(set(whole)) == len(whole) > 1000


def test_the_users_data_is_answered_or_continued_and_some_is_held_out(tiny):
    tokenizer = Tokenizer(tiny())
    texts = [f"Text {i}" for i in range(8)] + [f"{PREFIX}Chat {i}" for i in range(8)]
    endings = ["", "<|im_end|>\n", f"{SUFFIX}Hello.<|im_end|>\n"]  # all leave one request
    rows = texts * 2 + [chat + ending for chat in texts[8:] for ending in endings]
    prompts, held_out = make_prompts(tokenizer, 40, 0, list(map(tokenizer.encode, rows)))
    seen, unseen = (
        {tokenizer.decode([*prompt.tokens, *prompt.suffix]) for prompt in part}
        for part in (prompts, held_out)
    )
    kept = [text for text in texts if not any(text in other for other in unseen)]
    assert (len(prompts), len(kept)) == (40, 14)
    answered = {PREFIX + text.removeprefix(PREFIX) + SUFFIX for text in kept}
    assert seen == answered | {text for text in kept if "Text" in text}
    assert all(prompt.greedy for prompt in held_out)
