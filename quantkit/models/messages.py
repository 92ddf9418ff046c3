"""Messages as clients and data sets write them, brought to one form."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.formats.json_text import depth

Message = Mapping[str, Any]
Turn = dict[str, Any]  # a normalised message, whose content is one string

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
# Keys by which data sets say whether a message is learnt.
TRAINING_FLAGS: tuple[str, ...]
TRAINING_FLAGS = ("weight", "loss_weight", "loss", "loss_mask", "step_loss_mask", "masked")
TRAINING_FLAGS += ("train", "training", "trainable")
_YES_OR_NO = dict.fromkeys(("true", "yes", "1", "1.0"), True)
_YES_OR_NO |= dict.fromkeys(("false", "no", "0", "0.0"), False)
_CALL_SHAPE = '{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}'
_MOST_BRACKETS_DEEP = 100  # templates walk arguments by recursion


class Verbatim(str):
    """A last reply that is to be printed whole, even by a template that would cut its reasoning."""


@dataclass(frozen=True)
class Call:
    id: str | None
    name: str
    arguments: dict[str, Any]
    text: str | None  # the arguments as they were written, if that was sound JSON

    @property
    def json(self) -> str:
        return self.text or json.dumps(self.arguments, ensure_ascii=False, default=str)


def _arguments(given: Any) -> tuple[dict[str, Any], str | None]:
    """What is not an object, such as a call that was cut short, is kept as one's only value."""
    if given is None or (isinstance(given, str) and not given.strip()):
        return {}, None
    if not isinstance(given, str):
        if depth(given, _MOST_BRACKETS_DEEP) > _MOST_BRACKETS_DEEP:
            raise QuantkitError(f"Arguments may nest {_MOST_BRACKETS_DEEP} deep. Flatten them.")
        return dict(given) if isinstance(given, Mapping) else {"arguments": given}, None
    try:
        parsed = json.loads(given)
        json.dumps(parsed, ensure_ascii=False).encode()  # an escape can be half a surrogate pair
    except (ValueError, RecursionError):
        parsed = None
    if isinstance(parsed, dict) and depth(parsed, _MOST_BRACKETS_DEEP) <= _MOST_BRACKETS_DEEP:
        return parsed, given
    return {"arguments": given}, None


def _call(given: Any) -> Call:
    function = given.get("function") or given if isinstance(given, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise QuantkitError(f"A tool call must look like {_CALL_SHAPE}.")
    call_id = None if given.get("id") is None else str(given["id"])
    return Call(call_id, function["name"], *_arguments(function.get("arguments")))


def _read_parts(parts: Sequence[Any]) -> tuple[str, str]:
    """The text, and the reasoning."""
    texts, thoughts = [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else None
        if isinstance(part, Mapping) and isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif kind == "refusal" and isinstance(part.get(kind), str):
            texts.append(part[kind])
        elif kind == "thinking" and isinstance(part.get(kind), str):
            thoughts.append(part[kind])
        else:
            named = f", not {kind!r:.40}" if kind not in (None, "text") else ""
            raise QuantkitError(
                f"Only text is supported{named}. Give content parts as "
                '{"type": "text", "text": ...}.'
            )
    return "\n".join(texts), "\n".join(thoughts)


def _turn(message: object) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise QuantkitError('A message must look like {"role": "user", "content": "Hello"}.')
    turn = {key: value for key, value in message.items() if value is not None}
    role = turn["role"] = "tool" if turn["role"] == "function" else turn["role"]
    content, thought = turn.get("content"), ""
    if isinstance(content, list | tuple):
        content, thought = _read_parts(content)
    if role == "assistant" and not content:
        content = turn.pop("refusal", "") if content in (None, "") else content
    elif role == "tool" and content is None:
        content = ""
    if not isinstance(content, str):
        raise QuantkitError("A message's content must be a string or a list of text parts.")
    turn["content"] = content
    stated = (turn[name] for name in REASONING_FIELDS if isinstance(turn.get(name), str))
    if thought := next(filter(None, stated), thought):
        turn |= dict.fromkeys(REASONING_FIELDS, thought)  # each template reads one of them
    calls, legacy = turn.pop("tool_calls", None), turn.pop("function_call", None)
    if calls := calls or ([legacy] if legacy else None):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise QuantkitError("tool_calls must be a list, in a message by the assistant.")
        turn["tool_calls"] = [_call(call) for call in calls]
    if "tool_call_id" in turn:
        turn["tool_call_id"] = str(turn["tool_call_id"])
    return turn


def _flags(message: Message) -> dict[str, bool | None]:
    """What each of a data set's flags says of learning the message. None is neither yes nor no."""
    said = {
        key: _YES_OR_NO.get(str(message[key]).lower()) for key in TRAINING_FLAGS if key in message
    }
    return {
        key: not yes if key == "masked" and yes is not None else yes for key, yes in said.items()
    }


def asks_to_be_learnt(message: Message) -> bool:
    return any(_flags(message).values())


def is_learnt(reply: Message) -> bool:
    flags = _flags(reply)
    if unclear := [key for key, flag in flags.items() if flag is None]:
        raise QuantkitError(
            f"A reply's {unclear[0]} is {reply[unclear[0]]!r:.40}, but a reply is learnt whole or "
            "not at all. Make it 1 or 0."
        )
    return all(flags.values())


def complete_function(function: Mapping[str, Any]) -> dict[str, Any]:
    """A tool as a template is shown it, so that training and serving make the same prompt."""
    shown = {key: value for key, value in function.items() if value is not None}
    shown.setdefault("description", "")
    return shown | {"parameters": shown.get("parameters") or {"type": "object", "properties": {}}}


def normalise(messages: Sequence[Message]) -> list[Turn]:
    """Null fields are gone, content is a string, and `tool_calls` is absent or has `Call`s."""
    if not messages:
        raise QuantkitError("There are no messages. Give at least one.")
    turns = []
    for index, message in enumerate(messages):
        try:
            turns.append(_turn(message))
        except QuantkitError as error:
            raise QuantkitError(f"messages[{index}]: {error}") from None
    return turns
