"""LoRA adapters, trained beside weights that stay packed (Dettmers et al., 2023)."""

import hashlib
import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.data.documents import data_name
from quantkit.data.examples import Example, read_examples
from quantkit.distributed.group import SINGLE_PROCESS, ProcessGroup
from quantkit.errors import QuantkitError
from quantkit.formats.lora import Lora, write_adapter
from quantkit.formats.paths import relative_path
from quantkit.formats.source import write_metadata
from quantkit.models.adapter import with_adapters
from quantkit.models.identity import ancestor
from quantkit.models.layers import Projection
from quantkit.models.model import Model
from quantkit.models.provenance import SCALES_FILE, Provenance
from quantkit.training.ops import TrainingOps
from quantkit.training.run import FinetuneResult, FinetuneRun

_log = logging.getLogger(__name__)
_LORA_RANK = 16
_PASSES = 2  # over the data, within these bounds on the steps
_FEWEST_STEPS, _MOST_STEPS = 40, 1000
_HELD_OUT_FRACTION, _MOST_HELD_OUT = 0.05, 32
_RATE_BY_ROOT_WIDTH = 0.02  # 8e-4 at a width of 576, and 3e-4 at 4096


class Adapters(TrainingOps):
    """The layers of a site share one `down`, so q, k and v cost what one fused layer would.

    Routed experts and routers get none.
    """

    def __init__(
        self, model: Model, rank: int, seed: int, group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        super().__init__(model, group)
        ranks = {site.name: rank for site in model.spec.sites if not site.experts}
        self.spec = with_adapters(model.spec, ranks)
        self.trained: dict[str, Tensor] = {}
        generator = torch.Generator().manual_seed(seed % 2**64)
        ours = {site.adapter for sub in self.sublayers for site in sub.sites}
        for down, up in (site.adapter for site in self.spec.sites if site.adapter):
            noise = torch.rand(rank, down.inputs, generator=generator) * 2 - 1
            if (down, up) not in ours:  # drawn all the same, so that stages start as one process
                continue
            self.trained[down.name] = (noise / down.inputs**0.5).to(self.device).requires_grad_()
            self.trained[up.name] = torch.zeros(up.outputs, rank).to(self.device).requires_grad_()

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        if projection.name in self.trained:
            return functional.linear(x, self.trained[projection.name])
        return super().linear(x, projection)

    def activation_shape(self, examples: Sequence[Example]) -> tuple[int, int]:
        return sum(len(example.tokens) - 1 for example in examples), self.spec.width

    def forward_stage(self, examples: Sequence[Example], x: Tensor | None) -> Tensor:
        return self.hidden([example.tokens[:-1] for example in examples], x)

    def loss(self, examples: Sequence[Example], x: Tensor | None = None) -> tuple[Tensor, float]:
        starts = accumulate((len(example.tokens) - 1 for example in examples), initial=0)
        pairs = [
            (start + place - 1, example.tokens[place])
            for start, example in zip(starts, examples, strict=False)
            for place in example.targets
        ]
        places, targets = torch.tensor(pairs, device=self.device).T

        def cross_entropy(logits: Tensor, part: slice) -> Tensor:
            return functional.cross_entropy(logits, targets[part], reduction="sum")

        return self.head_loss(self.forward_stage(examples, x)[places], cross_entropy), len(pairs)

    def learnt(self) -> dict[str, Tensor]:
        return self.trained

    def save(self, folder: Path, learnt: Mapping[str, Tensor], record: dict[str, Any]) -> None:
        """The adapter fits the checkpoint with its channel scales folded in, as peft loads it."""
        modules: dict[str, Lora] = {}
        for site in (site for site in self.spec.sites if site.adapter):
            down, up = (learnt[part.name] for part in site.adapter or ())
            ups = up.split([projection.outputs for projection in site.projections])
            modules |= {p.name: Lora(down, up) for p, up in zip(site.projections, ups, strict=True)}
        source, provenance = self.model.source, Provenance.read(self.model.source.folder)
        # peft opens a local base from the working folder.
        base = source.name if source.revision else relative_path(source.name, Path())
        if not source.revision and Path(base).resolve() != source.folder.resolve():
            _log.info(
                f"The adapter names its base {base}, to keep this machine's folders out of it. "
                "quantkit needs no more. In peft, load the base and then use PeftModel."
            )
        transposed = self.spec.sites[0].projections[0].transposed
        write_adapter(folder, modules, base, source.revision, transposed)
        if provenance.channel_scales:
            shutil.copyfile(provenance.folder / SCALES_FILE, folder / SCALES_FILE)
        kept = {key: provenance.metadata.get(key) for key in ("source", "channel_scales", "pruned")}
        sample = ancestor(self.model)["embedding_sample"]
        write_metadata(folder, kept | {"embedding_sample": sample, "training": record})


def _read(run: FinetuneRun) -> list[tuple[Sequence[int], Sequence[int]]]:
    """The tokens and the targets of each example."""
    if run.data is None:
        raise QuantkitError("qlora learns from examples. Give --data.")
    most = (run.steps or _MOST_STEPS) * run.batch_size + _MOST_HELD_OUT
    drawn = read_examples(
        run.data, run.tokenizer, most=most, seq_len=run.seq_len, seed=run.seed, column=run.column
    )
    run.model.check_ids(max(max(example.tokens) for example in drawn))
    Provenance.read(run.model.source.folder)  # a missing file must not show only at the end
    return [(example.tokens, example.targets) for example in drawn]


def run_qlora(run: FinetuneRun) -> FinetuneResult:
    model, group = run.model, run.group
    drawn = [Example(*map(tuple, pair)) for pair in group.on_driver(_read, run)]
    count = min(math.ceil(_HELD_OUT_FRACTION * len(drawn)), _MOST_HELD_OUT)
    examples, held_out = run.hold_out(drawn, count)
    usual = math.ceil(_PASSES * len(examples) / run.batch_size)
    steps = run.steps or min(max(usual, _FEWEST_STEPS), _MOST_STEPS)
    rate = run.learning_rate or _RATE_BY_ROOT_WIDTH / model.spec.width**0.5
    if model.spec.experts:
        _log.info("The routed experts and their routers get no adapters, and stay as they are.")
    adapters = Adapters(model, run.rank or _LORA_RANK, run.seed, group)
    # The state has each weight four times, and is replaced by a new file.
    stage_bytes = sum(tensor.nbytes for tensor in adapters.trained.values())
    group.on_driver(run.workspace.require_space, 8 * group.size * stage_bytes)
    with run.claim(method="qlora", data=hashlib.sha256(repr(drawn).encode()).hexdigest()) as run:
        micro_batch = max(1, run.seq_len // max(len(example.tokens) for example in drawn))
        sizes = {"batch": run.batch_size, "micro_batch": micro_batch}
        outcome, learnt = run.train(adapters, rate, steps, (examples, held_out), **sizes)
        if group.is_driver:
            if not outcome.best_step:
                run.warn_of_no_gain()
            record = run.record(data_name(str(run.data)), steps, rate)
            adapters.save(run.workspace.stage(), learnt, record | vars(outcome))
            run.workspace.publish()
    return run.result(steps, outcome, [example.tokens for example in examples])
