"""LoRA adapters, trained beside weights that stay packed (Dettmers et al., 2023)."""

import hashlib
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
from quantkit.formats.source import write_metadata
from quantkit.models.adapter import with_adapters
from quantkit.models.adapter_base import embedding_sample
from quantkit.models.model import Model
from quantkit.models.provenance import SCALES_FILE, Provenance, source_record
from quantkit.models.spec import Projection
from quantkit.training.job import FinetuneResult, Job
from quantkit.training.ops import TrainingOps

_PASSES = 2  # over the data, within these bounds on the steps
_FEWEST_STEPS, _MOST_STEPS = 40, 1000
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 32
_RATE_BY_ROOT_WIDTH = 0.02  # 8e-4 at a width of 576, and 3e-4 at 4096


class Adapters(TrainingOps):
    """The layers of a site share one `down`, so q, k and v cost what one fused layer would."""

    def __init__(
        self,
        model: Model,
        rank: int,
        seed: int,
        device: torch.device,
        group: ProcessGroup = SINGLE_PROCESS,
    ) -> None:
        super().__init__(model, device, group)
        self.making: dict[str, Any] = {"model": model, "rank": rank, "seed": seed}
        self.spec = with_adapters(model.spec, {site.name: rank for site in model.spec.sites})
        self.trained: dict[str, Tensor] = {}
        generator = torch.Generator().manual_seed(seed % 2**64)
        ours = {site.adapter for sub in self.sublayers for site in sub.sites}
        for down, up in (site.adapter for site in self.spec.sites if site.adapter):
            noise = torch.rand(rank, down.inputs, generator=generator) * 2 - 1
            if (down, up) not in ours:  # drawn all the same, so that stages start as one process
                continue
            self.trained[down.name] = (noise / down.inputs**0.5).to(device).requires_grad_()
            self.trained[up.name] = torch.zeros(up.outputs, rank, device=device).requires_grad_()

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        if projection.name in self.trained:
            return functional.linear(x, self.trained[projection.name])
        return super().linear(x, projection)

    def carried_shape(self, examples: Sequence[Example]) -> tuple[int, int]:
        return sum(len(example.tokens) - 1 for example in examples), self.spec.width

    def carry(self, examples: Sequence[Example], x: Tensor | None) -> Tensor:
        return self.hidden([example.tokens[:-1] for example in examples], x)

    def loss(self, examples: Sequence[Example], x: Tensor | None = None) -> tuple[Tensor, float]:
        rows = [example.tokens[:-1] for example in examples]
        starts = accumulate(map(len, rows), initial=0)
        pairs = [
            (start + place - 1, example.tokens[place])
            for start, example in zip(starts, examples, strict=False)
            for place in example.targets
        ]
        places, targets = torch.tensor(pairs, device=self.device).T

        def cross_entropy(logits: Tensor, part: slice) -> Tensor:
            return functional.cross_entropy(logits, targets[part], reduction="sum")

        return self.head_loss(self.hidden(rows, x)[places], cross_entropy), len(pairs)

    def learnt(self) -> dict[str, Tensor]:
        return self.trained

    def save(self, folder: Path, learnt: Mapping[str, Tensor], record: dict[str, Any]) -> None:
        """For the checkpoint as it is, channel scales included, which is how peft will load it."""
        modules: dict[str, Lora] = {}
        for site in self.spec.sites:
            down, up = (learnt[part.name] for part in site.adapter or ())
            ups = up.split([projection.outputs for projection in site.projections])
            modules |= {p.name: Lora(down, up) for p, up in zip(site.projections, ups, strict=True)}
        base, provenance = source_record(self.model), Provenance.read(self.model.source.folder)
        transposed = self.spec.sites[0].projections[0].transposed
        write_adapter(folder, modules, base["name"], base["revision"], transposed)
        if provenance.channel_scales:
            shutil.copyfile(provenance.folder / SCALES_FILE, folder / SCALES_FILE)
        metadata = {
            key: provenance.metadata.get(key) for key in ("source", "channel_scales", "pruned")
        }
        metadata |= {"embedding_sample": embedding_sample(self.model), "training": record}
        write_metadata(folder, metadata)


def run_qlora(job: Job, rank: int) -> FinetuneResult:
    if job.data is None:
        raise QuantkitError("qlora learns from examples. Give --data.")
    model, most = job.model, (job.steps or _MOST_STEPS) * job.batch_size + _MOST_HELD_OUT
    drawn = read_examples(
        job.data, job.tokenizer, most=most, seq_len=job.seq_len, seed=job.seed, column=job.column
    )
    model.check_ids(max(max(example.tokens) for example in drawn))
    share = math.ceil(_HELD_OUT_SHARE * len(drawn))
    examples, held_out = job.hold_out(drawn, min(share, _MOST_HELD_OUT))
    usual = math.ceil(_PASSES * len(examples) / job.batch_size)
    steps = job.steps or min(max(usual, _FEWEST_STEPS), _MOST_STEPS)
    rate = job.learning_rate or _RATE_BY_ROOT_WIDTH / model.spec.width**0.5
    Provenance.read(model.source.folder)  # a missing file must not come to light only at the end
    adapters = Adapters(model, rank, job.seed, job.group.device, job.group)
    # The state has each weight four times, and is replaced by a new file.
    stage_bytes = sum(tensor.nbytes for tensor in adapters.trained.values())
    job.workspace.require_space(8 * job.group.size * stage_bytes)
    with job.claim(method="qlora", data=hashlib.sha256(repr(drawn).encode()).hexdigest()):
        outcome, learnt = job.train(
            adapters,
            rate,
            examples,
            held_out,
            steps=steps,
            batch=job.batch_size,
            micro_batch=max(1, job.seq_len // max(len(example.tokens) for example in drawn)),
        )
        if not outcome.best_step:
            job.warn_of_no_gain()
        record = job.record(data_name(job.data), steps, rate)
        adapters.save(job.workspace.stage(), learnt, record | vars(outcome))
        job.workspace.publish()
    return FinetuneResult(
        out=job.workspace.out,
        method="qlora",
        steps=steps,
        best_step=outcome.best_step,
        examples=len(examples),
        tokens=sum(len(example.tokens) for example in examples),
        loss_before=outcome.first_loss,
        loss_after=outcome.best_loss,
    )
