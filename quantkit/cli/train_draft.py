"""`quantkit train-draft`: draft heads for speculative decoding."""

import shlex
from typing import Any

import click

from quantkit.cli import options, terminal


@options.subcommand("train-draft", "Train Medusa or EAGLE heads for --speculate.")
@options.model
@options.option(
    "--method",
    type=click.Choice(["eagle", "medusa"]),
    default="eagle",
    help="eagle drafts better; medusa needs no cache.",
)
@options.out(required=True)
@options.data(
    also="Prompts, chats or text like your traffic, to answer or continue.",
    unset="the model writes its own",
)
@options.steps(default=720, also="The text that the model writes grows with them.")
@options.seed(default=0)
@options.loading
@options.json
def command(model: str, as_json: bool, **given: Any) -> None:
    """Train heads that draft MODEL's next tokens, and report their acceptance rate.

    A run that was stopped resumes when the same command is repeated.
    """
    from quantkit.training.draft.run import train_draft

    with terminal.show_progress() as progress:
        result = train_draft(model, progress=progress, **given)
    first, *later = (f"{rate:.1%}" for rate in result.acceptance_by_place)
    facts = {
        "Wrote": f"{result.out} ({result.method}, from {result.training_tokens:,} tokens)",
        "Acceptance": f"{first} of first draft tokens, then {' and '.join(later)}, "
        f"on {result.held_out_tokens:,} held-out tokens",
        "Tokens a step": f"{result.tokens_per_step:.2f} with {1 + len(later)} draft tokens",
        "Try it": shlex.join(["quantkit", "chat", model, "--speculate", str(result.out)]),
    }
    terminal.print_result(result, as_json, facts)
