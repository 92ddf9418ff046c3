"""`quantkit check`: is a model worse than its baseline, by more than noise explains?"""

import logging
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantkit.data.documents import data_name, read_documents
from quantkit.errors import QuantkitError
from quantkit.evaluation import base_model, comparable, statistics
from quantkit.evaluation.baseline import (
    Base,
    Baseline,
    Settings,
    Text,
    WindowLoss,
    name_data,
    read_baseline,
    record_tasks,
    write_baseline,
)
from quantkit.evaluation.comparison import Limits
from quantkit.evaluation.outcome import Outcome
from quantkit.evaluation.run import (
    Name,
    name_base,
    open_at,
    open_models,
    refuse_idle,
    shared_tokenizer,
)
from quantkit.evaluation.scorer import Scorer, Scores
from quantkit.evaluation.serving import Serving, drops_messages, read_serving, serving_changes
from quantkit.evaluation.tasks.results import Metric
from quantkit.evaluation.tasks.suite import Suite
from quantkit.evaluation.windows import Windows, cut_windows, window_starts
from quantkit.formats.source import Source
from quantkit.models.gguf.file import is_gguf
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.models.tokenizer_files import load_by_class
from quantkit.progress import Progress
from quantkit.runtime.engine import BrokenModelError

_log = logging.getLogger(__name__)
_DIGITS = 5  # of a stored loss


def _window_losses(scores: Scores) -> list[WindowLoss]:
    """Unchecked, since a broken model's may be NaN."""
    windows = [
        WindowLoss.model_construct(tokens=tokens, loss=round(loss / tokens, _DIGITS))
        for loss, tokens in zip(scores.losses, scores.tokens, strict=True)
    ]
    for window, kl, same in zip(windows, scores.divergences, scores.agreements, strict=False):
        window.kl = round(sum(kl) / window.tokens, _DIGITS + 2) + 0.0  # never -0.0
        window.top1 = round(same / window.tokens, _DIGITS)
    return windows


