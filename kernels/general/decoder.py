"""A transformers model cut in two, as back ends are: from tokens to hidden states, and the head.

Models differ in what their caches are called and in what they can do. So each way of using one is
tried on a few tokens, and is used only if it gives what a whole forward pass does.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.models.general.config import steady_length
from quantkit.models.general.model import GeneralModel
from quantkit.models.general.skeleton import ForwardError, Stop
from quantkit.models.general.supply import Supply, Wrapper
from quantkit.models.general.watch import StandIns, check_causal, difference, probe_tokens

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
_PROBE_TOKENS = 12
_SAME, _CLOSE = 2e-5, 1e-3  # relative errors: of float32's rounding in a small model, and in any
# What a step may have to be told beside its cache. Most models need neither.
_EXTRAS = ((), ("position_ids",), ("position_ids", "attention_mask"))


class _Cut(Wrapper):
    """Stops after the body and keeps its `output`, or if that is given, skips the body."""

    def __init__(self, supply: Supply, output: Any = None) -> None:
        super().__init__(supply)
        self.output = output

    def body(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.output is not None:
            return self.output
        self.output = forward(*args, **kwargs)
        raise Stop


@dataclass(frozen=True)
class Caching:
    """How a model goes on from its cache."""

    extras: tuple[str, ...]
    many: bool  # whether it can with several tokens at a time


def _cache_of(output: Any) -> Any:
    """Asking an output for a name that it lacks would make transformers log a deprecation."""
    return next((value for name, value in output.items() if name in _CACHE_NAMES), None)


def _tensors_within(value: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple | dict):
            for each in value.values() if isinstance(value, dict) else value:
                yield from _tensors_within(each, seen)
        elif hasattr(value, "__dict__") and not isinstance(value, type | torch.nn.Module):
            yield from _tensors_within(vars(value), seen)


@torch.no_grad()
def cache_sizes(model: GeneralModel) -> tuple[int, int]:
    """The bytes that a token adds to the cache, and those that any sequence has, in float32."""
    supply, sizes = StandIns(model.skeleton), []
    for length in 4, 8:
        try:
            tokens = probe_tokens(length, model.spec.vocabulary)
            output = model.skeleton.run(supply, tokens, use_cache=True)
        except ForwardError:
            return 0, 0
        sizes.append(sum(each.nbytes for each in _tensors_within(_cache_of(output), set())))
    growth = max(sizes[1] - sizes[0], 0)
    return growth // 4, max(sizes[0] - growth, 0)


class Decoder:
    """Call it without gradients. Where the head cannot run alone, its hidden states are logits."""

    def __init__(self, model: GeneralModel, supply: Supply) -> None:
        self._model, self._skeleton, self._supply = model, model.skeleton, supply
        self._takes = inspect.signature(self._skeleton.module.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._takes), None)
        self._steady = steady_length(model.config)
        self._probe = probe_tokens(min(_PROBE_TOKENS, model.spec.context), model.spec.vocabulary)
        self._body_output: Any = None  # of the probe, as a template, if the head can run alone
        whole = self._skeleton.run(supply, self._probe).logits
        if not whole.isfinite().any(-1).all():
            raise QuantkitError(
                f"The logits of {model.source.name} are NaN or infinite. Its weights are damaged, "
                "or overflow: download or quantize it again."
            )
        other, half = self._probe.clone(), self._probe.shape[1] // 2
        other[:, half:] = other[:, half:].roll(1)
        check_causal(self._skeleton, whole, self._skeleton.run(supply, other).logits, _CLOSE)
        self._try_head(whole)

    def _try_head(self, whole: Tensor) -> None:
        self._skeleton.run(cut := _Cut(self._supply), self._probe)
        if not isinstance(cut.output, dict) or cut.output[0].shape[:-1] != self._probe.shape:
            return
        self._body_output = cut.output
        try:
            same = difference(self.logits(cut.output[0][0, 1:4]), whole[0, 1:4]) < _CLOSE
        except ForwardError:
            same = False
        self._body_output = cut.output if same else None

    def logits(self, hidden: Tensor) -> Tensor:
        """Of [rows, width]."""
        if self._body_output is None:
            return hidden
        output = copy.copy(self._body_output)
        output[next(iter(output))] = hidden.to(self._skeleton.device)[None]
        tokens = self._probe[:, :1].expand(1, len(hidden))
        logits: Tensor = self._skeleton.run(_Cut(self._supply, output), tokens).logits[0]
        return logits

    def can_continue(self, start: int, count: int) -> bool:
        """Whether a cache of `start` tokens can take `count` more."""
        steady = not self._steady or start + count <= self._steady or start > self._steady
        return bool(self.caching and steady and (count == 1 or self.caching.many))

    def run(self, tokens: Tensor, start: int = 0, cache: Any = None) -> tuple[Tensor, Any]:
        """Hidden states of [rows, length] after a `cache` of `start` tokens, and the cache."""
        return self._run(tokens, start, cache, self.caching.extras if self.caching else None)

    def _run(
        self, tokens: Tensor, start: int, cache: Any, extras: tuple[str, ...] | None
    ) -> tuple[Tensor, Any]:
        options: dict[str, Any] = {"use_cache": extras is not None}
        if start and extras is not None:
            positions = torch.arange(start + tokens.shape[1], device=self._skeleton.device)
            positions = positions.expand(len(tokens), -1)
            every = {"position_ids": positions[:, start:], "attention_mask": positions.ge(0).long()}
            options |= {str(self._cache_name): cache} | {name: every[name] for name in extras}
        if self._body_output is None:
            output = self._skeleton.run(self._supply, tokens, **options)
            hidden = output.logits
        else:
            self._skeleton.run(cut := _Cut(self._supply), tokens, **options)
            output, hidden = cut.output, cut.output[0]
        return hidden, _cache_of(output)

    @cached_property
    def caching(self) -> Caching | None:
        """None if every step must run the whole sequence again."""
        if not self._cache_name or self._probe.shape[1] < _PROBE_TOKENS:
            return None
        whole, errors = self._run(self._probe, 0, None, None)[0], {}
        for extras in (each for each in _EXTRAS if set(each) <= set(self._takes)):
            errors[extras] = self._error(whole, extras, (1, 1))
            if errors[extras] < _SAME:
                break
        best = min(errors, key=errors.__getitem__)
        if errors[best] > _CLOSE:
            return None
        return Caching(best, self._error(whole, best, (4, 1)) < max(_SAME, 4 * errors[best]))

    def _error(self, whole: Tensor, extras: tuple[str, ...], steps: tuple[int, ...]) -> float:
        """Another sequence runs in between, as some models keep a state in their modules."""
        start = first = _PROBE_TOKENS - sum(steps)
        try:
            _, cache = self._run(self._probe[:, :start], 0, None, extras)
            self._run(self._probe.flip(1)[:, :5], 0, None, extras)
            parts = []
            for count in steps:
                hidden, cache = self._run(
                    self._probe[:, start : start + count], start, cache, extras
                )
                parts.append(hidden)
                start += count
        except ForwardError:
            return torch.inf
        return difference(torch.cat(parts, 1), whole[:, first:])
