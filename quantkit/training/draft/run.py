"""`train-draft`: check, let the model write, train each head, measure, save."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from quantkit.data.documents import check_column
from quantkit.data.samples import draw_samples
from quantkit.distributed.group import SINGLE_PROCESS
from quantkit.distributed.session import torch_session
from quantkit.errors import QuantkitError
from quantkit.formats.workspace import Workspace
from quantkit.kernels.cpu.threads import default_threads
from quantkit.kernels.select import choose_device
from quantkit.models.draft import open_heads, save_heads
from quantkit.models.draft_spec import HeadShape, head_specs
from quantkit.models.identity import file_stamps
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress, silent
from quantkit.runtime.startup import EngineConfig
from quantkit.training.draft.acceptance import DRAFT_TOKENS, measure_acceptance
from quantkit.training.draft.samples import (
    SAMPLE_TOKENS,
    DistillationSample,
    read_samples,
    save_samples,
    write_samples,
)
from quantkit.training.draft.seed_prompts import HELD_OUT, DistillationPrompt, make_prompts
from quantkit.training.draft.trainer import BATCH, HeadTrainer, frequent_tokens
from quantkit.training.loop import train

_log = logging.getLogger(__name__)
_DRAFT_VOCABULARY = 8192
_PASSES = 3  # over the text. Writing a token costs several times as much as training on it
_SHARD = 64  # samples in a file
_TEXT_VERSION = 2  # of those files, and of how their text is chosen
_WRITING = "Writing training text"


@dataclass(frozen=True, kw_only=True)
class DraftResult:
    out: Path
    method: str
    steps: int
    training_tokens: int
    held_out_tokens: int
    acceptance_rate: float  # of a first draft token, in greedy replies that the heads never saw
    acceptance_by_place: list[float]  # of each, where those before it were accepted
    tokens_per_step: float


def _shape(method: str, spec: ModelSpec) -> HeadShape:
    """A slim layer: on a budget, more steps are worth more than more weights."""
    inner = -(-spec.width // 128) * 128
    if method == "medusa":
        return HeadShape(method=method, heads=DRAFT_TOKENS, inner=inner)
    head_dim = 128 if spec.width >= 256 else 32
    return HeadShape(
        method=method,
        heads=1,
        inner=inner,
        attention_heads=max(3, spec.width // 320),
        head_dim=head_dim,
        rotary_dim=head_dim // 4,
        window=SAMPLE_TOKENS,  # so that a long context shows it no distance that training did not
    )


@dataclass(frozen=True)
class _Run:
    model: Model
    shape: HeadShape
    workspace: Workspace
    steps: int
    seed: int
    device: str
    threads: int
    progress: Progress

    def check_disk(self, samples: int) -> None:
        spec = self.model.spec
        heads = head_specs(spec, self.shape, _DRAFT_VOCABULARY)
        weights = sum(math.prod(size) for head in heads for size in head.stored_shapes().values())
        # A state has each weight about five times in float32, and is replaced by a new file.
        needed = samples * SAMPLE_TOKENS * (2 * spec.width + 80) + 40 * weights
        self.workspace.require_space(needed, "--steps")

    def write(
        self, shards: Sequence[Sequence[DistillationPrompt]]
    ) -> list[list[DistillationSample]]:
        """Shards that an earlier attempt finished are kept, whatever its method or steps."""
        source, engine, done = self.model.source, None, 0
        where = source.name, source.revision, self.device, self.threads
        config = EngineConfig(*where, "int8", speculate="off")
        total, results = sum(map(len, shards)), []
        for i, prompts in enumerate(shards):
            path = self.workspace.folder / f"text-{i}.safetensors"
            if not path.exists():
                self.progress(_WRITING, done, total)
                engine = engine or config.start(frugal=True)
                save_samples(path, write_samples(engine, prompts, done, self.seed))
            done += len(prompts)
            results.append([each for each in read_samples(path) if len(each.tokens) > DRAFT_TOKENS])
            if not any(sample.reply[:-1].any() for sample in results[-1]):
                raise QuantkitError(
                    f"{source.name} ends its text at once after these prompts, which leaves "
                    "nothing to predict. Give --data with requests, or with unfinished text."
                )
        self.progress(_WRITING, total, total)
        return results

    def train(
        self, samples: Sequence[DistillationSample], held_out: Sequence[DistillationSample]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The draft vocabulary, and the tensors of all the heads."""
        model, shape = self.model, self.shape
        tensors: dict[str, Tensor] = {}
        tokens = frequent_tokens(samples, model.spec.vocabulary, _DRAFT_VOCABULARY)
        for ahead, spec in enumerate(head_specs(model.spec, shape, len(tokens))):
            steps = max(1, self.steps >> ahead)  # a later draft token counts less often
            stage = f"Training head {ahead + 1} of {shape.heads}"
            trainer = HeadTrainer(model, spec, ahead, tokens, choose_device(self.device))
            outcome = train(
                trainer.prepare(samples, held_out, steps, self.seed),
                state_file=self.workspace.folder / f"{shape.method}-{ahead}.state",
                progress=self.progress,
                stage=stage,
            )
            _log.info(
                f"{stage}: the held-out loss went from {outcome.first_loss:.3f} to "
                f"{outcome.best_loss:.3f}, at step {outcome.best_step}."
            )
            tensors |= {name: tensor.detach() for name, tensor in trainer.tensors().items()}
        return tokens.sort().values, tensors


