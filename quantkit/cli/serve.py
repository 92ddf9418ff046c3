"""`quantkit serve`: the OpenAI-compatible server."""

import os
from typing import Any

import click

from quantkit.cli.options import engine_options


@click.command("serve")
@click.argument("model")
@click.option("--host", default="127.0.0.1", show_default=True, help="Address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=8000,
    show_default=True,
    help="0 takes a free one.",
)
@click.option(
    "--api-key",
    metavar="KEY",
    # Not click's envvar, which takes an empty value for none and would leave the server open.
    help="Require this bearer token on every route but /health.  [default: $QUANTKIT_API_KEY]",
)
@click.option("--served-model-name", metavar="NAME", help="What clients call it.  [default: MODEL]")
@click.option(
    "--max-queue",
    type=click.IntRange(min=0),
    metavar="N",
    default=512,
    show_default=True,
    help="Most requests that wait beyond --max-requests. More get status 429.",
)
@engine_options
def command(
    model: str,
    host: str,
    port: int,
    api_key: str | None,
    served_model_name: str | None,
    max_queue: int,
    **options: Any,
) -> None:
    """Serve MODEL over HTTP, with OpenAI's API."""
    from quantkit.runtime.server.serve import serve
    from quantkit.runtime.startup import Setup

    serve(
        Setup(model, **options),
        host=host,
        port=port,
        name=served_model_name or model,
        api_key=os.environ.get("QUANTKIT_API_KEY") if api_key is None else api_key,
        max_queue=max_queue,
    )
