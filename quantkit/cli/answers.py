"""One answer from the engine, for `generate` and `chat`."""

import time
from dataclasses import dataclass

from quantkit.cli import terminal
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.reply import EncodedPrompt
from quantkit.runtime.startup import EngineConfig
from quantkit.runtime.sync_engine import SyncEngine


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str
    token_ids: list[int]
    finish_reason: str | None
    prompt_tokens: int
    seconds_to_first_token: float
    tokens_per_second: float  # from the first token to the last; 0 if there is only one


def choose_params(
    config: EngineConfig, max_tokens: int | None, temperature: float | None, seed: int | None
) -> SamplingParams:
    """Greedy, unless the model or the user asks for sampling."""
    if temperature is None and seed is None and config.defaults.temperature is None:
        temperature = 0.0
    return SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)


def answer(
    sync: SyncEngine, prompt: EncodedPrompt, params: SamplingParams, *, show: bool
) -> Answer:
    """With `show`, the text goes to stdout as it comes, and the reasoning to stderr."""
    started = time.perf_counter()
    pieces, times, thinking = [], [], False
    for piece in sync.generate(sync.engine.make_request([(prompt, params)], stream=True)):
        pieces.append(piece)
        times.append(time.perf_counter())
        if show:
            thinking = thinking or bool(piece.reasoning)
            terminal.aside(piece.reasoning)
            if thinking and (piece.text or piece.finish_reason):
                terminal.aside("\n\n")
                thinking = False
            terminal.write(piece.text + ("\n" if piece.finish_reason else ""))
    ids = [token for piece in pieces for token in piece.token_ids]
    rate = (len(ids) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0
    text = "".join(piece.text for piece in pieces)
    reasoning = "".join(piece.reasoning for piece in pieces)
    finish_reason = pieces[-1].finish_reason
    return Answer(text, reasoning, ids, finish_reason, len(prompt.ids), times[0] - started, rate)
