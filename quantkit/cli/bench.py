"""`quantkit bench`: latency and throughput under a chosen load."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click
from rich.table import Column, Table

from quantkit.cli.options import engine_options, json_option
from quantkit.cli.terminal import print_json, show_progress, stdout

if TYPE_CHECKING:
    from quantkit.runtime.bench import Report


def _lengths(ctx: click.Context, param: click.Parameter, value: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", value)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise click.BadParameter("give a length such as 64, or a range such as 200-600.")
    return int(match[1]), int(match[2] or match[1])


def _show(report: "Report") -> None:
    stdout.print(
        f"{report.requests} requests, {report.clients} at a time, in {report.seconds:.1f} s\n"
        f"{report.output_tokens_per_second:.1f} output tokens a second, "
        f"{report.total_tokens_per_second:.1f} with the prompts\n"
        f"{report.kv_utilization:.1%} of allocated KV slots held a token; "
        f"{report.preemptions} preemptions\n"
    )
    names = (Column(name, justify="right") for name in report.request_latency_ms)
    table = Table("Milliseconds", *names, box=None, pad_edge=False)
    for label, percentiles in (
        ("To the first token", report.time_to_first_token_ms),
        ("Between tokens", report.time_between_tokens_ms),
        ("Whole request", report.request_latency_ms),
    ):
        if percentiles:
            table.add_row(label, *(f"{value:,.1f}" for value in percentiles.values()))
    stdout.print(table)
    if report.drafted_tokens:
        stdout.print(f"\n{report.acceptance_rate:.1%} of {report.drafted_tokens:,} drafts accepted")


@click.command("bench", context_settings={"show_default": True})
@click.argument("model")
@click.option(
    "--concurrency", type=click.IntRange(min=1), metavar="N", default=1, help="Clients at once."
)
@click.option(
    "--requests",
    type=click.IntRange(min=1),
    metavar="N",
    help="Requests in all.  [default: two for each client, and at least 4]",
)
@click.option(
    "--input-len", metavar="N[-M]", default="128", callback=_lengths, help="Tokens in a prompt."
)
@click.option(
    "--output-len", metavar="N[-M]", default="64", callback=_lengths, help="Tokens in an answer."
)
@click.option("--seed", type=int, metavar="N", default=0, help="Picks the prompts and lengths.")
@engine_options
@json_option
def command(
    model: str,
    concurrency: int,
    requests: int | None,
    input_len: tuple[int, int],
    output_len: tuple[int, int],
    seed: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure the latency and throughput of MODEL on random prompts."""
    from quantkit.runtime.bench import Load, measure
    from quantkit.runtime.startup import Setup

    setup = Setup(model, **options)
    requests = requests or max(4, 2 * concurrency)
    load = Load(min(concurrency, requests), requests, input_len, output_len, seed)
    load.check(setup.model.spec.context)
    engine = setup.start()
    with show_progress() as progress:
        report = measure(engine, load, progress)
    if as_json:
        print_json(asdict(report))
    else:
        _show(report)
