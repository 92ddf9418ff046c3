"""`quantkit export`."""

from dataclasses import asdict
from typing import Any

import click

from quantkit.cli.options import json_option, revision_option
from quantkit.cli.terminal import format_bytes, print_json, show_progress


@click.command("export", short_help="Write a model for another runtime, keeping its codes.")
@click.argument("model")
@click.option(
    "--format",
    "kind",
    required=True,
    type=click.Choice(["onnx", "gguf", "dense", "compressed-tensors"], case_sensitive=False),
    help="For ONNX Runtime, for llama.cpp, as plain weights, or for vLLM and transformers.",
)
@click.option(
    "-o", "--out", required=True, metavar="OUT", help="A new or empty folder; for gguf, a new file."
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="dense: type of the dequantized weights.  [default: float32, which is exact]",
)
@click.option(
    "--max-model-len",
    type=click.IntRange(min=2),
    metavar="N",
    help="onnx: most tokens in a prompt and its answer.  [default: the model's context]",
)
@revision_option
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="CPU threads.")
@json_option
def command(model: str, kind: str, out: str, as_json: bool, **options: Any) -> None:
    """Write MODEL, float or quantized, in another format without rounding its codes again.

    What the format cannot hold is refused, or reported if it is only approximated. If the
    format's runtime is installed, its logits are then compared with quantkit's.
    """
    from quantkit.export.run import export

    with show_progress() as progress:
        result = export(model, kind, out, progress=progress, **options)
    if as_json:
        print_json(asdict(result))
        return
    click.echo(f"{'Wrote':<14}{result.out} ({kind}, {format_bytes(result.output_bytes)})")
    if found := result.comparison:
        click.echo(
            f"{'Logits':<14}{found.runtime} against quantkit, over {found.tokens} tokens: "
            f"KL {found.kl:.2g}, the same likeliest token {found.top1:.1%} of the time"
        )
