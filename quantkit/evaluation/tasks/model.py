"""The engine as one of lm-eval's models."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from quantkit.errors import QuantkitError
from quantkit.phrases import name_some
from quantkit.progress import Progress
from quantkit.runtime.params import Completion, SamplingParams
from quantkit.runtime.sync_engine import SyncEngine

_log = logging.getLogger(__name__)
_BATCH = 256  # requests in the engine at a time
_SCORE = SamplingParams(max_tokens=0, prompt_logprobs=1)
_SAMPLING = (
    *("temperature", "top_k", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_Job = tuple[list[int], SamplingParams, int]  # a prompt, and how many of its last tokens to score


def _sampling(settings: dict[str, Any], seed: int) -> SamplingParams:
    settings = normalize_gen_kwargs(settings)
    sampled = settings.pop("do_sample")
    params = SamplingParams(
        max_tokens=settings.pop("max_gen_toks"),
        stop=settings.pop("until"),
        seed=seed,
        **{name: settings.pop(name) for name in _SAMPLING if name in settings},
    )
    if settings.get("num_beams") == 1:
        del settings["num_beams"]
    if settings:
        _log.warning(
            f"quantkit does not follow {name_some(sorted(settings))} in generation_kwargs."
        )
    return params if sampled else replace(params, temperature=0)


class EngineModel(TemplateLM):  # type: ignore[misc]
    def __init__(self, sync: SyncEngine, progress: Progress, stage: str) -> None:
        super().__init__()
        self._sync, self._progress, self._stage = sync, progress, stage
        self._tokenizer, self._context = sync.engine.tokenizer, sync.engine.context

    @property
    def eot_token_id(self) -> int:
        """lm-eval puts this before a text that has no context."""
        tokenizer = self._tokenizer
        for token in tokenizer.bos_id, tokenizer.role_id("eos_token"), *sorted(tokenizer.eos_ids):
            if token is not None:
                return token
        raise QuantkitError("The task needs a BOS or end token, and this model names neither.")

    @property
    def tokenizer_name(self) -> str:
        return ""  # only lm-eval's cache of requests reads it, and that is off

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        return self._tokenizer.encode(string, special=add_special_tokens is not False)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """With a fixed date, so that the prompts are the same every day."""
        template = self._tokenizer.template
        turns = template.plain.adapt(list(chat_history))
        unfinished = {} if add_generation_prompt else {"continue_final_message": True}
        if text := template.probe(turns, None, add_generation_prompt, **unfinished):
            return text
        raise QuantkitError(
            "The model's chat template refuses the task's messages, or prints nothing. "
            "Mend it, or drop --apply-chat-template."
        )

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        return list(super().loglikelihood(requests, disable_tqdm=True))

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], **_: Any
    ) -> list[tuple[float, bool]]:
        jobs = []
        for _texts, context, continuation in requests:
            ids = self._fit((context or [self.eot_token_id]) + continuation, self._context)
            if len(continuation) >= len(ids):
                raise QuantkitError(
                    f"An answer of the task has {len(continuation):,} tokens, and the context is "
                    f"{self._context:,}. Shorten it, or use a model with a longer context."
                )
            jobs.append((ids, _SCORE, len(continuation)))
        scored = (each.prompt_logprobs or [] for each in self._run(jobs, "scoring"))
        return [
            (sum(x.logprob for x in tokens), all(x.token_id in x.top for x in tokens))
            for tokens in scored
        ]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        owners, windows = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.eot_token_id, self._context - 1, 1):
                owners.append(number)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        sums = [0.0] * len(requests)
        for owner, (logprob, _) in zip(owners, self._loglikelihood_tokens(windows), strict=True):
            sums[owner] += logprob
        return sums

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        jobs = []
        for number, request in enumerate(requests):
            prompt, settings = request.args
            params = _sampling(settings, seed=number)  # so that every model draws the same noise
            if (room := self._context - (params.max_tokens or 0)) < 1:
                raise QuantkitError(
                    f"{request.task_name} asks for {params.max_tokens:,} new tokens, and the "
                    f"context is {self._context:,}. Lower max_gen_toks in its generation_kwargs."
                )
            jobs.append(
                (self._fit(self.tok_encode(prompt) or [self.eot_token_id], room), params, 0)
            )
        return [
            postprocess_generated_text(answer.text, list(params.stop), None)
            for answer, (_, params, _) in zip(self._run(jobs, "generating"), jobs, strict=True)
        ]

    def _fit(self, ids: list[int], room: int) -> list[int]:
        if len(ids) > room:
            _log.warning(
                f"Some prompts do not fit the context of {self._context:,} tokens, and lose "
                "their start, as they do in lm-eval."
            )
        return ids[-room:]

    def _run(self, jobs: Sequence[_Job], doing: str) -> Iterator[Completion]:
        stage = f"{self._stage}, {doing}"
        self._progress(stage, 0, len(jobs))
        for start in range(0, len(jobs), _BATCH):
            batch = jobs[start : start + _BATCH]
            request = self._sync.engine.make_request((ids, params) for ids, params, _ in batch)
            # The context needs no logits, so the choices of one question share it in the cache.
            for sequence, (ids, _, scored) in zip(request.sequences, batch, strict=True):
                sequence.logits_from = len(ids) - 1 - scored
            answers = []
            for answer in self._sync.generate(request):
                answers.append(answer)
                self._progress(stage, start + len(answers), len(jobs))
            yield from sorted(answers, key=lambda answer: answer.index)
