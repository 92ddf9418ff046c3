"""How each text that draft heads learn from begins, before the model takes over."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, cycle, islice

from quantkit.calibration.openings import Opening, choose_openings
from quantkit.calibration.requests import UserTurn, requests
from quantkit.calibration.self_written import opening_tokens
from quantkit.data.tokens import common_start, window_prefix
from quantkit.errors import QuantkitError
from quantkit.models.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
HELD_OUT = 32  # scripts, at most
_PLAIN_EVERY = {True: 12, False: 2}  # by whether the model has a chat template


@dataclass(frozen=True)
class Script:
    opening: Sequence[int]
    room: int = 0  # tokens that the model may add to the user's turn
    handover: Sequence[int] = ()  # closes that turn, and opens the reply
    greedy: bool = False  # of the reply


def chat_frame(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The tokens before a user's first message, and those between it and the reply."""
    if not tokenizer.has_chat_template:
        return tokenizer.encode("Question:"), tokenizer.encode("\nAnswer:", special=False)
    one, other = (
        tokenizer.encode_chat([{"role": "user", "content": word}], fixed_date=True)
        for word in ("one", "two")
    )
    return common_start(one, other), common_start(one[::-1], other[::-1])[::-1]


def _own_scripts(tokenizer: Tokenizer, seed: int) -> Iterator[Script]:
    rng, handover = random.Random(f"scripts {seed}"), chat_frame(tokenizer)[1]
    asked = requests(rng)
    plain = cycle(opening for opening in choose_openings(512, rng) if not opening.chat)

    def ask(request: UserTurn) -> Script:
        return Script(
            opening_tokens(tokenizer, Opening(request.text, True)), request.room, handover
        )

    for i in count(1):
        if i % _PLAIN_EVERY[tokenizer.has_chat_template]:
            yield ask(next(asked))
        else:  # its first words are drawn as freely as a user's, or all such texts would be alike
            yield Script(opening_tokens(tokenizer, next(plain)), room=16)


def _last_request(chat: list[int], handover: list[int]) -> list[int]:
    """A conversation as far as its last user's words, so that the model writes the reply."""
    for end in reversed(range(len(chat))):
        if chat[end : end + len(handover)] == handover:
            return chat[:end]
    ends = (end for end in range(len(chat)) if chat[end:] == handover[: len(chat) - end])
    return chat[: next(ends, None)]


def _given_scripts(tokenizer: Tokenizer, rows: Sequence[list[int]]) -> list[tuple[Script, ...]]:
    """The ways to open with each distinct row. Text may be a request, or a thing to continue."""
    (before, after), bos = chat_frame(tokenizer), len(window_prefix(tokenizer))
    ways: dict[tuple[int, ...], tuple[Script, ...]] = {}
    for row in rows:
        if not tokenizer.has_chat_template:
            ways[tuple(row)] = (Script(row),)
        elif len(common_start(row, before)) > bos:
            request = _last_request(row, after)
            ways[tuple(request)] = (Script(request, handover=after),)
        else:
            ways[tuple(row)] = Script(before + row[bos:], handover=after), Script(row)
    return list(ways.values())


def _in_turn(openings: Sequence[Sequence[Script]]) -> Iterator[Script]:
    for lap in count():
        yield from (ways[(lap + i) % len(ways)] for i, ways in enumerate(openings))


def make_scripts(
    tokenizer: Tokenizer, wanted: int, seed: int, rows: Sequence[list[int]] | None = None
) -> tuple[list[Script], list[Script]]:
    """`wanted` scripts to train on, and others to hold out, which are answered greedily.

    `rows` is the user's data. Without it, asking for more scripts only adds to the list.
    """
    if rows is None:
        scripts = _own_scripts(tokenizer, seed)
        held_out = list(islice(scripts, HELD_OUT))
    else:
        openings = _given_scripts(tokenizer, rows)
        if len(openings) < 2:
            raise QuantkitError(
                "The data gives only one opening, which leaves none to hold out. "
                "Give more text, or leave out --data."
            )
        if len(openings) < wanted / 4:
            _log.warning(
                f"The data gives {len(openings):,} different openings for {wanted:,} texts, so the "
                "heads will suit little else. Give more varied data, or leave out --data."
            )
        random.Random(f"scripts {seed}").shuffle(openings)
        held = min(HELD_OUT, -(-len(openings) // 8))
        held_out, scripts = list(islice(_in_turn(openings[:held]), held)), _in_turn(openings[held:])
    return list(islice(scripts, wanted)), [replace(each, greedy=True) for each in held_out]
