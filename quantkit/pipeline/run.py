"""`quantkit.quantize`: check, calibrate, quantize, save, score."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from quantkit import __version__
from quantkit.calibration.general.replay import needs_all_outputs
from quantkit.calibration.self_written import write_samples
from quantkit.calibration.sequential import Calibration
from quantkit.data.samples import Samples, draw_samples, report_samples
from quantkit.distributed.group import ProcessGroup, given_ranks, open_group
from quantkit.errors import QuantkitError
from quantkit.evaluation.card import write_card
from quantkit.evaluation.quality import check_kernels, evaluate_checkpoint
from quantkit.evaluation.reading import read_kl
from quantkit.export.gguf.target import in_llama_cpp
from quantkit.formats.files import write_json
from quantkit.formats.source import Source
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.workspace import Workspace
from quantkit.models.general.model import GeneralModel
from quantkit.models.identity import file_stamps, source_record
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.phrases import by_kind
from quantkit.pipeline.allocation import choose_widths, with_widths
from quantkit.pipeline.assemble import assemble
from quantkit.pipeline.curvature import measure_curvature
from quantkit.pipeline.fit import disk_beside_output, download_shortage, memory_shortage
from quantkit.pipeline.plan import make_plan
from quantkit.pipeline.pruning import prune
from quantkit.pipeline.request import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN, PathLike, Request
from quantkit.pipeline.sublayer import fewest_expert_tokens, quantize_layers, unscaled_sites
from quantkit.pipeline.tables import quantize_tables
from quantkit.progress import Progress, silent
from quantkit.recipe import Recipe, RecipeSettings

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class QuantizeResult:
    """A finished checkpoint, and what it lost on held-out text."""

    out: Path
    recipe: str
    source_bytes: int  # of the weight files
    output_bytes: int
    mean_bits: float | None  # of the codes of the quantized weights, where there are any
    calibration_samples: int
    calibration_tokens: int
    kl: float  # from the original, in nats a token
    top1: float  # the fraction of tokens where the likeliest is the original's
    kl_reading: str = ""  # how large a loss that is, for people
    calibration_warning: str | None = None  # if there was too little data, with the fix
    pushed_to: str | None = None  # the URL of the repository
    # Of a mixture of experts: the fewest calibration tokens that were routed to one expert, and the
    # fraction of the routers' choices that differ from the original's.
    fewest_expert_tokens: int | None = None
    routing_changed: float | None = None
    # Of a model that has no family: by module, why each matrix could not be quantized.
    left_in_float: Mapping[str, str] = field(default_factory=dict)
    # By runtime, such as "transformers" or "vLLM": whether it loads there, and if not, why.
    loads_in: Mapping[str, str] = field(default_factory=dict)
    # For each table and each kind of site, such as "qkv": how many there are of each number format.
    widths: Mapping[str, Mapping[str, int]] = field(default_factory=dict)


def _read_data(request: Request) -> Samples | None:
    """The calibration samples, or None if the model is to write its own."""
    tokenizer = Tokenizer(request.model.source.folder)  # the quality report needs it in any case
    if not request.plan.needs_data:
        return Samples([], "none")
    if request.data is None:
        return None
    drawn = draw_samples(request.data, tokenizer, column=request.column, **request.sizes)
    report_samples(drawn, request.data, request.samples, request.seq_len)
    request.model.check_ids(drawn.highest_id)
    return drawn


def _provenance(request: Request, samples: Samples) -> dict[str, Any]:
    data = {"origin": samples.origin, "samples": len(samples.rows), "tokens": samples.tokens}
    return {
        "source": source_record(request.model),
        "recipe": request.recipe.as_json(),
        "seed": request.seed,
        "data": data | {"sha256": samples.digest} if samples.rows else None,
        "versions": {"quantkit": __version__} | {n: version(n) for n in ("torch", "transformers")},
    }


def _check_machine(request: Request, samples: Samples | None, workspace: Workspace) -> None:
    needs = request.estimate(samples.tokens if samples else 0)
    if shortage := download_shortage(request, needs):
        raise QuantkitError(shortage)
    workspace.require_space(disk_beside_output(request, needs), "--samples")
    if workspace.recall("samples"):  # an earlier attempt has written them
        needs = replace(needs, writing_memory=0)
    if shortage := memory_shortage(request, needs, certain=True):
        raise QuantkitError(shortage)
    if shortage := memory_shortage(request, needs, certain=False):
        _log.warning(f"{shortage} If it is killed, repeating the command resumes it.")


def quantize(
    model: PathLike,
    recipe: Recipe | PathLike = "int4",
    *,
    out: PathLike | None = None,
    data: PathLike | None = None,
    column: str | None = None,
    samples: int = DEFAULT_SAMPLES,
    seq_len: int = DEFAULT_SEQ_LEN,
    group_size: int | None = None,
    kv: str | None = None,
    bits: float | None = None,
    size: int | str | None = None,
    seed: int = 0,
    revision: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    push: str | None = None,
    progress: Progress | None = None,
    distributed: bool = False,
) -> QuantizeResult:
    """Write a compressed-tensors checkpoint of `model` to `out`, and score it.

    `recipe` is a `Recipe`, a built-in name or a YAML file. With no `data`, the model writes its
    own. The other options are those of `quantkit quantize`, and `progress(stage, done, total)`
    is called as work goes on. Repeating a call that was stopped resumes it. `push` names a
    repository on the Hugging Face Hub to upload the checkpoint to, which is private if it is new.

    With `distributed`, the ranks of torchrun each take a shard of the samples. Every rank must make
    the call, rank 0's options decide, and all get the result.
    """
    rank, ranks = given_ranks() if distributed else (0, 1)
    request = None  # only the driver's counts
    if rank == 0:
        request = Request(
            model,
            recipe,
            out=out,
            data=data,
            column=column,
            samples=samples,
            seq_len=seq_len,
            group_size=group_size,
            kv=kv,
            bits=bits,
            size=size,
            seed=seed,
            revision=revision,
            device=device,
            threads=threads,
            push=push,
        )
    with open_group(ranks, device, threads) as group:
        progress = progress if request and progress else silent
        if ranks > 1 and group.broadcast(request and request.model.is_general):
            _log.info(
                "Samples cannot be divided when transformers runs the model: rank 0 works alone."
            )
            alone = ProcessGroup(device=group.device, device_option=device, threads=threads)
            done = group.on_driver(lambda: asdict(_run(request, alone, progress)))
            result = QuantizeResult(**done)
        else:
            result = _run(request, group, progress)
    if request and request.repository:  # once the other ranks are free to go
        request.repository.upload(request.out)
    return result


def _prepare(request: Request, group: ProcessGroup) -> dict[str, Any]:
    """Run the driver's checks, and return what the workers need to know of the request."""
    if group.size > 1 and request.plan.needs_data:
        _log.info(f"{group.size} ranks divide the samples between them.")
    elif group.size > 1:
        _log.info(f"The recipe {request.recipe.name} takes no samples: rank 0 works alone.")
    workspace = Workspace(request.out)
    workspace.check(request.model.source.folder, request.data)
    if request.repository:
        request.repository.check()
    samples = _read_data(request)
    if not request.model.is_general:
        check_kernels(group.device_option)
    _check_machine(request, samples, workspace)
    request.fetch_weights()
    if isinstance(request.model, GeneralModel) and request.plan.stats_level:
        needs_all_outputs(request.model, group.device)  # which refuses what cannot be calibrated
    if request.repository:  # last, so that a run which is refused leaves nothing there
        request.repository.create()
    return {
        "out": request.out,
        "config": request.model.source.config,
        "recipe": request.recipe.as_json(),
        "sizes": request.sizes,
        "samples": samples and vars(samples),
        "identity": {  # all that decides the output. A stopped run resumes only if it is the same
            "model": file_stamps(request.model),
            "recipe": request.recipe.as_yaml(),
            "data": samples.digest if samples else [request.samples, request.seq_len],
            "seed": request.seed,
            **({"transformers": version("transformers")} if request.model.is_general else {}),
        },
    }


