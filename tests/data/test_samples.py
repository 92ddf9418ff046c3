import json
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny import TEMPLATE, byte_tokenizer, transformers_logits
from tokenizers import SentencePieceBPETokenizer, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from quantkit.calibration import self_written
from quantkit.calibration.self_written import write_samples
from quantkit.data.documents import read_documents
from quantkit.data.samples import draw_samples, report_samples
from quantkit.data.tokens import encode_pieces
from quantkit.distributed.group import ProcessGroup
from quantkit.evaluation.windows import cut_windows
from quantkit.formats.workspace import Workspace
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import silent

CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny())


def words(count, seed=0):
    rng = random.Random(seed)
    spell = ("".join(rng.choices("abcde", k=rng.randint(1, 7))) for _ in range(count))
    return "".join(word + rng.choice([" ", " ", " ", ", ", "\n\n", "  "]) for word in spell)


def save_rows(folder, cells, column="text"):
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps({column: cell}) + "\n" for cell in cells))
    return path


def take(path, tokenizer, samples, seq_len, seed=0):
    drawn = draw_samples(path, tokenizer, samples=samples, seq_len=seq_len, seed=seed)
    report_samples(drawn, path, samples, seq_len)
    return drawn


def test_long_rows_give_their_starts_and_are_never_dropped(tmp_path, tokenizer):
    texts = [words(count, count) for count in (30, 300, 30_000)]
    result = take(save_rows(tmp_path, texts), tokenizer, 3, 64, seed=5)
    assert result.rows == [byte_tokenizer()(text).input_ids[:64] for text in texts]
    assert result.tokens == 192


def test_uneven_rows_stay_whole_and_a_shortage_is_reported(tmp_path, tokenizer, caplog):
    result = take(save_rows(tmp_path, ["a" * 5, "b" * 40, "c" * 200]), tokenizer, 128, 512)
    assert list(map(len, result.rows)) == [5, 40, 200]
    assert "only 3 samples with 245 tokens" in caplog.text


def test_a_shared_opening_is_taken_once_and_other_repeats_are_reported(tmp_path, tokenizer, caplog):
    path = save_rows(tmp_path, ["Be helpful. " * 8 + words(40, i) for i in range(30)])
    assert len(set(map(tuple, take(path, tokenizer, 12, 64).rows))) == 12
    assert "repeat" not in caplog.text.replace(str(path), "")
    assert len(take(save_rows(tmp_path, ["the same"] * 3), tokenizer, 3, 8).rows) == 3
    assert "2 of the samples" in caplog.text


def test_too_few_rows_are_split_into_more(tmp_path, tokenizer):
    text = words(40)
    rows = take(save_rows(tmp_path, [text]), tokenizer, 100, 32).rows
    assert "".join(map(tokenizer.decode, rows)) == text


@pytest.mark.parametrize("samples", [4, 40])
def test_a_long_text_gives_whole_windows_from_all_over(tmp_path, tokenizer, samples):
    text = words(60_000)
    (tmp_path / "a.txt").write_text(text)
    rows = take(tmp_path / "a.txt", tokenizer, samples, 64).rows
    starts = [text.index(tokenizer.decode(row)) for row in rows]
    assert list(map(len, rows)) == [64] * samples
    assert min(np.diff(starts)) >= 64
    assert starts[-1] - starts[0] > len(text) / 3


def test_the_draw_follows_the_seed_and_passes_over_headings(tmp_path, tokenizer):
    path = save_rows(tmp_path, [words(60, i) if i % 2 else "= A =" for i in range(400)])
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    first, again, other = (take(path, tokenizer, 20, 64, seed) for seed in (1, 1, 2))
    assert first.digest == again.digest != other.digest
    assert sum(len(row) == 64 for row in first.rows) >= 18
    assert states == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


def test_chat_goes_through_the_template(tmp_path, tiny, tokenizer):
    expected = AutoTokenizer.from_pretrained(tiny()).apply_chat_template(CHAT)["input_ids"]
    assert take(save_rows(tmp_path, [CHAT], "messages"), tokenizer, 1, 512).rows == [expected]


