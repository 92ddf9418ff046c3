"""`quantkit check`: is a model worse than its baseline, by more than noise explains?"""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantkit.data.documents import data_name, read_documents
from quantkit.errors import QuantkitError
from quantkit.evaluation import statistics
from quantkit.evaluation.baseline import (
    Baseline,
    Settings,
    WindowLoss,
    name_data,
    read_baseline,
    write_baseline,
)
from quantkit.evaluation.run import open_models
from quantkit.evaluation.scorer import Scorer
from quantkit.evaluation.windows import Windows, cut_windows
from quantkit.models.gguf.model import open_base
from quantkit.models.tokenizer import Tokenizer
from quantkit.models.tokenizer_files import load_by_class
from quantkit.progress import Progress

_log = logging.getLogger(__name__)

_ERRORS = 2  # standard errors that count as noise
_LEAST_NOISE_CAP = 0.01  # so that a tolerance of 0 still allows for noise
_MAD_TO_DEVIATION = 1.4826  # for a normal distribution
_DIGITS = 5  # of a stored loss
_Cut = Callable[[], AbstractContextManager[Windows]]


@dataclass(frozen=True)
class Outcome:
    """`change`, `noise` and `tolerance` are fractions of the baseline's perplexity."""

    held: bool
    perplexity: float
    baseline_perplexity: float
    change: float
    noise: float
    tolerance: float
    tokens: int
    losses: list[tuple[float, float]]  # of each window: the baseline's, and the model's


def compare_losses(
    before: Sequence[WindowLoss], after: Sequence[float], tolerance: float
) -> Outcome:
    """Windows are paired, so how hard each one is drops out, and only the change is noisy."""
    tokens = [window.tokens for window in before]
    old, new = np.array([window.loss for window in before]), np.array(after)
    old_mean, new_mean = (float(np.average(losses, weights=tokens)) for losses in (old, new))
    # Damage is uneven too, and must not pass as noise. So the deviation is the median one, which
    # a few ruined windows cannot raise, scraps of windows are left out, and the result is capped.
    changes = np.nan_to_num(new - old)[np.array(tokens) >= np.median(tokens) / 2]
    deviation = _MAD_TO_DEVIATION * float(np.median(np.abs(changes - np.median(changes))))
    cap = math.log1p(max(tolerance, _LEAST_NOISE_CAP))
    noise = min(_ERRORS * deviation / math.sqrt(len(changes)), cap)
    return Outcome(
        held=new_mean - old_mean - noise <= math.log1p(tolerance),  # False for NaN
        perplexity=statistics.exp(new_mean),
        baseline_perplexity=statistics.exp(old_mean),
        change=statistics.exp(new_mean - old_mean) - 1,
        noise=statistics.exp(noise) - 1,
        tolerance=tolerance,
        tokens=sum(tokens),
        losses=list(zip(old.tolist(), new.tolist(), strict=True)),
    )


def _not_comparable(cause: str, fix: str) -> QuantkitError:
    return QuantkitError(f"Not comparable: {cause}. {fix}, or record a new baseline with --update.")


