"""Calibration text that the model writes itself, for when the user brings none."""

import gc
import random
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import cached_property
from itertools import zip_longest
from typing import Any

from quantkit.calibration.general.self_written import wave_rows, write_in_step
from quantkit.calibration.seed_prompts import choose_seed_prompts
from quantkit.data.samples import Samples
from quantkit.distributed.group import ProcessGroup
from quantkit.formats.workspace import Workspace
from quantkit.kernels.backend import MAX_STEP_TOKENS
from quantkit.kernels.free_memory import free_memory
from quantkit.kernels.layer_groups import LayerGroups
from quantkit.kernels.served import head_needs_floats
from quantkit.models.general.model import GeneralModel
from quantkit.models.model import Model
from quantkit.models.ops import BLOCK_TOKENS
from quantkit.models.rounded import RoundedModel
from quantkit.models.spec import ModelSpec
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress
from quantkit.runtime.generation_config import GenerationConfig
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.startup import EngineConfig
from quantkit.runtime.sync_engine import SyncEngine

_STAGE = "Writing calibration tokens"
_MOST_ROWS = 64  # at a time; beyond this, reading the weights once for all of them saves little


def _row_bytes(spec: ModelSpec, seq_len: int) -> int:
    """In an int8 cache, which holds twice the rows."""
    layers, groups = spec.attentions, LayerGroups.by_window(spec.attentions, seq_len)
    _, token_bytes = groups.lay_out(layers, [x.kv_width + 8 * x.kv_heads for x in layers])
    blocks = groups.peak_blocks(seq_len, MAX_STEP_TOKENS) + 2 * len(groups)
    # A running sequence has its state, and a snapshot of it.
    return token_bytes * BLOCK_TOKENS * blocks + 2 * sum(x.state_bytes for x in spec.stateful)


def pool_bytes(model: Model, samples: int, seq_len: int) -> int:
    """The size of the KV cache while the samples are written."""
    if isinstance(model, GeneralModel):
        rows, row_bytes = wave_rows(model, seq_len)
        return min(rows, samples) * row_bytes
    spec = model.spec
    budget = max(512_000_000, spec.parameters // 2)  # a quarter of the 16-bit weights, if large
    return min(budget, min(samples, _MOST_ROWS) * _row_bytes(spec, seq_len))


def _write_shard(
    group: ProcessGroup, model: Model, progress: Progress, *, samples: int, seq_len: int, seed: int
) -> list[list[int]]:
    """This rank's rows. Each has a seed of its own, so it does not matter who writes it."""
    if group.rank >= samples:
        return []
    spec, tokenizer = model.spec, Tokenizer(model.source.folder)
    seq_len = min(seq_len, spec.context)
    rng = random.Random(f"self-written {seed}")
    seed_prompts = choose_seed_prompts(samples, rng)
    prompts = [each.tokens(tokenizer)[: (seq_len + 1) // 2] for each in seed_prompts]
    params = [
        # Every setting is spelt out, or the model's generation config would narrow the text.
        SamplingParams(
            max_tokens=seq_len - len(prompt),
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            repetition_penalty=1.0,
            seed=rng.getrandbits(63),
            ignore_eos=True,
        )
        for prompt in prompts
    ]
    prompts, params = prompts[group.rank :: group.size], params[group.rank :: group.size]
    total = sum(seq_len - len(prompt) for prompt in prompts)

    def report(done: int) -> None:
        progress(_STAGE, done, total)

    report(0)
    if isinstance(model, GeneralModel):
        seeds = [each.seed or 0 for each in params]
        rows = write_in_step(model, prompts, seeds, seq_len, group.device, report)
    else:
        rows = _generate(group, model, prompts, params, seq_len, report)
    gc.collect()  # the weights must be gone before calibration starts
    return rows


class _RoundedConfig(EngineConfig):
    """Text from a copy in int8 calibrates as well, and comes twice as fast from half the memory."""

    @cached_property
    def model(self) -> Model:
        exact = Model(self.name, self.revision, self.max_model_len)
        return RoundedModel(exact, head=not head_needs_floats(exact.spec))


def _generate(
    group: ProcessGroup,
    model: Model,
    prompts: list[list[int]],
    params: list[SamplingParams],
    seq_len: int,
    report: Callable[[int], None],
) -> list[list[int]]:
    samples, row_bytes = len(prompts), _row_bytes(model.spec, seq_len)
    # The number of rows at a time changes how long it takes, and never the text.
    fit = max(1, min(pool_bytes(model, samples, seq_len), free_memory() // 4) // row_bytes)
    waves = -(-samples // fit)
    config = _RoundedConfig(
        model.source.name,
        revision=model.source.revision,
        device=group.device_option,
        threads=group.threads,
        kv_cache="int8",
        kv_memory=max(fit * row_bytes, 32_000_000),
        max_model_len=max(seq_len, 2),
        max_requests=-(-samples // waves),
        speculate="off",
    )
    rows, done = [[*prompt] for prompt in prompts], 0
    with closing(SyncEngine(config.start())) as writer:
        writer.engine.generation = {None: GenerationConfig()}  # nor may the model's ban any token
        pairs = zip(prompts, params, strict=True)
        for piece in writer.generate(writer.engine.make_request(pairs, stream=True)):
            rows[piece.index] += piece.token_ids
            report(done := done + len(piece.token_ids))
    return rows


def write_samples(
    group: ProcessGroup, workspace: Workspace, model: Model, progress: Progress, **sizes: int
) -> Samples:
    """Plain samples of the model's distribution, which run on past its end token.

    `sizes` are samples, seq_len and seed. Every rank writes some of the samples, and gets all.
    A run that resumes finds the text in its workspace.
    """

    def write() -> dict[str, Any]:
        group.check_copies(model)
        rounds = zip_longest(*group.gather(_write_shard(group, model, progress, **sizes)))
        rows = [row for each in rounds for row in each if row is not None]
        return asdict(Samples(rows, "text that the model wrote itself"))

    return Samples(**group.once(workspace, "samples", write))
