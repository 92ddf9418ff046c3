"""From a row of logits to a token. Each row is handled alone, so its batch cannot change it."""

import hashlib
import math
import secrets
from array import array
from typing import NamedTuple

import numpy as np

from quantkit.runtime.filters import Row, candidates, likeliest
from quantkit.runtime.params import SamplingParams, TokenLogprob

_COLDEST = 1e-5  # a lower temperature is greedy


class Pick(NamedTuple):
    token: int | None  # a new token, or None where the next was known or none is wanted
    score: TokenLogprob | None


class NotFiniteError(ArithmeticError):
    """The logits hold NaN or infinity."""


def uniform(seed: int, choice: int, position: int) -> float:
    """Noise in [0, 1) that depends on nothing else, such as what was drawn before."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def score(row: Row, token: int, alternatives: int) -> TokenLogprob:
    peak = float(row.max())
    total = peak + math.log(np.exp(row - peak).sum())
    if not math.isfinite(total + float(row[token])):
        raise NotFiniteError
    top: dict[int, float] = {}
    if alternatives:
        ids = likeliest(row, min(alternatives, len(row)))
        ids = ids[np.argsort(-row[ids], kind="stable")[:alternatives]]
        top = {i: logit - total for i, logit in zip(ids.tolist(), row[ids].tolist(), strict=True)}
    return TokenLogprob(token, float(row[token]) - total, top)


class _Penalties:
    """Keeps the distinct tokens so far, so that a step costs nothing for the rest."""

    def __init__(self, params: SamplingParams, prompt_length: int) -> None:
        self._params, self._prompt_length = params, prompt_length
        self._seen = 0
        self._places: dict[int, int] = {}
        self._ids, self._counts = array("q"), array("f")  # counts leave the prompt out

    def apply(self, row: Row, tokens: list[int]) -> None:
        for position in range(self._seen, len(tokens)):
            place = self._places.setdefault(tokens[position], len(self._ids))
            if place == len(self._ids):
                self._ids.append(tokens[position])
                self._counts.append(0)
            self._counts[place] += position >= self._prompt_length
        self._seen = len(tokens)
        params, ids, counts = self._params, np.array(self._ids), np.array(self._counts)
        logits, repetition = row[ids], params.repetition_penalty or 1.0
        logits = np.where(logits > 0, logits / repetition, logits * repetition)
        row[ids] = (
            logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
        )


class Sampler:
    """For one sequence. `tokens` is that sequence's own list, which grows as it runs."""

    def __init__(self, params: SamplingParams, tokens: list[int], choice: int = 0) -> None:
        self._params, self._tokens, self._choice = params, tokens, choice
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        self._temperature = 1.0 if params.temperature is None else params.temperature
        bias = params.logit_bias
        self._bias = (np.array([*bias]), np.array([*bias.values()], np.float32)) if bias else None
        penalised = params.presence_penalty or params.frequency_penalty
        penalised = penalised or params.repetition_penalty not in (None, 1)
        self._penalties = _Penalties(params, len(tokens)) if penalised else None

    def pick(self, row: Row, position: int) -> Pick:
        """`row` holds the logits that follow the token at `position`. It is left as it is."""
        params = self._params
        if position + 1 < len(self._tokens):
            return Pick(None, score(row, self._tokens[position + 1], params.prompt_logprobs or 0))
        if params.max_tokens == 0:
            return Pick(None, None)
        adjusted = row.copy() if self._bias or self._penalties else row
        if self._bias:
            adjusted[self._bias[0]] += self._bias[1]
        if self._penalties:
            self._penalties.apply(adjusted, self._tokens)
        token = int(adjusted.argmax())  # NaN counts as the highest
        peak = float(adjusted[token])
        if not math.isfinite(peak):
            raise NotFiniteError
        if self._temperature >= _COLDEST:
            noise = uniform(self._seed, self._choice, position)
            token = candidates(adjusted, peak, self._temperature, params).draw(noise)
        return Pick(token, None if params.logprobs is None else score(row, token, params.logprobs))