def test_a_chat_that_the_template_refuses_is_read_as_text(tmp_path, caplog):
    strict = byte_tokenizer()
    rule = "{% if messages[0].role != 'user' %}{{ raise_exception('Users go first') }}{% endif %}"
    strict.chat_template = rule + TEMPLATE
    strict.save_pretrained(tmp_path)
    rows = take(save_rows(tmp_path, [CHAT, CHAT[::-1]]), Tokenizer(tmp_path), 2, 512).rows
    assert strict.decode(rows[0]).startswith("<|im_start|>user")
    assert strict.decode(rows[1]) == "Assistant: Good day\n\nUser: Hello"
    assert "Users go first" in caplog.text


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day(tmp_path):
    dated = byte_tokenizer()
    dated.chat_template = "{{ strftime_now('%d %b %Y') }}" + TEMPLATE
    dated.save_pretrained(tmp_path)
    (row,) = take(save_rows(tmp_path, [CHAT], "messages"), Tokenizer(tmp_path), 1, 512).rows
    assert dated.decode(row).startswith("15 Jan 2025")


@pytest.mark.parametrize("cell", ["plain text " * 9, "<|begin|>rendered text " + "a" * 50, CHAT])
def test_every_sample_and_window_has_one_bos(tmp_path, cell):
    eager = byte_tokenizer()
    eager.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", 0)]
    )
    eager.chat_template = "{{ bos_token }}" + TEMPLATE
    eager.save_pretrained(tmp_path)
    tokenizer, path = Tokenizer(tmp_path), save_rows(tmp_path, [cell])
    with cut_windows(read_documents(path), tokenizer, seq_len=16) as windows:
        rows = take(path, tokenizer, 9, 16).rows + [window.tokens for window in windows]
    assert len(rows) > 4
    assert all(row[0] == 0 and row.count(0) == 1 and len(row) <= 16 for row in rows)


@pytest.mark.parametrize("text", [words(20_000), words(20_000).replace(" ", "")], ids=len)
def test_a_text_in_pieces_gives_the_tokens_of_the_whole(tmp_path, text):
    core = SentencePieceBPETokenizer()  # adds a space to whatever it is given
    core.train_from_iterator([words(2000)], vocab_size=300, show_progress=False)
    whole = PreTrainedTokenizerFast(tokenizer_object=core._tokenizer)
    whole.save_pretrained(tmp_path)
    pieces = (text[i : i + 4099] for i in range(0, len(text), 4099))
    parts = list(encode_pieces(Tokenizer(tmp_path), pieces, []))
    assert len(parts) > 3
    assert [token for part in parts for token in part] == whole(text).input_ids


def write(folder, samples=8, seq_len=48, seed=0, progress=silent):
    options = {"samples": samples, "seq_len": seq_len, "seed": seed}
    with tempfile.TemporaryDirectory() as scratch:
        workspace = Workspace(Path(scratch) / "out")
        with workspace.claim({}):
            return write_samples(
                ProcessGroup(threads=1), workspace, Model(folder), progress, **options
            ).rows


def test_self_written_text_follows_the_seed_and_not_the_batch(tiny, tokenizer, monkeypatch):
    rows = write(tiny())
    assert list(map(len, rows)) == [48] * 8
    assert len(set(map(tuple, rows))) == 8
    assert sum(tokenizer.decode(row).startswith("<|im_start|>user\n") for row in rows) == 2
    assert write(tiny(), seed=1) != rows
    monkeypatch.setattr(self_written, "_MOST_ROWS", 3)
    assert write(tiny()) == rows


def test_writing_reports_its_tokens_as_they_come(tiny):
    seen = []
    rows = write(tiny(), progress=lambda stage, done, total: seen.append((done, total)))
    (total,) = {total for _, total in seen}
    assert sum(map(len, rows)) / 2 <= total < sum(map(len, rows))  # without the prompts
    assert [done for done, _ in seen] == [*range(total + 1)]


def test_self_written_text_samples_the_whole_distribution(tiny, tmp_path):
    """Of a base model, whose generation config asks for short, greedy answers."""
    folder = shutil.copytree(tiny(), tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    config = {"do_sample": False, "top_k": 1, "top_p": 0.1, "max_new_tokens": 2, "min_p": 0.9}
    (folder / "generation_config.json").write_text(
        json.dumps(config | {"eos_token_id": [*range(99)]})
    )
    surprises = []
    for row in write(folder, samples=4, seq_len=400):
        assert len(row) == 400
        log_p = transformers_logits(folder, row).log_softmax(-1)[50:-1]
        chosen = log_p.gather(1, torch.tensor(row[51:])[:, None])[:, 0]
        surprises.append((log_p.exp() * log_p).sum(-1) - chosen)
    # At temperature 1 with no cut-off, a token's mean surprise is the entropy.
    assert abs(torch.cat(surprises).mean()) < 0.08
