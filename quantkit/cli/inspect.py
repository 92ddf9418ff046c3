"""`quantkit inspect`: what a model is, without running it."""

from collections import Counter
from typing import TYPE_CHECKING, Any

from quantkit.cli import gguf_facts, options, terminal
from quantkit.errors import QuantkitError
from quantkit.phrases import describe_floats, format_bytes

if TYPE_CHECKING:
    from quantkit.models.model import Model
    from quantkit.models.spec import ModelSpec
    from quantkit.pipeline.support import Support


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

    if not spec.attentions:
        return None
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


def _attention(model: "Model") -> dict[str, int | None]:
    """Of the widest layer, or of a model that has no family, as its config says."""
    from quantkit.models.general.model import GeneralModel

    if isinstance(model, GeneralModel):
        settings = "num_attention_heads", "num_key_value_heads", "head_dim", "kv_lora_rank"
        sizes = [getattr(model.config, setting, None) for setting in settings]
    elif layer := max(model.spec.attentions, key=lambda each: each.kv_width, default=None):
        sizes = [layer.heads, layer.kv_heads, layer.head_dim, layer.latent or None]
    else:
        sizes = [None] * 4
    known = (size if isinstance(size, int) else None for size in sizes)
    return dict(zip(("heads", "kv_heads", "head_dim", "latent"), known, strict=True))


