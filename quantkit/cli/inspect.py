"""`quantkit inspect`: what a model is, without running it."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from quantkit.cli import options, terminal
from quantkit.phrases import format_bytes

if TYPE_CHECKING:
    from quantkit.models.model import Model
    from quantkit.models.spec import ModelSpec


def _experts(spec: "ModelSpec") -> dict[str, int] | None:
    if not (blocks := spec.experts):
        return None
    first = blocks[0]
    return {
        "layers": len(blocks),
        "routed": len(first.routed),
        "per_token": first.routing.top_k,
        "width": first.routed[0].down.inputs,
        "shared_width": first.shared.down.inputs if first.shared else 0,
    }


def _kv_windows(spec: "ModelSpec") -> dict[str, int] | None:
    """What a sequence of the whole context holds in 16 bits, if some layers free their blocks."""
    from quantkit.kernels.backend import MAX_STEP_TOKENS
    from quantkit.kernels.cpu.cache import padded_block
    from quantkit.kernels.layer_groups import LayerGroups
    from quantkit.models.ops import BLOCK_TOKENS

    layers, groups = spec.attentions, LayerGroups.by_window(spec.attentions, spec.context)
    if not (windows := [each for layer in layers if (each := groups.windows[groups.of(layer)])]):
        return None
    _, token_bytes = groups.lay_out(layers, [2 * each.kv_width for each in layers])
    blocks = groups.peak_blocks(spec.context, MAX_STEP_TOKENS)
    return {
        "layers": len(windows),
        "tokens": max(windows),
        "kv_bytes_per_token_beyond": token_bytes * groups.windows.count(None),
        "kv_bytes_per_context": padded_block(token_bytes * BLOCK_TOKENS) * blocks,
    }


def _describe(model: "Model", config_only: bool) -> dict[str, Any]:
    from quantkit.kernels.cpu.library import available

    spec = model.spec
    attention = max(spec.attentions, key=lambda each: each.kv_width)
    dtype = str(spec.dtype).removeprefix("torch.")
    layers = spec.site_projections
    on_disk = None if config_only else model.files.size
    stated = model.quantization.scheme
    schemes = (stated(layer.name) if config_only else model.scheme(layer) for layer in layers)
    return {
        "model": model.source.name,
        "family": spec.family,
        "parameters": spec.parameters,
        "active_parameters": spec.parameters - spec.site_parameters + spec.active_parameters,
        "experts": _experts(spec),
        "layers": spec.depth,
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
        "window": _kv_windows(spec),
        "weight_bytes": on_disk,
        "kernels": [*available(), "reference"],
    }


def _experts_in_words(facts: dict[str, Any]) -> str | None:
    if not (experts := facts["experts"]):
        return None
    routed = "{per_token} of {routed} a token, of width {width}, in {layers} layers"
    shared = "\nand a shared one of width {shared_width}" if experts["shared_width"] else ""
    return (routed + shared).format_map(experts)


def _window_in_words(facts: dict[str, Any]) -> str | None:
    if not (window := facts["window"]):
        return None
    beyond, whole = (format_bytes(window[f"kv_bytes_per_{x}"]) for x in ("token_beyond", "context"))
    return (
        "{tokens:,} tokens, in {layers} layers".format_map(window)
        + f"\nbeyond it a token takes {beyond} of KV cache, and the whole context {whole}"
    )


def _show_model(facts: dict[str, Any]) -> None:
    linears = (f"{count} x {scheme}" for scheme, count in facts["linear_layers"].items())
    terminal.print_facts(
        {
            "Model": facts["model"],
            "Family": "{family}, {parameters:,} parameters".format_map(facts)
            + (f", {facts['active_parameters']:,} active" if facts["experts"] else ""),
            "Shape": "{layers} layers of width {width}".format_map(facts),
            "Experts": _experts_in_words(facts),
            "Attention": "{heads} heads of size {head_dim}, {kv_heads} KV heads".format_map(facts),
            "Vocabulary": f"{facts['vocabulary']:,}, {'tied' if facts['tied'] else 'untied'} head",
            "Context": f"{facts['context']:,} tokens",
            "Linear layers": "\n".join(linears),
            "KV cache": f"{format_bytes(facts['kv_bytes_per_token'])} a token in 16 bits"
            + (", has FP8 scales" if facts["kv_scales"] else ""),
            "Window": _window_in_words(facts),
            "On disk": facts["weight_bytes"] and format_bytes(facts["weight_bytes"]),
            "CPU kernels": ", ".join(facts["kernels"]),
        }
    )


def _show_ranks(ranks: list[dict[str, Any]]) -> None:
    columns = [
        {
            "Rank": str(rank["rank"]),
            "Stage": str(rank["stage"]),
            "Layers": "{first_layer}-{last_layer}".format_map(rank),
            "Heads": "{heads}/{kv_heads}".format_map(rank),
            "Weights": format_bytes(rank["weight_bytes"]),
            "KV a token": format_bytes(rank["kv_bytes_per_token"]),
            "Collectives": str(rank["collectives_per_step"]),
            "Sent a step": format_bytes(rank["traffic_bytes_per_step"]),
        }
        for rank in ranks
    ]
    terminal.print_line()
    terminal.print_table([list(columns[0]), *(list(each.values()) for each in columns)])
    terminal.print_line("Heads are query/KV. A step sends so much for each of its sequences.")


def _show_graphs(graphs: dict[str, Any]) -> None:
    both = before, after = graphs["before"], graphs["after"]
    for title, graph in ("As traced", before), (f"Optimised for {graphs['target']}", after):
        for part in "body", "head":
            terminal.write("\n  ".join([f"\n{title}: {part}", *graph[part]]) + "\n")
    ops = before["ops"] | after["ops"]
    terminal.print_line()
    terminal.print_table(
        [
            ["", "Before", "After"],
            *([op, *(str(graph["ops"].get(op, 0)) for graph in both)] for op in ops),
            ["All nodes", *(str(graph["nodes"]) for graph in both)],
            ["Buffers", *(str(graph["buffers"]) for graph in both)],
            ["Bytes a token", *(f"{graph['buffer_bytes_per_token']:,}" for graph in both)],
        ]
    )


@options.subcommand("inspect", "Show a model's shape, quantization, size and graph.")
@options.model
@options.option(
    "--graph", is_flag=True, help="List the graph before and after it is optimised for the device."
)
@options.revision
@options.device
@options.ranks
@options.json
def command(model: str, graph: bool, device: str, as_json: bool, **given: Any) -> None:
    """Show the shape, quantization and size of MODEL, and with --tp or --pp each rank's shard."""
    from quantkit.kernels.report import describe_graphs
    from quantkit.models.model import Model
    from quantkit.runtime.parallel.estimate import estimate_rank
    from quantkit.runtime.parallel.layout import Layout

    layout = Layout(given["tp"], given["pp"], given["sp"])
    opened = Model(model, given["revision"])
    bare = [path.name for path in opened.source.folder.iterdir()] == ["config.json"]
    planning = bare or (layout.size > 1 and not opened.source.has_weights)
    # A model on the Hub is described without downloading its weights.
    facts = _describe(opened, config_only=planning or bool(opened.source.revision))
    if layout.size > 1:
        facts["ranks"] = [estimate_rank(opened, layout, rank) for rank in range(layout.size)]
    if graph:
        facts["graph"] = describe_graphs(opened, device)
    if as_json:
        terminal.print_json(facts)
        return
    _show_model(facts)
    if layout.size > 1:
        _show_ranks(facts["ranks"])
    if graph:
        _show_graphs(facts["graph"])
