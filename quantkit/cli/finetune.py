"""`quantkit finetune`: QAT and QLoRA."""

import shlex
from typing import Any

import click

from quantkit.cli import options, terminal


@options.subcommand("finetune", "Win back accuracy (qat), or teach a task (qlora).")
@options.model
@options.option(
    "--method",
    type=click.Choice(["qat", "qlora"]),
    required=True,
    help="qat writes a checkpoint that is closer to the original. qlora writes an adapter.",
)
@options.out(required=True)
@options.data(also="qlora needs it. For qat, the original can write its own.")
@options.steps(unset="48 for qat; for qlora, two passes over the data, from 40 to 1000")
@options.count("--batch-size", help="Examples a step.", unset="1 for qat, 4 for qlora")
@options.seq_len(default=512)
@options.option(
    "--learning-rate", type=float, metavar="R", help="At its peak.", unset="fitted to the model"
)
@options.count("--rank", help="Of the adapter, for qlora.", unset="16")
@options.base(also="For qat.", unset="the source that MODEL records")
@options.seed(default=0)
@options.loading
@options.pp
@options.json
def command(model: str, as_json: bool, **given: Any) -> None:
    """Train the quantized checkpoint MODEL, and keep the state that does best on held-out data.

    A run that was stopped resumes when the same command is repeated.
    """
    from quantkit.distributed.group import given_ranks
    from quantkit.training.finetune import finetune

    with terminal.show_progress() as progress:
        result = finetune(model, progress=progress, **given)
    if given_ranks()[0]:  # only the driver prints
        return
    out, change = str(result.out), f"{result.loss_before:.4f} -> {result.loss_after:.4f}"
    facts: dict[str, str | None] = {
        "Wrote": f"{out} ({result.method})",
        "Training": f"kept step {result.best_step} of {result.steps}, on {result.examples:,} "
        f"examples with {result.tokens:,} tokens",
    }
    if result.kl is None:
        facts["Loss"] = f"{change} nats a token, on held-out examples"
        facts["Try it"] = shlex.join(["quantkit", "chat", model, "--adapter", out])
    else:
        facts["KL"] = f"{change} from the original, on held-out examples"
        facts["General text"] = f"KL {result.kl_before:.4f} -> {result.kl:.4f}\n{result.kl_reading}"
        facts["Warning"] = result.calibration_warning
        facts["Try it"] = shlex.join(["quantkit", "chat", out])
    terminal.print_result(result, as_json, facts)
