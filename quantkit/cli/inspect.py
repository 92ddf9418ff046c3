"""`quantkit inspect`."""

from collections import Counter
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from rich.table import Column, Table

from quantkit.cli.options import json_option, rank_options, revision_option
from quantkit.cli.terminal import format_bytes, print_json, stdout

if TYPE_CHECKING:
    from quantkit.models.model import Model


def _describe(model: "Model", config_only: bool) -> dict[str, Any]:
    from quantkit.kernels.cpu.library import available

    spec, attention = model.spec, model.spec.attentions[0]
    dtype = str(spec.dtype).removeprefix("torch.")
    layers = spec.site_projections
    on_disk = None if config_only else model.files.size
    stated = model.quantization.scheme
    schemes = (stated(layer.name) if config_only else model.describe(layer) for layer in layers)
    return {
        "model": model.source.name,
        "family": spec.family,
        "parameters": spec.parameters,
        "layers": len(spec.attentions),
        "width": spec.width,
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "head_dim": attention.head_dim,
        "vocabulary": spec.vocabulary,
        "context": spec.context,
        "dtype": dtype,
        "tied": spec.tied,
        "linear_layers": dict(Counter(str(scheme or dtype) for scheme in schemes)),
        "kv_scales": model.quantization.kv_scales,
        "kv_bytes_per_token": sum(2 * each.kv_width for each in spec.attentions),
        "weight_bytes": on_disk,
        "kernels": [*available(), "reference"],
    }


def _print_facts(facts: dict[str, Any]) -> None:
    linears = (f"{count} x {scheme}" for scheme, count in facts["linear_layers"].items())
    rows = {
        "Model": facts["model"],
        "Family": "{family}, {parameters:,} parameters".format_map(facts),
        "Shape": "{layers} layers of width {width}".format_map(facts),
        "Attention": "{heads} heads of size {head_dim}, {kv_heads} KV heads".format_map(facts),
        "Vocabulary": f"{facts['vocabulary']:,}, {'tied' if facts['tied'] else 'untied'} head",
        "Context": f"{facts['context']:,} tokens",
        "Linear layers": "\n".join(linears),
        "KV cache": f"{format_bytes(facts['kv_bytes_per_token'])} a token in 16 bits"
        + (", has FP8 scales" if facts["kv_scales"] else ""),
        "On disk": facts["weight_bytes"] and format_bytes(facts["weight_bytes"]),
        "Kernels here": ", ".join(facts["kernels"]),
    }
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold")
    table.add_column(overflow="fold")
    for name, value in rows.items():
        if value:
            table.add_row(name, value)
    stdout.print(table)


def _print_ranks(ranks: list[dict[str, Any]]) -> None:
    names = (
        "Rank",
        "Stage",
        "Layers",
        "Heads",
        "Weights",
        "KV a token",
        "Collectives",
        "Sent a step",
    )
    table = Table(*(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    for rank in ranks:
        texts = "{rank} {stage} {first_layer}-{last_layer} {heads}/{kv_heads}".format_map(rank)
        sizes = (format_bytes(rank[key]) for key in ("weight_bytes", "kv_bytes_per_token"))
        traffic = str(rank["collectives_per_step"]), format_bytes(rank["traffic_bytes_per_step"])
        table.add_row(*texts.split(), *sizes, *traffic)
    stdout.print("", table, "Heads are query/KV. A step sends so much for each of its sequences.")


def _print_graphs(graphs: dict[str, dict[str, Any]]) -> None:
    before, after = graphs["before"], graphs["after"]
    for title, graph in (("As traced", before), ("Optimised for the CPU", after)):
        for part in ("body", "head"):
            click.echo("\n  ".join([f"\n{title}: {part}", *graph[part]]))
    table = Table("", "Before", "After", box=None)
    for column in table.columns[1:]:
        column.justify = "right"
    for op in before["ops"] | after["ops"]:
        table.add_row(op, *(str(graph["ops"].get(op, 0)) for graph in (before, after)))
    table.add_row("All nodes", str(before["nodes"]), str(after["nodes"]), style="bold")
    table.add_row("Buffers", str(before["buffers"]), str(after["buffers"]), style="bold")
    sizes = (format_bytes(graph["buffer_bytes_per_token"]) for graph in (before, after))
    table.add_row("Their size a token", *sizes, style="bold")
    stdout.print("", table)


@click.command("inspect")
@click.argument("model")
@revision_option
@click.option("--graph", is_flag=True, help="List the graph before and after optimisation.")
@rank_options
@json_option
def command(
    model: str, revision: str | None, graph: bool, tp: int, pp: int, sp: bool, as_json: bool
) -> None:
    """Show a model's shape, quantization and size, and with --tp or --pp each rank's share."""
    from quantkit.kernels.report import describe_graphs
    from quantkit.models.model import Model
    from quantkit.runtime.parallel.estimate import estimate_rank
    from quantkit.runtime.parallel.layout import Layout

    layout, opened = Layout(tp, pp, sp), Model(model, revision)
    planning = layout.size > 1 and not opened.source.has_weights
    # A model on the Hub is described without downloading its weights.
    facts = _describe(opened, config_only=planning or bool(opened.source.revision))
    if layout.size > 1:
        facts["ranks"] = [asdict(estimate_rank(opened, layout, r)) for r in range(layout.size)]
    if graph:
        facts["graph"] = describe_graphs(opened)
    if as_json:
        print_json(facts)
        return
    _print_facts(facts)
    if layout.size > 1:
        _print_ranks(facts["ranks"])
    if graph:
        _print_graphs(facts["graph"])
