"""`quantkit.evaluate`: perplexity, and the distance from a base model."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantkit.data.documents import read_documents
from quantkit.errors import QuantkitError
from quantkit.evaluation import statistics
from quantkit.evaluation.scorer import Scorer, Scores
from quantkit.evaluation.windows import cut_windows, vocabulary_digest
from quantkit.formats.source import Source
from quantkit.kernels.select import announce, open_any
from quantkit.models.gguf.file import GgufFile, is_gguf
from quantkit.models.gguf.model import GgufModel
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.phrases import name_some
from quantkit.progress import Progress, silent

_log = logging.getLogger(__name__)
_DEFAULT_SEQ_LEN = 2048
Name = tuple[str | Path, str | None, str | Path | None]  # a model, its revision and its adapter


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """One model's scores. A standard error is None when there is only one window."""

    model: str
    weight_bytes: int  # of the weight files
    kernels: str
    kv_cache: str
    seq_len: int
    stride: int
    windows: int
    tokens: int  # that were predicted
    perplexity: float
    perplexity_stderr: float | None
    # The rest are None without a base model.
    base: str | None = None
    base_weight_bytes: int | None = None
    base_perplexity: float | None = None
    base_perplexity_stderr: float | None = None
    kl: float | None = None  # the mean of KL(base || model), in nats a token
    kl_stderr: float | None = None
    kl_p99: float | None = None
    kl_p99_stderr: float | None = None
    top1: float | None = None  # the fraction of tokens where both have the same likeliest
    top1_stderr: float | None = None


def name_base(base: str | Path | None, revision: str | None) -> list[Name]:
    """The base, which never gets the adapter, or nothing."""
    if base is None and revision is not None:
        raise QuantkitError("--base-revision needs a --base. Give both, or neither.")
    return [] if base is None else [(base, revision, None)]


def refuse_idle(options: Mapping[str, object], needed: str, present: object) -> None:
    """Refuse any of these `options` that was given, unless the one that they serve is `present`."""
    for name, value in options.items():
        if value is not None and not present:
            raise QuantkitError(
                f"--{name.replace('_', '-')} applies only to {needed}. Give that too, or drop it."
            )


def _open_gguf(
    name: str | Path,
    revision: str | None,
    adapter: str | Path | None,
    like: Source | None,
    context: int | None,
) -> Model:
    for option, value in ("a revision", revision), ("an adapter", adapter):
        if value is not None:
            raise QuantkitError(f"{name} is a GGUF file, which cannot have {option}. Drop that.")
    model = GgufModel(GgufFile(name), like, context)
    model.add_tokenizer()
    if model.unused:
        _log.warning(f"{name} is scored without its {name_some(model.unused)}.")
    return model


def open_at(names: Sequence[Name], context: int | None, like: Source | None = None) -> list[Model]:
    """Set up as a server would be, with that `--max-model-len`.

    A GGUF file takes its config and tokenizer from `like`, or from the first model that is none.
    """
    folders = {
        place: open_any(name, revision, context, adapter)
        for place, (name, revision, adapter) in enumerate(names)
        if not is_gguf(name)
    }
    like = like or next((model.source for model in folders.values()), None)
    return [
        folders.get(place) or _open_gguf(*given, like, context) for place, given in enumerate(names)
    ]


def open_models(
    names: Sequence[Name], seq_len: int | None, like: Source | None = None
) -> tuple[list[Model], int]:
    """As `open_at`, for windows of `seq_len` tokens. Also returns the length that they get."""
    wanted = _DEFAULT_SEQ_LEN if seq_len is None else seq_len
    models = open_at(names, max(wanted, 1), like)
    shortest = min(models, key=lambda model: model.spec.context)
    if seq_len is not None and seq_len > shortest.spec.context:
        raise QuantkitError(
            f"{shortest.source.name} reads at most {shortest.spec.context} tokens, not {seq_len}. "
            f"Give --seq-len {shortest.spec.context} or less."
        )
    for model in models:
        announce(model)
    return models, min(wanted, shortest.spec.context)


