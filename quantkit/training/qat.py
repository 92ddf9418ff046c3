"""Quantization-aware training: a checkpoint learns from the float model that it was made from.

The two stages are those of EfficientQAT (Chen et al., 2024): all of a layer's weights learn alone,
and then only the scales learn end to end. So no float copy of all the weights is ever trained.
"""

import gc
import logging
import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from quantkit.calibration.runner import cache_bytes
from quantkit.calibration.self_written import write_samples
from quantkit.calibration.sequential import Calibration
from quantkit.calibration.statistics import StatsLevel
from quantkit.data.samples import RAN_OUT, Samples, draw_samples, too_little_data, wanted_tokens
from quantkit.distributed.group import ProcessGroup
from quantkit.errors import QuantkitError
from quantkit.evaluation import repeat
from quantkit.evaluation.card import write_card
from quantkit.evaluation.quality import QualityReport, check_kernels, evaluate_checkpoint
from quantkit.evaluation.reading import read_kl
from quantkit.evaluation.windows import vocabulary_digest
from quantkit.export.gguf.target import in_llama_cpp
from quantkit.formats import compressed
from quantkit.formats.source import write_metadata
from quantkit.formats.writer import copy_provenance, write_checkpoint
from quantkit.models.identity import file_stamps, find_source, source_record
from quantkit.models.in_transformers import checkpoint_fault, stored_schemes
from quantkit.models.loading import where_it_loads
from quantkit.models.model import Model
from quantkit.models.provenance import Provenance
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.parallel.layout import divide_stages
from quantkit.training.distillation import Row, Student, Teacher
from quantkit.training.layerwise import learn_layers, obstacle
from quantkit.training.loop import mean_loss
from quantkit.training.run import FinetuneResult, FinetuneRun

_log = logging.getLogger(__name__)
_STEPS = 48
_MOST_LAYER_SAMPLES = 128
_RATE, _AT_KL = 0.002, 0.1  # the learning rate at that KL. A smaller error takes smaller steps


def _check_storage(model: Model) -> None:
    """Trained tensors replace the stored ones, so they must have the same layout."""
    name = model.source.name
    codings = {p: c for p in model.spec.site_projections if (c := model.coding(p))}
    if not codings:
        raise QuantkitError(
            f"{name} has no quantized weights to train. Run `quantkit quantize` on it first."
        )
    if model.checkpoint.is_original:
        raise QuantkitError(
            f"{name} is the original, so there is no model for it to learn from. Run "
            "`quantkit quantize` on it first, or use --method qlora."
        )
    for projection, coding in codings.items():
        if coding.scheme.is_k_quant:
            raise QuantkitError(
                f"{name} has llama.cpp's K-quants, which QAT cannot train. Quantize the float "
                "model with the recipe int4-sym, which GGUF holds too."
            )
        layout = compressed.layout(coding.scheme, projection.outputs, projection.inputs)
        stacked = model.checkpoint.is_stacked(f"{projection.name}.weight")
        if stacked or coding.groups is not None or dict(coding.shapes) != layout:
            raise QuantkitError(
                f"{name} does not store its weights as quantkit does. Convert it first, with "
                "`quantkit export --format compressed-tensors`."
            )


def _open_base(run: FinetuneRun) -> Model:
    model, recorded = run.model.source.name, Provenance.read(run.model.source.folder).source
    fix = "Give the float model that it was made from, with --base."
    if run.base is not None:
        base = Model(run.base, run.base_revision, run.seq_len)
    elif recorded is None:
        raise QuantkitError(f"{model} does not record its source. {fix}")
    else:
        try:
            base = Model(*find_source(run.model), run.seq_len)
        except QuantkitError as error:
            raise QuantkitError(f"Cannot open the source of {model}: {error} {fix}") from None
        _log.info(f"Learning from {base.source.name}.")
    if vocabulary_digest(Tokenizer(base.source.folder)) != vocabulary_digest(run.tokenizer):
        raise QuantkitError(f"{base.source.name} has another tokenizer than {model}. {fix}")
    if base.quantization.has_codes and not base.checkpoint.is_original:
        raise QuantkitError(f"{base.source.name} is itself quantized. {fix}")
    if base.spec.context < run.seq_len:
        raise QuantkitError(
            f"{base.source.name} reads at most {base.spec.context} tokens. Lower --seq-len."
        )
    return base


def _write(run: FinetuneRun, model: Model, learnt: dict[str, Tensor]) -> Path:
    """Stage `model` with some tensors replaced, and the provenance of the given checkpoint."""
    folder, patch = run.workspace.stage(), run.workspace.folder / "learnt.weights"
    patch.write_bytes(save(learnt))
    write_checkpoint(folder, model.source, [patch])
    copy_provenance(run.model.source.folder, folder)
    return folder


