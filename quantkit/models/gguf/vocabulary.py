"""A Hugging Face tokenizer in the terms of llama.cpp's, which knows its splitting rules by name."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from quantkit.errors import QuantkitError
from quantkit.models.tokenizer import Tokenizer
from quantkit.models.tokenizer_conversion import SPACE

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str, marks: str = "") -> str:
    letter = rf"[\p{{L}}{marks}]" if marks else r"\p{L}"
    others = rf" ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*"
    return f"{_CONTRACTIONS}|{_LEAD}{letter}+|{digits}|{others}|{_SPACES}"


def _cased_words(digits: str, ending: str) -> str:
    cased = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{cased}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


# LFM2.5's shorter spelling of Llama 3's pattern, which cuts any text at the same places.
_TERSE_WORDS = (
    _words(r"\p{N}{1,3}")
    .replace(_CONTRACTIONS, "'(?i:[sdmt]|ll|ve|re)")
    .replace(_SPACES, r"\s*[\r\n]|\s+(?!\S)|\s")
)
_DEEPSEEK_STEPS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
# The steps of a pre-tokenizer, and llama.cpp's name for them.
SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (_words(r"\p{N}"),): "qwen2",
    (_words(r"\p{N}", r"\p{M}"),): "qwen35",
    (_words(r"\p{N}{1,3}"),): "llama-bpe",
    (_TERSE_WORDS,): "llama-bpe",
    (_cased_words(r"\p{N}", ""),): "tekken",
    (_cased_words(r"\p{N}{1,3}", f"{_CONTRACTIONS}?"),): "gpt-4o",
    _DEEPSEEK_STEPS: "deepseek-v3",
}
# A Split's behavior and invert. A lone pattern above matches all text, so none is ever removed.
_KEEPS_MATCHES = {("Isolated", False), ("Isolated", True), ("Removed", True)}
_PHI_3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}
# llama.cpp hides control tokens in a reply, and its parser of Gemma 4's replies must see these.
_MARKED = "(channel|tool_call|tool_response)"
_SHOWN = re.compile(rf'<\|{_MARKED}>|<{_MARKED}\|>|<\|"\|>')
_NEVER = -1e9  # the score of a piece that no merge makes


def _refuse(what: str) -> QuantkitError:
    return QuantkitError(
        f"The model's tokenizer has {what}, for which quantkit knows no equal in llama.cpp, so a "
        "GGUF file would give other token ids. Use --format dense."
    )


def _steps(stage: Any) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for inner in stage.get("pretokenizers") or stage.get("normalizers") or ():
            yield from _steps(inner)
    elif stage:
        yield stage


def _rule(step: dict[str, Any]) -> str:
    """A Split's pattern, or the type of another step."""
    if step["type"] != "Split" or "Regex" not in step["pattern"]:
        return str(step["type"])
    if (step["behavior"], step["invert"]) not in _KEEPS_MATCHES:
        return f"Split ({step['behavior']})"
    return str(step["pattern"]["Regex"]).replace("\r", r"\r").replace("\n", r"\n")


def _splitter(description: dict[str, Any]) -> str:
    steps = list(_steps(description["pre_tokenizer"]))
    if any(
        step.get("add_prefix_space") or step.get("individual_digits") is False for step in steps
    ):
        raise _refuse("a pre-tokenizer that adds a space, or keeps digits together")
    rules = tuple(_rule(step) for step in steps if step.get("use_regex", True))
    removes = len(rules) > 1 and any(step.get("behavior") == "Removed" for step in steps)
    if removes or rules not in SPLITTERS or steps[-1]["type"] != "ByteLevel":
        raise _refuse(f"the pre-tokenizer {' then '.join(rules) or 'None'}")
    name = SPLITTERS[rules]
    # The same splitting, but a word that is in the vocabulary still goes through the merges.
    return "dbrx" if name == "llama-bpe" and not description["model"].get("ignore_merges") else name


