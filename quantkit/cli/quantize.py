"""`quantkit quantize`."""

import logging
import shlex
from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from quantkit.cli.options import json_option
from quantkit.cli.terminal import format_bytes, print_json, show_progress
from quantkit.errors import QuantkitError

_log = logging.getLogger(__name__)


def print_lines(lines: dict[str, object]) -> None:
    for label, value in lines.items():
        click.echo(f"{label:<14}{value}")


def _sizes(before: int, after: int) -> str:
    return f"{format_bytes(before)} -> {format_bytes(after)} ({after / before:.0%})"


def _dry_run(model: str, as_json: bool, options: dict[str, Any]) -> None:
    from quantkit.formats.workspace import Workspace
    from quantkit.pipeline.estimate import estimate
    from quantkit.pipeline.request import make_request

    request = make_request(model, **options)
    try:
        Workspace(request.out).check()
    except QuantkitError as error:
        _log.warning(str(error))
    plan, spec = request.plan.spend({}), request.model.spec
    needs = estimate(request)
    sites = Counter(plan.scheme(site) for site in plan.spec.sites)
    passes = ["prune"] * bool(plan.cut) + [step.name for step in plan.passes]
    samples = request.samples if request.plan.needs_data else 0
    if as_json:
        facts = {"out": request.out, "recipe": request.recipe.name, "passes": passes}
        facts["sites"] = [{"count": n, "scheme": s and asdict(s)} for s, n in sites.items()]
        facts |= {"kv_scales": plan.kv_scales, "mean_bits": plan.mean_bits}
        facts |= {"calibration_samples": samples, "calibration_tokens": samples * request.seq_len}
        facts |= {"source_bytes": needs.source, "output_bytes": needs.output}
        print_json(facts | {"peak_memory_bytes": needs.memory, "disk_bytes": needs.disk})
        return
    origin = f"from {request.data}" if request.data else "written by the model"
    weights = "; ".join(f"{count} sites {scheme or 'float'}" for scheme, count in sites.items())
    print_lines(
        {
            "Model": f"{model} ({spec.family}, {spec.parameters / 1e6:,.1f}M weights)",
            "Recipe": f"{request.recipe.name} ({', '.join(passes)}), on {request.device}",
            **({"Pruning": plan.cut} if plan.cut else {}),
            "Weights": weights + (" (calibration will choose)" * request.plan.needs_ranking),
            "KV cache": "calibrated FP8 scales" if plan.kv_scales else "no scales",
            "Calibration": f"{samples} x {request.seq_len} tokens {origin}" if samples else "none",
            "Output": request.out,
            "Size": _sizes(needs.source, needs.output),
            "Peak memory": f"about {format_bytes(needs.memory)}",
            "Peak disk": f"about {format_bytes(needs.disk)}",
        }
    )


@click.command("quantize", short_help="Write a quantized checkpoint, and say what it lost.")
@click.argument("model")
@click.option(
    "-r",
    "--recipe",
    default="int4",
    show_default=True,
    metavar="NAME|FILE",
    help="int4, int4-sym, gptq, awq, rtn, mixed, smoothquant, smoothquant-static, fp8, kv-fp8, "
    "prune, or a YAML file.",
)
@click.option("-o", "--out", metavar="FOLDER", help="New or empty.  [default: NAME-RECIPE]")
@click.option(
    "--data",
    metavar="FILE|DATASET",
    help="Calibration text: text, JSON, JSONL, CSV, Parquet, a folder, or a Hub data set "
    "NAME[:CONFIG][:SPLIT].  [default: the model writes its own]",
)
@click.option("--column", metavar="NAME", help="Column of the data.  [default: found unaided]")
@click.option("--samples", default=128, show_default=True, metavar="N", help="Calibration samples.")
@click.option("--seq-len", default=512, show_default=True, metavar="N", help="Tokens in a sample.")
@click.option(
    "--group-size",
    type=int,
    metavar="N",
    help="Weights that share a scale.  [default: the largest of 128, 64 and 32 that fits]",
)
@click.option("--kv", type=click.Choice(["fp8"]), help="Add calibrated scales for the KV cache.")
@click.option(
    "--bits",
    type=float,
    metavar="B",
    help="Mean bits a weight, from 4 to 8, reached by giving some sites 8.  [mixed: 4.5]",
)
@click.option("--seed", default=0, show_default=True, metavar="N", help="Chooses the samples.")
@click.option("--revision", help="Branch, tag or commit of a model on the Hub.")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option("--threads", type=click.IntRange(min=1), metavar="N", help="CPU threads.")
@click.option("--dry-run", is_flag=True, help="Print the plan, size, peak memory and disk; stop.")
@json_option
def command(
    model: str,
    threads: int | None,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Quantize MODEL into a compressed-tensors checkpoint, and score it against the original.

    A run that was stopped resumes when the same command is repeated. Under torchrun, the ranks
    share the calibration samples.
    """
    from quantkit import quantize
    from quantkit.runtime.parallel.crew import given_ranks

    rank, _ = given_ranks()
    if dry_run:
        if not rank:
            _dry_run(model, as_json, options)
        return
    with show_progress() as progress:
        result = quantize(
            model,
            threads=threads,
            progress=progress,
            distributed=True,
            **options,
        )
    if rank:
        return
    if as_json:
        print_json(asdict(result))
        return
    print_lines(
        {
            "Wrote": f"{result.out} ({result.recipe})",
            "Size": _sizes(result.source_bytes, result.output_bytes),
            "KL": f"{result.kl:.4f} nats a token from the original, on held-out text",
            "Top-1": f"the same likeliest token {result.top1:.1%} of the time",
            "Try it": f"quantkit chat {shlex.quote(str(result.out))}",
        }
    )