def _commands(run: FinetuneRun, base: Model) -> list[repeat.Words]:
    """From the original, if the given checkpoint's card has its own. Otherwise from that one."""
    source, out = run.model.source, Path(run.out)
    earlier = [] if source.revision else repeat.earlier_commands(source.folder, out)
    options = {"--revision": source.revision, "--method": "qat"}
    if run.base is not None:
        options |= {"--base": repeat.model_word(base.source, out)}
        options |= {"--base-revision": base.source.revision}
    options |= {"--data": repeat.data_word(run.data, out), "--column": run.column}
    sizes = {"--steps": run.steps, "--batch-size": run.batch_size, "--seq-len": run.seq_len}
    rest = {"--learning-rate": run.learning_rate, "--seed": run.seed}
    machine = repeat.machine_options(run.device, run.threads)
    machine["--pp"] = run.pp if run.pp > 1 else None
    model = repeat.output_of(len(earlier)) if earlier else repeat.model_word(source, out)
    return [*earlier, repeat.command_words("finetune", model, options | sizes | rest | machine)]


def _describe(
    run: FinetuneRun,
    base: Model,
    report: QualityReport,
    record: dict[str, Any],
    warning: str | None,
) -> None:
    folder = run.workspace.staged
    metadata: dict[str, Any] = {"source": source_record(base)}
    metadata |= Provenance.read(run.model.source.folder).metadata
    metadata["training"] = [*metadata.get("training", ()), record]
    write_metadata(folder, metadata)
    commands = _commands(run, base)
    trained, recipe = Model(folder), run.model.source.folder / repeat.RECIPE_FILE
    loads_in = where_it_loads(trained.spec, stored_schemes(trained), trained.quantization.kv_scales)
    write_card(
        folder,
        source=base.source,
        report=report,
        sizes=(base.files.size, trained.files.size),
        errors={},
        provenance=metadata,
        treatment="pruned, " * ("pruned" in metadata) + "quantized and trained",
        fault=checkpoint_fault(trained),
        loads_in=loads_in | {"llama.cpp": in_llama_cpp(folder)},
        commands=commands,
        recipe=recipe.read_text(encoding="utf-8") if commands[1:] else None,
        warning=warning,
    )


def _check_shared_folder(run: FinetuneRun) -> None:
    """The first stage leaves a model in the workspace, of which every rank reads its layers."""
    seen = run.group.is_driver or (run.workspace.folder.parent / "run.json").exists()
    if not all(found := run.group.gather(seen)):
        raise QuantkitError(
            f"Rank {found.index(False)} cannot see {run.workspace.folder}, where the layers "
            "that it trains will be. Give -o a folder on a file system that all hosts share."
        )


def _first_stage(
    run: FinetuneRun, base: Model, teacher: Teacher, rows: Sequence[Row], held_out: Sequence[Row]
) -> tuple[Model, float, float]:
    """The model to go on with, and the held-out KL before and now."""
    group, workspace = run.group, run.workspace

    def measure(name: str, model: Model) -> float:
        loss = run.loss(Student(model, teacher, group))
        return float(group.once(workspace, name, lambda: mean_loss(loss, held_out, 1)))

    run.progress("Measuring the checkpoint", 0, 1)
    before = measure("before", run.model)
    run.progress("Measuring the checkpoint", 1, 1)
    if reason := group.on_driver(obstacle, run.model, base):
        schemes = map(run.model.scheme, run.model.spec.site_projections)
        parts = "scales and norms" if any(x and x.free_scales for x in schemes) else "norms"
        _log.info(f"Only the checkpoint's {parts} will learn, as {reason}.")
        return run.model, before, before
    # The driver works alone, since sums in another order would make --pp change the codes.
    alone = Calibration(rows, workspace, ProcessGroup(device=group.device), run.progress)
    model = group.on_driver(learn_layers, run.model, base, alone)
    group.check_copies(model)
    if (now := measure("after-layers", model)) < before:
        _log.info(f"Layer by layer, the held-out KL went from {before:.4f} to {now:.4f}.")
        return model, before, now
    _log.info(f"The new codes have a held-out KL of {now:.4f}, so the old stay, at {before:.4f}.")
    return run.model, before, before


def _draw(run: FinetuneRun, data: str, count: int) -> tuple[Samples, int]:
    """The samples, and how many of them make one example: short rows go several at a time."""
    draw = partial(
        draw_samples, data, run.tokenizer, seq_len=run.seq_len, seed=run.seed, column=run.column
    )
    samples = draw(samples=count)
    run.hold_out([tuple(row) for row in samples.rows], 1)  # too little data must show at once
    together = run.seq_len * len(samples.rows) // samples.tokens
    return draw(samples=count * together) if together > 1 else samples, together


