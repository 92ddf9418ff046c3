"""From a model's name and the user's options to an engine."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from numbers import Integral
from pathlib import Path
from typing import Any, Self

import torch

from quantkit.errors import QuantkitError
from quantkit.kernels.backend import MAX_LOGIT_ROWS, MAX_STEP_TOKENS
from quantkit.kernels.free_memory import free_memory
from quantkit.kernels.layer_groups import LayerGroups
from quantkit.kernels.select import announce, ignores_batching, open_any, open_backend
from quantkit.models.adapter import Adapters, check_adapters
from quantkit.models.adapter_tokenizer import adapter_tokenizer
from quantkit.models.general.model import GeneralModel
from quantkit.models.model import Model
from quantkit.models.ops import BLOCK_TOKENS
from quantkit.models.spec import ModelSpec
from quantkit.models.tokenizer import Tokenizer
from quantkit.phrases import format_bytes
from quantkit.runtime.chat.prompt import Chat
from quantkit.runtime.engine import Engine
from quantkit.runtime.generation_config import GenerationConfig, read_generation_config
from quantkit.runtime.memory import parse_size
from quantkit.runtime.params import Ranges, SamplingParams, check_fields
from quantkit.runtime.sampling.device import sampling_bytes
from quantkit.runtime.speculation.eagle3 import TappedBackend
from quantkit.runtime.speculation.loading import Loader, find_proposer, is_off
from quantkit.runtime.speculation.policy import FIRST_TRIAL_STEPS, MAX_DRAFT
from quantkit.runtime.speculation.proposer import LearnedProposer, Proposer
from quantkit.runtime.worker import Worker

_log = logging.getLogger(__name__)

_DEFAULT_REQUESTS = 64
_RANGES: Ranges = {
    **dict.fromkeys(("threads", "tp", "pp"), (Integral, 1, math.inf)),
    "max_model_len": (Integral, 2, math.inf),
    "max_requests": (Integral, 1, MAX_STEP_TOKENS // 2),  # so that prompts keep half of a step
}
# A pool that the user did not size has this much beyond what running sequences could ever need.
_IDLE_BYTES, _IDLE_SNAPSHOTS = 96_000_000, 8
_STATES_IN_USE = 5  # by a running sequence: its own, and the snapshots that it usually spares
_PROPOSER_SHARE = 4  # a proposer's own states take up to one part in so many of the pool
_SWAP_BYTES = 2_000_000_000  # the swap pool is half the KV pool, and at most this
_PINNED_SHARE = 4  # a GPU's swap pool is pinned, so it takes up to one part in so many of the host
_GPU_FRACTION = 0.9  # of a GPU's free memory, what a pool that the user did not size takes


def _warm_up(engine: Engine) -> None:
    """Try the proposer on a few tokens, so that no request pays to find out that it is useless."""
    ids = engine.tokenizer.encode("Here is a short guide to")[: engine.context - 1]
    prompt = [token % engine.vocabulary for token in ids]
    # The first token and the last are never drafted.
    params = SamplingParams(max_tokens=FIRST_TRIAL_STEPS + 2, temperature=0, ignore_eos=True)
    engine.add_request(request := engine.make_request([(prompt, params)]))
    while not request.outputs:
        engine.step()
    if engine.failure:
        raise engine.failure
    counts = engine.scheduler.counts
    engine.reset()
    if counts.drafted_tokens >= FIRST_TRIAL_STEPS and not counts.accepted_tokens:
        _log.warning(
            "No draft token was accepted in a short sample, so the proposer may be of no use to "
            "this model. It will be tried now and then, and used if it pays."
        )


def _log_pool(engine: Engine, spec: ModelSpec, groups: LayerGroups, block_bytes: int) -> None:
    backend, blocks = engine.worker.backend, len(engine.worker.pool)
    pool, states = format_bytes(blocks * block_bytes), backend.state_blocks
    tokens = (blocks - states) // len(groups) * BLOCK_TOKENS
    attends = bool(spec.attentions or not states)
    cache = f"{backend.kv_type}, {pool} for {tokens:,} tokens" if attends else f"{pool} for states"
    _log.info(
        "Kernels: %s. KV cache: %s. Context: %s tokens.", backend.name, cache, f"{engine.context:,}"
    )
    if attends and (window := min(filter(None, groups.windows), default=0)):
        whole = groups.peak_blocks(engine.context, MAX_STEP_TOKENS) + states
        _log.info(
            "Layers with a window of %s tokens free older ones, so longer sequences take less "
            "for each token. The pool holds %d of the whole context.",
            *(f"{window:,}", blocks // whole),
        )
    if states:
        _log.info(
            "Each running sequence takes %s of the pool for its recurrent state, and so does each "
            "snapshot in the prefix cache. The pool holds up to %s of them.",
            *(format_bytes(states * block_bytes), f"{(blocks - len(groups)) // states:,}"),
        )


@dataclass(frozen=True)
class EngineConfig:
    """Reads only small files until `start`, so that mistakes show before the weights load."""

    name: str | Path
    revision: str | None = None
    device: str = "auto"
    threads: int | None = None
    kv_cache: str = "auto"
    kv_memory: int | str | None = None
    max_model_len: int | None = None
    max_requests: int | None = None
    speculate: str | Path | None = None
    adapter: Adapters | None = None
    tp: int = 1
    pp: int = 1
    sp: bool = False

    def __post_init__(self) -> None:
        check_fields(self, _RANGES)
        if self.kv_memory is not None:
            parse_size(self.kv_memory)
        if self.adapter is not None:
            check_adapters(self.adapter)
        if isinstance(self.adapter, Mapping):  # as a plain dict, which other ranks can be sent
            object.__setattr__(self, "adapter", dict(self.adapter) or None)

    @classmethod
    def take_from(cls, arguments: dict[str, Any]) -> Self:
        """Remove `model` and the engine's options from a call's `arguments`, and leave the rest."""
        options = {field.name: arguments.pop(field.name) for field in fields(cls)[1:]}
        return cls(arguments.pop("model"), **options)

    @property
    def max_running(self) -> int:
        return self.max_requests or _DEFAULT_REQUESTS

    @property
    def _distributed(self) -> bool:
        return self.tp * self.pp > 1 or self.sp

    @cached_property
    def model(self) -> Model:
        model = open_any(self.name, self.revision, self.max_model_len, self.adapter)
        if isinstance(model, GeneralModel) and not (
            self.speculate is None or is_off(self.speculate)
        ):
            raise model.refuse("--speculate")
        if isinstance(model, GeneralModel) and self._distributed:
            raise model.refuse("--tp, --pp or --sp")
        return model

    @cached_property
    def groups(self) -> LayerGroups:
        return LayerGroups.for_model(self.model.spec, self.model.spec.context)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        own, *adapter = self._folders[None]
        base = Tokenizer(own)
        return adapter_tokenizer(base, adapter[0], alone=True) if adapter else base

    @cached_property
    def _folders(self) -> dict[str | None, list[Path]]:
        """By what a request gives as its `adapter`: the model's folder, then any adapter's."""
        own, given = self.model.source.folder, self.adapter or {}
        named = given.items() if isinstance(given, Mapping) else [(None, given)]
        return {None: [own]} | {name: [own, Path(path).expanduser()] for name, path in named}

    @cached_property
    def _named_tokenizers(self) -> dict[str, Tokenizer]:
        named = ((name, folders[-1]) for name, folders in self._folders.items() if name)
        return {name: adapter_tokenizer(self.tokenizer, x, alone=False) for name, x in named}

    @cached_property
    def chat(self) -> Chat:
        own = (pair for pair in self._named_tokenizers.items() if pair[1] is not self.tokenizer)
        return Chat(self.tokenizer, {name: Chat(tokenizer) for name, tokenizer in own})

    @cached_property
    def generation(self) -> dict[str | None, GenerationConfig]:
        """By what a request gives as its `adapter`."""
        spec, named = self.model.spec, self._named_tokenizers
        return {
            name: read_generation_config(
                folders, spec, (named[name] if name else self.tokenizer).eos_ids
            )
            for name, folders in self._folders.items()
        }

    @property
    def defaults(self) -> SamplingParams:
        return self.generation[None].defaults

    def run_worker(self) -> None:
        """On a worker rank, run the worker loop and exit when the driver ends. Else do nothing."""
        if self._distributed:
            from quantkit.distributed.launch import Place
            from quantkit.runtime.parallel.start import run_worker

            if (place := Place.given()) and place.rank:
                run_worker(self)

    def start(self, *, frugal: bool = False) -> Engine:
        """`frugal` is for prompts that will not come again: few idle prefixes are then kept."""
        self.run_worker()
        _ = self.tokenizer, self.defaults  # their mistakes show before any weights load
        loader = find_proposer(self.speculate, self.model, self.tokenizer)
        tapped = loader and loader.tapped
        if self._distributed and tapped:
            raise QuantkitError("An EAGLE-3 head needs the model on one rank. Drop --tp and --pp.")
        if self._distributed:
            from quantkit.runtime.parallel.start import start_driver

            return start_driver(self, loader)
        announce(self.model)
        served = tapped or self.model
        backend = open_backend(served, self.device, self.threads, self.kv_cache, self.groups)
        if tapped:
            backend = TappedBackend(backend, tapped.spec.width)
        return self.assemble(Engine, Worker(backend), loader, self.threads, frugal)

    def assemble(
        self,
        engine_type: type[Engine],
        worker: Worker,
        loader: Loader | None,
        threads: int | None,
        frugal: bool = False,
    ) -> Engine:
        """Load the proposer beside the worker's model, size the KV pool, and make the engine."""
        spec, backend = self.model.spec, worker.backend
        kv_cache = "auto" if self.kv_cache == "fp8" else self.kv_cache  # FP8 if a draft has scales
        open_draft = partial(
            open_backend, device=str(backend.device), threads=threads, kv_cache=kv_cache
        )
        # Unasked, drafts come only where more rows change no answer, and steps can be timed.
        wanted = self.speculate is not None or (ignores_batching(backend.device) and self.pp == 1)
        proposer = loader.load(open_draft) if loader and wanted else None
        learned = proposer if isinstance(proposer, LearnedProposer) else None
        beside = proposer.block_bytes if proposer else 0
        block_bytes = backend.block_bytes + beside
        groups = self.groups.with_whole_first() if beside else self.groups  # which indexes that
        on_cpu = backend.device.type == "cpu"
        states = backend.state_blocks
        idle_blocks = _IDLE_BYTES // block_bytes + _IDLE_SNAPSHOTS * states
        idle_limit = idle_blocks if frugal and on_cpu else None
        each = groups.peak_blocks(spec.context, MAX_STEP_TOKENS) + _STATES_IN_USE * states
        warm = max(self.max_running, _DEFAULT_REQUESTS)  # conversations that can stay cached
        usable = warm * each + idle_blocks + (MAX_DRAFT * states if proposer else 0)
        sizes = block_bytes, usable, worker.free_bytes()
        blocks = self._pool_blocks(backend.device, *sizes, states, proposer)
        pool = format_bytes(blocks * block_bytes)
        pinnable = free_memory() // (_PINNED_SHARE * self.tp * self.pp)
        swap = _SWAP_BYTES if on_cpu else min(_SWAP_BYTES, pinnable)
        try:
            worker.allocate(blocks, min(blocks // 2, swap // block_bytes))
            if learned:
                learned.allocate(worker)
        except RuntimeError as error:  # how torch reports a failed allocation
            if not (on_cpu or isinstance(error, torch.OutOfMemoryError)):
                raise
            raise QuantkitError(
                f"There is no room for a KV pool of {pool}. Give a smaller --kv-memory."
            ) from None
        engine = engine_type(worker, self, proposer, idle_limit, groups)
        if (context := engine.context) < (self.max_model_len or 0):
            bound = "model" if context == spec.context else "KV pool"
            _log.warning("The %s holds only %d tokens, so that is the context.", bound, context)
        _log_pool(engine, spec, groups, block_bytes)
        if spec.short_context:
            _log.info(
                "LongRoPE uses its long factors for every request. For the short ones, which suit "
                "shorter texts better, give --max-model-len %d.",
                spec.short_context,
            )
        if proposer and self.speculate:
            _log.info("Speculating with %s.", proposer.name)
        if learned:
            _warm_up(engine)
        return engine

    def _pool_blocks(
        self,
        device: torch.device,
        block_bytes: int,
        usable: int,
        free: int,
        state_blocks: int = 0,
        proposer: Proposer | None = None,
    ) -> int:
        """`usable` is the most blocks that a pool on the CPU takes unless the user sizes it."""
        on_cpu = device.type == "cpu"
        if not on_cpu:
            free = max(free - sampling_bytes(MAX_LOGIT_ROWS, self.model.spec.vocabulary), 0)
        if self.kv_memory is None:
            size = free // 2 if on_cpu else int(free * _GPU_FRACTION)
        elif (size := parse_size(self.kv_memory)) > free:
            excess = f"--kv-memory is more than the {format_bytes(free)} that are free"
            if not on_cpu:
                raise QuantkitError(f"{excess} on {device}. Give less, or leave it out.")
            _log.warning("%s. If the pool fills, the system may kill this process.", excess)
        least, aside = (len(self.groups) + state_blocks) * block_bytes, 0
        if proposer:
            aside = proposer.reserve(min(size // _PROPOSER_SHARE, size - least), self.max_running)
        if size < (least := least + aside):
            states = " and their recurrent state" if state_blocks or aside else ""
            enough = max(64, 2 ** math.ceil(math.log2(2 * least / 1e6)))
            raise QuantkitError(
                f"A KV pool of {size:,} bytes is too small: {BLOCK_TOKENS} tokens{states} take "
                f"{least:,}. Give a larger --kv-memory, such as {enough}MB."
            )
        blocks = (size - aside) // block_bytes
        return min(blocks, usable) if self.kv_memory is None and on_cpu else blocks
