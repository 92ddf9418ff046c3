"""The ways in which tokenizer.json spells its splitting, by name and in llama.cpp's tokenizer."""

import json
import shutil
import subprocess
from pathlib import Path

import gguf
import pytest
import sentencepiece
from tiny import save_tiny
from tokenizers import Regex, Tokenizer, decoders, models
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split
from tokenizers.trainers import BpeTrainer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5_WORDS

from quantkit import QuantkitError, evaluation

TEXT = (Path(evaluation.__file__).parent / "held_out.yaml").read_text(encoding="utf-8")
TEXT += "\n\n1. In  2024, IT'S 1234567. \n \n  x.\n\n2." * 20
MARKED = "नमस्ते दुनिया 你好world\n" * 20
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LFM2_5_WORDS = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s"
)
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",  # noqa: RUF001
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
)
LEAD, ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = (
    f"{LEAD}{UPPER}*{LOWER}+{ENDING}|{LEAD}{UPPER}+{LOWER}*{ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split_by(patterns, behavior, invert=False):
    patterns = [patterns] if isinstance(patterns, str) else patterns
    raw = ByteLevel(add_prefix_space=False, use_regex=False)
    return Sequence([*(Split(Regex(each), behavior, invert) for each in patterns), raw])


def save_model(folder, splitter):
    """Its merges cross the splitter's cuts, and it names a class that splits in another way."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = BpeTrainer(vocab_size=900, initial_alphabet=ByteLevel.alphabet(), max_token_length=6)
    core.train_from_iterator([TEXT, MARKED], trainer)
    core.pre_tokenizer, core.decoder = splitter, decoders.ByteLevel()
    save_tiny(folder, vocab_size=1024)
    core.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    return core


def llama_cpp_ids(path, text=TEXT):
    if not shutil.which("llama-tokenize"):
        pytest.skip("llama.cpp is not on the PATH")
    command = ["llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(done.stdout)


@pytest.mark.parametrize(
    ("splitter", "name"),
    [
        (Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]), "smollm"),
        (split_by(WORDS, "removed", invert=True), "dbrx"),  # as Granite 4.0 has it
        (split_by(CASED_WORDS, "isolated"), "gpt-4o"),  # that of gpt-oss and MiniMax
        (split_by(WORDS.replace("{1,3}", "").replace(r"\r\n", "\r\n"), "isolated"), "qwen2"),
        (split_by(QWEN3_5_WORDS, "isolated"), "qwen35"),
        (split_by(LFM2_5_WORDS, "isolated"), "dbrx"),
        (split_by(DEEPSEEK, "isolated"), "deepseek-v3"),
    ],
)
def test_the_splitting_is_that_of_tokenizer_json(export, tmp_path, splitter, name):
    core = save_model(tmp_path / "source", splitter)
    path = export(tmp_path / "source", "gguf").out
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == name
    text = TEXT if name == "gpt-4o" else TEXT + MARKED  # there llama.cpp cuts at combining marks
    assert llama_cpp_ids(path, text) == core.encode(text).ids


def test_the_markers_in_gemma_4_s_replies_are_not_hidden(export, tmp_path):
    core = save_model(tmp_path / "source", ByteLevel(add_prefix_space=False))
    kinds = {"<|tool_call>": "USER_DEFINED", "<channel|>": "USER_DEFINED", "<turn|>": "CONTROL"}
    core.add_special_tokens(list(kinds))
    core.save(str(tmp_path / "source" / "tokenizer.json"))
    fields = gguf.GGUFReader(export(tmp_path / "source", "gguf").out).fields
    types = fields["tokenizer.ggml.token_type"].contents()
    assert {text: gguf.TokenType(types[core.token_to_id(text)]).name for text in kinds} == kinds


def test_a_known_pattern_that_is_used_otherwise_is_refused(export, tmp_path):
    save_model(tmp_path / "source", split_by(WORDS, "contiguous"))
    with pytest.raises(QuantkitError, match=r"pre-tokenizer Split \(Contiguous\)"):
        export(tmp_path / "source", "gguf")


def test_tokenizer_model_alone_is_exported(export, tmp_path):
    folder = save_tiny(tmp_path / "source", vocab_size=1024)
    for path in folder.glob("tokenizer*.json"):
        path.unlink()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_prefix=folder / "tokenizer",
        vocab_size=900,
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    assert llama_cpp_ids(export(folder, "gguf").out) == theirs.encode(TEXT, add_bos=True)
