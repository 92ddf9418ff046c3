"""A list of tasks, loaded once and run on any number of models."""

import gc
import logging
import random
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import Any
from unittest import mock

import numpy as np
import torch

from quantkit.errors import QuantkitError
from quantkit.evaluation.tasks.results import Metric, read_metrics
from quantkit.models.model import Model
from quantkit.phrases import not_installed
from quantkit.progress import Progress
from quantkit.runtime.startup import EngineConfig
from quantkit.runtime.sync_engine import SyncEngine

_log = logging.getLogger(__name__)
_PYTHON_SEED, _SEED = 0, 1234  # lm-eval's own, so that it picks the same examples


@dataclass(frozen=True)
class _Opened(EngineConfig):
    """For a model that is open already, as a GGUF file must be."""

    opened: Model | None = None

    @cached_property
    def model(self) -> Model:
        assert self.opened
        return self.opened


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _log.warning(f"lm-eval: {' '.join(record.getMessage().split()):.400}")


@contextmanager
def _in_lm_eval(doing: str) -> Iterator[None]:
    """With its seeds, and with its warnings and failures as ours. A task's code may print."""
    logger, handler = logging.getLogger("lm_eval"), _Forward(logging.WARNING)
    with ExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(_PYTHON_SEED)
        np.random.seed(_SEED)
        torch.default_generator.manual_seed(_SEED)
        # It draws a bar with no label for every task, across ours, and has no switch for that.
        stack.enter_context(mock.patch("lm_eval.api.task.tqdm", lambda items, **_: items))
        logger.addHandler(handler)
        stack.callback(logger.removeHandler, handler)
        try:
            yield
        except QuantkitError:
            raise
        except Exception as error:  # a task is a program, and can fail in any way
            cause = error.__cause__ or error
            # Some have no message, but lm-eval's functions are named after a task's keys.
            said = str(cause) or f"in {traceback.extract_tb(error.__traceback__)[-1].name}"
            reason = f"{type(cause).__name__}: {' '.join(said.split()):.400}"
            raise QuantkitError(
                f"lm-eval could not {doing} ({reason}). Check the task's file, its data and the "
                "packages that it needs."
            ) from None


class Suite:
    def __init__(
        self,
        given: Sequence[str],
        *,
        limit: int | None,
        num_fewshot: int | None,
        apply_chat_template: bool | None,
    ) -> None:
        """`given` holds lm-eval's names, and the paths of YAML files or of folders of them."""
        self.limit, self.num_fewshot = limit, num_fewshot
        self.apply_chat_template = bool(apply_chat_template)
        try:
            from quantkit.evaluation.tasks import loading
        except ImportError as error:
            if not find_spec("lm_eval"):
                raise QuantkitError(
                    f"Tasks cannot run: {not_installed('lm-eval', 'tasks')}."
                ) from None
            raise QuantkitError(
                f"Cannot import lm-eval ({error}). Install its version 0.4.13 or later."
            ) from None
        with _in_lm_eval("list its tasks"):
            self.sources = list(dict.fromkeys(x for each in given for x in loading.locate(each)))
        self._loaded: dict[str, dict[str, Any]] = {"tasks": {}, "groups": {}}
        for source in self.sources:
            with _in_lm_eval(f"load {source}"):
                for loaded in loading.load(source, limit):
                    self._add(loaded)
        if not self._loaded["tasks"]:
            raise QuantkitError(f"{', '.join(given)} holds no task. Name one that does.")

    @property
    def names(self) -> list[str]:
        """Of the tasks and the groups."""
        return [*self._loaded["tasks"], *self._loaded["groups"]]

    def _add(self, loaded: dict[str, Any]) -> None:
        for name, task in loaded["tasks"].items():
            twin = self._loaded["tasks"].get(name, task)
            homes = {(each.config.metadata or {}).get("config_source") for each in (task, twin)}
            if len(homes) > 1:
                raise QuantkitError(f"Two tasks are named {name}. Rename one, or leave it out.")
            # As in lm-eval, a task that states 0 is never given examples.
            shots = task.get_config("num_fewshot")
            if shots == 0 and self.num_fewshot:
                _log.warning(f"{name} sets num_fewshot to 0, which --num-fewshot does not change.")
            elif self.num_fewshot is not None or shots is None:
                task.set_config(key="num_fewshot", value=self.num_fewshot or 0)
        for kind, known in self._loaded.items():
            known |= loaded[kind]

    def run(self, model: Model, progress: Progress, stage: str, **options: Any) -> list[Metric]:
        """`options` are those of the engine."""
        from lm_eval.evaluator import evaluate

        from quantkit.evaluation.tasks.model import EngineModel

        config = _Opened(model.source.name, opened=model, **options)
        if self.apply_chat_template:
            config.tokenizer.require_chat_template()
        gc.collect()  # an earlier model must be gone before this one loads
        with closing(SyncEngine(config.start(frugal=True))) as sync, _in_lm_eval("run the tasks"):
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(seed=_SEED)
            results = evaluate(
                lm=EngineModel(sync, progress, stage),
                task_dict=self._loaded,
                limit=self.limit,
                bootstrap_iters=0,
                apply_chat_template=self.apply_chat_template,
                fewshot_as_multiturn=True,
            )
            metrics = read_metrics(self._loaded, results)
        if empty := self._loaded["tasks"].keys() - {each.task for each in metrics}:
            raise QuantkitError(f"{min(empty)} gives no figure. Check its metric_list.")
        return metrics
