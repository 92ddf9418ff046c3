"""Calibration text that a model of the general path writes itself.

Its back end runs one sequence at a time, which would take hours. Here rows of equal length go in
step, each reading its prompt for as long as that lasts, so they need no padding.
"""

import logging
from collections.abc import Callable, Sequence

import torch

from quantkit.errors import QuantkitError
from quantkit.kernels.general.decoder import Decoder, cache_sizes
from quantkit.kernels.general.weights import StoredWeights
from quantkit.kernels.select import weight_budget
from quantkit.models.general.model import GeneralModel

_log = logging.getLogger(__name__)
_MOST_ROWS, _CACHE_BYTES = 64, 2_000_000_000  # at a time


def wave_rows(model: GeneralModel, seq_len: int) -> tuple[int, int]:
    """How many rows are written at a time, and the bytes of each one's cache."""
    token_bytes, state_bytes = cache_sizes(model)
    row_bytes = max(token_bytes * seq_len + state_bytes, 1)
    return max(1, min(_MOST_ROWS, _CACHE_BYTES // row_bytes)), row_bytes


@torch.no_grad()
def write_in_step(
    model: GeneralModel,
    prompts: Sequence[list[int]],
    seeds: Sequence[int],
    seq_len: int,
    device: torch.device,
    report: Callable[[int], None],
) -> list[list[int]]:
    """The rows. `report` is told how many tokens have been written."""
    model.check_ids(max(max(prompt) for prompt in prompts))
    decoder = Decoder(model, StoredWeights(model, device, weight_budget(model, device)))
    if not decoder.caching:
        _log.warning(
            "transformers has no working cache for this model, so writing text takes very long. "
            "It is quicker to give --data."
        )
    size, written, done = wave_rows(model, seq_len)[0], [], 0
    for first in range(0, len(prompts), size):
        rows = [list(prompt) for prompt in prompts[first : first + size]]
        generators = [torch.Generator().manual_seed(x) for x in seeds[first : first + size]]
        start, cache = 0, None
        for length in range(min(map(len, rows)), seq_len):
            if not decoder.can_continue(start, length - start):
                start, cache = 0, None
            tokens = torch.tensor([row[start:length] for row in rows])
            (hidden, cache), start = decoder.run(tokens, start, cache), length
            chances = decoder.logits(hidden[:, -1])[:, : model.spec.vocabulary].softmax(-1).cpu()
            if not chances.isfinite().all():
                raise QuantkitError(
                    f"{model.source.name} predicts NaN. Check that it runs before it is quantized."
                )
            for row, each, generator in zip(rows, chances, generators, strict=True):
                if len(row) == length:
                    row.append(int(each.multinomial(1, generator=generator)))
                    done += 1
            report(done)
        written += rows
    return written
