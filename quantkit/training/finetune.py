"""`quantkit finetune`: what both methods check before they start, and what every rank then runs."""

import json
import logging
import math
from pathlib import Path
from typing import Any

import torch

from quantkit.data.documents import check_column
from quantkit.distributed.group import given_ranks, open_group
from quantkit.errors import QuantkitError
from quantkit.formats.workspace import Workspace
from quantkit.models.model import Model
from quantkit.progress import Progress, silent
from quantkit.runtime.parallel.layout import divide_stages
from quantkit.training.qat import run_qat
from quantkit.training.qlora import run_qlora
from quantkit.training.run import FinetuneOptions, FinetuneResult, FinetuneRun

_log = logging.getLogger(__name__)
_BATCH_SIZES = {"qat": 1, "qlora": 4}


def _check(name: str | Path, options: FinetuneOptions) -> dict[str, Any]:
    """The driver's checks. Returns the options that all ranks will use, and the opened model."""
    check_column(options.data, options.column)
    for option, given, needs, met in (
        ("--base-revision", options.base_revision, "--base", options.base is not None),
        ("--base", options.base, "--method qat", options.method == "qat"),
        ("--rank", options.rank, "--method qlora", options.method == "qlora"),
    ):
        if given is not None and not met:
            raise QuantkitError(f"{option} is used only with {needs}. Give that, or drop {option}.")
    if (rate := options.learning_rate) is not None and not 0 < rate < math.inf:
        raise QuantkitError(f"--learning-rate is {rate}. Give one above 0, such as 1e-3.")
    workspace = Workspace(options.out)
    workspace.check(name, options.base, options.data)
    model = Model(name, options.revision, options.seq_len)
    if options.seq_len > model.spec.context:
        _log.info(f"Examples are cut to {model.spec.context} tokens, the model's context.")
    if (rank := options.rank) and rank > (width := model.spec.width):
        raise QuantkitError(f"--rank is {rank}, above the model's width. Give {width} or less.")
    divide_stages(model.spec, pp := options.pp)  # it refuses too many
    batch_size = options.batch_size or _BATCH_SIZES[options.method]
    if batch_size < pp:
        _log.info(f"The stages will wait for each other, unless --batch-size is {pp} or more.")
    settled = {"out": workspace.out, "batch_size": batch_size, "seq_len": model.spec.context}
    return vars(options) | settled | {"model": model}


@torch.inference_mode(False)
def finetune(model: str | Path, progress: Progress = silent, **given: Any) -> FinetuneResult:
    """Train `model` with the `FinetuneOptions` that are given. Repeating a stopped run resumes it.

    Under torchrun, every rank makes this call.
    """
    options, (rank, ranks) = FinetuneOptions(**given), given_ranks()
    if ranks not in (1, pp := options.pp):
        raise QuantkitError(f"torchrun started {ranks} ranks, and --pp is {pp}. Make them equal.")
    if rank:
        return run_rank(pp, options.device, options.threads)
    return run_rank(pp, options.device, options.threads, _check(model, options), progress)


def run_rank(
    pp: int, device: str, threads: int | None, checked: object = None, progress: Progress = silent
) -> FinetuneResult:
    """Only the driver has what `_check` returned, and the workers get that from it."""
    worker = ["-m", "quantkit.training", json.dumps([pp, device, threads])]
    with open_group(pp, device, threads, worker) as group:
        options = group.broadcast(checked)
        run = FinetuneRun(
            workspace=Workspace(options["out"]), group=group, progress=progress, **options
        )
        return run_qat(run) if run.method == "qat" else run_qlora(run)