class Vocabulary:
    """Padded or cut to the `size` of the embedding table."""

    def __init__(self, folder: Path, size: int, note: Callable[[str], None]) -> None:
        self.tokenizer = Tokenizer(folder)
        description = self.tokenizer.description()
        model, self._added = description["model"], description["added_tokens"]
        if model["type"] != "BPE":
            raise _refuse(f"a {model['type']} model")
        self._splitter = None if model.get("byte_fallback") else _splitter(description)
        self._merges: list[list[str]] = model["merges"]
        normalizers = {
            step["type"]
            for step in _steps(description["normalizer"])
            # llama.cpp's SentencePiece spells spaces so itself.
            if self._splitter or step.get("content", step.get("prepend")) != SPACE
        }
        self._composes = "NFC" in normalizers
        if other := normalizers - ({"NFC"} if self._splitter else set()):
            note(f"The tokenizer's normalizer {', '.join(sorted(other))} is left out.")
        self._tokens = [f"[PAD{i}]" for i in range(size)]
        self._types = [TokenType.UNUSED] * size
        for piece, i in model["vocab"].items():
            byte = not self._splitter and re.fullmatch("<0x[0-9A-F]{2}>", piece)
            self._set(i, piece, TokenType.BYTE if byte else TokenType.NORMAL)
        for token in self._added:
            i, text = token["id"], token["content"]
            if token["special"] and not _SHOWN.fullmatch(text):
                self._set(i, text, TokenType.CONTROL)
            elif self._splitter or SPACE not in text or text not in model["vocab"]:
                self._set(i, text, TokenType.USER_DEFINED)  # matched in the text as it is typed

    def _set(self, i: int, text: str, kind: TokenType) -> None:
        if i < len(self._tokens):
            self._tokens[i], self._types[i] = text, kind

    def model_name(self, name: str) -> str:
        """llama.cpp strips the space after control tokens if, and only if, this says Phi-3."""
        if _PHI_3_TOKENS.issubset(self._tokens) and any(token["rstrip"] for token in self._added):
            return name if re.search("(?i)phi-?3", name) else f"{name} (Phi-3)"
        return re.sub("(?i)(phi)-?3", r"\1 3", name)

    def add_to(self, writer: GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self._splitter else "llama")
        writer.add_tokenizer_pre(self._splitter or "default")
        writer.add_token_list(self._tokens)
        writer.add_token_types(self._types)
        if self._splitter:
            # llama.cpp insists on merges. No text is split so that this one could apply.
            writer.add_token_merges([" ".join(pair) for pair in self._merges] or ["[PAD] [PAD]"])
            writer.add_bool("tokenizer.ggml.normalizer.nfc", self._composes)
            writer.add_bool("tokenizer.ggml.clean_spaces", False)
        else:  # there the piece with the best score is merged first
            ranks = {"".join(pair): -rank for rank, pair in reversed(list(enumerate(self._merges)))}
            writer.add_token_scores([float(ranks.get(piece, _NEVER)) for piece in self._tokens])
            writer.add_add_space_prefix(self.tokenizer.pads_start)
        self._add_special_ids(writer)
        template = self.tokenizer.chat_template
        if isinstance(template, dict):
            writer.add_chat_template([{"name": n, "template": t} for n, t in template.items()])
        elif template:
            writer.add_chat_template(template)

    def _add_special_ids(self, writer: GGUFWriter) -> None:
        tokenizer = self.tokenizer
        plain, whole = tokenizer.encode("a", special=False), tokenizer.encode("a")
        ends = sorted(tokenizer.eos_ids, key=lambda i: (i != tokenizer.role_id("eos_token"), i))
        # llama.cpp stops at three ids, and at control tokens with the usual names of ends.
        ids: dict[str, int | None] = dict(zip(("eos", "eot", "eom"), ends, strict=False))
        ids |= {
            "unknown": tokenizer.role_id("unk_token"),
            "padding": tokenizer.role_id("pad_token"),
        }
        # With none stated, it would take token 11 for the beginning.
        bos = ids.get("eos") if tokenizer.bos_id is None else tokenizer.bos_id
        ids["bos"] = whole[0] if whole[0] != plain[0] else bos
        for role, i in ids.items():
            if i is not None and 0 <= i < len(self._tokens):
                writer.add_uint32(f"tokenizer.ggml.{role}_token_id", i)
        writer.add_add_bos_token(whole[0] != plain[0])
        writer.add_add_eos_token(whole[-1] != plain[-1])
