"""From a row of logits to a token. Each row is handled alone, so its batch cannot change it."""

import hashlib
import math
import secrets
from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantkit.runtime.grammar.guide import Guide
from quantkit.runtime.params import SamplingParams, TokenLogprob
from quantkit.runtime.sampling.filters import Ids, Row, candidates, likeliest
from quantkit.runtime.sampling.rejection import DraftToken, locate, probability, verify
from quantkit.runtime.sampling.token_rules import RuleFollower, TokenRules

_MIN_TEMPERATURE = 1e-5  # a lower temperature is greedy
Amounts = tuple[Ids, Row]  # distinct tokens, and a number for each


class SamplingInput(NamedTuple):
    """All that is needed to sample one row of logits, on the host or on a device."""

    params: SamplingParams
    known: int | None  # a prompt token to score, in place of sampling
    alternatives: int | None  # top logprobs to list; None for no logprob at all
    temperature: float = 0.0  # 0 takes the likeliest token
    noise: float = 0.0  # uniform in [0, 1): the draw is the inverse CDF at this point
    seen: Amounts | None = None  # for the penalties: how often the answer has each token so far
    bias: Amounts | None = None
    draft: DraftToken | None = None  # the draft token to verify at this position
    allowed: Ids | None = None  # ascending, if a grammar rules out the other tokens


class SampledToken(NamedTuple):
    token: int | None  # None where a prompt token was scored, or max_tokens is 0
    score: TokenLogprob | None


def uniform(seed: int, choice: int, position: int) -> float:
    """Noise in [0, 1) that depends on nothing else, such as what was drawn before."""
    digest = hashlib.blake2b(b"%d %d %d" % (seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest) >> 11) / 2**53


def score(row: Row, token: int, alternatives: int) -> TokenLogprob | None:
    peak = float(row.max())
    total = peak + math.log(np.exp(row - peak).sum())
    if not math.isfinite(total + float(row[token])):
        return None
    top: dict[int, float] = {}
    if alternatives:
        ids = likeliest(row, min(alternatives, len(row)))
        ids = ids[np.argsort(-row[ids], kind="stable")[:alternatives]]
        top = {i: logit - total for i, logit in zip(ids.tolist(), row[ids].tolist(), strict=True)}
    return TokenLogprob(token_id=token, logprob=float(row[token]) - total, top=top)


def _amounts(by_token: Mapping[int, float]) -> Amounts | None:
    if not by_token:
        return None
    return np.array([*by_token]), np.array([*by_token.values()], np.float32)


def _within(tokens: Ids | None, amounts: Amounts) -> Amounts:
    if tokens is None:
        return amounts
    places, found = locate(tokens, amounts[0])
    return places, amounts[1][found]


def _adjust(row: Row, inputs: SamplingInput, tokens: Ids | None = None) -> Row:
    """A copy with the bias and the penalties, of a row for the ascending `tokens` or for all."""
    row, params = row.copy(), inputs.params
    if inputs.bias:
        places, bias = _within(tokens, inputs.bias)
        row[places] += bias
    if inputs.seen:
        places, counts = _within(tokens, inputs.seen)
        logits, repetition = row[places], params.repetition_penalty or 1.0
        logits = np.where(logits > 0, logits / repetition, logits * repetition)
        row[places] = (
            logits - params.frequency_penalty * counts - params.presence_penalty * (counts > 0)
        )
    return row


def sample(row: Row, inputs: SamplingInput) -> SampledToken | None:
    """None if the logits hold NaN or infinity. `row` is left as it is."""
    if inputs.known is not None:
        logprob = score(row, inputs.known, inputs.alternatives or 0)
        return SampledToken(None, logprob) if logprob else None
    allowed = inputs.allowed
    adjusted = row if allowed is None else row[allowed]
    if inputs.bias or inputs.seen:
        adjusted = _adjust(adjusted, inputs, allowed)
    best = adjusted.argmax()  # NaN counts as the highest
    token, peak = int(best if allowed is None else allowed[best]), float(adjusted[best])
    if not math.isfinite(peak):
        return None
    if inputs.temperature:
        target = candidates(adjusted, peak, inputs.temperature, inputs.params, allowed)
        if inputs.draft and inputs.draft.source:
            token = verify(inputs.draft.token, target, inputs.draft.source, inputs.noise)
        else:
            token = target.draw(inputs.noise)
    if inputs.alternatives is None:
        return SampledToken(token, None)
    logprob = score(row, token, inputs.alternatives)
    return SampledToken(token, logprob) if logprob else None


