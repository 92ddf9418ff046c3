"""What a request asks for, and what it gets back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Any, Literal

from quantkit.errors import QuantkitError
from quantkit.runtime.grammar.rules import check_structured_outputs

_MAX_CHOICES = 128
_MAX_LOGPROBS = 20
_MAX_STOPS = 64
_MAX_STOP_LENGTH = 1024
_MAX_SALT_LENGTH = 1024

Ranges = dict[str, tuple[type, float, float]]  # for each field: its type, least and most
SAMPLING_RANGES: Ranges = {
    "max_tokens": (Integral, 0, math.inf),
    "temperature": (Real, 0, math.inf),
    "top_k": (Integral, -1, math.inf),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "n": (Integral, 1, _MAX_CHOICES),
    "logprobs": (Integral, 0, _MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, _MAX_LOGPROBS),
    "priority": (Integral, -(2**63), 2**63 - 1),
    "thinking_token_budget": (Integral, 0, math.inf),
}
# The settings that a model's generation config may give, by its names for them.
FROM_CONFIG = {
    "max_tokens": "max_new_tokens",
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")},
}


def _check_number(name: str, value: Any, kind: type, low: float, high: float) -> None:
    number: Any = value if isinstance(value, kind) and not isinstance(value, bool) else math.nan
    if not (low <= number <= high and number < 1e300):
        noun = "a whole number" if kind is Integral else "a number"
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise QuantkitError(f"{name} must be {noun} {span}, not {value!r:.40}.")


def check_fields(options: object, ranges: Ranges) -> None:
    """Check the numeric fields of a dataclass. One may be None only if that is its default."""
    for name, limits in ranges.items():
        value = getattr(options, name)
        if value is not None or getattr(type(options), name) is not None:
            _check_number(name, value, *limits)


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. The first six, when None, come from the model's generation config."""

    max_tokens: int | None = None  # a cap: the end of the context also ends an answer
    temperature: float | None = None  # 0 takes the likeliest token; else 1
    top_k: int | None = None  # 0 or -1 keeps every token
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None  # counts the prompt's tokens too
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1  # answers to each prompt
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # score each new token, and list this many of the likeliest
    prompt_logprobs: int | None = None  # the same for the prompt
    priority: int = 0  # lower runs first
    # One of json (a schema), json_object, regex, choice and grammar, which the answer must match.
    structured_outputs: Mapping[str, Any] | None = None
    skip_special_tokens: bool = True
    thinking_token_budget: int | None = None  # in a chat, the reasoning is closed after so many
    cache_salt: str | None = None  # prefixes are shared only among requests with the same
    adapter: str | None = None  # the name of one of the engine's, if it was given them by name

    def __post_init__(self) -> None:
        for name, empty in (("logit_bias", dict[int, float]()), ("stop_token_ids", ())):
            if getattr(self, name) is None:  # as vLLM's callers write it
                object.__setattr__(self, name, empty)
        check_fields(self, SAMPLING_RANGES)
        if self.structured_outputs is not None:
            check_structured_outputs(self.structured_outputs)
        salt = self.cache_salt
        if salt is not None and not (isinstance(salt, str) and 0 < len(salt) <= _MAX_SALT_LENGTH):
            raise QuantkitError(f"cache_salt must be text of 1 to {_MAX_SALT_LENGTH} characters.")
        if not isinstance(self.adapter, str | None):
            raise QuantkitError(f"adapter must be the name of one, not {self.adapter!r:.80}.")
        if not isinstance(self.logit_bias, Mapping):
            raise QuantkitError("logit_bias must be a dict from token ids to numbers.")
        if not isinstance(self.stop_token_ids, Iterable):
            raise QuantkitError("stop_token_ids must be a list of token ids.")
        for bias in self.logit_bias.values():
            _check_number("A logit_bias", bias, Real, -100, 100)
        stops = stop_strings(self)
        if len(stops) > _MAX_STOPS or not all(
            isinstance(stop, str) and len(stop) <= _MAX_STOP_LENGTH for stop in stops
        ):
            raise QuantkitError(
                f"stop must be up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters."
            )


def stop_strings(params: SamplingParams) -> tuple[str, ...]:
    stop = params.stop or ()
    listed = stop if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    return tuple(each for each in listed if each != "")


def with_defaults(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    unset = (name for name in FROM_CONFIG if getattr(params, name) is None)
    return replace(params, **{name: getattr(defaults, name) for name in unset})


@dataclass(frozen=True, slots=True, kw_only=True)
class TokenLogprob:
    """Under the model's own distribution: before bias, penalties, temperature and filters."""

    token_id: int
    logprob: float
    top: Mapping[int, float]  # the likeliest tokens at this position, best first


@dataclass(slots=True, kw_only=True)
class ToolCall:
    """In a stream, each piece of a call has its `index`, `id` and `name`, and more `arguments`."""

    index: int  # among the calls of its answer
    id: str
    name: str
    arguments: str  # a JSON object, as text


FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(slots=True, kw_only=True)
class Completion:
    """One answer. In a stream, the delta since the last piece."""

    index: int  # among the answers of the call: prompt by prompt, `n` for each
    text: str  # without reasoning and tool calls, and cut before a stop string
    token_ids: list[int]  # with the token that ended the answer
    finish_reason: FinishReason | None  # None while a stream goes on
    prompt_token_ids: list[int]
    logprobs: list[TokenLogprob] | None = None
    # From the prompt's second token on. In a stream, they come with the first piece.
    prompt_logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    reasoning_tokens: int = 0  # how many of `token_ids` it took
    tool_calls: list[ToolCall] = field(default_factory=list)
    stop_string: str | None = None  # the one of `stop` that ended the answer
    # Of the prompt, those that the prefix cache had. Answers are equal whatever it is.
    cached_tokens: int = field(default=0, compare=False)
