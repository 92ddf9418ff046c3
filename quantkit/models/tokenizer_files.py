"""Reading a folder's tokenizer: its vocabulary and splitting rules, special tokens and templates.

AutoTokenizer keeps only the vocabulary of tokenizer.json, and takes the other steps from a class
that it picks by name. That gives many models other ids than they were trained on.
"""

import json
import logging
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, processors

from quantkit.errors import QuantkitError
from quantkit.formats.files import read_json
from quantkit.models.tokenizer_conversion import (
    USUAL_ROLES,
    from_sentencepiece,
    from_tekken,
    tekken_splitter,
)

_log = logging.getLogger(__name__)

# In the order in which transformers gives ids to those that the vocabulary lacks.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_LONGEST_GAP = 4096  # between the ids of added tokens
# Special tokens that files leave unsaid, by how the tokenizer class or the model type begins.
_CLASS_DEFAULTS = {
    "gpt2": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "qwen": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "llama": USUAL_ROLES,
    "gemma": {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad")},
}


@dataclass(frozen=True)
class Loaded:
    core: Any  # a tokenizers.Tokenizer
    roles: dict[str, str]  # special tokens, by the names that templates use, such as bos_token
    chat_template: str | dict[str, str] | None  # one, or several by name
    response_template: Any = None  # how replies are written, in transformers' notation


@cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def mistral_file(folder: Path) -> Path | None:
    """Mistral's own tokenizer file, whose version decides the chat format."""
    paths = [folder / "tekken.json", *sorted(folder.glob("tokenizer.model.v*"), reverse=True)]
    return next(filter(Path.is_file, paths), None)


def load_by_class(folder: Path) -> Loaded:
    """As AutoTokenizer has it, which is how quantkit 0.1.0 read every tokenizer."""
    from transformers import AutoTokenizer

    auto = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    return Loaded(auto.backend_tokenizer, auto.special_tokens_map, auto.chat_template)


def load_from_files(folder: Path) -> Loaded:
    config = _read_config(folder)
    listed = _listed_tokens(folder, config)
    source = next(
        filter(Path.is_file, [folder / "tokenizer.json", folder / "tokenizer.model"]),
        mistral_file(folder),
    )
    if source is None:
        if not (folder / "vocab.json").is_file():
            raise QuantkitError(
                f"{folder} has no tokenizer. Copy in the tokenizer.json and "
                "tokenizer_config.json that the model was trained with."
            )
        loaded = load_by_class(folder)  # vocab.json has no splitting rules, so a class gives them
        return Loaded(loaded.core, loaded.roles, *_templates(folder, config))
    if source.name == "tokenizer.json":
        core = _read_tokenizer_json(source)
        defaults = _class_defaults(folder, config) | _leading_token(core)
    elif config.get("auto_map"):
        raise ValueError(f"{config.get('tokenizer_class')} is code that comes with the model")
    elif source.name == "tekken.json":
        core, defaults = from_tekken(source)
    else:
        renamed = {i: token["content"] for i, token in listed.items()}
        prefix = config.get("add_prefix_space") is not False
        # Mistral's templates write the space after a control token themselves.
        legacy = config.get("legacy", mistral_file(folder) is None) is not False
        core, defaults = from_sentencepiece(source, renamed, prefix, legacy)
    defaults = {role: name for role, name in defaults.items() if core.token_to_id(name) is not None}
    named, others = _special_tokens(defaults | config)
    _add_tokens(core, listed, [*named.values(), *others])
    roles = {role: token["content"] for role, token in named.items()}
    if source.name != "tokenizer.json":
        core.post_processor = _post_processor(core, roles, config)
    elif config.get("add_bos_token") and not core.num_special_tokens_to_add(False):
        _warn_once(
            f"{source} adds no BOS token, though tokenizer_config.json has add_bos_token. quantkit "
            "follows tokenizer.json. If the model needs one, add it to the post_processor there."
        )
    return Loaded(core, roles, *_templates(folder, config))


def load_beside(base: Loaded, folder: Path) -> Loaded:
    """With the templates and the special tokens' roles that another folder gives, if it does."""
    config = _read_config(folder)
    named = {role: token["content"] for role, token in _special_tokens(config)[0].items()}
    roles = {role: name for role, name in named.items() if base.core.token_to_id(name) is not None}
    chat, response = _templates(folder, config)
    if not chat or chat == base.chat_template:
        chat, response = base.chat_template, response or base.response_template
    return Loaded(base.core, base.roles | roles, chat, response)


def _read_config(folder: Path) -> dict[str, Any]:
    """special_tokens_map.json rules only in folders from before added_tokens_decoder."""
    config = read_json(folder / "tokenizer_config.json", optional=True)
    older = read_json(folder / "special_tokens_map.json", optional=True)
    return older | config if "added_tokens_decoder" in config else config | older


def _read_tokenizer_json(path: Path) -> Tokenizer:
    content = path.read_bytes()
    core = Tokenizer.from_str(content.decode(json.detect_encoding(content)))
    if isinstance(core.model, models.BPE):
        core.model.dropout = None  # it splits at random, for training
    splitter = repr(core.pre_tokenizer)
    if core.decoder is None and "ByteLevel" in splitter:
        core.decoder = decoders.ByteLevel()
    # Some of Mistral's files were converted with Llama 3's pattern, which alone has contractions.
    if "'s|'t" in splitter and (tekken := path.with_name("tekken.json")).is_file():
        core.pre_tokenizer = tekken_splitter(read_json(tekken))
    return core


def _class_defaults(folder: Path, config: dict[str, Any]) -> dict[str, str]:
    stated = read_json(folder / "config.json", optional=True) | config
    name = str(stated.get("tokenizer_class") or stated.get("model_type")).lower()
    return next((roles for start, roles in _CLASS_DEFAULTS.items() if name.startswith(start)), {})


def _leading_token(core: Tokenizer) -> dict[str, str]:
    """What the post-processor puts before a text is BOS, even if no file names one."""
    core.no_padding()
    sample = core.encode("a")
    return {"bos_token": sample.tokens[0]} if sample.special_tokens_mask[:1] == [1] else {}


def _listed_tokens(folder: Path, config: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """The added tokens to which the side files give ids, in that order."""
    older = read_json(folder / "added_tokens.json", optional=True)
    listed = {i: {"content": name} for name, i in older.items()}
    listed |= {int(i): token for i, token in (config.get("added_tokens_decoder") or {}).items()}
    return dict(sorted(listed.items()))


def _special_tokens(config: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Those that have a role, and the others. Each is its content with any flags."""
    stated = dict.fromkeys(_ROLES) | {key: config[key] for key in config if key.endswith("_token")}
    others: list[Any] = []
    for key in ("additional_special_tokens", "extra_special_tokens"):
        if isinstance(extra := config.get(key), dict):
            stated |= extra
        else:
            others += extra or []

    def spell_out(token: str | dict[str, Any]) -> dict[str, Any]:
        return {"content": token} if isinstance(token, str) else token

    named = {role: t for role, t in stated.items() if t and isinstance(t, str | dict)}
    return {role: spell_out(t) for role, t in named.items()}, list(map(spell_out, others))


def _add_tokens(
    core: Tokenizer, listed: dict[int, dict[str, Any]], special: list[dict[str, Any]]
) -> None:
    """Add what only the side files say. A token that `core` has keeps its id and its matching."""
    added = {token.content: token for token in core.get_added_tokens_decoder().values()}
    wanted: dict[str, dict[str, Any]] = {}
    free = None  # the id that a new token would get
    for i, token in listed.items():
        name = token["content"]
        if core.token_to_id(name) is None:
            free = free or core.get_vocab_size()
            if not free <= i <= free + _LONGEST_GAP:
                _warn_once(
                    f"The added token {name} is left out, since the vocabulary has no room for it "
                    f"at id {i}. If the model needs it, give it that id in tokenizer.json."
                )
                special = [other for other in special if other["content"] != name]
                continue
            wanted |= {f"<|unused_{gap}|>": {"special": True} for gap in range(free, i)}
            free = i + 1
        wanted[name] = token
    for token in special:
        wanted[token["content"]] = wanted.get(token["content"], token) | {"special": True}
    changes = []
    for name, token in wanted.items():
        if name not in added:
            changes.append(AddedToken(name, **{f: token[f] for f in _FLAGS if f in token}))
        elif token.get("special") and not added[name].special:
            flags = {flag: getattr(added[name], flag) for flag in _FLAGS}
            changes.append(AddedToken(name, **flags | {"special": True}))
    core.add_tokens(changes)


def _post_processor(core: Tokenizer, roles: dict[str, str], config: dict[str, Any]) -> Any:
    """SentencePiece and Tekken leave BOS and EOS to the caller. Their models start with BOS."""
    before = ["bos_token"] if config.get("add_bos_token", True) and "bos_token" in roles else []
    after = ["eos_token"] if config.get("add_eos_token") and "eos_token" in roles else []
    tokens = [
        {"id": role, "ids": [core.token_to_id(roles[role])], "tokens": [roles[role]]}
        for role in before + after
    ]
    return processors.TemplateProcessing([*before, "$A", *after], special_tokens=tokens)


def _templates(folder: Path, config: dict[str, Any]) -> tuple[str | dict[str, str] | None, Any]:
    return _chat_template(folder, config), config.get("response_template")


def _chat_template(folder: Path, config: dict[str, Any]) -> str | dict[str, str] | None:
    paths = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (default := folder / "chat_template.jinja").is_file():
        paths = {"default": default} | paths
    files = {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
    # A multimodal checkpoint may keep its template only with its processor.
    stored = (
        files
        or config.get("chat_template")
        or read_json(folder / "chat_template.json", optional=True).get("chat_template")
        or read_json(folder / "processor_config.json", optional=True).get("chat_template")
        or _mistral_template(folder)
    )
    if isinstance(stored, list):
        stored = {each["name"]: each["template"] for each in stored}
    return stored["default"] if isinstance(stored, dict) and [*stored] == ["default"] else stored


def _mistral_template(folder: Path) -> str | None:
    """Mistral's own files hold no template. mistral-common can write one for their version."""
    if (path := mistral_file(folder)) is None:
        return None
    try:
        from mistral_common.integrations.chat_templates import chat_templates

        return str(chat_templates.convert_tokenizer_to_chat_template(path))
    except ImportError:
        return None
    except Exception as error:  # plain text needs no template
        _warn_once(f"mistral-common cannot write a chat template for {path}: {error}")
        return None