def _prepare(
    run: FinetuneRun, sample_count: int, layer_samples: int
) -> tuple[Model, dict[str, Any] | None, int]:
    """The driver's checks. Returns the base, and the results of `_draw` if there is data."""
    _check_storage(run.model)
    base = _open_base(run)
    divide_stages(base.spec, run.group.size)  # it may have fewer layers
    check_kernels(run.group.device_option)
    samples, together = (None, 1) if run.data is None else _draw(run, run.data, sample_count)
    if samples:
        for model in (run.model, base):
            model.check_ids(samples.highest_id)
    streams = cache_bytes(base.spec, layer_samples * run.seq_len, StatsLevel.FLOAT_OUTPUTS)
    run.workspace.require_space(streams + 3 * run.model.files.size)
    return base, asdict(samples) if samples else None, together


def _publish(
    run: FinetuneRun,
    base: Model,
    model: Model,
    learnt: dict[str, Tensor],
    result: FinetuneResult,
    record: dict[str, Any],
) -> dict[str, Any]:
    """Write `model` with what it has learnt, unless that harms general text. Gives the result."""
    folder = _write(run, model, learnt)
    before, after = result.loss_before, result.loss_after
    report = evaluate_checkpoint(base, folder, run.progress, run.group, run.model)
    assert report.previous
    if report.kl > (old := report.previous).kl:
        _log.warning(
            f"On this data the KL went from {before:.4f} to {after:.4f}, but on general text "
            f"it rose from {old.kl:.4f} to {report.kl:.4f}. So the weights are written as "
            "they came. Give more varied --data, or none."
        )
        _write(run, run.model, {})
        report, result = old, replace(result, loss_after=before, best_step=0)
    elif model is run.model and not result.best_step:
        run.warn_of_no_gain()
    record = record | {"kl_before": before, "kl_after": result.loss_after}
    _describe(run, base, report, record, result.calibration_warning)
    run.workspace.publish()
    scores = {"kl_before": old.kl, "kl": report.kl, "top1": report.top1}
    return asdict(result) | scores | {"kl_reading": read_kl(report.kl)}


def run_qat(run: FinetuneRun) -> FinetuneResult:
    group, steps = run.group, run.steps or _STEPS
    seen = steps * run.batch_size
    for_layers, for_checks = min(seen, _MOST_LAYER_SAMPLES), min(max(steps // 12, 2), 16)
    sizes = {"samples": seen + for_layers + for_checks, "seq_len": run.seq_len, "seed": run.seed}
    base, drawn, together = group.on_driver(_prepare, run, sizes["samples"], for_layers)
    samples = Samples(**drawn) if drawn else None
    group.check_copies(base)

    data, split = samples.digest if samples else None, [seen, for_checks, run.seq_len]
    with run.claim(method="qat", base=file_stamps(base), data=data, sizes=split) as run:
        if group.size > 1 and not group.on_driver(obstacle, run.model, base):
            _check_shared_folder(run)
        samples = samples or write_samples(group, run.workspace, base, run.progress, **sizes)
        rows = [tuple(row) for row in samples.rows]
        random.Random(f"qat {run.seed}").shuffle(rows)
        rows, held_out = run.hold_out(rows, for_checks * together)
        ran_out = len(samples.rows) < sizes["samples"] * together
        fix = RAN_OUT if ran_out else "Raise --steps."
        wanted = wanted_tokens(max(site.inputs for site in run.model.spec.sites))
        if (warning := too_little_data(rows, wanted, fix)) and group.is_driver:
            _log.warning(warning)
        teacher = Teacher(base, held_out, group)
        # With enough data, the second stage sees text that the first has not fitted.
        first, second = rows[-for_layers * together :], rows[: seen * together]
        model, before, now = _first_stage(run, base, teacher, first, held_out)
        student = Student(model, teacher, group)
        rate = run.learning_rate or _RATE * min(max(now, 0.0) / _AT_KL, 2.0) ** 0.5
        settings = {"batch": run.batch_size * together, "micro_batch": together}
        outcome, learnt = run.train(student, rate, steps, (second, held_out), **settings)
        del student, teacher
        gc.collect()  # their weights must be gone before the quality report loads its own
        result = run.result(steps, replace(outcome, first_loss=before), rows)
        result = replace(result, calibration_warning=warning)
        record = run.record(samples.origin, steps, rate)
        return FinetuneResult(**group.on_driver(_publish, run, base, model, learnt, result, record))
