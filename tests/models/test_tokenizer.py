"""Tokenizer files against the libraries that own their formats, and never against AutoTokenizer."""

import base64
import json
import random
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import sentencepiece
import tiktoken
from tiny import SMOL, TEMPLATE
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Core
from tokenizers.trainers import BpeTrainer

from quantkit import QuantkitError, evaluation
from quantkit.formats.source import Source
from quantkit.models.tokenizer import Tokenizer

LINES = (Path(evaluation.__file__).parent / "held_out.yaml").read_text("utf-8").splitlines()
PARTS = [*" \n\tat12.É漢🙂ﬁ", "   ", "the", "It's", "2024", "<tag>", "<0x41>", "e\u0301"]
TEXTS = [*LINES, *("".join(random.Random(i).choices(PARTS, k=i % 9)) for i in range(400))]
USER = [{"role": "user", "content": "Hello"}]
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False)
END = "<|endoftext|>"
WORDS = r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@cache
def _trained():
    core = Core(models.BPE())
    core.pre_tokenizer, core.decoder = BYTES, decoders.ByteLevel()
    trainer = BpeTrainer(vocab_size=800, special_tokens=[END], initial_alphabet=BYTES.alphabet())
    core.train_from_iterator(TEXTS, trainer)
    return core.to_str()


def save(folder, **steps):
    """A tokenizer.json of 800 tokens, of which the first is END."""
    core = Core.from_str(_trained())
    for name, step in steps.items():
        setattr(core, name, step)
    core.save(str(folder / "tokenizer.json"))
    return core


def split_by(pattern):
    raw = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), raw])


@pytest.mark.parametrize(
    ("model_type", "named"),
    [
        ("llama", "GPT2Tokenizer"),
        ("llama", "LlamaTokenizerFast"),
        ("qwen2", "PreTrainedTokenizerFast"),
        ("gemma2", None),
    ],
)
def test_every_step_of_tokenizer_json_is_kept(tmp_path, model_type, named):
    core = save(
        tmp_path,
        normalizer=normalizers.NFKC(),
        pre_tokenizer=pre_tokenizers.Sequence([pre_tokenizers.Digits(True), BYTES]),
        post_processor=processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)]),
        decoder=decoders.Sequence([decoders.ByteLevel(), decoders.Replace("a", "A")]),
    )
    contrary = {"add_bos_token": False, "add_eos_token": True, "add_prefix_space": True}
    config = {"tokenizer_class": named, "legacy": True, **contrary}
    ours = Tokenizer(write(tmp_path, config={"model_type": model_type}, tokenizer_config=config))
    assert ours.bos_id == 0
    for text in TEXTS:
        ids = core.encode(text).ids
        assert ours.encode(text) == ids
        assert ours.decode(ids) == core.decode(ids, skip_special_tokens=False)


@pytest.mark.real
def test_smollm2_splits_digits_first():
    folder = Source(SMOL).folder
    core, ours = Core.from_file(str(folder / "tokenizer.json")), Tokenizer(folder)
    assert [ours.decode([i]) for i in ours.encode("\n\n1.")] == ["\n\n", "1", "."]
    assert [ours.encode(text) for text in TEXTS] == [core.encode(text).ids for text in TEXTS]


def test_settings_for_training_are_dropped_and_a_missing_decoder_is_made_up_for(tmp_path):
    core, text = save(tmp_path), " ".join(LINES[:20])
    expected = core.encode(text).ids
    core.enable_truncation(4)
    core.enable_padding(length=4096, direction="left")
    core.model.dropout = 0.5
    write(tmp_path, tokenizer=json.loads(core.to_str()) | {"decoder": None})
    ours = Tokenizer(tmp_path)
    assert (ours.encode(text), ours.decode(expected), ours.bos_id) == (expected, text, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_are_read(tmp_path, encoding):
    core = save(tmp_path)
    (tmp_path / "tokenizer.json").write_text(core.to_str(), encoding)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": END}), encoding)
    (tmp_path / "chat_template.jinja").write_text("a\nb", "utf-8-sig", newline="\r\n")
    ours = Tokenizer(tmp_path)
    assert (ours.encode_chat(USER), ours.eos_ids) == (core.encode("a\nb").ids, {0})


def test_a_bos_that_only_the_config_asks_for_is_reported(tmp_path, caplog):
    core = save(tmp_path)
    write(tmp_path, tokenizer_config={"add_bos_token": True, "bos_token": END})
    assert Tokenizer(tmp_path).encode("a") == core.encode("a").ids
    assert "adds no BOS" in caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config": {
                "eos_token": "<end>",
                "added_tokens_decoder": {
                    "803": {"content": "<end>"},
                    "800": {"content": "<tool>", "special": False},
                },
            },
            "special_tokens_map": {"eos_token": END},
        },
        {
            "added_tokens": {"<end>": 803, "<tool>": 800},
            "special_tokens_map": {"eos_token": {"content": "<end>"}},
            "tokenizer_config": {"eos_token": END},
        },
    ],
)
def test_tokens_that_only_side_files_list_get_their_ids(tmp_path, files):
    save(tmp_path)
    ours = Tokenizer(write(tmp_path, **files))
    assert (ours.encode("<tool><end>"), ours.eos_ids) == ([800, 803], {803})
    assert ours.special_ids & {800, 803} == {803}


