"""`quantkit generate`: one answer to one prompt."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from quantkit.cli import options, terminal


@contextmanager
def _no_collections() -> Iterator[None]:
    """Importing torch makes no garbage, and looking for some takes a fifth of that time."""
    first = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if first:
            gc.freeze()
        gc.enable()


def _read_schema(given: str) -> object:
    """It is checked here so that a mistake shows before the weights load."""
    from quantkit.formats.files import read_json
    from quantkit.runtime.grammar.schema import json_rule

    written_out = given.lstrip().startswith("{")
    schema = given if written_out else read_json(Path(given))
    json_rule(schema, "--json-schema" if written_out else f"The schema in {given}")
    return schema


@options.subcommand("generate", "Continue a prompt, or answer it with --chat.")
@options.model
@click.argument("prompt")
@options.option(
    "--chat", is_flag=True, help="Send PROMPT as a user's message, in the chat template."
)
@options.option(
    "--json-schema",
    type=str,
    metavar="SCHEMA",
    help="Make the answer fit this JSON schema, given as a file or written out.",
)
@options.max_tokens(default=256)
@options.temperature
@options.seed()
@options.engine
@options.json
def command(prompt: str, chat: bool, json_schema: str | None, as_json: bool, **given: Any) -> None:
    """Continue PROMPT with MODEL, or answer it with --chat."""
    with _no_collections():
        from quantkit.cli.answers import answer, choose_params
        from quantkit.runtime.engine import check_length
        from quantkit.runtime.reply import EncodedPrompt
        from quantkit.runtime.startup import EngineConfig
        from quantkit.runtime.sync_engine import SyncEngine

    config = EngineConfig.take_from(given)
    params = choose_params(config, **given)
    if json_schema is not None:
        params = replace(params, structured_outputs={"json": _read_schema(json_schema)})
    if chat:
        encoded = config.chat.encode([{"role": "user", "content": prompt}])
    else:
        encoded = EncodedPrompt(config.tokenizer.encode(prompt))
    check_length(len(encoded.ids), params, config.model.spec.context)  # before the weights load
    engine = config.start()
    result = answer(SyncEngine(engine), encoded, params, show=not as_json)
    counts = engine.scheduler.counts
    if as_json:
        drafting = ("drafted_tokens", "accepted_tokens", "acceptance_rate")
        terminal.print_json(asdict(result) | {name: getattr(counts, name) for name in drafting})
        return
    count = len(result.token_ids)
    note = f"{count} tokens, {result.tokens_per_second:.1f} a second." if count > 1 else "1 token."
    if counts.drafted_tokens or (engine.speculator and config.speculate):
        note += f" {counts.accepted_tokens} of {counts.drafted_tokens} drafted tokens accepted."
    if result.finish_reason == "length":
        note += f" Cut short by {'--max-tokens' if count == params.max_tokens else 'the context'}."
    elif not (chat or result.text.strip()):
        note += " The model had nothing to add. To ask a chat model a question, give --chat."
    terminal.note(note)
