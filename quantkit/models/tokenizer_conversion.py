"""SentencePiece models and Mistral's tekken.json, as tokenizers of the tokenizers library.

transformers converts both, but with results that depend on its version, on the class that a folder
names and on whether mistral-common is installed.
"""

import base64
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from quantkit.errors import QuantkitError
from quantkit.formats.files import read_json

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # as SentencePiece spells it
USUAL_ROLES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_NEVER = -1e6  # the Unigram score of a piece that text must not match

# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 upwards.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_LETTERS = {byte: chr(byte) for byte in _PRINTABLE} | {
    byte: chr(256 + i) for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}

# Up to version 7, tekken.json need not list its control tokens.
_TEKKEN_CONTROL = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] "
    "[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """Both formats merge whichever neighbours make the best piece, so every split is a merge.

    Of equal scores they take the leftmost, which in a run of spaces has the longest left half.
    """
    ranked = sorted(
        (-score, -cut, piece)
        for piece, score in scores.items()
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    )
    return [(piece[:-cut], piece[-cut:]) for _, cut, piece in ranked]


def _any_of(pieces: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))


def from_sentencepiece(
    path: Path, renamed: Mapping[int, str], prefix: bool, legacy: bool
) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role. `renamed` gives spare pieces new names.

    `prefix` allows the dummy prefix, which with `legacy` also follows each added token.
    """
    # Imported here, so that the engine runs without them.
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        proto = ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = ModelProto()
    trainer, rules, kinds = proto.trainer_spec, proto.normalizer_spec, ModelProto.SentencePiece
    known = trainer.model_type in (trainer.BPE, trainer.UNIGRAM)
    if not proto.pieces or not known or trainer.treat_whitespace_as_suffix:
        raise QuantkitError(
            f"{path} is not a SentencePiece model of the usual BPE or Unigram kind. "
            "Download it again, or copy in the model's tokenizer.json."
        )
    taken = {piece.piece for piece in proto.pieces}
    for i, name in renamed.items():
        if i < len(proto.pieces) and name not in taken:
            proto.pieces[i].piece = name

    def scores(*wanted: int) -> dict[str, float]:
        return {piece.piece: piece.score for piece in proto.pieces if piece.type in wanted}

    ids = {piece.piece: i for i, piece in enumerate(proto.pieces)}
    (unknown,), whole = scores(kinds.UNKNOWN), scores(kinds.USER_DEFINED)
    text = scores(kinds.NORMAL, kinds.USER_DEFINED)
    if trainer.model_type == trainer.BPE:
        options = {"byte_fallback": trainer.byte_fallback, "ignore_merges": bool(whole)}
        merges = merges_by_score(scores(kinds.NORMAL))
        core = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, **options))
    else:
        scored = [(piece, text.get(piece, _NEVER)) for piece in ids]
        core = Tokenizer(models.Unigram(scored, ids[unknown], trainer.byte_fallback))

    charsmap, collapses = rules.precompiled_charsmap, rules.remove_extra_whitespaces
    cleaning: list[Any] = [normalizers.Precompiled(charsmap)] if charsmap else []
    if collapses:
        cleaning.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    core.normalizer = normalizers.Sequence([*cleaning, normalizers.Replace(" ", SPACE)])

    splitting: list[Any] = []
    joining = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix and rules.add_dummy_prefix:
        # Metaspace adds no prefix to a text that starts with one, and SentencePiece does. So the
        # first step adds a plain space, of which the normalizer left none, and the next spells it.
        scheme = "always" if legacy or collapses else "first"  # "first" misses a stripped start
        splitting.append(pre_tokenizers.Metaspace(" ", scheme, split=False))
        splitting.append(pre_tokenizers.Metaspace(SPACE, "never", split=False))
        joining.append(decoders.Strip(" ", 1))
    if whole:
        # A user-defined piece is cut out and looked up whole. Text that is then left spelling a
        # control piece loses its first letter, or that would be looked up too.
        for pattern in (_any_of(whole), rf"\A(?=(?:{_any_of(ids.keys() - text.keys())})\z)."):
            splitting.append(pre_tokenizers.Split(Regex(pattern), "isolated"))
    core.pre_tokenizer = pre_tokenizers.Sequence(splitting)
    core.decoder = decoders.Sequence(joining)
    core.add_special_tokens(list(scores(kinds.UNKNOWN, kinds.CONTROL)))
    roles = {f"{role}_token": getattr(trainer, f"{role}_piece") for role in ("bos", "eos", "pad")}
    return core, roles | {"unk_token": unknown}


def tekken_splitter(tekken: Mapping[str, Any]) -> Any:
    words = pre_tokenizers.Split(Regex(tekken["config"]["pattern"]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([words, to_bytes])


def from_tekken(path: Path) -> tuple[Tokenizer, dict[str, str]]:
    """The tokenizer, and its special tokens by role. Control tokens have the first ids."""
    tekken = read_json(path)
    config = tekken["config"]
    listed = {token["rank"]: token["token_str"] for token in tekken.get("special_tokens") or ()}
    listed = listed or dict(enumerate(_TEKKEN_CONTROL.split()))
    control = [listed.get(i, f"<SPECIAL_{i}>") for i in range(config["default_num_special_tokens"])]
    pieces = [
        base64.b64decode(token["token_bytes"]).decode("latin-1").translate(BYTE_LETTERS)
        for token in tekken["vocab"][: config["default_vocab_size"] - len(control)]
    ]
    ids = {piece: i for i, piece in enumerate(control + pieces)}
    merges = merges_by_score({piece: -rank for rank, piece in enumerate(pieces)})
    core = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    core.pre_tokenizer, core.decoder = tekken_splitter(tekken), decoders.ByteLevel()
    core.add_special_tokens(control)
    return core, USUAL_ROLES | {"pad_token": "<pad>"}