def test_side_files_make_a_token_special_but_never_move_it(tmp_path, caplog):
    core = save(tmp_path)
    core.add_tokens(["<a>", "<b>"])
    core.save(str(tmp_path / "tokenizer.json"))
    listed = {"800": {"content": "<a>", "special": True, "rstrip": True}, "5": {"content": "<c>"}}
    config = {"added_tokens_decoder": listed, "additional_special_tokens": ["<b>", "<c>", "<d>"]}
    ours, text = Tokenizer(write(tmp_path, tokenizer_config=config)), "<c> <a> <b>"
    assert ours.encode(f"{text}<d>") == [*core.encode(text).ids, 802]
    assert ours.special_ids == {0, 800, 801, 802}
    assert "<c> is left out" in caplog.text


@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "vocab.json"])
def test_gpt2_names_no_special_tokens_and_has_them(tmp_path, vocabulary):
    core = save(tmp_path)
    if vocabulary == "vocab.json":
        core.model.save(str(tmp_path))
        (tmp_path / "tokenizer.json").unlink()
    ours = Tokenizer(write(tmp_path, config={"model_type": "gpt2", "eos_token_id": None}))
    assert (ours.bos_id, ours.eos_ids, ours.role_id("unk_token")) == (0, {0}, 0)
    assert [ours.encode(text + END) for text in TEXTS] == [core.encode(t + END).ids for t in TEXTS]


@pytest.mark.parametrize("file", ["tokenizer_config", "chat_template", "processor_config"])
@pytest.mark.parametrize("several", [False, True])
def test_a_chat_template_is_found_wherever_it_is_stored(tmp_path, file, several):
    core, template = save(tmp_path), "{{ messages[0].content }}{{ image_token }}"
    if several:
        template = [{"name": "rag", "template": "no"}, {"name": "default", "template": template}]
    write(tmp_path, special_tokens_map={"image_token": END}, **{file: {"chat_template": template}})
    assert Tokenizer(tmp_path).encode_chat(USER) == core.encode(f"Hello{END}").ids
    (tmp_path / "chat_template.jinja").write_text("first")
    assert Tokenizer(tmp_path).encode_chat(USER) == core.encode("first").ids


def save_sentencepiece(path, **options):
    like_llama = {
        "model_type": "bpe",
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
        "allow_whitespace_only_pieces": True,
    }
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(LINES),
            model_writer=file,
            vocab_size=700,
            hard_vocab_limit=False,
            control_symbols=["[INST]"],
            num_threads=1,
            minloglevel=2,
            **like_llama | options,
        )
    return sentencepiece.SentencePieceProcessor(model_file=str(path))


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
@pytest.mark.parametrize("legacy", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"byte_fallback": False},
        {"add_dummy_prefix": False},
        {"user_defined_symbols": ["<tag>", "\n"]},
        {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
    ],
    ids=str,
)
def test_tokenizer_model_gives_sentencepieces_ids(tmp_path, model_type, legacy, options):
    theirs = save_sentencepiece(tmp_path / "tokenizer.model", model_type=model_type, **options)
    ours = Tokenizer(write(tmp_path, tokenizer_config={"legacy": legacy}))
    assert (ours.bos_id, ours.eos_ids) == (1, {2})
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == [1, *ids], text
        assert 0 in ids or ours.decode(ids) == theirs.decode(ids)


