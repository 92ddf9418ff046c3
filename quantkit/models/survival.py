"""Which parts of a conversation a chat template does not print."""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.models.messages import REASONING_FIELDS, TRAINING_FLAGS, Message, Turn
from quantkit.phrases import name_counts

_log = logging.getLogger(__name__)

# Templates cut a message at tags, so the text on each side of a tag is followed separately.
_TAG = re.compile(r"(</?[\w|:]{1,40}>|\[/?[A-Z_]{1,40}\])")
_MOST_KEPT = 100_000  # characters of a text, so that a huge one is not copied again
_NO_CONTENT = {"role", "id", "tool_call_id", "type", "index", *TRAINING_FLAGS}


def left_out(
    messages: Sequence[Message], render: Callable[[list[Turn]], str], source: str
) -> set[tuple[int, str]]:
    """The place of each message that loses something, and the key that held it.

    Every text gets a number at its end, which is looked for in the rendering. That holds however
    the template escapes or trims text. Any other value is lost if `source` never names its key.
    """
    places: list[tuple[int, str]] = []

    def number(text: str, place: tuple[int, str]) -> str:
        if not text.strip() or _TAG.fullmatch(text):
            return text
        places.append(place)
        kept = text.rstrip()
        return f"{kept[:_MOST_KEPT]}Qz{len(places) - 1}zQ{text[len(kept) :]}"

    def numbered(value: Any, place: tuple[int, str]) -> Any:
        if isinstance(value, str):
            return type(value)("".join(number(text, place) for text in _TAG.split(value)))
        if isinstance(value, list):
            return [numbered(item, place) for item in value]
        if isinstance(value, Mapping):
            # A call is followed by its name. Its arguments may be JSON text, which must stay sound.
            skipped = {*_NO_CONTENT, "arguments"}
            return {k: v if k in skipped else numbered(v, place) for k, v in value.items()}
        if value is not None and place[1] not in source:
            lost.add(place)
        return value

    lost: set[tuple[int, str]] = set()
    turns = [
        {k: numbered(v, (at, k)) if _holds_content(message, k) else v for k, v in message.items()}
        for at, message in enumerate(messages)
    ]
    try:
        printed = set(map(int, re.findall(r"Qz(\d{1,9})zQ", render(turns))))
    except QuantkitError:  # it reads the contents, so the numbers tell nothing
        return lost
    return lost | {place for count, place in enumerate(places) if count not in printed}


def _holds_content(message: Message, key: str) -> bool:
    """A result's `name` only repeats its call's, and reasoning may be given under several keys."""
    if key in REASONING_FIELDS:
        return key == next(name for name in REASONING_FIELDS if message.get(name) == message[key])
    is_result = message["role"] in ("tool", "function")
    return key not in _NO_CONTENT and not (key == "name" and is_result)


def report_lost(lost: Mapping[str, int], data: object) -> None:
    if lost:
        _log.warning(
            f"The model's chat template leaves out parts of {data}: {name_counts(lost, 'chat')}. "
            "Move what matters into the messages' content, or use a template that prints it."
        )


def name_parts(messages: Sequence[Message], places: Iterable[tuple[int, str]]) -> set[str]:
    """What `left_out` found, for people."""
    names = set()
    for at, key in places:
        message, part = messages[at], "reasoning" if key in REASONING_FIELDS else repr(key)
        if key == "content":
            part = "reasoning" if "</think>" in message[key] else "text"
        names.add(f"the {part} of {message['role']} messages")
    return names


def beyond_content(messages: Sequence[Message], tools: object) -> set[str]:
    """What is lost when there is no template, and only roles and contents are written."""
    places = left_out(messages, lambda turns: str([turn["content"] for turn in turns]), "")
    return name_parts(messages, places) | ({"the tools"} if tools else set())