class _TokenCounts:
    """Keeps the distinct tokens so far, so that a step costs nothing for the rest."""

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length, self._seen = prompt_length, 0
        self._places: dict[int, int] = {}
        self._ids, self._counts = array("q"), array("f")  # counts leave the prompt out

    def count(self, tokens: list[int], draft: Sequence[DraftToken]) -> Amounts:
        """As if the `draft` followed the `tokens`. It leaves no trace."""
        for position in range(self._seen, len(tokens)):
            place = self._places.setdefault(tokens[position], len(self._ids))
            if place == len(self._ids):
                self._ids.append(tokens[position])
                self._counts.append(0)
            self._counts[place] += position >= self._prompt_length
        self._seen = len(tokens)
        ids, counts = self._ids[:], self._counts[:]
        for token, _, _ in draft:
            if token not in self._places and token not in ids[len(self._ids) :]:
                ids.append(token)
                counts.append(0)
            counts[self._places.get(token) or ids.index(token)] += 1
        return np.asarray(ids), np.asarray(counts)


class Sampler:
    """For one sequence. `tokens` is that sequence's own list, which grows as it runs."""

    def __init__(
        self,
        params: SamplingParams,
        tokens: list[int],
        choice: int = 0,
        guide: Guide | None = None,
        rules: TokenRules | None = None,
    ) -> None:
        self._params, self._tokens, self._choice, self._guide = params, tokens, choice, guide
        self._seed = secrets.randbits(64) if params.seed is None else params.seed
        temperature = 1.0 if params.temperature is None else params.temperature
        self.temperature = temperature if temperature >= _MIN_TEMPERATURE else 0.0
        self._spare_draws = 0
        self._bias = _amounts(params.logit_bias)
        self._rules = RuleFollower(rules, tokens) if rules else None
        penalised = params.presence_penalty or params.frequency_penalty
        penalised = penalised or params.repetition_penalty not in (None, 1)
        self._token_counts = _TokenCounts(len(tokens)) if penalised else None

    def input_at(self, position: int, draft: Sequence[DraftToken] = ()) -> SamplingInput | None:
        """For the logits that follow the token at `position`. None if they are not needed."""
        params, tokens = self._params, self._tokens
        depth = position + 1 - len(tokens)
        if depth < 0:
            return SamplingInput(params, tokens[position + 1], params.prompt_logprobs or 0)
        if params.max_tokens == 0:
            return None
        drafted = [each.token for each in draft[:depth]]
        allowed = self._guide.allowed(drafted) if self._guide else None
        return SamplingInput(
            params,
            None,
            params.logprobs,
            self.temperature,
            uniform(self._seed, self._choice, position) if self.temperature else 0.0,
            self._token_counts.count(tokens, draft[:depth]) if self._token_counts else None,
            self._biases(drafted, allowed),
            draft[depth] if depth < len(draft) else None,
            allowed,
        )

    def _biases(self, draft: Sequence[int], allowed: Ids | None) -> Amounts | None:
        """The request's and the model's. The model's give way to a grammar that they would end."""
        if not self._rules:
            return self._bias
        biases = self._rules.biases(draft)
        if allowed is not None and all(biases.get(int(each)) == -math.inf for each in allowed):
            return self._bias
        for token, bias in self._params.logit_bias.items():
            biases[token] = biases.get(token, 0.0) + bias
        return _amounts(biases)

    def sample_draft(
        self, row: Row, draft_vocabulary: Ids, draft: Sequence[DraftToken]
    ) -> DraftToken:
        """The token after `draft`, from a proposer's logits for the ascending `draft_vocabulary`.

        It is sampled as the target's token will be, so that the two agree as often as they can.
        """
        inputs = self.input_at(len(self._tokens) - 1 + len(draft), draft)
        assert inputs, "a request for no tokens has no room for a draft"
        if inputs.allowed is not None:
            places, _ = locate(draft_vocabulary, inputs.allowed)
            if not len(places):
                return DraftToken(int(inputs.allowed[0]), 0.0)
            row, draft_vocabulary = row[places], draft_vocabulary[places]
        row = _adjust(row, inputs, draft_vocabulary) if inputs.bias or inputs.seen else row
        best = row.argmax()
        peak = float(row[best])
        if not math.isfinite(peak):
            return DraftToken(int(draft_vocabulary[0]), 0.0)  # rejections turn the proposer off
        if not inputs.temperature:
            return DraftToken(int(draft_vocabulary[best]), 1 / float(np.exp(row - peak).sum()))
        source = candidates(row, peak, inputs.temperature, inputs.params, draft_vocabulary)
        if self._params.seed is not None:
            token = source.draw(inputs.noise)
            return DraftToken(token, probability(source, token))
        self._spare_draws += 1  # rejection sampling needs noise that this draw has not used
        token = source.draw(uniform(self._seed, self._choice, -self._spare_draws))
        return DraftToken(token, probability(source, token), source)
