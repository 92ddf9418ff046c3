"""`quantkit finetune`: what both methods check before they start."""

import logging
import math
from pathlib import Path

import torch

from quantkit.calibration.session import torch_session
from quantkit.errors import QuantkitError
from quantkit.formats.workspace import Workspace
from quantkit.kernels.select import choose_device
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress, silent
from quantkit.recovery.job import FinetuneResult, Job
from quantkit.recovery.qat import run_qat
from quantkit.recovery.qlora import run_qlora

_log = logging.getLogger(__name__)
_RANK = 16
_BATCH_SIZES = {"qat": 1, "qlora": 4}


@torch.inference_mode(False)
def finetune(
    name: str | Path,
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
    progress: Progress = silent,
) -> FinetuneResult:
    """A stopped run resumes when it is repeated."""
    for option, given, needs, met in (
        ("--column", column, "--data", data is not None),
        ("--base-revision", base_revision, "--base", base is not None),
        ("--base", base, "--method qat", method == "qat"),
        ("--rank", rank, "--method qlora", method == "qlora"),
    ):
        if given is not None and not met:
            raise QuantkitError(f"{option} is used only with {needs}. Give that, or drop {option}.")
    if learning_rate is not None and not 0 < learning_rate < math.inf:
        raise QuantkitError(f"--learning-rate is {learning_rate}. Give one above 0, such as 1e-3.")
    choose_device(device)
    workspace = Workspace(Path(out).expanduser())
    workspace.check()
    model = Model(name, revision, seq_len)
    if seq_len > model.spec.context:
        _log.info(f"Examples are cut to {model.spec.context} tokens, the model's context.")
    job = Job(
        model=model,
        tokenizer=Tokenizer(model.source.folder),
        workspace=workspace,
        data=data,
        column=column,
        steps=steps,
        batch_size=batch_size or _BATCH_SIZES[method],
        seq_len=model.spec.context,
        learning_rate=learning_rate,
        seed=seed,
        device=device,
        threads=threads,
        progress=progress,
    )
    with torch_session(threads):
        return (
            run_qat(job, base, base_revision) if method == "qat" else run_qlora(job, rank or _RANK)
        )
