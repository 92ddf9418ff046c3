"""The `quantkit` command. Each subcommand imports the library only when it runs."""

import os
import signal
import sys
from importlib import import_module

import click

from quantkit import __version__
from quantkit.cli import signals, terminal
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
            if ctx.resilient_parsing:  # a shell is completing the word
                return None
            ctx.fail(f"There is no command {cmd_name!r}. Use one of {', '.join(_COMMANDS)}.")
        command: click.Command = import_module(f"quantkit.cli.{cmd_name.replace('-', '_')}").command
        return command

    def invoke(self, ctx: click.Context) -> object:
        terminal.set_up()
        try:
            with signals.signal_overrides_errors():
                return super().invoke(ctx)
        except QuantkitError as error:
            terminal.error(str(error))
        except OSError as error:
            terminal.error(f"{error}. Mend that, and repeat the command.")
        except (KeyboardInterrupt, signals.Stopped) as stop:
            terminal.interrupted()
            sys.exit(getattr(stop, "code", 128 + signal.SIGINT))
        sys.exit(2)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="quantkit")
def main() -> None:
    """Quantize a language model, measure what it lost, and serve it.

    \b
    To start:
      quantkit quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol-int4
      quantkit chat smol-int4
    """
    # Huge pages for torch's temporaries, whose page faults would otherwise outweigh their sums.
    if os.access("/sys/kernel/mm/transparent_hugepage", os.F_OK):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
