"""`sample` for a batch of logits that stay on their device. Only tokens and logprobs return.

It draws with the same noise, in the same order of ids, so it gives the host's tokens.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from quantkit.runtime.params import TokenLogprob
from quantkit.runtime.sampling.sampler import Amounts, SampledToken, SamplingInput

# Weights are summed as multiples of 2**-40. A GPU's sum of floats depends on its timing.
_UNITS = 2.0**40
_DRAWN_LOGITS = 1 << 22  # at a time
_DRAW_BYTES = 56  # for each logit, at the peak of top-p's sort and sums
_COPY_BYTES = 16  # for each logit of a whole batch: three copies in float32, and the masks


def _rows_at_once(vocabulary: int) -> int:
    return max(1, _DRAWN_LOGITS // vocabulary)


def sampling_bytes(rows: int, vocabulary: int) -> int:
    """The most that `sample_on_device` allocates."""
    return vocabulary * (rows * _COPY_BYTES + min(rows, _rows_at_once(vocabulary)) * _DRAW_BYTES)


def _columns(rows: Sequence[Sequence[float]], like: Tensor) -> tuple[Tensor, ...]:
    """A float64 [rows, 1] for each setting, sent in one copy that waits for no kernel."""
    table = torch.tensor(rows, dtype=torch.float64)
    return tuple(table.to(like.device, non_blocking=True).split(1, 1))


def _entries(amounts: Sequence[Amounts | None], like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row, the token and the amount of each entry."""
    given = [(np.full(len(each[0]), row), *each) for row, each in enumerate(amounts) if each]
    rows, ids, values = (
        torch.from_numpy(np.concatenate(part)).to(like.device, non_blocking=True)
        for part in zip(*given, strict=True)
    )
    return rows, ids, values


def _adjust(logits: Tensor, batch: Sequence[SamplingInput]) -> Tensor:
    """A copy with the biases and the penalties, and minus infinity for what is not allowed."""
    logits = logits.clone()
    if any(each.bias for each in batch):
        rows, ids, bias = _entries([each.bias for each in batch], logits)
        logits[rows, ids] += bias
    if any(each.seen for each in batch):
        rows, ids, counts = _entries([each.seen for each in batch], logits)
        settings = [
            (params.repetition_penalty or 1.0, params.frequency_penalty, params.presence_penalty)
            for params in (each.params for each in batch)
        ]
        repetition, frequency, presence = (x[rows, 0].float() for x in _columns(settings, logits))
        seen = logits[rows, ids]
        seen = torch.where(seen > 0, seen / repetition, seen * repetition)
        logits[rows, ids] = seen - frequency * counts - presence * (counts > 0)
    if any(each.allowed is not None for each in batch):
        forbidden = np.zeros(logits.shape, np.bool_)
        for row, each in zip(forbidden, batch, strict=True):
            if each.allowed is not None:
                row[:], row[each.allowed] = True, False
        mask = torch.from_numpy(forbidden).to(logits.device, non_blocking=True)
        logits.masked_fill_(mask, -math.inf)
    return logits


def _draw(below_peak: Tensor, batch: Sequence[SamplingInput]) -> Tensor:
    """Temperature, top-k, top-p and min-p, then the token in which the noise falls."""
    size, settings = below_peak.shape[1], []
    for each in batch:
        k, p = each.params.top_k or 0, 1.0 if each.params.top_p is None else each.params.top_p
        cuts = (k if 0 < k < size else size, p) if each.temperature else (size, 1.0)
        settings.append((*cuts, each.params.min_p or 0.0, 1 / (each.temperature or 1), each.noise))
    top_k, top_p, min_p, inverse_temperature, noise = _columns(settings, below_peak)

    def weigh(x: Tensor) -> Tensor:
        # Were it rounded to 0, its product with minus infinity would be NaN.
        return ((x * inverse_temperature.float().clamp(min=1e-30)).exp_() * _UNITS).long()

    weights, least = weigh(below_peak), (min_p * _UNITS).long()
    if any(cut[:2] != (size, 1.0) for cut in settings):
        ranked = below_peak.sort(descending=True).values
        kth = ranked.gather(1, top_k.long() - 1)
        weights, heavy = weights * (below_peak >= kth), weigh(ranked) * (ranked >= kth)
        ends = heavy.cumsum(1)
        last = torch.searchsorted(ends, (top_p * ends[:, -1:]).ceil().long()).clamp(max=size - 1)
        least = torch.maximum(least, heavy.gather(1, last) * (top_p < 1))
    ends = (weights * (weights >= least)).cumsum(1)
    total = ends[:, -1:]
    target = torch.minimum((noise * total).long(), total - 1)
    return torch.searchsorted(ends, target, right=True).clamp(max=size - 1)


def _scores(logits: Tensor, tokens: Tensor, batch: Sequence[SamplingInput]) -> tuple[Tensor, ...]:
    """The log-probability of each row's token, then the likeliest tokens' and their ids."""
    total = logits.logsumexp(1, keepdim=True)
    top = logits.topk(min(max(each.alternatives or 0 for each in batch), logits.shape[1]))
    return logits.gather(1, tokens) - total, top.values - total, top.indices


def sample_on_device(logits: Tensor, batch: Sequence[SamplingInput]) -> list[SampledToken | None]:
    """A token for each row, or None where the row is not finite. `logits` are left as they are."""
    plain = not any(each.bias or each.seen or each.allowed is not None for each in batch)
    adjusted = logits if plain else _adjust(logits, batch)
    peaks, tokens = adjusted.max(1, keepdim=True)  # NaN counts as the highest
    scored = [each.known is not None or each.alternatives is not None for each in batch]
    if any(each.temperature or each.known is not None for each in batch):
        settings = [(each.temperature, -1 if each.known is None else each.known) for each in batch]
        temperature, known = _columns(settings, logits)
        if any(each.temperature for each in batch):
            count = _rows_at_once(logits.shape[1])
            parts = (slice(first, first + count) for first in range(0, len(batch), count))
            drawn = [_draw(adjusted[part] - peaks[part], batch[part]) for part in parts]
            tokens = torch.where(temperature > 0, torch.cat(drawn), tokens)
        tokens = torch.where(known < 0, tokens, known.long())
    results = [tokens, peaks, *(_scores(logits, tokens, batch) if any(scored) else ())]
    rows = torch.cat([each.double() for each in results], 1).tolist()
    sampled: list[SampledToken | None] = []
    for each, wanted, (token, peak, *scores) in zip(batch, scored, rows, strict=True):
        score = None
        if wanted:
            logprobs, ids = scores[1:][: len(scores) // 2], scores[1:][len(scores) // 2 :]
            top = list(zip(map(int, ids), logprobs, strict=True))[: each.alternatives or 0]
            score = TokenLogprob(token_id=int(token), logprob=scores[0], top=dict(top))
        finite = math.isfinite(peak + (score.logprob if score else 0))
        new = SampledToken(int(token) if each.known is None else None, score)
        sampled.append(new if finite else None)
    return sampled
