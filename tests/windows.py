"""Running a back end whose layers are in groups, as the cache manager would."""

import torch

from quantkit.models.ops import BlockTable, Chunk, blocks_for


def read_in_windows(backend, groups, tokens, pieces):
    """The logits of `tokens`, run in `pieces` of so many. A block that no query sees is NaN."""
    count = blocks_for(len(tokens))
    pool = backend.allocate(count * len(groups)).fill_(0xFF)
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(0))
    results, start = [], 0
    for size in pieces:
        tables = []
        for blocks, window in zip(order.view(-1, count).tolist(), groups.windows, strict=True):
            first = max(start + 1 - window, 0) // 16 if window else 0
            pool[blocks[:first]] = 0xFF
            tables.append(BlockTable(first, blocks[first:]))
        hidden = backend.forward([Chunk(tokens[start : start + size], start, (), size, tables)])
        results += [backend.logits(rows).to("cpu", copy=True) for rows in hidden.split(64)]
        start += size
    return torch.cat(results)
