"""`quantkit bench`: latency and throughput under a chosen load."""

import re
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from quantkit.cli import options, terminal

if TYPE_CHECKING:
    from quantkit.runtime.bench import Report


def _lengths(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", text)
    if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
        raise click.BadParameter(
            f"{text!r} will not do. Give a length such as 64, or a range: 200-600."
        )
    return int(match[1]), int(match[2] or match[1])


def _show(report: "Report") -> None:
    drafts = f"{report.acceptance_rate:.1%} of {report.drafted_tokens:,} accepted"
    terminal.print_facts(
        {
            "Requests": f"{report.requests}, {report.concurrency} at a time, "
            f"in {report.seconds:.1f} s",
            "Throughput": f"{report.output_tokens_per_second:,.1f} output tokens a second, "
            f"{report.total_tokens_per_second:,.1f} with the prompts",
            "KV cache": f"{report.kv_utilization:.1%} of allocated slots held a token; "
            f"{report.preemptions} preemptions",
            "Drafts": drafts if report.drafted_tokens else None,
        }
    )
    rows = [["Milliseconds", *report.request_latency_ms]]
    for label, percentiles in (
        ("To the first token", report.time_to_first_token_ms),
        ("Between tokens", report.time_between_tokens_ms),
        ("Whole request", report.request_latency_ms),
    ):
        if percentiles:
            rows.append([label, *(f"{value:,.1f}" for value in percentiles.values())])
    terminal.print_line()
    terminal.print_table(rows)


@options.subcommand("bench", "Measure latency and throughput under a chosen load.")
@options.model
@options.count("--concurrency", default=1, help="Clients at once.")
@options.count("--requests", help="Requests in all.", unset="two for each client, and at least 4")
@options.option(
    "--input-len", type=_lengths, metavar="N[-M]", default="128", help="Tokens in a prompt."
)
@options.option(
    "--output-len", type=_lengths, metavar="N[-M]", default="64", help="Tokens in an answer."
)
@options.seed(default=0)
@options.engine
@options.json
def command(concurrency: int, requests: int | None, as_json: bool, **given: Any) -> None:
    """Measure the latency and throughput of MODEL on random prompts."""
    from quantkit.runtime.bench import Load, measure
    from quantkit.runtime.startup import EngineConfig

    # Answers to random prompts repeat themselves, which would flatter lookup.
    given["speculate"] = "off" if given["speculate"] is None else given["speculate"]
    config = EngineConfig.take_from(given)
    requests = requests or max(4, 2 * concurrency)
    load = Load(min(concurrency, requests), requests, **given)
    load.check(config.model.spec.context)
    engine = config.start()
    with terminal.show_progress() as progress:
        report = measure(engine, load, progress)
    if as_json:
        terminal.print_json(asdict(report))
    else:
        _show(report)
