"""The back end for models that have no kernels: transformers runs one sequence at a time.

Its caches cannot be paged, shared or cut short, so the pool's blocks hold only token ids. Those
are all that is needed to compute any chunk, whatever the engine has swapped or dropped.
transformers' caches are kept beside them, by the tokens that they hold, only to save time.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from quantkit.kernels.backend import KvType
from quantkit.kernels.eager import torch_threads
from quantkit.kernels.general.decoder import Decoder, cache_sizes
from quantkit.kernels.general.weights import StoredWeights
from quantkit.models.general.model import GeneralModel
from quantkit.models.ops import BLOCK_TOKENS, Chunk, blocks_for

_log = logging.getLogger(__name__)
_ID_BYTES = 4
_IDLE_STEPS = 4  # after which a cache is taken to be that of a finished sequence
_MOST_STATE_BLOCKS = 1024
_PIECE_TOKENS = 512  # of a long prompt at a time, where the cache allows it


@dataclass
class _Cached:
    tokens: Tensor
    cache: Any
    step: int  # when it was last used


class TransformersBackend:
    """The model runs on `place`, and keeps `budget` bytes of weights there in float32."""

    kv_type: KvType = "float"
    device = torch.device("cpu")

    def __init__(self, model: GeneralModel, place: torch.device, threads: int, budget: int) -> None:
        cpu = f"{threads} thread{'s' * (threads > 1)}"
        self.name = f"transformers (slow) on {cpu if place.type == 'cpu' else place}"
        _ = model.files
        self._model, self._threads = model, threads
        self._weights = StoredWeights(model, place, budget)
        self._caches: list[_Cached] = []
        self._step = 0
        # The engine counts what transformers' cache takes, so that --kv-memory bounds that.
        token, state = cache_sizes(model)
        self.block_bytes = max(BLOCK_TOKENS * max(token, _ID_BYTES), state // _MOST_STATE_BLOCKS)
        self.state_blocks = state // self.block_bytes

    @cached_property
    def _decoder(self) -> Decoder:
        with torch.no_grad(), torch_threads(self._threads):
            return Decoder(self._model, self._weights)

    @torch.no_grad()
    def allocate(self, blocks: int) -> Tensor:
        pool = torch.empty(blocks, BLOCK_TOKENS * _ID_BYTES, dtype=torch.uint8)
        self._ids, self._caches = pool.view(torch.int32), []
        with torch_threads(self._threads):
            if not self._decoder.caching:
                _log.info(
                    "transformers has no cache for this model that gives its own results, so each "
                    "step runs the whole sequence again."
                )
        return pool

    @torch.no_grad()
    def forward(self, chunks: Sequence[Chunk], hidden_states: Tensor | None = None) -> Tensor:
        sequences = [self._write(chunk) for chunk in chunks]
        with torch_threads(self._threads):
            # A chunk that gives no outputs is left for the one of its sequence that does.
            pairs = zip(sequences, chunks, strict=True)
            rows = [self._run(tokens, chunk.outputs) for tokens, chunk in pairs if chunk.outputs]
        self._step += bool(rows)
        self._caches = [each for each in self._caches if self._step - each.step <= _IDLE_STEPS]
        return torch.cat(rows).cpu() if rows else torch.empty(0, 0)

    def _write(self, chunk: Chunk) -> Tensor:
        """Store a chunk's tokens, and return all of its sequence's."""
        stop = chunk.start + len(chunk.tokens)
        blocks = torch.tensor(chunk.block_tables[0].between(0, blocks_for(stop)))
        positions = torch.arange(chunk.start, stop)
        new = torch.tensor(list(chunk.tokens), dtype=torch.int32)
        self._ids[blocks[positions // BLOCK_TOKENS], positions % BLOCK_TOKENS] = new
        return self._ids[blocks].flatten()[:stop].long()

    def _run(self, tokens: Tensor, outputs: int) -> Tensor:
        decoder, first = self._decoder, len(tokens) - outputs
        start, cache = 0, None
        usable = (
            place
            for place, each in enumerate(self._caches)
            if (held := len(each.tokens)) <= first
            and decoder.can_continue(held, len(tokens) - held)
            and each.tokens.equal(tokens[:held])
        )
        found = max(usable, key=lambda place: len(self._caches[place].tokens), default=None)
        if found is not None:
            taken = self._caches.pop(found)
            start, cache = len(taken.tokens), taken.cache
        whole = len(tokens) - start
        size = _PIECE_TOKENS if decoder.can_continue(start, whole) else whole
        rows = []
        for piece in tokens[start:].split(size):
            hidden, cache = decoder.run(piece[None], start, cache)
            rows.append(hidden[0, max(first - start, 0) :].clone())
            start += len(piece)
        if decoder.caching:
            self._caches.append(_Cached(tokens, cache, self._step))
        return torch.cat(rows)

    def embed(self, chunks: Sequence[Chunk]) -> Tensor:
        raise NotImplementedError("only a shard embeds apart from its body")

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        with torch_threads(self._threads):
            return self._decoder.logits(hidden)[:, : self._model.spec.vocabulary].cpu().contiguous()
