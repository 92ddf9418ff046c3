"""`quantkit chat`: a conversation in the terminal."""

import logging
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from quantkit.cli.generate import answer, terminal_params
from quantkit.cli.options import engine_options, sampling_options
from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.runtime.engine import Engine

logger = logging.getLogger(__name__)
Messages = list[dict[str, str]]
_ANSWER_ROOM = 256  # tokens kept free for an answer, in a context of at least four times this


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from sys.stdin
        return
    with suppress(ImportError):
        import_module("readline")  # gives `input` editing and history
    logger.info("/clear starts again. Ctrl-C stops an answer. /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> ")
    click.echo()


def _fit(engine: "Engine", opening: Messages, turns: Messages) -> tuple[Messages, list[int]]:
    """The latest turns that leave room for an answer, and their prompt."""
    room = engine.context - min(_ANSWER_ROOM, engine.context // 4)
    kept = turns
    while len(ids := engine.tokenizer.encode_chat(opening + kept)) > room and len(kept) > 1:
        kept = kept[2:]
    if len(kept) < len(turns) and len(ids) < engine.context:
        logger.warning("The context is full, so the model no longer sees the oldest messages.")
    return kept, ids


@click.command("chat")
@click.argument("model")
@click.option("--system", metavar="TEXT", help="A system message to start with.")
@click.option(
    "--max-tokens", type=click.IntRange(min=1), metavar="N", help="Most tokens in an answer."
)
@sampling_options
@engine_options
def command(
    model: str,
    system: str | None,
    max_tokens: int | None,
    temperature: float | None,
    seed: int | None,
    **options: Any,
) -> None:
    """Talk with MODEL. Each line that you type is one message."""
    from quantkit.runtime.llm import Driver
    from quantkit.runtime.startup import Setup

    setup = Setup(model, **options)
    params = terminal_params(setup, max_tokens, temperature, seed)
    opening = [] if system is None else [{"role": "system", "content": system}]
    # Fails now, not after loading, if there is no template or it takes no system message.
    setup.tokenizer.encode_chat([*opening, {"role": "user", "content": "Hello"}])
    driver = Driver(setup.start())
    history: Messages = []
    for line in filter(None, map(str.strip, _lines())):
        if line == "/exit":
            break
        if line == "/clear":
            history = []
            continue
        try:
            turns, ids = _fit(driver.engine, opening, [*history, {"role": "user", "content": line}])
            reply = answer(driver, ids, params, chat=True, show=True)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            click.echo()
        except QuantkitError as error:
            if not sys.stdin.isatty():
                raise
            logger.warning("%s", error)
        else:
            history = [*turns, {"role": "assistant", "content": reply.text}]
