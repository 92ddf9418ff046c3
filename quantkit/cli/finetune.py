"""`quantkit finetune`."""

import shlex
from dataclasses import asdict
from typing import Any

import click

from quantkit.cli.eval import DATA_HELP
from quantkit.cli.options import json_option, revision_option
from quantkit.cli.quantize import print_lines
from quantkit.cli.terminal import print_json, show_progress

_COUNT = click.IntRange(min=1)


@click.command("finetune", short_help="Win back accuracy (qat), or teach a task (qlora).")
@click.argument("model")
@click.option(
    "--method",
    type=click.Choice(["qat", "qlora"]),
    required=True,
    help="qat writes a checkpoint that is closer to the original. qlora writes an adapter.",
)
@click.option("-o", "--out", required=True, metavar="FOLDER", help="New or empty.")
@click.option(
    "--data",
    metavar="FILE|DATASET",
    help=f"{DATA_HELP}  [default for qat: the original writes its own]",
)
@click.option("--column", metavar="NAME", help="Column of the data.  [default: found unaided]")
@click.option(
    "--steps",
    type=_COUNT,
    metavar="N",
    help="Training steps.  [qat: 48; qlora: two passes over the data, from 40 to 1000]",
)
@click.option("--batch-size", type=_COUNT, metavar="N", help="Examples a step.  [qat: 1; qlora: 4]")
@click.option(
    "--seq-len",
    type=click.IntRange(min=2),
    default=512,
    show_default=True,
    metavar="N",
    help="Most tokens in an example.",
)
@click.option(
    "--learning-rate", type=float, metavar="R", help="At its peak.  [default: fitted to the model]"
)
@click.option("--rank", type=_COUNT, metavar="N", help="Of the adapter.  [qlora: 16]")
@click.option(
    "--base", metavar="MODEL", help="The float model.  [qat: the source that MODEL records]"
)
@click.option("--base-revision", help="Branch, tag or commit of the base on the Hub.")
@click.option("--seed", default=0, show_default=True, metavar="N", help="Chooses the examples.")
@revision_option
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option("--threads", type=_COUNT, metavar="N", help="CPU threads.")
@click.option(
    "--pp",
    type=_COUNT,
    default=1,
    metavar="N",
    help="Pipeline stages, each on a rank of its own. They start here, unless torchrun has them.",
)
@json_option
def command(model: str, as_json: bool, **options: Any) -> None:
    """Train the quantized checkpoint MODEL, and keep the state that does best on held-out data.

    A run that was stopped resumes when the same command is repeated.
    """
    from quantkit.recovery.finetune import finetune
    from quantkit.runtime.parallel.crew import given_ranks

    with show_progress() as progress:
        result = finetune(model, progress=progress, **options)
    if given_ranks()[0]:  # only rank 0 speaks
        return
    if as_json:
        print_json(asdict(result))
        return
    out, change = str(result.out), f"{result.loss_before:.4f} -> {result.loss_after:.4f}"
    lines: dict[str, object] = {
        "Wrote": f"{out} ({result.method})",
        "Training": f"{result.steps} steps on {result.examples:,} examples with "
        f"{result.tokens:,} tokens; kept step {result.best_step}",
    }
    if result.kl is None:
        lines["Loss"] = f"{change} nats a token, on held-out examples"
        lines["Try it"] = shlex.join(["quantkit", "chat", model, "--adapter", out])
    else:
        lines["KL"] = f"{change} nats a token from the original, on held-out examples"
        lines["General text"] = f"KL {result.kl_before:.4f} -> {result.kl:.4f}"
        lines["Try it"] = shlex.join(["quantkit", "chat", out])
    print_lines(lines)
