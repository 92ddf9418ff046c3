"""From a model's name and the user's options to an engine."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.kernels.select import open_backend
from quantkit.models.model import Model
from quantkit.models.ops import BLOCK_TOKENS
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.engine import Engine
from quantkit.runtime.memory import free_memory, parse_size
from quantkit.runtime.params import SamplingParams, check_number, read_defaults
from quantkit.runtime.scheduler import blocks_for
from quantkit.runtime.worker import Worker

logger = logging.getLogger(__name__)

DEFAULT_REQUESTS = 64
MOST_REQUESTS = MAX_STEP_TOKENS // 2  # so that prompts keep half of a step
# A pool that the user did not size grows by at most this for the sake of cached prefixes.
IDLE_BYTES = 128_000_000
SWAP_BYTES = 2_000_000_000  # the swap pool is half the KV pool, and at most this


@dataclass(frozen=True)
class Setup:
    """Reads only small files until `start`, so that mistakes show before the weights load."""

    name: str | Path
    revision: str | None = None
    device: str = "auto"
    threads: int | None = None
    kv_cache: str = "auto"
    kv_memory: int | str | None = None
    max_model_len: int | None = None
    max_requests: int | None = None

    def __post_init__(self) -> None:
        for option, low, high in (
            ("threads", 1, math.inf),
            ("max_model_len", 2, math.inf),
            ("max_requests", 1, MOST_REQUESTS),
        ):
            if getattr(self, option) is not None:
                check_number(option, getattr(self, option), Integral, low, high)
        if self.kv_memory is not None:
            parse_size(self.kv_memory)

    @cached_property
    def model(self) -> Model:
        return Model(self.name, self.revision, context=self.max_model_len)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.model.source.folder)

    @cached_property
    def defaults(self) -> SamplingParams:
        return read_defaults(self.model.source.folder)

    def start(self) -> Engine:
        spec, tokenizer, defaults = self.model.spec, self.tokenizer, self.defaults
        max_requests = self.max_requests or DEFAULT_REQUESTS
        backend = open_backend(self.model, self.device, self.threads, self.kv_cache)
        block_bytes = backend.block_bytes
        idle_blocks = IDLE_BYTES // block_bytes if self.kv_memory is None else None
        blocks = self._pool_blocks(block_bytes, max_requests * blocks_for(spec.context))
        pool = f"{blocks * block_bytes / 1e6:,.0f} MB"
        try:
            worker = Worker(backend, blocks, min(blocks // 2, SWAP_BYTES // block_bytes))
        except RuntimeError:  # how torch reports a failed allocation
            raise QuantkitError(
                f"There is no room for a KV pool of {pool}. Give a smaller --kv-memory."
            ) from None
        context = min(spec.context, blocks * BLOCK_TOKENS)
        if context < (self.max_model_len or 0):
            bound = "model" if context == spec.context else "KV pool"
            logger.warning("The %s holds only %d tokens, so that is the context.", bound, context)
        logger.info(
            "Kernels: %s. KV cache: %s, %s for %s tokens. Context: %s tokens.",
            *(backend.name, backend.kv_type, pool, f"{blocks * BLOCK_TOKENS:,}", f"{context:,}"),
        )
        if (rope := spec.attentions[0].rope) and rope.short_context:
            logger.info(
                "LongRoPE uses its long factors for every request. For the short ones, which suit "
                "shorter texts better, give --max-model-len %d.",
                rope.short_context,
            )
        return Engine(
            worker,
            tokenizer,
            defaults,
            vocabulary=spec.vocabulary,
            context=context,
            max_requests=max_requests,
            idle_blocks=idle_blocks,
        )

    def _pool_blocks(self, block_bytes: int, usable: int) -> int:
        """`usable` is the most blocks that running requests could ever hold."""
        free = free_memory()
        if self.kv_memory is None:
            size = min(free // 2, usable * block_bytes + IDLE_BYTES)
        elif (size := parse_size(self.kv_memory)) > free:
            logger.warning(
                "--kv-memory is more than the %.0f MB that are free. If the pool fills, the "
                "system may kill this process.",
                free / 1e6,
            )
        if size < block_bytes:
            raise QuantkitError(
                f"A KV pool of {size:,} bytes is too small: one block of {BLOCK_TOKENS} tokens "
                f"takes {block_bytes:,}. Give a larger --kv-memory, such as 64MB."
            )
        return size // block_bytes
