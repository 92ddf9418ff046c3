"""The tokenizer that a file's header describes. It is the inverse of `Vocabulary`."""

from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers, processors

from quantkit.formats.files import write_json
from quantkit.models.gguf.file import GgufFile
from quantkit.models.gguf.vocabulary import SPLITTERS
from quantkit.models.tokenizer import Tokenizer
from quantkit.models.tokenizer_conversion import SPACE, merges_by_score

_STEPS = {name: steps for steps, name in reversed(SPLITTERS.items())}
# llama.cpp's other names for the same splitting.
_ALIASES = {
    "gpt-2": ("phi-2", "mpt", "olmo"),
    "smollm": ("starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"),
    "qwen2": ("deepseek-r1-qwen", "stablelm2", "megrez"),
    "llama-bpe": ("llama3", "llama-v3", "falcon3", "lfm2", "dbrx", "smaug-bpe", "glm4"),
    "tekken": ("pixtral",),
    "gpt-4o": ("llama4", "minimax-m2"),
}
_STEPS |= {alias: _STEPS[name] for name, aliases in _ALIASES.items() for alias in aliases}
# Those that take a word whole if it is in the vocabulary, and by default put a BOS before a text.
_LIKE_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "tekken", "pixtral")
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}
_ADDED = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
_PREFIX = "tokenizer.ggml."


def _stated(file: GgufFile) -> dict[str, Any]:
    return {key.removeprefix(_PREFIX): x for key, x in file.keys.items() if key.startswith(_PREFIX)}


def _tokens(stated: dict[str, Any]) -> dict[int, tuple[str, int]]:
    """By id, the text and type of each, without those that only pad the embedding table."""
    tokens = stated.get("tokens", [])
    kinds = stated.get("token_type", [TokenType.NORMAL] * len(tokens))
    pairs = enumerate(zip(tokens, kinds, strict=True))
    return {i: (text, kind) for i, (text, kind) in pairs if text != f"[PAD{i}]"}


def _byte_level(stated: dict[str, Any], ids: dict[str, int]) -> tokenizers.Tokenizer:
    merges = (tuple(merge.split(" ")) for merge in stated["merges"])
    usable = [pair for pair in merges if "".join(pair) in ids]
    whole = stated["pre"] in (*_LIKE_LLAMA_3, "glm4")
    core = tokenizers.Tokenizer(models.BPE(ids, usable, ignore_merges=whole))
    steps = _STEPS[stated["pre"]]
    splitters: list[Any] = [
        pre_tokenizers.Digits(individual_digits=True)
        if step == "Digits"
        else pre_tokenizers.Split(Regex(step), "isolated")
        for step in steps
        if step != "ByteLevel"
    ]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in steps)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splitters, to_bytes])
    core.decoder = decoders.ByteLevel()
    if stated.get("normalizer.nfc"):
        core.normalizer = normalizers.NFC()
    return core


def _sentencepiece(stated: dict[str, Any], ids: dict[str, int]) -> tokenizers.Tokenizer:
    scores, tokens = stated["scores"], _tokens(stated).items()
    plain = {text: scores[i] for i, (text, kind) in tokens if kind == TokenType.NORMAL}
    unknown = next((text for _, (text, kind) in tokens if kind == TokenType.UNKNOWN), None)
    model = models.BPE(ids, merges_by_score(plain), unk_token=unknown, byte_fallback=True)
    core = tokenizers.Tokenizer(model)
    spelling: list[Any] = [normalizers.Replace(" ", SPACE)]
    joining: list[Any] = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if stated.get("add_space_prefix", True):
        spelling.append(normalizers.Prepend(SPACE))
        joining.append(decoders.Strip(" ", 1))
    core.normalizer, core.decoder = normalizers.Sequence(spelling), decoders.Sequence(joining)
    return core


def unknown_tokenizer(file: GgufFile) -> str | None:
    """What of its tokenizer quantkit cannot build, if anything."""
    stated = _stated(file)
    if (model := stated.get("model")) not in ("gpt2", "llama"):
        return f"the tokenizer model {model!r:.40}"
    if model == "gpt2" and (pre := str(stated.get("pre", "default"))) not in _STEPS:
        return f"the pre-tokenizer {pre!r:.40}"
    return None


def write_tokenizer(file: GgufFile, folder: Path) -> None:
    stated = _stated(file)
    tokens, bytewise = _tokens(stated), stated["model"] == "gpt2"
    ids = {text: i for i, (text, _) in tokens.items()}
    core = _byte_level(stated, ids) if bytewise else _sentencepiece(stated, ids)
    core.add_tokens(
        [
            AddedToken(text, special=kind != TokenType.USER_DEFINED, normalized=False)
            for text, kind in tokens.values()
            if kind in _ADDED
        ]
    )
    usual = {} if bytewise else {"bos_token_id": 1, "eos_token_id": 2}
    named = {name: (usual | stated).get(f"{role}_token_id") for role, name in _ROLES.items()}
    config = {name: tokens[i][0] for name, i in named.items() if i in tokens}
    adds_bos = stated.get("add_bos_token", not bytewise or stated["pre"] in _LIKE_LLAMA_3)
    if adds_bos and "bos_token" in config:
        bos = {"id": "bos", "ids": [named["bos_token"]], "tokens": [config["bos_token"]]}
        core.post_processor = processors.TemplateProcessing(["bos", "$A"], special_tokens=[bos])
    core.save(str(folder / "tokenizer.json"))
    template = file.keys.get("tokenizer.chat_template")
    write_json(folder / "tokenizer_config.json", config | {"chat_template": template})


def other_token(file: GgufFile, tokenizer: Tokenizer) -> str | None:
    """A token that the file spells in another way than the `tokenizer`, if there is one."""
    known = tokenizer.names() | tokenizer.added
    for i, (text, _) in _tokens(_stated(file)).items():
        # llama.cpp's converter spells the spaces of added tokens plainly.
        if i in known and known[i].replace(SPACE, " ") != text.replace(SPACE, " "):
            return f"token {i} is {text!r:.40}, not {known[i]!r:.40}"
    return None