@dataclass(frozen=True, kw_only=True)
class Gate:
    """Options that are None take the baseline's values."""

    model: str
    path: Path  # of the baseline
    data: str | None
    settings: dict[str, Any]  # by the names in `Settings`
    revision: str | None
    adapter: str | None
    device: str
    threads: int | None
    kv_cache: str | None
    progress: Progress
    base: str | None = None  # the model whose config and tokenizer a GGUF file takes
    base_revision: str | None = None

    def record(self) -> Baseline:
        """Only a baseline is ever overwritten."""
        exists = self.path.exists() and self.path.stat().st_size > 0
        baseline = self._measure(read_baseline(self.path) if exists else None, must_match=False)
        if not all(math.isfinite(window.loss) for window in baseline.windows):
            raise QuantkitError(
                f"{self.model} has losses that are not finite, so it cannot be a baseline. "
                "Its weights are damaged: download or quantize it again."
            )
        write_baseline(self.path, baseline)
        return baseline

    def check(self, tolerance: float) -> Outcome:
        old = read_baseline(self.path)
        for name, value in self.settings.items():
            recorded, option = getattr(old.settings, name), f"--{name.replace('_', '-')}"
            if value not in (None, recorded):
                was = f"{option} {recorded}" if recorded else f"no {option}"
                raise _not_comparable(f"the baseline has {was}, not {value}", f"Drop {option}")
        new = self._measure(old, must_match=True)
        outcome = compare_losses(old.windows, [window.loss for window in new.windows], tolerance)
        if outcome.held and outcome.change > tolerance:
            _log.warning(
                "The change is over the tolerance, but may be noise. Use more text to tell."
            )
        return outcome

    def _measure(self, old: Baseline | None, must_match: bool) -> Baseline:
        data = self.data or (old.find_data(self.path) if old else None)
        if data is None:
            raise QuantkitError("A new baseline needs a text to score. Give --data.")
        kept = old.settings.model_dump() if old else {}
        if kept and kept["stride"] == kept["seq_len"]:
            del kept["stride"]  # it follows a new --seq-len
        stored, on_hub = name_data(data, self.path)
        if old and stored != old.data and not must_match:
            del kept["column"]  # it belonged to the old data
        chosen = {name: value or kept.get(name) for name, value in self.settings.items()}
        like = open_base(self.model, self.base, self.base_revision)
        (model,), seq_len = open_models(
            [(self.model, self.revision, self.adapter)], chosen["seq_len"], like
        )
        chosen |= {"seq_len": seq_len, "stride": chosen["stride"] or seq_len}
        settings = Settings.model_validate(chosen)
        kv_cache = self.kv_cache or (old.kv_cache if old else "auto")
        folder = model.source.folder

        def cut(tokenizer: Tokenizer) -> AbstractContextManager[Windows]:
            documents = read_documents(data, settings.column, held_out=True)
            return cut_windows(
                documents,
                tokenizer,
                seq_len=seq_len,
                stride=settings.stride,
                count=settings.windows,
            )

        with cut(Tokenizer(folder)) as windows:
            if old and must_match:
                self._require_same(
                    old, windows, data, lambda: cut(Tokenizer(folder, load_by_class))
                )
            scorer = Scorer(windows, self.progress, self.device, self.threads)
            scores = scorer.score(model, kv_cache, None, "Scoring")
        return Baseline.model_construct(  # unchecked, since a broken model's loss may be NaN
            model=data_name(self.model),
            perplexity=round(statistics.perplexity(scores.losses, scores.tokens)[0], 3),
            data=stored,
            data_on_hub=on_hub,
            data_sha256=windows.data_digest,
            tokenizer_sha256=windows.tokenizer_digest,
            token_ids_sha256=windows.ids_digest,
            kv_cache=kv_cache,
            settings=settings,
            windows=[
                WindowLoss.model_construct(tokens=tokens, loss=round(loss / tokens, _DIGITS))
                for loss, tokens in zip(scores.losses, scores.tokens, strict=True)
            ],
        )

    def _require_same(self, old: Baseline, windows: Windows, data: str | Path, recut: _Cut) -> None:
        if windows.data_digest != old.data_sha256:
            cause = f"the data in {data} is not the text that the baseline was recorded on"
            raise _not_comparable(cause, "Give that text as --data")
        if windows.tokenizer_digest != old.tokenizer_sha256:
            self._explain_tokenizer(old, windows, recut)
        if [window.scored for window in windows] != [window.tokens for window in old.windows]:
            cause = f"the windows in {self.path} do not follow from its settings"
            raise _not_comparable(cause, "Restore the file")

    def _explain_tokenizer(self, old: Baseline, windows: Windows, recut: _Cut) -> None:
        """Raise the cause of a changed tokenizer digest, unless the model and ids are the same.

        A baseline of quantkit 0.1.0 has no digest of the ids alone. `recut` reads the tokenizer
        as that version did, and if this gives the baseline's digest, it gives its ids too.
        """
        if old.token_ids_sha256 is None:
            recorded = None
            with suppress(QuantkitError), recut() as before:
                if before.tokenizer_digest == old.tokenizer_sha256:
                    recorded = before.ids_digest
            if recorded == windows.ids_digest:
                return
            if recorded:
                raise QuantkitError(
                    "Not comparable: the baseline is from an earlier quantkit, which split text "
                    "by transformers' tokenizer class. quantkit now splits it as the model's "
                    "tokenizer.json says, which gives other token ids for this data. The tokenizer "
                    "itself has not changed. Record the baseline again with --update, on a model "
                    "that you trust."
                )
        cause = f"the tokenizer or chat template of {self.model} is not that of {old.model}"
        if old.token_ids_sha256 is None:
            cause += ", or the earlier quantkit that recorded it split text into other token ids"
        elif old.token_ids_sha256 == windows.ids_digest:
            cause += ": the data has the same token ids, but the vocabulary differs"
        else:
            cause += ": it gives the data other token ids"
        raise _not_comparable(cause, "Check a model with the same one")