def _describe(model: "Model", unread: str | None, config_only: bool) -> dict[str, Any]:
    """`unread` is what of its format quantkit does not read. It is then opened as a float model."""
    from quantkit.kernels.cpu.library import available
    from quantkit.pipeline.support import sequence_bytes

    spec = model.spec
    dtype = str(spec.dtype).removeprefix("torch.")
    layers = spec.site_projections
    on_disk = None if config_only or unread else model.files.size
    stated = model.quantization.scheme
    schemes = (model.scheme(layer) if on_disk else stated(layer.name) for layer in layers)
    token_bytes, state_bytes = sequence_bytes(model)
    active = spec.parameters - spec.site_parameters + spec.active_parameters
    return {
        "family": spec.family,
        "parameters": spec.parameters,
        "active_parameters": None if model.is_general else active,
        "experts": _experts(spec),
        "layers": spec.depth,
        "width": spec.width,
        **_attention(model),
        "vocabulary": spec.vocabulary,
        "context": spec.context,
        "dtype": dtype,
        "tied": spec.tied,
        "linear_layers": {} if unread else dict(Counter(str(x or dtype) for x in schemes)),
        "kv_scales": model.quantization.kv_scales,
        "kv_bytes_per_token": token_bytes,
        "state_bytes_per_sequence": state_bytes,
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


def _attention_in_words(facts: dict[str, Any]) -> str | None:
    if not facts["heads"]:
        return None
    if facts["latent"]:
        return "{heads} heads, whose keys and values share a latent of {latent}".format_map(facts)
    size = " of size {head_dim}" if facts["head_dim"] else ""
    groups = ", {kv_heads} KV head" + "s" * (facts["kv_heads"] > 1) if facts["kv_heads"] else ""
    return ("{heads} heads" + size + groups).format_map(facts)


def _model_in_words(facts: dict[str, Any], general: bool) -> dict[str, Any]:
    linears = (f"{count} x {scheme}" for scheme, count in facts["linear_layers"].items())
    token, state = facts["kv_bytes_per_token"], facts["state_bytes_per_sequence"]
    return {
        "Family": "{family}, {parameters:,} parameters".format_map(facts)
        + (f", {facts['active_parameters']:,} active" if facts["experts"] else ""),
        "Shape": "{layers} layers of width {width}".format_map(facts),
        "Experts": _experts_in_words(facts),
        "Attention": _attention_in_words(facts),
        "Vocabulary": f"{facts['vocabulary']:,}, {'tied' if facts['tied'] else 'untied'} head",
        "Context": f"{facts['context']:,} tokens",
        "Linear layers": "\n".join(linears) or None,
        "KV cache": f"{format_bytes(token)} a token in {32 if general else 16} bits"
        + (", has FP8 scales" if facts["kv_scales"] else "")
        if token
        else None,
        "State": f"{format_bytes(state)} a sequence" if state else None,
        "Window": _window_in_words(facts),
        "On disk": facts["weight_bytes"] and format_bytes(facts["weight_bytes"]),
        "CPU kernels": None if general else ", ".join(facts["kernels"]),
    }


def _verdict(answer: dict[str, Any], native: str, general: str) -> str:
    """A model that is supported has a `reason` only if it takes the general path."""
    if not answer["supported"]:
        return f"no. {answer['reason']}"
    return f"{general}, since {answer['reason']}" if answer["reason"] else native


def _quantize_in_words(answer: dict[str, Any]) -> list[str]:
    lines = [_verdict(answer, "yes", "yes, through transformers")]
    if answer["memory_bytes"]:
        given, written, output = (
            format_bytes(answer[key])
            for key in ("memory_bytes", "memory_bytes_without_data", "output_bytes")
        )
        lines.append(
            f"{'it' if answer['supported'] else 'that'} takes about {given} of memory with --data, "
            f"or {written} without, and gives {output} in int4"
        )
    lines += (f"left in float: {line}" for line in describe_floats(answer["left_in_float"]))
    return list(filter(None, [*lines, answer["loading_fault"]]))


def _serve_in_words(answer: dict[str, Any], context: int) -> list[str]:
    from quantkit.pipeline.support import SERVED_TOKENS

    lines = [_verdict(answer, "yes, on quantkit's kernels", "on transformers, slowly")]
    own, small = answer["memory_bytes"], answer["memory_bytes_in_int4"]
    if own:
        tokens = min(SERVED_TOKENS, context)
        lines.append(f"it takes about {format_bytes(own)} of memory with {tokens:,} tokens cached")
    if small and small != own:
        lines.append(f"our int4 checkpoint of the float model takes about {format_bytes(small)}")
    return lines


def _show_answer(label: str, lines: list[str]) -> None:
    """One at a time, since a value of several lines is taken for a listing, and never wrapped."""
    for place, line in enumerate(lines):
        terminal.print_facts({"" if place else label: line})


def _show_model(facts: dict[str, Any], support: "Support") -> None:
    terminal.print_facts(
        {
            "Model": facts["model"],
            **(_model_in_words(facts, support.model.is_general) if support.model else {}),
        }
    )
    _show_answer("Quantize", _quantize_in_words(support.quantize))
    _show_answer("Serve", _serve_in_words(support.serve, facts.get("context", 0)))


def _inspect_gguf(name: str, as_json: bool) -> None:
    model, own = gguf_facts.open_file(name)
    shape = _describe(model, "GGUF", config_only=True) if model else {}
    facts = {"model": name, "family": None, **shape, **own}
    if as_json:
        terminal.print_json(facts)
        return
    words = _model_in_words(facts, general=False) if model else {}
    kept = {label: x for label, x in words.items() if label not in ("On disk", "CPU kernels")}
    terminal.print_facts({"Model": name, **kept, **gguf_facts.in_words(facts)})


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
    """Show the shape, quantization and size of MODEL, and with --tp or --pp each rank's shard.

    It also says whether quantkit can quantize and serve it, and the memory that each takes.
    A config.json is enough. MODEL may also be a GGUF file.
    """
    from quantkit.formats.coding import unsupported
    from quantkit.kernels.report import describe_graphs
    from quantkit.models.general.model import GeneralModel
    from quantkit.models.gguf.file import is_gguf
    from quantkit.models.model import open_source
    from quantkit.pipeline.support import assess
    from quantkit.runtime.parallel.estimate import estimate_rank
    from quantkit.runtime.parallel.layout import Layout

    layout = Layout(given["tp"], given["pp"], given["sp"])
    if is_gguf(model):
        if graph or layout.size > 1 or given["revision"]:
            raise QuantkitError(
                f"{model} is a GGUF file, which has no revisions and is not served. "
                "Drop --revision, --graph, --tp and --pp."
            )
        _inspect_gguf(model, as_json)
        return
    source = open_source(model, given["revision"])
    support = assess(source)
    facts: dict[str, Any] = {"model": source.name, "family": source.config.get("model_type")}
    if opened := support.model:
        planning = source.has_no_weights or (layout.size > 1 and not source.has_weights)
        # A model on the Hub is described without downloading its weights.
        facts |= _describe(opened, support.unread, planning or bool(source.revision))
    facts |= {"quantize": support.quantize, "serve": support.serve}
    if graph or layout.size > 1:
        if opened is None:
            raise QuantkitError(support.serve["reason"])
        if support.unread:
            raise unsupported(support.unread)
        if isinstance(opened, GeneralModel):
            raise opened.refuse("--graph" if graph else "--tp or --pp")
        if layout.size > 1:
            facts["ranks"] = [estimate_rank(opened, layout, rank) for rank in range(layout.size)]
        if graph:
            facts["graph"] = describe_graphs(opened, device)
    if as_json:
        terminal.print_json(facts)
        return
    _show_model(facts, support)
    if layout.size > 1:
        _show_ranks(facts["ranks"])
    if graph:
        _show_graphs(facts["graph"])
