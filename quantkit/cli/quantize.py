"""`quantkit quantize`: a checkpoint, or with --dry-run the plan for one."""

import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import click

from quantkit.cli import options, terminal
from quantkit.errors import QuantkitError
from quantkit.phrases import describe_floats, format_bytes


def _sizes(before: int, after: int) -> str:
    return f"{format_bytes(before)} -> {format_bytes(after)} ({after / before:.0%})"


def _duration(seconds: int, threads: int) -> str:
    time = f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.1f} hours"
    time = f"{seconds} seconds" if seconds < 100 else time
    return f"about {time} on {threads} thread{'s' * (threads > 1)}"


def _widths(widths: Mapping[str, Mapping[str, int]], provisional: bool = False) -> str:
    lines = [
        f"{kind}: {', '.join(f'{count} {name}' for name, count in counts.items())}"
        for kind, counts in widths.items()
    ]
    note = (
        "These suit a typical model. The run measures this one, and moves bits to where it needs."
    )
    return "\n".join(lines + [note] * provisional)


def _dry_run(model: str, as_json: bool, given: dict[str, Any]) -> None:
    from quantkit.data.documents import read_documents
    from quantkit.formats.workspace import Workspace
    from quantkit.kernels.select import choose_threads
    from quantkit.pipeline import duration, fit
    from quantkit.pipeline.request import Request

    threads = choose_threads(given["threads"])
    request = Request(model, **given)
    try:
        Workspace(request.out).check()
        if request.data and request.plan.needs_data:
            next(read_documents(request.data, request.column))
    except QuantkitError as error:
        terminal.warn(str(error))
    too_little = request.calibration_warning()
    for warning in filter(None, [request.model.source.weights_refusal, too_little]):
        terminal.warn(warning)
    destination = None
    try:
        if request.repository:
            request.repository.check()
            destination = request.repository.plan
    except QuantkitError as error:
        terminal.warn(str(error))
    plan, spec = request.plan, request.model.spec
    needs = request.estimate()
    sites = Counter(plan.scheme(site) for site in plan.spec.sites)
    passes = ["prune"] * bool(plan.pruning) + [step.name for step in plan.passes]
    samples = request.samples if request.plan.needs_data else 0
    general, seconds = request.model.is_general, None
    if request.device.type == "cpu":
        work = plan, samples * request.seq_len, request.seq_len, request.writes
        seconds = round(duration.estimate_seconds(*work, duration.measure_rates(threads)))
    shortages = [fit.memory_shortage(request, needs, certain=False)]
    shortages.append(fit.download_shortage(request, needs))
    try:
        Workspace(request.out).require_space(fit.disk_beside_output(request, needs), "--samples")
    except QuantkitError as error:
        shortages.append(str(error))
    for shortage in filter(None, shortages):
        terminal.warn(shortage)
    if as_json:
        terminal.print_json(
            {
                "out": request.out,
                "recipe": request.recipe.name,
                "passes": passes,
                "sites": [{"count": n, "scheme": s and asdict(s)} for s, n in sites.items()],
                "runs_on": "transformers" if general else "quantkit",
                "left_in_float": plan.floats,
                "kv_scales": plan.kv_scales,
                "mean_bits": plan.mean_bits,
                "widths": plan.widths,
                "widths_are_provisional": plan.needs_ranking,
                "calibration_samples": samples,
                "calibration_tokens": samples * request.seq_len,
                "calibration_warning": too_little,
                "push": destination,
                "source_bytes": needs.source,
                "output_bytes": needs.output,
                "peak_memory_bytes": needs.memory,
                "peak_disk_bytes": needs.disk,
                "download_bytes": needs.download,
                "seconds": seconds,
                "fits": not any(shortages),
                "loads_in": plan.loads_in,
            }
        )
        return
    origin = f"from {request.data}" if request.data else "written by the model"
    weights = "; ".join(f"{count} sites {scheme or 'float'}" for scheme, count in sites.items())
    terminal.print_facts(
        {
            "Model": f"{model} ({spec.family}, {spec.parameters / 1e6:,.1f}M weights)",
            "Recipe": f"{request.recipe.name} ({', '.join(passes)}), on {request.device}"
            + ", through transformers" * general,
            "Pruning": str(plan.pruning) if plan.pruning else None,
            "Weights": weights,
            "Bits": _widths(plan.widths, plan.needs_ranking) if plan.budget else None,
            "In float": "\n".join(describe_floats(plan.floats)) or None,
            "KV cache": "calibrated FP8 scales" if plan.kv_scales else "no scales",
            "Calibration": f"{samples} x {request.seq_len} tokens {origin}" if samples else "none",
            "Output": str(request.out),
            "Push": destination,
            "Size": _sizes(needs.source, needs.output),
            "Peak memory": f"about {format_bytes(needs.memory)}",
            "Peak disk": f"about {format_bytes(needs.disk)}",
            "Download": f"about {format_bytes(needs.download)}" if needs.download else None,
            "Time": None if seconds is None else _duration(seconds, threads),
            "Loads in": _runtimes(plan.loads_in),
        }
    )


