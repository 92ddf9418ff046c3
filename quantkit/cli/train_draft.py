"""`quantkit train-draft`."""

import shlex
from dataclasses import asdict
from typing import Any

import click

from quantkit.cli.eval import DATA_HELP
from quantkit.cli.options import json_option, revision_option
from quantkit.cli.quantize import print_lines
from quantkit.cli.terminal import print_json, show_progress


@click.command("train-draft", short_help="Train Medusa or EAGLE heads for --speculate.")
@click.argument("model")
@click.option(
    "--method",
    type=click.Choice(["eagle", "medusa"]),
    default="eagle",
    show_default=True,
    help="eagle guesses better; medusa needs no cache.",
)
@click.option("-o", "--out", required=True, metavar="FOLDER", help="New or empty.")
@click.option(
    "--data",
    metavar="FILE|DATASET",
    help=f"Prompts, chats or text like your traffic, to answer or continue. {DATA_HELP}"
    "  [default: the model writes its own]",
)
@click.option("--column", metavar="NAME", help="Column of the data.  [default: found unaided]")
@click.option(
    "--steps",
    type=click.IntRange(min=1),
    default=720,
    show_default=True,
    metavar="N",
    help="Training steps. The text that the model writes grows with them.",
)
@click.option("--seed", default=0, show_default=True, metavar="N", help="Chooses the text.")
@revision_option
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="CPU threads.")
@json_option
def command(model: str, as_json: bool, **options: Any) -> None:
    """Train heads that guess MODEL's next tokens, and say how often they are right.

    A run that was stopped resumes when the same command is repeated.
    """
    from quantkit.recovery.train_draft import train_draft

    with show_progress() as progress:
        result = train_draft(model, progress=progress, **options)
    if as_json:
        print_json(asdict(result))
        return
    first, *later = (f"{rate:.1%}" for rate in result.acceptance_by_place)
    lines: dict[str, object] = {
        "Wrote": f"{result.out} ({result.method}, from {result.training_tokens:,} tokens)",
        "Acceptance": f"{first} of first guesses, then {' and '.join(later)}, "
        f"on {result.held_out_tokens:,} held-out tokens",
        "Tokens a step": f"{result.tokens_per_step:.2f} with {1 + len(later)} guesses",
        "Try it": shlex.join(["quantkit", "chat", model, "--speculate", str(result.out)]),
    }
    print_lines(lines)
