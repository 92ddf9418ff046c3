"""Refuses text that is far too long without tokenizing all of it, and bounds lists of scores."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from quantkit.errors import QuantkitError
from quantkit.models.long_texts import PIECE, encode_long, pieces_of
from quantkit.runtime.engine import Engine, PromptTooLongError
from quantkit.runtime.params import SamplingParams, with_defaults
from quantkit.runtime.server.bodies.base import Json
from quantkit.runtime.server.errors import ApiError

MAX_SCORES = 2_000_000  # in one request: those of its prompts and of its answers
MAX_COUNTED_TOKENS = 250_000  # tokenized at once, in a text that need not fit in the context
MAX_COUNTED_BYTES = 2_000_000  # likewise. Tokenizing takes about 80 times as much memory
_CUT_TOKENS = 64  # far more than cutting a text in two adds to its tokens


def _exceeds(engine: Engine, text: str, most: int) -> bool:
    """Whether `text` surely has more tokens. It is tokenized in pieces, only until that is known.

    Its length alone cannot tell: a token may have hundreds of characters, and a normalizer may
    drop any number.
    """
    if len(text) <= max(PIECE, most // 4):  # as cheap to tokenize whole as a text that fits
        return False
    count = 0
    for piece in pieces_of(text):
        tokens = len(engine.tokenizer.encode(piece, special=False))
        if (count := count + max(tokens - _CUT_TOKENS, 0)) > most:
            return True
    return False


def check_prompt(engine: Engine, text: str) -> None:
    # With a margin, so that a near miss is told its exact count.
    if _exceeds(engine, text, 2 * engine.context):
        raise PromptTooLongError(
            f"The prompt has over {2 * engine.context} tokens, and the maximum context length is "
            f"{engine.context} tokens, answer included. Shorten the prompt."
        )


def check_countable(engine: Engine, text: str, fitting: str = "") -> None:
    """`fitting` is a part of it that has passed `check_prompt`."""
    most = max(MAX_COUNTED_TOKENS, 2 * engine.context)
    most_bytes = max(MAX_COUNTED_BYTES, 16 * engine.context)
    if len(text.encode()) - len(fitting.encode()) > most_bytes or _exceeds(engine, text, most):
        raise PromptTooLongError(
            f"The request has over {most:,} tokens or {most_bytes:,} bytes of text, which is the "
            f"most that is counted. The maximum context length is {engine.context} tokens. Send "
            "less."
        )


def tokenize(engine: Engine, text: str, special: bool) -> list[int]:
    """Whole if there is memory for that, since a cut in a very long word can change its tokens."""
    try:
        check_countable(engine, text)
    except PromptTooLongError:
        return encode_long(engine.tokenizer, text, special, MAX_COUNTED_BYTES // 2)
    return engine.tokenizer.encode(text, special)


def _shown(messages: Iterable[Json]) -> Iterator[str]:
    """What no chat template may leave out. Many drop parts of the assistant's earlier turns."""
    for message in messages:
        if message.get("role") != "assistant":
            content = message.get("content")
            for part in content if isinstance(content, list) else [content]:
                text = part.get("text") if isinstance(part, dict) else part
                if not isinstance(text, str):
                    break  # the chat's own checks will name it
                yield text


def check_chat(
    engine: Engine, messages: list[Json], others: object, must_fit: bool
) -> Callable[[str], None]:
    """`others` is whatever else the template is given.

    Returns the check for the rendered text, which indenting deep JSON can make far longer.
    """
    shown = "\n".join(_shown(messages)) if must_fit else ""
    check_prompt(engine, shown)
    everything = json.dumps([messages, others], ensure_ascii=False, separators=(",", ":"))
    check_countable(engine, everything, shown)
    return partial(check_countable, engine, fitting=shown)


def check_spelling(engine: Engine, ids: Sequence[int], most_bytes: int) -> None:
    engine.check_ids(ids, "tokens")
    if sum(len(engine.tokenizer.piece(token)) for token in ids) > most_bytes:
        raise QuantkitError(f"The tokens spell over {most_bytes:,} bytes. Send fewer.")


def bound_scores(engine: Engine, lengths: Sequence[int], params: SamplingParams) -> SamplingParams:
    """For prompts of these `lengths`. Answers with no cap get the one that the limit allows."""
    if params.logprobs is None:
        return params
    each = params.n * (params.logprobs + 1)
    echoed = 0 if params.prompt_logprobs is None else sum(lengths)
    generation = engine.generation.get(params.adapter, engine.generation[None])
    cap = with_defaults(params, generation.defaults).max_tokens
    cap = engine.context if cap is None else cap
    tokens = echoed + sum(min(cap, engine.context - length) for length in lengths)
    if tokens * each <= MAX_SCORES:
        return params
    allowed = (MAX_SCORES // each - echoed) // len(lengths)
    if params.max_tokens is None and allowed > 0:
        return replace(params, max_tokens=allowed)
    raise ApiError(
        400,
        f"Scored tokens times n times (logprobs + 1) is {tokens * each:,}, and the limit is "
        f"{MAX_SCORES:,}. Lower max_tokens, n or logprobs, or echo fewer prompts.",
        param="logprobs",
    )
