"""The prompts that distillation samples start from: the user's data, or seed_prompts.yaml."""

import logging
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from itertools import count, cycle, islice

import yaml

from quantkit.calibration.seed_prompts import choose_seed_prompts
from quantkit.data.tokens import chat_affixes, common_start, window_prefix
from quantkit.errors import QuantkitError
from quantkit.models.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
HELD_OUT = 32  # prompts, at most
_PLAIN_EVERY = {True: 12, False: 2}  # by whether the model has a chat template


@dataclass(frozen=True)
class DistillationPrompt:
    tokens: Sequence[int]
    user_tokens: int = 0  # that the model may add to the user's turn
    suffix: Sequence[int] = ()  # closes that turn, and opens the reply
    greedy: bool = False  # of the reply


def user_turns(rng: random.Random) -> Iterator[tuple[str, int]]:
    """Endless texts with their `user_tokens`. No whole one comes twice, so any can be held out."""
    kinds = yaml.safe_load((files(__package__) / "seed_prompts.yaml").read_bytes())
    used: set[str] = set()
    while True:
        (kind,) = rng.choices(kinds, [each["weight"] for each in kinds])
        template = rng.choice(kind["templates"])
        text = template.replace("{}", rng.choice(kind.get("fillers", [""])))
        if template == text or not text.endswith((".", "?")):
            yield text, kind["user_tokens"]
        elif text not in used:
            used.add(text)
            yield text, 0


def _built_in_prompts(tokenizer: Tokenizer, rng: random.Random) -> Iterator[DistillationPrompt]:
    turns, suffix = user_turns(rng), chat_affixes(tokenizer)[1]
    plain = cycle(prompt for prompt in choose_seed_prompts(512, rng) if not prompt.chat)
    for i in count(1):
        if i % _PLAIN_EVERY[tokenizer.has_chat_template]:
            text, user_tokens = next(turns)
            yield DistillationPrompt(chat_affixes(tokenizer, text)[0], user_tokens, suffix)
        else:  # its first words are drawn as freely as a user's, or all such texts would be alike
            yield DistillationPrompt(next(plain).tokens(tokenizer), user_tokens=16)


def _without_reply(chat: list[int], suffix: list[int]) -> list[int]:
    """A conversation as far as its last user's words, so that the model writes the reply."""
    for end in reversed(range(len(chat))):
        if chat[end : end + len(suffix)] == suffix:
            return chat[:end]
    ends = (end for end in range(len(chat)) if chat[end:] == suffix[: len(chat) - end])
    return chat[: next(ends, None)]


def _data_prompts(
    tokenizer: Tokenizer, rows: Sequence[list[int]]
) -> list[list[DistillationPrompt]]:
    """The variants of each distinct row. Plain text may be answered, or continued."""
    (prefix, suffix), bos = chat_affixes(tokenizer), len(window_prefix(tokenizer))
    variants: dict[tuple[int, ...], list[DistillationPrompt]] = {}
    for row in rows:
        if not tokenizer.has_chat_template:
            variants[tuple(row)] = [DistillationPrompt(row)]
        elif len(common_start(row, prefix)) > bos:
            chat = _without_reply(row, suffix)
            variants[tuple(chat)] = [DistillationPrompt(chat, suffix=suffix)]
        else:
            answered = DistillationPrompt(prefix + row[bos:], suffix=suffix)
            variants[tuple(row)] = [answered, DistillationPrompt(row)]
    return list(variants.values())


def _round_robin(rows: Sequence[Sequence[DistillationPrompt]]) -> Iterator[DistillationPrompt]:
    for lap in count():
        yield from (variants[(lap + i) % len(variants)] for i, variants in enumerate(rows))


def make_prompts(
    tokenizer: Tokenizer, wanted: int, seed: int, rows: Sequence[list[int]] | None = None
) -> tuple[list[DistillationPrompt], list[DistillationPrompt]]:
    """`wanted` prompts to train on, and others to hold out, which are answered greedily.

    `rows` is the user's data. Without it, asking for more prompts only adds to the list.
    """
    rng = random.Random(f"scripts {seed}")
    if rows is None:
        prompts = _built_in_prompts(tokenizer, rng)
        held_out = list(islice(prompts, HELD_OUT))
    else:
        given = _data_prompts(tokenizer, rows)
        if len(given) < 2:
            raise QuantkitError(
                "The data gives only one prompt, which leaves none to hold out. "
                "Give more text, or leave out --data."
            )
        if len(given) < wanted / 4:
            _log.warning(
                f"The data gives {len(given):,} different prompts for {wanted:,} texts, so the "
                "heads will suit little else. Give more varied data, or leave out --data."
            )
        rng.shuffle(given)
        held = min(HELD_OUT, -(-len(given) // 8))
        held_out = list(islice(_round_robin(given[:held]), held))
        prompts = _round_robin(given[held:])
    return list(islice(prompts, wanted)), [replace(each, greedy=True) for each in held_out]