def train_draft(
    name: str,
    *,
    method: str,
    out: str | Path,
    steps: int,
    data: str | None = None,
    column: str | None = None,
    seed: int = 0,
    revision: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    progress: Progress = silent,
) -> DraftResult:
    """Train heads for the model `name`. A stopped run resumes when it is repeated."""
    check_column(data, column)
    choose_device(device)
    model, workspace = Model(name, revision), Workspace(out)
    workspace.check(model.source.folder, data)
    tokenizer, shape = Tokenizer(model.source.folder), _shape(method, model.spec)
    threads = threads or default_threads()
    run = _Run(model, shape, workspace, steps, seed, device, threads, progress)

    count = _SHARD * math.ceil(steps * BATCH / _PASSES / _SHARD)
    run.check_disk(count + HELD_OUT)
    given = None
    if data is not None:
        rows, length = count + HELD_OUT, min(SAMPLE_TOKENS, model.spec.context) // 2
        given = draw_samples(
            data, tokenizer, samples=rows, seq_len=length, seed=seed, column=column
        )
    prompts, held_prompts = make_prompts(tokenizer, count, seed, given.rows if given else None)
    model.check_ids(max(max([*s.tokens, *s.suffix]) for s in (*prompts, *held_prompts)))
    shards = [held_prompts, *(prompts[i : i + _SHARD] for i in range(0, count, _SHARD))]
    identity = {
        "model": file_stamps(model),
        "data": given.digest if given else None,
        "seed": seed,
        "text_version": _TEXT_VERSION,
    }
    with torch_session(threads), SINGLE_PROCESS.claim(workspace, identity):
        held_out, *written = run.write(shards)
        samples = [sample for shard in written for sample in shard]
        tokens, tensors = run.train(samples, held_out)
        folder = workspace.stage()
        save_heads(folder, model, shape, tokens, tensors)
        measured = measure_acceptance(open_heads(folder, model), held_out, device, threads)
        record: dict[str, Any] = {
            "steps": steps,
            "training_tokens": sum(len(sample.tokens) - 1 for sample in samples),
            "held_out_tokens": measured.tokens,
            "acceptance_rate": measured.rates[0],
            "acceptance_by_place": measured.rates,
            "tokens_per_step": measured.tokens_per_step,
        }
        origin = {"data": given.origin if given else None, "seed": seed}
        save_heads(folder, model, shape, tokens, tensors, origin | record)
        workspace.publish()
    return DraftResult(out=workspace.out, method=method, **record)
