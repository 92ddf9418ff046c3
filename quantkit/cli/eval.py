"""`quantkit eval`."""

import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from rich import box
from rich.table import Table

from quantkit.cli.options import F, backend_options, json_option
from quantkit.cli.terminal import format_bytes, print_json, show_progress, stdout

if TYPE_CHECKING:
    from quantkit.evaluation.run import Evaluation

DATA_HELP = "Text, JSON, JSONL, CSV, Parquet, a folder, or a Hub data set: NAME[:CONFIG][:SPLIT]."


adapter_option = click.option(
    "--adapter", metavar="DIR", help="Score MODEL with this LoRA adapter, in PEFT's format."
)


def window_options(command: F) -> F:
    """What decides the windows. `check` has them too."""
    for name, least, text in (
        ("--windows", 1, "Score only this many, evenly spaced.  [default: all]"),
        ("--stride", 1, "Tokens from one window's start to the next's.  [default: --seq-len]"),
        ("--seq-len", 2, "Tokens in a window.  [default: 2048, or the model's context if less]"),
    ):
        command = click.option(name, type=click.IntRange(min=least), metavar="N", help=text)(
            command
        )
    text = "The column that holds the text or the messages.  [default: found unaided]"
    return click.option("--column", metavar="NAME", help=text)(command)


def finite(result: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity, so a ruined model's scores become null."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in result.items()
    }


def _cell(value: float | None, error: float | None, form: str) -> str:
    return f"{value:{form}}" + ("" if error is None else f" ± {error:{form}}")


def _print_table(results: "list[Evaluation]") -> None:
    first = results[0]
    table = Table("Model", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name in (
        "Size",
        "KV",
        "Perplexity",
        *(("KL", "KL, 99th pct", "Top-1") if first.base else ()),
    ):
        table.add_column(name, justify="right")
    if first.base:
        perplexity = _cell(first.base_perplexity, first.base_perplexity_stderr, ".3f")
        table.add_row(
            first.base, format_bytes(first.base_weight_bytes or 0), "float", perplexity, "base"
        )
    for each in results:
        cells = [_cell(each.perplexity, each.perplexity_stderr, ".3f")]
        if each.base:
            cells += [
                _cell(each.kl, each.kl_stderr, ".5f"),
                _cell(each.kl_p99, each.kl_p99_stderr, ".4f"),
                _cell(each.top1, each.top1_stderr, ".1%"),
            ]
        table.add_row(each.model, format_bytes(each.weight_bytes), each.kv_cache, *cells)
    # At its natural width: a terminal may wrap a line, but rich would cut the figures short.
    table.width = stdout.measure(table, options=stdout.options.update_width(1000)).maximum
    stdout.print(table, crop=False)
    click.echo(
        f"\n{first.tokens:,} tokens in {first.windows:,} window{'s' * (first.windows > 1)} "
        f"of up to {first.seq_len:,}. Kernels: {first.kernels}."
        + " ± is one standard error."
        * (first.windows > 1)
    )


@click.command("eval")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--data", required=True, metavar="FILE|DATASET", help=DATA_HELP)
@click.option(
    "--base", metavar="MODEL", help="The original, for KL divergence and top-1 agreement."
)
@click.option("--base-revision", help="Branch, tag or commit of the base on the Hub.")
@adapter_option
@window_options
@backend_options
@json_option
def command(models: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Measure perplexity, and the distance from a base model.

    Each MODEL is scored as it would be served, on the same windows, for one table.
    """
    from quantkit.evaluation.run import evaluate_all

    with show_progress() as progress:
        results = evaluate_all(models, progress=progress, **options)
    if as_json:
        rows = [finite(asdict(result)) for result in results]
        print_json(rows[0] | {"results": rows})
    else:
        _print_table(results)
