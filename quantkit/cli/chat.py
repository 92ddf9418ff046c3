"""`quantkit chat`: a conversation in the terminal."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantkit.cli import options, signals, terminal
from quantkit.errors import QuantkitError

if TYPE_CHECKING:
    from quantkit.runtime.engine import Engine
    from quantkit.runtime.reply import EncodedPrompt

Messages = list[dict[str, str]]
_ANSWER_ROOM = 256  # tokens kept free for an answer, in a context of at least four times this


def _lines() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")  # a stray byte must not end the conversation
    if not sys.stdin.isatty():
        yield from sys.stdin
        return
    if shown := sys.stdout.isatty():  # or the prompt would go among the answers
        with suppress(ImportError):
            import_module("readline")  # gives `input` editing and history
    terminal.note("/clear starts again. Ctrl-C stops an answer. /exit or Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            yield input("> " * shown)
    terminal.write("\n" * shown)


def _fit(engine: "Engine", opening: Messages, turns: Messages) -> tuple[Messages, "EncodedPrompt"]:
    """The latest turns that leave room for an answer, and their prompt."""
    room = engine.context - min(_ANSWER_ROOM, engine.context // 4)
    kept = turns
    while len((prompt := engine.chat.encode(opening + kept)).ids) > room and len(kept) > 1:
        kept = kept[2:]
    if len(kept) < len(turns) and len(prompt.ids) < engine.context:
        terminal.warn("The context is full, so the model no longer sees the oldest messages.")
    return kept, prompt


@options.subcommand("chat", "Talk with a model in the terminal.")
@options.model
@options.option("--system", type=str, help="A system message to start with.")
@options.max_tokens(unset="the rest of the context")
@options.temperature
@options.seed()
@options.engine
def command(system: str | None, **given: Any) -> None:
    """Talk with MODEL. Each line that you type is one message."""
    from quantkit.cli.answers import answer, choose_params
    from quantkit.runtime.startup import EngineConfig
    from quantkit.runtime.sync_engine import SyncEngine

    config = EngineConfig.take_from(given)
    params = choose_params(config, **given)
    opening = [] if system is None else [{"role": "system", "content": system}]
    # Fails now, not after loading, if there is no template or it takes no system message.
    config.chat.encode([*opening, {"role": "user", "content": "Hello"}])
    sync = SyncEngine(config.start())
    history: Messages = []
    for line in filter(None, map(str.strip, _lines())):
        if line == "/exit":
            break
        if line == "/clear":
            history = []
            continue
        try:
            turns, prompt = _fit(
                sync.engine, opening, [*history, {"role": "user", "content": line}]
            )
            with signals.keyboard_interrupts():
                reply = answer(sync, prompt, params, show=True)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            terminal.print_line()
        except QuantkitError as error:
            if sync.engine.failure or not sys.stdin.isatty():
                raise
            terminal.warn(str(error))
        else:
            history = [*turns, {"role": "assistant", "content": reply.text}]
