"""What a new checkpoint lost, on a short text that it was not calibrated on."""

import logging
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.resources import files
from pathlib import Path

import torch
import yaml
from torch import Tensor

from quantkit.calibration.activations import Rows, batch_rows
from quantkit.calibration.runner import run_unchanged
from quantkit.data.tokens import encode_body, window_prefix
from quantkit.distributed.group import ProcessGroup
from quantkit.errors import QuantkitError
from quantkit.evaluation import statistics
from quantkit.evaluation.routing import Choices, general_choices
from quantkit.evaluation.scorer import Scorer, Scores
from quantkit.evaluation.stages import STAGE_BYTES
from quantkit.evaluation.windows import Window
from quantkit.kernels.select import choose_build, serving_device
from quantkit.models.general.model import GeneralModel
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress

_log = logging.getLogger(__name__)
_PASSAGE_TOKENS = 384  # at most, which bounds the cost whatever the tokenizer
_MIXTURE_BATCH = 4096  # tokens. Each batch turns every expert into float32 anew


@dataclass(frozen=True, kw_only=True)
class QualityReport:
    """A checkpoint against its original. KL is in nats a token, and `top1` is a fraction."""

    kl: float
    kl_stderr: float | None
    top1: float
    perplexity: float
    base_perplexity: float
    tokens: int
    text: str  # what was scored, for people
    routing_changed: float | None = None  # the fraction of the choices of an expert that differ
    previous: "QualityReport | None" = None  # of the checkpoint that this one was trained from


def held_out_windows(tokenizer: Tokenizer, context: int) -> list[Window]:
    passages = yaml.safe_load((files(__package__) / "held_out.yaml").read_text(encoding="utf-8"))
    prefix, length = window_prefix(tokenizer), min(context, _PASSAGE_TOKENS)
    rows = ((prefix + encode_body(tokenizer, passage, prefix))[:length] for passage in passages)
    return [Window(row, len(row) - 1) for row in rows]


@torch.no_grad()
def last_states(
    model: Model, rows: Rows, progress: Progress, stage: str, choices: Choices | None = None
) -> Iterator[Tensor]:
    """Final hidden states, run a sublayer at a time since a float model may not fit in memory."""
    cpu, depth = torch.device("cpu"), len(model.spec.sublayers)
    with tempfile.TemporaryDirectory() as folder:
        batches = batch_rows(rows, _MIXTURE_BATCH if model.spec.experts else 1, cpu)
        caches = run_unchanged(model, batches, Path(folder), cpu, choices)
        for done, cache in enumerate(caches):
            progress(stage, done, depth)
            if done == depth:
                yield from cache
            cache.clear()


def check_kernels(device: str) -> None:
    """Refuse at the start of long work what would stop its quality report at the end."""
    choose_build(serving_device(device))


def _report(scores: Scores) -> QualityReport:
    kl, kl_stderr = scores.kl
    return QualityReport(
        kl=kl,
        kl_stderr=kl_stderr,
        top1=statistics.mean(scores.agreements, scores.tokens)[0],
        perplexity=statistics.perplexity(scores.losses, scores.tokens)[0],
        base_perplexity=statistics.perplexity(scores.base_losses, scores.tokens)[0],
        tokens=sum(scores.tokens),
        text="held-out prose, code and chat that come with quantkit",
    )


def _evaluate_family(
    base: Model, folder: Path, progress: Progress, group: ProcessGroup, old: Model | None
) -> QualityReport:
    model = Model(folder, context=base.spec.context)
    windows = held_out_windows(Tokenizer(model.source.folder), model.spec.context)
    scorer = Scorer(windows, progress, group.device_option, group.threads)
    inputs = [window.tokens[:-1] for window in windows]
    before, after = Choices(), Choices()
    hidden = last_states(base, inputs, progress, "Running the original", before)
    with scorer.reference(base, hidden) as reference:
        report = _report(scorer.score_in_stages(model, reference, "Scoring the checkpoint"))
        if old:
            scores = scorer.score_in_stages(old, reference, "Scoring the one before it")
            report = replace(report, previous=_report(scores))
    # The kernels do not show their routes, so the checkpoint runs as the original did.
    if len(model.spec.experts) == len(base.spec.experts) > 0:
        list(last_states(model, inputs, progress, "Comparing the routing", after))
        report = replace(report, routing_changed=after.changed_from(before))
    return report


def _evaluate_general(
    base: GeneralModel, folder: Path, progress: Progress, group: ProcessGroup
) -> QualityReport:
    model = GeneralModel(folder, context=base.spec.context, reason=base.reason)
    windows = held_out_windows(Tokenizer(folder), model.spec.context)
    scorer = Scorer(windows, progress, group.device_option, group.threads, STAGE_BYTES)
    with scorer.reference(base, scorer.hidden(base, "Running the original")) as reference:
        report = _report(scorer.score(model, "auto", reference, "Scoring the checkpoint"))
    if not base.experts:
        return report
    inputs = [window.tokens[:-1] for window in windows]
    before, after = (general_choices(x, inputs, group.device, STAGE_BYTES) for x in (base, model))
    return replace(report, routing_changed=after.changed_from(before))


def evaluate_checkpoint(
    base: Model, folder: Path, progress: Progress, group: ProcessGroup, old: Model | None = None
) -> QualityReport:
    """Score a new checkpoint as it will be served, and any `old` one. The base runs once."""
    kept = f"The unscored checkpoint is in {folder}."
    _log.info(f"Saved to {folder}, where it stays until it is scored.")
    try:
        if isinstance(base, GeneralModel):
            report = _evaluate_general(base, folder, progress, group)
        else:
            report = _evaluate_family(base, folder, progress, group, old)
    except (QuantkitError, MemoryError) as error:
        raise QuantkitError(f"Scoring failed. {str(error) or 'Free some memory.'} {kept}") from None
    if not math.isfinite(report.kl):
        raise QuantkitError(
            "The original or the checkpoint predicts NaN or infinity. "
            f"Check that {base.source.name} runs before it is quantized. {kept}"
        )
    return report
