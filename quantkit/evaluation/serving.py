"""What shapes a served answer besides the weights: chat template, end tokens and generation config.

No score of a text depends on them. Each is recorded by its meaning, which outlasts saving again.
"""

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from quantkit.formats.files import read_json
from quantkit.models.adapter_tokenizer import adapter_tokenizer
from quantkit.models.dialect import ASKED, IDS, KEY, NAMES, PROBE_TOOLS, RESULT, RULE, SAID, said
from quantkit.models.gguf.model import GgufModel
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.phrases import name_some
from quantkit.runtime.generation_config import FILE, is_idle

# The values that change nothing, for keys that count even at 0 or false. With no `do_sample` the
# server samples, and with no `top_k` it keeps every token, although transformers does neither.
_NEUTRAL = {"temperature": 1, "top_p": 1, "repetition_penalty": 1, "top_k": None, "do_sample": None}
_GGUF_TEMPLATE, _GGUF_SAMPLING = "tokenizer.chat_template", "general.sampling."
_GGUF_ENDS = [f"tokenizer.ggml.{role}_token_id" for role in ("eos", "eot", "eom")]
_USER = said("user", ASKED)
_CALL = {"id": IDS[0], "type": "function", "function": {"name": NAMES[0], "arguments": {KEY: "a"}}}
# Made-up chats and their tools. They only help to say what a change of template does.
_CHATS = {
    "a question": ([_USER], None),
    "a system message": ([said("system", RULE), _USER], None),
    "several turns": ([_USER, said("assistant", SAID), _USER], None),
    "tools": ([_USER], PROBE_TOOLS),
    "a tool's result": (
        [
            _USER,
            said("assistant", "", tool_calls=[_CALL]),
            said("tool", RESULT, name=NAMES[0], tool_call_id=IDS[0]),
        ],
        PROBE_TOOLS,
    ),
}
_PARTS = {
    ASKED: "the user's messages",
    RULE: "the system message",
    SAID: "earlier answers",
    NAMES[1]: "the tools",
    RESULT: "tools' results",
}


@dataclass(frozen=True)
class Serving:
    gguf: bool  # whose header has less room for end tokens and settings, under other names
    chat_templates: dict[str, str]  # a digest of each, by name
    chats: dict[str, str]  # a digest of the prompt for each made-up chat
    prints: list[str]  # the parts of those chats that reach a prompt
    end_tokens: list[str]
    generation_config: dict[str, Any]


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _template_digest(source: str, roles: Mapping[str, str]) -> str:
    """Of the program and the special tokens that it names, without comments or layout."""
    lexer = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).lexer
    try:
        tokens = [x for x in lexer.tokenize(source) if x.type != "data" or x.value]
    except jinja2.TemplateError:
        return _digest(source)
    program: list[object] = []
    for kind, run in groupby(tokens, lambda token: token.type):
        values = [token.value for token in run]
        if kind == "data":  # which a comment cuts in two
            values = ["".join(values)]
        elif kind == "name":
            values = [str(roles.get(value, value)) for value in values]
        elif kind.endswith(("_begin", "_end")):  # the lexer has already obeyed their dashes
            values = []
        program.append([kind, values])
    return _digest(program)


def _generation_config(folders: list[Path]) -> dict[str, Any]:
    stated = {k: v for x in folders for k, v in read_json(x / FILE, optional=True).items()}

    def counts(key: str, value: Any) -> bool:
        if key in _NEUTRAL:
            return value not in (None, _NEUTRAL[key])
        return not is_idle(key, value, sys.maxsize)

    return {key: value for key, value in sorted(stated.items()) if counts(key, value)}


def _from_header(
    keys: Mapping[str, Any], tokenizer: Tokenizer
) -> tuple[Tokenizer, set[int], dict[str, Any]]:
    """What llama.cpp would use, since a GGUF file's folder may hold its base's files."""
    templates = {
        key.removeprefix(_GGUF_TEMPLATE).removeprefix(".") or "default": str(value)
        for key, value in keys.items()
        if f"{key}.".startswith(f"{_GGUF_TEMPLATE}.")
    }
    loaded = replace(tokenizer.loaded, chat_template=templates)
    ends = {keys[key] for key in _GGUF_ENDS if isinstance(keys.get(key), int)}
    sampling = {key: keys[key] for key in sorted(keys) if key.startswith(_GGUF_SAMPLING)}
    return Tokenizer(tokenizer.folder, lambda _: loaded), ends, sampling


def read_serving(model: Model, tokenizer: Tokenizer, adapter: str | None) -> Serving:
    """`tokenizer` is the model's own. An adapter's files win, as they do in the server."""
    folders = [model.source.folder]
    if adapter:
        folders.append(Path(adapter).expanduser())
        tokenizer = adapter_tokenizer(tokenizer, folders[-1], alone=True)
    if isinstance(model, GgufModel):
        tokenizer, ends, generation = _from_header(model.file.keys, tokenizer)
    else:
        ends, generation = set(tokenizer.eos_ids), _generation_config(folders)
    sources = tokenizer.chat_template or {}
    named = sources if isinstance(sources, dict) else {"default": sources}
    prompts = {
        name: tokenizer.template.probe(turns, tools, prompt=True)
        for name, (turns, tools) in _CHATS.items()
        if named
    }
    roles = tokenizer.loaded.roles
    return Serving(
        gguf=isinstance(model, GgufModel),
        chat_templates={name: _template_digest(str(named[name]), roles) for name in sorted(named)},
        chats={name: _digest(prompt)[:8] for name, prompt in prompts.items()},
        prints=[part for word, part in _PARTS.items() if any(word in x for x in prompts.values())],
        end_tokens=[f"{tokenizer.decode([i])} ({i})" for i in sorted(ends) if 0 <= i < 2**31],
        generation_config=generation,
    )


def drops_messages(serving: Serving) -> bool:
    return bool(serving.chat_templates) and _PARTS[ASKED] not in serving.prints


def _differing(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def _template_changes(old: Serving, new: Serving) -> Iterator[str]:
    for name in _differing(old.chat_templates, new.chat_templates):
        what = "The chat template" + ("" if name == "default" else f" {name!r}")
        if name not in new.chat_templates:
            yield f"{what} is gone."
        elif name not in old.chat_templates:
            yield f"{what} is new."
        else:
            yield f"{what} has changed, or a special token that it prints has."
    if not (old.chat_templates and new.chat_templates):
        return
    if lost := [part for part in old.prints if part not in new.prints]:
        yield f"Prompts now lack {', '.join(lost)}."
    elif chats := _differing(old.chats, new.chats):
        yield f"Prompts differ for chats with {', '.join(chats)}."


def serving_changes(old: Serving, new: Serving) -> list[str]:
    """A line for each thing that differs."""
    changes = []
    if old.chat_templates != new.chat_templates:
        changes.append(" ".join(_template_changes(old, new)))
    alike, before, after = old.gguf == new.gguf, set(old.end_tokens), set(new.end_tokens)
    if before != after and (alike or (before and not before & after)):
        was, now = (name_some(each.end_tokens, 8) or "none" for each in (old, new))
        changes.append(f"The end tokens were {was}, and are {now}.")
    if alike and (keys := _differing(old.generation_config, new.generation_config)):

        def value(serving: Serving, key: str) -> str:
            stated = serving.generation_config
            return f"{json.dumps(stated[key]):.60}" if key in stated else "its default"

        named = [f"{key} from {value(old, key)} to {value(new, key)}" for key in keys]
        changes.append(f"The generation config has changed: {name_some(named, 8)}.")
    return changes
