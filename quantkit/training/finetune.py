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
from quantkit.training.job import FinetuneResult, Job
from quantkit.training.qat import run_qat
from quantkit.training.qlora import run_qlora

_log = logging.getLogger(__name__)
_BATCH_SIZES = {"qat": 1, "qlora": 4}


@torch.inference_mode(False)
def finetune(
    model: str | Path,
    *,
    method: str,
    out: str | Path,
    data: str | None = None,
    column: str | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    seq_len: int = 512,
    learning_rate: float | None = None,
    rank: int | None = None,
    base: str | None = None,
    base_revision: str | None = None,
    seed: int = 0,
    revision: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    pp: int = 1,
    progress: Progress = silent,
) -> FinetuneResult:
    """A stopped run resumes when it is repeated. Under torchrun, every rank makes this call."""
    own_rank, ranks = given_ranks()
    if ranks not in (1, pp):
        raise QuantkitError(f"torchrun started {ranks} ranks, and --pp is {pp}. Make them equal.")
    if own_rank:
        return run_rank(None, pp, device, threads)
    check_column(data, column)
    for option, given, needs, met in (
        ("--base-revision", base_revision, "--base", base is not None),
        ("--base", base, "--method qat", method == "qat"),
        ("--rank", rank, "--method qlora", method == "qlora"),
    ):
        if given is not None and not met:
            raise QuantkitError(f"{option} is used only with {needs}. Give that, or drop {option}.")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise QuantkitError(f"--learning-rate is {learning_rate}. Give one above 0, such as 1e-3.")
    workspace = Workspace(out)
    workspace.check(model, base, data)
    opened = Model(model, revision, seq_len)
    if seq_len > opened.spec.context:
        _log.info(f"Examples are cut to {opened.spec.context} tokens, the model's context.")
    if rank and rank > (width := opened.spec.width):
        raise QuantkitError(f"--rank is {rank}, above the model's width. Give {width} or less.")
    divide_stages(opened.spec, pp)  # it refuses too many
    batch_size = batch_size or _BATCH_SIZES[method]
    if batch_size < pp:
        _log.info(f"The stages will wait for each other, unless --batch-size is {pp} or more.")
    options = {
        "method": method,
        "model": opened,
        "out": workspace.out,
        "data": data,
        "column": column,
        "steps": steps,
        "batch_size": batch_size,
        "seq_len": opened.spec.context,
        "learning_rate": learning_rate,
        "lora_rank": rank,
        "base": base,
        "base_revision": base_revision,
        "seed": seed,
    }
    return run_rank(options, pp, device, threads, progress)


def run_rank(
    options: dict[str, Any] | None,
    pp: int,
    device: str,
    threads: int | None,
    progress: Progress = silent,
) -> FinetuneResult:
    """Only the driver has the checked `options`, and the workers get them from it."""
    worker = ["-m", "quantkit.training", json.dumps([pp, device, threads])]
    with open_group(pp, device, threads, worker) as group:
        agreed = group.broadcast(options)
        job = Job(workspace=Workspace(agreed.pop("out")), group=group, progress=progress, **agreed)
        return run_qat(job) if job.method == "qat" else run_qlora(job)