def _run(request: Request | None, group: ProcessGroup, progress: Progress) -> QuantizeResult:
    """Every rank runs this. Only the driver has the `request`, with its data and its weights."""
    run = group.on_driver(_prepare, request, group)
    sizes, seq_len = run["sizes"], run["sizes"]["seq_len"]
    with group.claim(Workspace(run["out"]), run["identity"]) as workspace:
        if run["samples"]:
            used = Samples(**run["samples"])
        else:  # the one step for which a worker needs its own copy of the model
            writer = group.broadcast(request and request.model)
            used = write_samples(group, workspace, writer, progress, **sizes)
        if request:
            base, plan = request.model, request.plan
            short = base.for_context(seq_len)
            if warning := request.calibration_warning(used):
                _log.warning(warning)
        else:  # a worker gets weights from the driver as they are needed, so a config is enough
            write_json(workspace.folder / "config.json", run["config"])
            short = Model(workspace.folder, context=seq_len)
            plan = make_plan(short, RecipeSettings(**run["recipe"]))
        calibration = Calibration(used.rows, workspace, group, progress)
        pruned = prune(short, plan.pruning, calibration) if plan.pruning else None
        if pruned:
            short = Model(pruned.folder, context=seq_len)
            plan = replace(plan, spec=short.spec)
        curvature = measure_curvature(short, plan, calibration, sizes["seed"])
        assumed = plan.loading_fault
        plan = with_widths(plan, group.on_driver(choose_widths, short, plan, curvature.noise))
        if request and plan.loading_fault and not assumed:
            _log.warning(plan.loading_fault.advice)
        tables = quantize_tables(short, plan.schemes, plan.stats_level, calibration)
        layers = quantize_layers(short, plan, calibration, curvature, tables.embedding)
        if unscaled := by_kind(unscaled_sites(layers)):
            _log.info(
                "No channel scales, as folding them would change the outputs: "
                f"{', '.join(unscaled)}."
            )
        if not request:
            return QuantizeResult(**group.broadcast())

        folder, provenance = workspace.stage(), _provenance(request, used)
        provenance |= {"pruned": pruned.record} if pruned else {}
        assemble(folder, short, plan, layers, tables.patches, provenance)
        source_bytes, output_bytes = base.files.size, TensorFiles(Source(folder).shards()).size
        report = evaluate_checkpoint(base, folder, progress, group)
        fewest = fewest_expert_tokens(layers)
        loads_in = plan.loads_in | {"llama.cpp": in_llama_cpp(folder)}
        write_card(
            folder,
            source=base.source,
            report=report,
            sizes=(source_bytes, output_bytes),
            errors=pruned.errors if pruned and not plan.schemes else layers.errors,
            treatment=plan.treatment,
            fewest_expert_tokens=fewest,
            fault=plan.loading_fault,
            loads_in=loads_in,
            floats=plan.floats if base.is_general else None,
            unscaled=unscaled,
            provenance=provenance,
            commands=[request.command],
            recipe=request.recipe.as_yaml(),
            warning=warning,
            repository=request.repository.name if request.repository else None,
        )
        if request.repository:
            request.repository.add(folder)
        workspace.publish()
        result = QuantizeResult(
            out=request.out,
            recipe=request.recipe.name,
            source_bytes=source_bytes,
            output_bytes=output_bytes,
            mean_bits=plan.mean_bits,
            calibration_samples=len(used.rows),
            calibration_tokens=used.tokens,
            kl=report.kl,
            top1=report.top1,
            kl_reading=read_kl(report.kl),
            calibration_warning=warning,
            pushed_to=request.repository.url if request.repository else None,
            fewest_expert_tokens=fewest,
            routing_changed=report.routing_changed,
            left_in_float=plan.floats,
            loads_in=loads_in,
            widths=plan.widths,
        )
        group.broadcast(asdict(result))
        return result
