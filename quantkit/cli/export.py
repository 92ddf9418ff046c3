"""`quantkit export`: a model for another runtime."""

from typing import Any

import click

from quantkit.cli import options, terminal
from quantkit.phrases import format_bytes


@options.subcommand("export", "Write a model for another runtime, keeping its codes.")
@options.model
@options.option(
    "--format",
    "kind",
    type=click.Choice(["onnx", "gguf", "dense", "compressed-tensors"], case_sensitive=False),
    metavar="FORMAT",
    required=True,
    help="onnx for ONNX Runtime, gguf for llama.cpp, dense for plain weights, or "
    "compressed-tensors for vLLM and transformers.",
)
@options.out(required=True, also="For gguf, a new file.")
@options.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    metavar="TYPE",
    help="Of dense weights: float32, bfloat16 or float16.",
    unset="float32, which is exact",
)
@options.max_model_len(also="For onnx only.")
@options.revision
@options.threads
@options.json
def command(model: str, kind: str, out: str, as_json: bool, **given: Any) -> None:
    """Write MODEL, float or quantized, in another format without rounding its codes again.

    What the format cannot hold is refused, or reported if it is only approximated. If the
    format's runtime is installed, its logits are then compared with quantkit's.
    """
    from quantkit.export.run import export

    with terminal.show_progress() as progress:
        result = export(model, kind, out, progress=progress, **given)
    facts = {"Wrote": f"{result.out} ({kind}, {format_bytes(result.output_bytes)})"}
    if found := result.comparison:
        facts["Ran in"] = f"{found.runtime}, for {found.tokens} tokens"
        facts["KL"] = f"{found.kl:.2g} nats a token from quantkit's own run"
        facts["Top-1"] = f"the same likeliest token {found.top1:.1%} of the time"
    terminal.print_result(result, as_json, facts)
