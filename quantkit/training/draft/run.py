"""`train-draft`: check, let the model write, train each head, measure, save."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from quantkit.calibration.scripts import HELD_OUT, Script, make_scripts
from quantkit.calibration.transcripts import (
    ROW_TOKENS,
    Transcriber,
    Transcript,
    read_transcripts,
    save_transcripts,
)
from quantkit.data.documents import check_column
from quantkit.data.samples import draw_samples
from quantkit.distributed.group import SINGLE_PROCESS
from quantkit.distributed.session import torch_session
from quantkit.errors import QuantkitError
from quantkit.formats.workspace import Workspace
from quantkit.kernels.cpu.threads import default_threads
from quantkit.kernels.select import choose_device, open_backend
from quantkit.models.draft import open_heads, save_heads
from quantkit.models.draft_spec import HeadShape, head_specs
from quantkit.models.identity import file_stamps
from quantkit.models.model import Model
from quantkit.models.spec import ModelSpec
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress, silent
from quantkit.training.draft.acceptance import GUESSES, measure_acceptance
from quantkit.training.draft.trainer import BATCH, HeadTrainer, frequent_tokens
from quantkit.training.loop import train

_log = logging.getLogger(__name__)
_SHORTLIST = 8192
_PASSES = 3  # over the text. Writing a token costs several times as much as training on it
_SHARD = 64  # transcripts in a file
_TEXT_VERSION = 1  # of those files, and of how their text is chosen
_WRITING = "Writing training text"


@dataclass(frozen=True, kw_only=True)
class DraftResult:
    out: Path
    method: str
    steps: int
    training_tokens: int
    held_out_tokens: int
    acceptance_rate: float  # of a first guess, in greedy replies that the heads never saw
    acceptance_by_place: list[float]  # of each guess, where those before it were right
    tokens_per_step: float


def _shape(method: str, spec: ModelSpec) -> HeadShape:
    """A slim layer: on a budget, more steps are worth more than more weights."""
    inner = -(-spec.width // 128) * 128
    if method == "medusa":
        return HeadShape(method=method, heads=GUESSES, inner=inner)
    head_dim = 128 if spec.width >= 256 else 32
    return HeadShape(
        method=method,
        heads=1,
        inner=inner,
        attention_heads=max(3, spec.width // 320),
        head_dim=head_dim,
        rotary_dim=head_dim // 4,
        window=ROW_TOKENS,  # so that a long context shows it no distance that training did not
    )


@dataclass(frozen=True)
class _Run:
    model: Model
    tokenizer: Tokenizer
    shape: HeadShape
    workspace: Workspace
    steps: int
    seed: int
    device: str
    threads: int
    progress: Progress

    def check_disk(self, texts: int) -> None:
        spec = self.model.spec
        heads = head_specs(spec, self.shape, _SHORTLIST)
        weights = sum(math.prod(size) for head in heads for size in head.stored_shapes().values())
        # A state has each weight about five times in float32, and is replaced by a new file.
        needed = texts * ROW_TOKENS * (2 * spec.width + 80) + 40 * weights
        self.workspace.require_space(needed, "--steps")

    def write(self, shards: Sequence[Sequence[Script]]) -> list[list[Transcript]]:
        """Shards that an earlier attempt finished are kept, whatever its method or steps."""
        model, transcriber, done = self.model, None, 0
        total, results = sum(map(len, shards)), []
        for i, scripts in enumerate(shards):
            path = self.workspace.folder / f"text-{i}.safetensors"
            if not path.exists():
                self.progress(_WRITING, done, total)
                if transcriber is None:
                    backend = open_backend(model, self.device, self.threads, "int8")
                    transcriber = Transcriber(
                        backend, model.spec, self.tokenizer, _SHARD, self.seed
                    )
                save_transcripts(path, transcriber.write(scripts, done))
            done += len(scripts)
            results.append([text for text in read_transcripts(path) if len(text.tokens) > GUESSES])
            if not any(text.reply[:-1].any() for text in results[-1]):
                raise QuantkitError(
                    f"{model.source.name} ends its text at once after these openings, which leaves "
                    "nothing to guess. Give --data with requests, or with unfinished text."
                )
        self.progress(_WRITING, total, total)
        return results

    def train(
        self, texts: Sequence[Transcript], held_out: Sequence[Transcript]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The shortlist, and the tensors of all the heads."""
        model, shape = self.model, self.shape
        tensors: dict[str, Tensor] = {}
        tokens = frequent_tokens(texts, model.spec.vocabulary, _SHORTLIST)
        for ahead, spec in enumerate(head_specs(model.spec, shape, len(tokens))):
            steps = max(1, self.steps >> ahead)  # a later guess counts less often
            stage = f"Training head {ahead + 1} of {shape.heads}"
            trainer = HeadTrainer(model, spec, ahead, tokens, choose_device(self.device))
            outcome = train(
                trainer.prepare(texts, held_out, steps, self.seed),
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
    run = _Run(model, tokenizer, shape, workspace, steps, seed, device, threads, progress)

    count = _SHARD * math.ceil(steps * BATCH / _PASSES / _SHARD)
    run.check_disk(count + HELD_OUT)
    given = None
    if data is not None:
        rows, length = count + HELD_OUT, min(ROW_TOKENS, model.spec.context) // 2
        given = draw_samples(
            data, tokenizer, samples=rows, seq_len=length, seed=seed, column=column
        )
    scripts, held_scripts = make_scripts(tokenizer, count, seed, given.rows if given else None)
    model.check_ids(max(max([*s.opening, *s.handover]) for s in (*scripts, *held_scripts)))
    shards = [held_scripts, *(scripts[i : i + _SHARD] for i in range(0, count, _SHARD))]
    identity = {
        "model": file_stamps(model),
        "data": given.digest if given else None,
        "seed": seed,
        "text_version": _TEXT_VERSION,
    }
    with torch_session(threads), SINGLE_PROCESS.claim(workspace, identity):
        held_out, *written = run.write(shards)
        texts = [text for shard in written for text in shard]
        tokens, tensors = run.train(texts, held_out)
        folder = workspace.stage()
        save_heads(folder, model, shape, tokens, tensors)
        measured = measure_acceptance(open_heads(folder, model), held_out, device, threads)
        record: dict[str, Any] = {
            "steps": steps,
            "training_tokens": sum(len(text.tokens) - 1 for text in texts),
            "held_out_tokens": measured.tokens,
            "acceptance_rate": measured.rates[0],
            "acceptance_by_place": measured.rates,
            "tokens_per_step": measured.tokens_per_step,
        }
        origin = {"data": given.origin if given else None, "seed": seed}
        save_heads(folder, model, shape, tokens, tensors, origin | record)
        workspace.publish()
    return DraftResult(out=workspace.out, method=method, **record)
