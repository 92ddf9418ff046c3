"""The reference's attention, in memory that grows with the length and not with its square."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.models.layers import Attention
from quantkit.models.ops import Batch, Chunk

_QUERIES = 256  # at a time, wherever a mask or the scores are held


def by_length(batch: Batch[Tensor], *xs: Tensor) -> Iterator[tuple[list[Chunk], list[Tensor]]]:
    """Runs of chunks of one length, which can go in one call, with their [chunks, tokens, ...]."""
    row = 0
    for length, run in groupby(
        (c for c in batch.chunks if c.tokens), lambda chunk: len(chunk.tokens)
    ):
        chunks = list(run)
        rows = slice(row, row := row + length * len(chunks))
        yield chunks, [x[rows].view(len(chunks), length, *x.shape[1:]) for x in xs]


def _attend_plainly(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cap: float | None, sinks: Tensor | None
) -> Tensor:
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT
    scores = (cap * torch.tanh(scores / cap) if cap else scores).masked_fill(~mask, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]] @ v


def attend(q: Tensor, k: Tensor, v: Tensor, attention: Attention, sinks: Tensor | None) -> Tensor:
    """[sequences, tokens, heads, head_dim] each. The queries are the last of the tokens."""
    first, keys = k.shape[1] - q.shape[1], k.shape[1]
    window, positions = attention.window or keys, torch.arange(keys, device=q.device)
    if scaling := attention.query_scaling:
        steps = positions[first:, None, None] // scaling.interval
        q = q * (1 + scaling.beta * steps.float().log1p())
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    plain = attention.soft_cap or attention.sinks  # torch's fused attention has neither
    fused = partial(functional.scaled_dot_product_attention, scale=attention.scale, enable_gqa=True)

    def masked(some: Tensor, start: int) -> Tensor:
        seen = slice(max(start + 1 - window, 0), start + some.shape[2])
        age = positions[start : seen.stop, None] - positions[seen]
        given = k[:, :, seen], v[:, :, seen], (age >= 0) & (age < window)
        if plain:
            return _attend_plainly(some * attention.scale, *given, attention.soft_cap, sinks)
        return fused(some, *given)

    if first or window < keys or plain:
        mixed = torch.cat([*map(masked, q.split(_QUERIES, 2), range(first, keys, _QUERIES))], 2)
    else:
        mixed = fused(q, k, v, is_causal=True)
    return mixed.transpose(1, 2).flatten(2).flatten(0, 1)


def attend_expanded(
    q: Tensor,
    q_turned: Tensor,
    expanded: Tensor,
    key: Tensor,
    attention: Attention,
    batch: Batch[Tensor],
) -> Tensor:
    """Latent attention within whole sequences, given each head's keys and values."""
    q, q_turned, expanded = (x.unflatten(1, (attention.heads, -1)) for x in (q, q_turned, expanded))
    k, v = expanded.tensor_split([q.shape[2]], 2)
    qkv = torch.cat([q, q_turned], 2), torch.cat([k, key[:, None].expand_as(q_turned)], 2), v
    # With heads of two sizes, torch's attention on a CPU would hold all the scores at once.
    size = max(x.shape[2] for x in qkv)
    padded = (functional.pad(x, (0, size - x.shape[2])) for x in qkv)
    runs = (attend(a, b, c, attention, None) for _, (a, b, c) in by_length(batch, *padded))
    return torch.unflatten(torch.cat(list(runs)), 1, (-1, size))[..., : v.shape[2]].flatten(1)


def attend_absorbed(queries: Tensor, latent: Tensor, key: Tensor, scale: float) -> Tensor:
    """The `queries` are [tokens, heads, channels], and the last of one sequence's tokens."""
    keys, parts = torch.cat([latent, key], 1), []
    stop = len(keys) - len(queries)
    for some in queries.split(max(1, _QUERIES // queries.shape[1])):
        positions = torch.arange(stop, stop := stop + len(some))
        unseen = torch.arange(stop) > positions[:, None, None]
        scores = (some @ keys[:stop].T * scale).masked_fill(unseen, -torch.inf)
        parts.append(scores.softmax(-1) @ latent[:stop])
    return torch.cat(parts)