def _runtimes(loads_in: Mapping[str, str]) -> str:
    return "\n".join(map(": ".join, loads_in.items()))


def _experts(changed: float | None, fewest: int | None) -> str | None:
    facts = [] if changed is None else [f"{changed:.1%} of the routers' choices changed"]
    facts += [] if fewest is None else [f"the rarest saw {fewest:,} calibration tokens"]
    return "; ".join(facts) or None


@options.subcommand("quantize", "Write a quantized checkpoint, and say what it lost.")
@options.model
@options.option(
    "-r",
    "--recipe",
    metavar="NAME|FILE",
    default="int4",
    help="A YAML file, or int4, int4-quick, int4-sym, mixed, q4_k, nvfp4, mxfp4, gptq, awq, rtn, "
    "smoothquant, smoothquant-static, fp8, fp8-block, kv-fp8 or prune. Other tools' names, such as "
    "W4A16, W8A8 and Q4_0, work too.",
)
@options.out(unset="NAME-RECIPE")
@options.data(also="To calibrate on.", unset="the model writes its own")
@options.count("--samples", default=128, help="Calibration samples.")
@options.seq_len(default=512)
@options.option(
    "--group-size",
    type=int,
    metavar="N",
    help="Weights that share a scale.",
    unset="the largest of 128, 64 and 32 that fits",
)
@options.option("--kv", type=click.Choice(["fp8"]), help="Add calibrated scales for the KV cache.")
@options.option(
    "--bits",
    type=float,
    metavar="B",
    help="Bits a weight in the layers, from 2 to 8. A mean such as 4.5 mixes widths.",
    unset="the recipe's, which for mixed is 4.5",
)
@options.option(
    "--size",
    metavar="SIZE",
    help="The most that the weight files may take, such as 4GB. Each site, the embedding and the "
    "head then get the bits that lose least.",
)
@options.seed(default=0)
@options.loading
@options.option(
    "--push",
    metavar="NAME",
    help="Upload the checkpoint to this repository on the Hugging Face Hub. A new one is private.",
)
@options.option("--dry-run", is_flag=True, help="Print the plan, size, memory, disk, time; stop.")
@options.json
def command(model: str, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Quantize MODEL into a compressed-tensors checkpoint, and score it against the original.

    A run that was stopped resumes when the same command is repeated. Under torchrun, each rank
    takes a shard of the calibration samples.
    """
    from quantkit import quantize
    from quantkit.distributed.group import given_ranks

    rank, _ = given_ranks()
    if dry_run:
        if not rank:
            _dry_run(model, as_json, given)
        return
    with terminal.show_progress() as progress:
        result = quantize(model, progress=progress, distributed=True, **given)
    if rank:  # only the driver prints
        return
    formats = {name for counts in result.widths.values() for name in counts} - {"float"}
    facts = {
        "Wrote": f"{result.out} ({result.recipe})",
        "Pushed to": result.pushed_to,
        "Size": _sizes(result.source_bytes, result.output_bytes),
        "Bits": _widths(result.widths)
        if given["size"] or given["bits"] or len(formats) > 1
        else None,
        "KL": f"{result.kl:.4f} nats a token from the original, on held-out text\n"
        + result.kl_reading,
        "Top-1": f"the same likeliest token {result.top1:.1%} of the time",
        "Warning": result.calibration_warning,
        "Experts": _experts(result.routing_changed, result.fewest_expert_tokens),
        "In float": "\n".join(describe_floats(result.left_in_float)) or None,
        "Loads in": _runtimes(result.loads_in),
        "Try it": shlex.join(["quantkit", "chat", str(result.out)]),
    }
    terminal.print_result(result, as_json, facts)
