"""The `quantkit` command. Each subcommand imports the library only when it runs."""

import os
import sys
from importlib import import_module
from pathlib import Path

import click

from quantkit import __version__
from quantkit.cli.terminal import set_up_logging
from quantkit.errors import QuantkitError

# Each is a module of this package, with a click command called `command`.
_COMMANDS = (
    "quantize",
    "generate",
    "chat",
    "serve",
    "eval",
    "check",
    "bench",
    "inspect",
    "export",
    "finetune",
    "train-draft",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"quantkit.cli.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except QuantkitError as error:
            click.echo(f"Error: {error}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            click.echo("\nInterrupted.", err=True)
            sys.exit(130)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="quantkit")
def main() -> None:
    """Quantize a language model, measure what it lost, and serve it.

    MODEL is a name on the Hugging Face Hub, or a folder.
    """
    set_up_logging()
    # Huge pages for torch's temporaries, whose page faults would otherwise outweigh their sums.
    if sys.platform == "linux" and Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
