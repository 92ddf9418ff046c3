"""`quantkit eval`: perplexity, the distance from a base model, and tasks."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from quantkit.cli import options, terminal
from quantkit.cli.tasks import SETTINGS, print_flips, task_options
from quantkit.evaluation.reading import read_kl
from quantkit.phrases import format_bytes

if TYPE_CHECKING:
    from quantkit.evaluation.run import Evaluation
    from quantkit.evaluation.tasks.run import TaskResult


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
    for reading in dict.fromkeys(read_kl(each.kl) for each in results if each.kl is not None):
        terminal.print_line(reading)


def _show_tasks(model: str, results: "list[TaskResult]") -> None:
    from quantkit.evaluation.tasks.results import count_flips

    with_base = any(result.base for result in results)
    rows = [[model, "Examples", "Score", *["Base", "Turned wrong", "Turned right"] * with_base]]
    for result in results:
        metric, base = result.metric, result.base
        form = ".1%" if metric.is_accuracy and (not base or base.is_accuracy) else ".5g"
        score = _cell(metric.value, metric.stderr, form)
        rows.append([metric.name, f"{metric.examples:,}", score])
        if with_base:
            flips = ("", "") if result.flips is None else count_flips(result.flips)
            rows[-1] += [f"{base.value:{form}}" if base else "", *map(str, flips)]
    terminal.print_table(rows)
    print_flips([(result.metric, result.flips) for result in results])


@options.subcommand("eval", "Measure perplexity, the distance from a base, and tasks.")
@click.argument("models", type=options.name, nargs=-1, required=True, metavar="MODEL...")
@options.data()
@options.base(also="Adds KL divergence, top-1 agreement and the answers that flipped.")
@options.windows
@task_options
@options.adapter
@options.loading
@options.kv_cache(default="auto")
@options.json
def command(
    models: tuple[str, ...], data: str | None, tasks: list[str] | None, as_json: bool, **given: Any
) -> None:
    """Measure perplexity and the distance from a base model on --data, or run --tasks.

    Each MODEL is scored as it would be served, on the same windows, for one table.
    A MODEL or the base may also be a GGUF file, which is scored on exactly its weights.
    """
    if not (data or tasks):
        raise click.UsageError("Missing option '--data'. Give a text to score, or --tasks.")
    from quantkit.evaluation.run import evaluate_all, refuse_idle
    from quantkit.evaluation.tasks.run import run_tasks
    from quantkit.evaluation.tasks.suite import Suite

    settings = {name: given.pop(name) for name in SETTINGS}
    windows = {name: given.pop(name) for name in options.WINDOW_SETTINGS}
    refuse_idle(settings, "--tasks", tasks)
    refuse_idle(windows, "--data", data)
    suite = Suite(tasks, **settings) if tasks else None
    with terminal.show_progress() as progress:
        results = evaluate_all(models, data, progress=progress, **windows, **given) if data else []
        answers = run_tasks(suite, models, progress, **given) if suite else []
    if as_json:
        rows = [
            asdict(x) | {"kl_reading": None if x.kl is None else read_kl(x.kl)} for x in results
        ]
        rows = rows or [{"model": model, "base": given["base"]} for model in models]
        for row, found in zip(rows, answers, strict=False):
            row["tasks"] = [result.report() for result in found]
        terminal.print_json(rows[0] | {"results": rows})
        return
    if results:
        _show(results)
    for number, (model, found) in enumerate(zip(models, answers, strict=False)):
        if results or number:
            terminal.print_line()
        _show_tasks(model, found)
