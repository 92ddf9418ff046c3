"""`quantkit generate`: one answer to one prompt."""

import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from quantkit.cli.options import engine_options, json_option, sampling_options
from quantkit.cli.terminal import print_json, stderr

if TYPE_CHECKING:
    from quantkit.runtime.llm import Driver
    from quantkit.runtime.params import SamplingParams
    from quantkit.runtime.startup import Setup


@dataclass
class Answer:
    text: str
    token_ids: list[int]
    finish_reason: str | None
    prompt_tokens: int
    seconds_to_first_token: float
    tokens_per_second: float  # from the first token to the last; 0 if there is only one


def terminal_params(
    setup: "Setup", max_tokens: int | None, temperature: float | None, seed: int | None
) -> "SamplingParams":
    """Greedy, unless the model or the user asks for sampling."""
    from quantkit.runtime.params import SamplingParams

    if temperature is None and seed is None and setup.defaults.temperature is None:
        temperature = 0.0
    return SamplingParams(max_tokens=max_tokens, temperature=temperature, seed=seed)


def answer(
    driver: "Driver", prompt: list[int], params: "SamplingParams", *, chat: bool, show: bool
) -> Answer:
    """With `show`, the text goes to stdout as it comes."""
    started = time.perf_counter()
    pieces, times = [], []
    for piece in driver.run(driver.engine.prepare([(prompt, params)], stream=True, chat=chat)):
        pieces.append(piece)
        times.append(time.perf_counter())
        if show:
            sys.stdout.write(piece.text + ("\n" if piece.finish_reason else ""))
            sys.stdout.flush()
    ids = [token for piece in pieces for token in piece.token_ids]
    rate = (len(ids) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0
    text = "".join(piece.text for piece in pieces)
    return Answer(text, ids, pieces[-1].finish_reason, len(prompt), times[0] - started, rate)


@click.command("generate")
@click.argument("model")
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="Send PROMPT as a user's message, in the chat template.")
@click.option(
    "--max-tokens",
    type=click.IntRange(min=1),
    metavar="N",
    default=256,
    show_default=True,
    help="Most tokens to generate.",
)
@sampling_options
@engine_options
@json_option
def command(
    model: str,
    prompt: str,
    chat: bool,
    max_tokens: int,
    temperature: float | None,
    seed: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Continue PROMPT with MODEL, or answer it with --chat."""
    from quantkit.runtime.engine import check_length
    from quantkit.runtime.llm import Driver
    from quantkit.runtime.startup import Setup

    setup = Setup(model, **options)
    params = terminal_params(setup, max_tokens, temperature, seed)
    if chat:
        ids = setup.tokenizer.encode_chat([{"role": "user", "content": prompt}])
    else:
        ids = setup.tokenizer.encode(prompt)
    check_length(len(ids), params, setup.model.spec.context)  # before the weights load
    engine = setup.start()
    result = answer(Driver(engine), ids, params, chat=chat, show=not as_json)
    counts = engine.scheduler.counts
    if as_json:
        drafting = ("drafted_tokens", "accepted_tokens", "acceptance_rate")
        print_json(vars(result) | {name: getattr(counts, name) for name in drafting})
        return
    count = len(result.token_ids)
    note = f"{count} tokens, {result.tokens_per_second:.1f} a second." if count > 1 else "1 token."
    if engine.speculator:
        note += f" {counts.accepted_tokens} of {counts.drafted_tokens} drafted tokens accepted."
    if result.finish_reason == "length":
        note += f" Cut short by {'--max-tokens' if count == max_tokens else 'the context'}."
    stderr.print(note, style="dim", soft_wrap=True)