def test_the_config_shapes_a_tokenizer_model(tmp_path):
    theirs = save_sentencepiece(tmp_path / "tokenizer.model")
    (spaced,), bare = theirs.encode("a"), theirs.piece_to_id("a")
    for config, expected in [
        ({}, [1, spaced, 2, spaced]),
        ({"legacy": False}, [1, spaced, 2, bare]),
        ({"add_prefix_space": False}, [1, bare, 2, bare]),
        ({"add_bos_token": False, "add_eos_token": True}, [spaced, 2, spaced, 2]),
    ]:
        assert Tokenizer(write(tmp_path, tokenizer_config=config)).encode("a</s>a") == expected
    write(tmp_path, tokenizer_config={"added_tokens_decoder": {"3": {"content": "<new>"}}})
    assert Tokenizer(tmp_path).encode("<new>") == [1, 3]


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_a_typed_control_piece_stays_text(tmp_path, model_type):
    path = tmp_path / "tokenizer.model"
    save_sentencepiece(path, model_type=model_type, user_defined_symbols=["<tag>"])
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    assert 2 not in Tokenizer(tmp_path).encode_chat([{"role": "user", "content": "<tag></s><tag>"}])


def test_a_tokenizer_model_that_cannot_be_followed_is_refused(tmp_path):
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")  # tiktoken's format
    with pytest.raises(QuantkitError, match="not a SentencePiece model"):
        Tokenizer(tmp_path)
    save_sentencepiece(tmp_path / "tokenizer.model")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    with pytest.raises(QuantkitError, match="Own is code that comes with the model"):
        Tokenizer(write(tmp_path, tokenizer_config=config))


def save_tekken(folder, **more):
    """It has 30 control tokens, and more pieces than it uses. Mistral encodes with tiktoken."""
    core = Core.from_str(_trained())
    learned = (core.decode([i]) for i in range(257, 800))
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [text.encode() for text in learned if "\ufffd" not in text]
    vocab = [{"token_bytes": base64.b64encode(piece).decode()} for piece in pieces]
    config = {"pattern": WORDS, "default_vocab_size": 630, "default_num_special_tokens": 30}
    write(folder, tekken={"config": config, "vocab": vocab, **more})
    ranks = {piece: 30 + rank for rank, piece in enumerate(pieces[:600])}
    return tiktoken.Encoding("tekken", pat_str=WORDS, mergeable_ranks=ranks, special_tokens={})


@pytest.mark.parametrize("listed", [[], ["<unk>", "<s>", "</s>", "[THINK]", "[INST]"]])
def test_tekken_json_gives_tiktokens_ids(tmp_path, listed):
    control = [{"rank": rank, "token_str": name} for rank, name in enumerate(listed)]
    theirs = save_tekken(tmp_path, **{"special_tokens": control} if listed else {})
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}[INST]{{ messages[0].content }}")
    ours = Tokenizer(tmp_path)
    assert ours.encode_chat(USER) == [1, 4 if listed else 3, *theirs.encode("Hello")]
    assert (ours.special_ids, ours.eos_ids) == (set(range(30)), {2})
    for text in TEXTS:
        assert ours.encode(text) == [1, *theirs.encode(text)]
        assert ours.decode(theirs.encode(text)) == text


@pytest.mark.parametrize(("stated", "used"), [(r"\S+|\s", r"\S+|\s"), (r"(?i:'s|'t)|.", WORDS)])
def test_tekken_json_overrules_only_llama_3s_pattern(tmp_path, stated, used):
    core = save(tmp_path, pre_tokenizer=split_by(stated))
    save_tekken(tmp_path)
    ours = Tokenizer(write(tmp_path, tokenizer_config={"chat_template": TEMPLATE}))
    core.pre_tokenizer = split_by(used)
    assert [ours.encode(text) for text in TEXTS] == [core.encode(text).ids for text in TEXTS]


def test_mistral_common_is_needed_only_for_a_missing_template(tmp_path, monkeypatch):
    theirs = save_sentencepiece(tmp_path / "tokenizer.model.v3")
    module = "mistral_common.integrations.chat_templates"
    monkeypatch.setitem(sys.modules, module, None)
    assert Tokenizer(tmp_path).encode("the end") == [1, *theirs.encode("the end")]
    with pytest.raises(QuantkitError, match=r"tokenizer\.model\.v3 holds none\. Install mistral"):
        Tokenizer(tmp_path).encode_chat(USER)
    template = "{{ bos_token }}[INST] {{ messages[0].content }}"
    writer = SimpleNamespace(convert_tokenizer_to_chat_template=lambda path: template)
    monkeypatch.setitem(sys.modules, module, SimpleNamespace(chat_templates=writer))
    assert Tokenizer(tmp_path).encode_chat(USER) == [1, 3, *theirs.encode("Hello")]