@dataclass(frozen=True, kw_only=True)
class Gate:
    """Options that are None take the baseline's values."""

    model: str
    path: Path  # of the baseline
    data: str | None
    settings: dict[str, Any]  # by the names in `Settings`
    tasks: list[str] | None
    task_settings: dict[str, Any]  # by the names in `Tasks`
    base: str | None
    base_revision: str | None
    revision: str | None
    adapter: str | None
    device: str
    threads: int | None
    kv_cache: str | None
    progress: Progress

    def record(self) -> Baseline:
        """Only a baseline is ever overwritten."""
        exists = self.path.exists() and self.path.stat().st_size > 0
        old = read_baseline(self.path) if exists else None
        has_text, has_tasks = self.data or (old and old.text), self.tasks or (old and old.tasks)
        if not (has_text or has_tasks):
            raise QuantkitError("A new baseline needs a text to score. Give --data, or --tasks.")
        refuse_idle(self.settings, "--data", has_text)
        refuse_idle(self.task_settings, "--tasks", has_tasks)
        gate = self._completed(old)
        with_kl = bool(has_text and gate.base)
        if gate.base and not (has_text or is_gguf(self.model)):
            raise QuantkitError("--base is for KL, which needs a text. Give --data, or drop it.")
        if with_kl and (like := gate._like) and not like.revision and like.has_no_weights:
            _log.warning(f"The base {like.name} has no weights, so no KL is recorded.")
            with_kl = False
        suite = gate._load_tasks(old) if has_tasks else None
        model, serving = gate._open()
        if drops_messages(serving):
            _log.warning(f"The chat template of {self.model} does not print a user's message.")
        text = gate._score_text(old, with_kl, must_match=False)[0] if has_text else None
        figures = [x for window in text.windows for x in (window.loss, window.kl)] if text else []
        if not all(x is None or math.isfinite(x) for x in figures):
            raise QuantkitError(
                f"{self.model} has losses that are not finite, so it cannot be a baseline. "
                "Its weights are damaged: download or quantize it again."
            )
        new = Baseline.model_construct(
            model=data_name(self.model),
            kv_cache=gate.kv_cache,
            serving=serving,
            tasks=record_tasks(suite, gate._run_tasks(suite, model), self.path) if suite else None,
            text=text,
        )
        write_baseline(self.path, new)
        return new

    def check(self, **given: float | None) -> Outcome:
        """`given` has fields of `Limits`."""
        old = read_baseline(self.path)
        with_kl = bool(old.text and old.text.base)
        self._require_options(old, with_kl)
        limits = Limits.choose(given, old)
        gate = self._completed(old)
        if old.text and old.text.base and gate.base == old.text.base.name:
            gate = replace(gate, base_revision=gate.base_revision or old.text.base.revision)
        suite = gate._load_tasks(old) if old.tasks else None
        model, serving = gate._open() if old.serving or suite else (None, None)
        outcome = Outcome(serving_changes(old.serving, serving) if old.serving and serving else [])
        try:
            if old.text:
                text, starts = gate._score_text(old, with_kl, must_match=True)
                outcome.add_text(old.text, text, starts, limits)
            if old.tasks and suite and model:
                comparable.require_tasks(old.tasks, suite.names)
                metrics = gate._run_tasks(suite, model)
                outcome.add_tasks(comparable.pair_metrics(old.tasks, metrics), limits)
        except BrokenModelError as error:
            outcome.fault = str(error)
        except QuantkitError:
            for change in outcome.changes:  # which may be the cause
                _log.warning(change)
            raise
        if not (outcome.findings or outcome.fault):
            _log.warning(
                "No score was tested, so a worse model would hold too. Record the baseline with "
                "--data, or with a metric that is a mean over examples and has higher_is_better."
            )
        outcome.warn_of_noise()
        return outcome

    def _require_options(self, old: Baseline, with_kl: bool) -> None:
        comparable.require_options(self.settings, old.text and old.text.settings)
        comparable.require_options(self.task_settings, old.tasks)
        parts = ("--data", self.data, old.text), ("--tasks", self.tasks, old.tasks)
        for option, given, recorded in parts:
            if given and not recorded:
                raise comparable.not_comparable(f"the baseline has no {option}", f"Drop {option}")
        if self.base and not (with_kl or is_gguf(self.model)):
            cause = (
                f"the baseline has no KL, so --base is for a GGUF file, and {self.model} is none"
            )
            raise comparable.not_comparable(cause, "Drop --base")

    def _completed(self, old: Baseline | None) -> "Gate":
        """With the baseline's KV cache and base, where none was given."""
        name_base(self.base, self.base_revision)  # which refuses a revision alone
        base, revision = self.base, self.base_revision
        if base is None and old and old.text and old.text.base:
            base, revision = base_model.find_base(old.text.base, self.path)
        kv_cache = self.kv_cache or (old.kv_cache if old else "auto")
        return replace(self, base=base, base_revision=revision, kv_cache=kv_cache)

    @property
    def _name(self) -> Name:
        return self.model, self.revision, self.adapter

    @property
    def _like(self) -> Source | None:
        """The model whose config and tokenizer a GGUF file takes."""
        wanted = self.base and is_gguf(self.model) and not is_gguf(self.base)
        return Source(self.base, self.base_revision) if self.base and wanted else None

    def _open(self) -> tuple[Model, Serving]:
        """With its whole context, as tasks have it. No weights are read yet."""
        (model,) = open_at([self._name], None, self._like)
        return model, read_serving(model, Tokenizer(model.source.folder), self.adapter)

    def _load_tasks(self, old: Baseline | None) -> Suite:
        kept = old.tasks if old else None
        chosen = {
            name: getattr(kept, name, None) if value is None else value
            for name, value in self.task_settings.items()
        }
        return Suite(self.tasks or (kept.find(self.path) if kept else []), **chosen)

    def _run_tasks(self, suite: Suite, model: Model) -> list[Metric]:
        machine = {"device": self.device, "threads": self.threads, "kv_cache": self.kv_cache}
        return suite.run(model, self.progress, "Tasks", adapter=self.adapter, **machine)

    def _score_text(
        self, baseline: Baseline | None, with_kl: bool, must_match: bool
    ) -> tuple[Text, list[str]]:
        """The scores, and the start of each window."""
        old = baseline.text if baseline else None
        data = self.data or (old.find_data(self.path) if old else "")
        kept = old.settings.model_dump() if old else {}
        if kept and kept["stride"] == kept["seq_len"]:
            del kept["stride"]  # it follows a new --seq-len
        stored, on_hub = name_data(data, self.path)
        if old and stored != old.data and not must_match:
            del kept["column"]  # it belonged to the old data
        chosen = {name: value or kept.get(name) for name, value in self.settings.items()}
        bases = name_base(self.base, self.base_revision) if with_kl else []
        models, seq_len = open_models([*bases, self._name], chosen["seq_len"], self._like)
        model, base = models[-1], models[0] if bases else None
        chosen |= {"seq_len": seq_len, "stride": chosen["stride"] or seq_len}
        settings = Settings.model_validate(chosen)
        folder, expected = model.source.folder, old if must_match else None

        def cut(tokenizer: Tokenizer) -> AbstractContextManager[Windows]:
            documents = read_documents(data, settings.column, held_out=True)
            return cut_windows(
                documents,
                tokenizer,
                seq_len=seq_len,
                stride=settings.stride,
                count=settings.windows,
            )

        with cut(tokenizer := Tokenizer(folder)) as windows:
            if baseline and expected:
                comparable.require_windows(
                    expected,
                    windows,
                    lambda: cut(Tokenizer(folder, load_by_class)),
                    data=data,
                    path=self.path,
                    models=(baseline.model, self.model),
                )
            scores, described = self._score(
                windows, model, base, expected.base if expected else None
            )
            starts = window_starts(windows, tokenizer)
        text = Text.model_construct(
            perplexity=round(statistics.perplexity(scores.losses, scores.tokens)[0], 3),
            data=stored,
            data_on_hub=on_hub,
            data_sha256=windows.data_digest,
            tokenizer_sha256=windows.tokenizer_digest,
            token_ids_sha256=windows.ids_digest,
            settings=settings,
            base=described,
            windows=_window_losses(scores),
        )
        return text, starts

    def _score(
        self, windows: Windows, model: Model, base: Model | None, expected: Base | None
    ) -> tuple[Scores, Base | None]:
        scorer = Scorer(windows, self.progress, self.device, self.threads)
        kv_cache = self.kv_cache or "auto"
        if not base:
            return scorer.score(model, kv_cache, None, "Scoring"), None
        digest = base_model.weights_digest(base)
        if expected:
            base_model.require_weights(expected, digest, base.source.name)
        shared_tokenizer([base, model])
        scorer.check(model, kv_cache)
        with scorer.reference(base, scorer.hidden(base)) as reference:
            scores = scorer.score(model, kv_cache, reference, "Scoring")
        described = base_model.describe_base(base, digest, scores, self.path)
        if expected:
            base_model.require_predictions(expected, described)
        return scores, described
