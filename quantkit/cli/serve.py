"""`quantkit serve`: the HTTP server."""

import os
from typing import Any

import click

from quantkit.cli import options, terminal


@options.subcommand("serve", "Serve a model over HTTP, with OpenAI's and Anthropic's APIs.")
@options.model
@options.option("--host", metavar="ADDRESS", default="127.0.0.1", help="Where to listen.")
@options.count("--port", least=0, most=65535, default=8000, help="0 takes a free one.")
@options.option(
    "--api-key",
    type=str,
    metavar="KEY",
    help="Require this key on every route but /health, the docs and the chat page.",
    # Not click's envvar, which takes an empty value for none and would leave the server open.
    unset="$QUANTKIT_API_KEY",
)
@options.option("--served-model-name", metavar="NAME", help="What clients call it.", unset="MODEL")
@options.count(
    "--max-queue", least=0, default=512, help="Most requests that wait. More get status 429."
)
@options.option(
    "--allowed-origins",
    metavar="ORIGINS",
    multiple=True,
    help="Let pages from these origins call it: separated by commas, or * for all.",
    unset="none",
)
@options.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="info has a line for each request, and debug adds those of /health and /metrics.",
)
@options.served_engine
def command(
    api_key: str | None,
    served_model_name: str | None,
    allowed_origins: tuple[str, ...],
    log_level: str,
    **given: Any,
) -> None:
    """Serve MODEL over HTTP, with OpenAI's and Anthropic's APIs.

    On Ctrl-C or SIGTERM it finishes the requests in progress, and exits.
    """
    from quantkit.runtime.server.serve import serve
    from quantkit.runtime.startup import EngineConfig

    terminal.set_log_level(log_level)
    origins = [each.strip() for listed in allowed_origins for each in listed.split(",")]
    config = EngineConfig.take_from(given)
    name = served_model_name or str(config.name)
    options.check_served_name(name, config.adapter)
    api_key = os.environ.get("QUANTKIT_API_KEY") if api_key is None else api_key
    serve(config, name=name, api_key=api_key, origins=origins, **given)
