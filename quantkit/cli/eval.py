"""`quantkit eval`: perplexity, and the distance from a base model."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from quantkit.cli import options, terminal
from quantkit.phrases import format_bytes

if TYPE_CHECKING:
    from quantkit.evaluation.run import Evaluation


def _cell(value: float | None, error: float | None, form: str) -> str:
    return f"{value:{form}}" + ("" if error is None else f" {terminal.plus_minus()} {error:{form}}")


def _show(results: "list[Evaluation]") -> None:
    first = results[0]
    rows = [["Model", "Size", "Perplexity"]]
    if first.base:
        rows[0] += ["KL", "KL, 99th pct", "Top-1"]
        size = format_bytes(first.base_weight_bytes or 0)
        perplexity = _cell(first.base_perplexity, first.base_perplexity_stderr, ".3f")
        rows.append([f"{first.base} (base)", size, perplexity, "", "", ""])
    for each in results:
        cache = "" if each.kv_cache == "float" else f" ({each.kv_cache} KV)"
        perplexity = _cell(each.perplexity, each.perplexity_stderr, ".3f")
        rows.append([each.model + cache, format_bytes(each.weight_bytes), perplexity])
        if each.base:
            rows[-1] += [
                _cell(each.kl, each.kl_stderr, ".5f"),
                _cell(each.kl_p99, each.kl_p99_stderr, ".4f"),
                _cell(each.top1, each.top1_stderr, ".1%"),
            ]
    terminal.print_table(rows)
    terminal.print_line()
    several = first.windows > 1
    terminal.print_line(
        f"{first.tokens:,} tokens in {first.windows:,} window{'s' * several} "
        f"of up to {first.seq_len:,}, by {first.kernels}."
    )
    if several:
        terminal.print_line(f"{terminal.plus_minus()} is one standard error.")


@options.subcommand("eval", "Measure perplexity, and the distance from a base model.")
@click.argument("models", type=options.name, nargs=-1, required=True, metavar="MODEL...")
@options.data(required=True)
@options.base(also="Adds KL divergence and top-1 agreement.")
@options.windows
@options.adapter
@options.loading
@options.kv_cache(default="auto")
@options.json
def command(models: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Measure perplexity, and the distance from a base model.

    Each MODEL is scored as it would be served, on the same windows, for one table.
    A MODEL or the base may also be a GGUF file, which is scored on exactly its weights.
    """
    from quantkit.evaluation.run import evaluate_all

    with terminal.show_progress() as progress:
        results = evaluate_all(models, progress=progress, **given)
    if as_json:
        rows = [asdict(result) for result in results]
        terminal.print_json(rows[0] | {"results": rows})
    else:
        _show(results)