def shared_tokenizer(models: Sequence[Model]) -> Tokenizer:
    first, *others = (Tokenizer(model.source.folder) for model in models)
    for model, other in zip(models[1:], others, strict=True):
        if vocabulary_digest(other) != vocabulary_digest(first):
            raise QuantkitError(
                f"{models[0].source.name} and {model.source.name} have different tokenizers, so "
                "their scores cannot be compared. Evaluate each alone, or against its own original."
            )
    return first


def _summary(
    model: Model, base: Model | None, scores: Scores, seq_len: int, stride: int
) -> Evaluation:
    estimates = {"perplexity": statistics.perplexity(scores.losses, scores.tokens)}
    fields: dict[str, Any] = {}
    if base:
        fields = {"base": base.source.name, "base_weight_bytes": base.files.size}
        estimates |= {
            "base_perplexity": statistics.perplexity(scores.base_losses, scores.tokens),
            "kl": scores.kl,
            "kl_p99": statistics.quantile(scores.divergences, 0.99),
            "top1": statistics.mean(scores.agreements, scores.tokens),
        }
    for name, (value, error) in estimates.items():
        fields |= {name: value, f"{name}_stderr": error}
    return Evaluation(
        model=model.source.name,
        weight_bytes=model.files.size,
        kernels=scores.kernels,
        kv_cache=scores.kv_cache,
        seq_len=seq_len,
        stride=stride,
        windows=len(scores.tokens),
        tokens=sum(scores.tokens),
        **fields,
    )


def evaluate_all(
    names: Sequence[str | Path],
    data: str | Path,
    *,
    base: str | Path | None,
    column: str | None,
    seq_len: int | None,
    stride: int | None,
    windows: int | None,
    revision: str | None,
    base_revision: str | None,
    adapter: str | Path | None,
    device: str,
    threads: int | None,
    kv_cache: str,
    progress: Progress,
) -> list[Evaluation]:
    """Score several models on the same windows. The base runs only once."""
    bases = name_base(base, base_revision)
    models, seq_len = open_models([*bases, *((name, revision, adapter) for name in names)], seq_len)
    tokenizer = shared_tokenizer(models)
    original = models.pop(0) if bases else None
    documents = read_documents(data, column, held_out=True)
    with cut_windows(
        documents, tokenizer, seq_len=seq_len, stride=stride, count=windows, whole=False
    ) as cut:
        scorer = Scorer(cut, progress, device, threads)
        for model in models if original else models[1:]:
            scorer.check(model, kv_cache)
        results = []
        spill = scorer.reference(original, scorer.hidden(original)) if original else nullcontext()
        with spill as reference:
            for number, model in enumerate(models, 1):
                stage = f"Scoring model {number}" if len(models) > 1 else "Scoring"
                scores = scorer.score(model, kv_cache, reference, stage)
                results.append(_summary(model, original, scores, seq_len, stride or seq_len))
    return results


def evaluate(
    model: str | Path,
    data: str | Path,
    *,
    base: str | Path | None = None,
    column: str | None = None,
    seq_len: int | None = None,
    stride: int | None = None,
    windows: int | None = None,
    revision: str | None = None,
    base_revision: str | None = None,
    adapter: str | Path | None = None,
    device: str = "auto",
    threads: int | None = None,
    kv_cache: str = "auto",
    progress: Progress | None = None,
) -> Evaluation:
    """Score a model on `data`, as it would be served. The options are those of `quantkit eval`."""
    return evaluate_all(
        [model],
        data,
        base=base,
        column=column,
        seq_len=seq_len,
        stride=stride,
        windows=windows,
        revision=revision,
        base_revision=base_revision,
        adapter=adapter,
        device=device,
        threads=threads,
        kv_cache=kv_cache,
        progress=progress or silent,
    )[0]
