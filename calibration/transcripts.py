"""Text that a model writes on its fast kernels, with what it computed at every token."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from quantkit.calibration.scripts import Script, chat_frame
from quantkit.calibration.self_written import kv_budget
from quantkit.errors import QuantkitError
from quantkit.formats.files import write_whole
from quantkit.formats.tensors import TensorFiles
from quantkit.kernels.backend import MAX_LOGIT_ROWS, MAX_STEP_TOKENS, Backend
from quantkit.models.ops import Chunk, blocks_for
from quantkit.models.spec import ModelSpec
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.memory import free_memory

ROW_TOKENS = 256  # at most, after the chat template's opening
KEPT = 8  # likeliest tokens, at each place
_REPLY_TOKENS = 160  # many short replies teach more than a few long ones
_REPLY_TEMPERATURE = 0.5  # near what is drafted best, and still varied
_DRAWN_FROM = 40
_WHOLE_EVERY = 16  # the other rows leave out the template's opening, which never varies


@dataclass(frozen=True)
class Transcript:
    """A row for each token. The first is only there to give the second its features."""

    tokens: Tensor
    features: Tensor  # bf16 hidden states, which may be beyond the range of fp16
    likeliest: Tensor  # [tokens, KEPT]: the model's choices for the next token, best first
    logits: Tensor  # of those
    reply: Tensor  # whether the model wrote the token as part of its reply


def save_transcripts(path: Path, transcripts: Sequence[Transcript]) -> None:
    """Whole or not at all."""
    names = [field.name for field in fields(Transcript)]
    tensors = {name: torch.cat([getattr(each, name) for each in transcripts]) for name in names}
    lengths = torch.tensor([len(each.tokens) for each in transcripts])
    write_whole(path, save(tensors | {"lengths": lengths}))


def read_transcripts(path: Path) -> list[Transcript]:
    """They stay mapped from the file."""
    files = TensorFiles([path])
    columns = [files.read(field.name) for field in fields(Transcript)]
    edges = accumulate(files.read("lengths").tolist(), initial=0)
    return [Transcript(*(x[start:stop] for x in columns)) for start, stop in pairwise(edges)]


class _Row:
    """One script on its way to a transcript."""

    def __init__(self, script: Script, limit: int, rng: random.Random, blocks: range) -> None:
        self.tokens = list(script.opening[: limit * 3 // 4])
        self.blocks, self.cached, self.finished = blocks, 0, False
        self.results: list[Sequence[Tensor]] = []  # features, likeliest and logits
        self._script, self._limit, self._rng = script, limit, rng
        self._turn_ends = len(self.tokens) + script.room
        self._reply: int | None = None  # where it starts
        if not script.room:
            self._hand_over()

    def extend(self, likeliest: list[int], logits: list[float], ends: frozenset[int]) -> None:
        token = likeliest[0]
        if self._reply is None or not self._script.greedy:
            temperature = 1.0 if self._reply is None else _REPLY_TEMPERATURE
            odds = [math.exp((logit - logits[0]) / temperature) for logit in logits]
            token = self._rng.choices(likeliest, odds)[0]
        if len(self.tokens) >= self._limit:
            self.finished = True
        elif token not in ends:
            self.tokens.append(token)
            if self._reply is None and len(self.tokens) >= self._turn_ends:
                self._hand_over()
        elif self._reply is None and self._script.handover:
            self._hand_over()
        else:
            self.finished = True

    def transcript(self) -> Transcript:
        features, likeliest, logits = map(torch.cat, zip(*self.results, strict=True))
        places = torch.arange(len(self.tokens) - len(features), len(self.tokens))
        tokens = torch.tensor(self.tokens)[places.clamp(min=0)]
        return Transcript(tokens, features, likeliest, logits, places >= (self._reply or math.inf))

    def _hand_over(self) -> None:
        self.tokens = [*self.tokens, *self._script.handover][: self._limit]
        self._reply = len(self.tokens)
        self._limit = min(self._limit, self._reply + _REPLY_TOKENS)
        self.finished = self.cached == len(self.tokens)


class Transcriber:
    """A script's text depends on its number and the seed, never on the rows beside it."""

    def __init__(
        self, backend: Backend, spec: ModelSpec, tokenizer: Tokenizer, rows: int, seed: int
    ) -> None:
        self._backend, self._ends, self._seed = backend, tokenizer.eos_ids, seed
        self._frame = chat_frame(tokenizer)[0][: min(MAX_STEP_TOKENS, spec.context // 2)]
        self._limit = min(spec.context, len(self._frame) + ROW_TOKENS)
        self._row_blocks = blocks_for(self._limit)
        room = min(2 * kv_budget(spec), free_memory() // 4)
        self._rows = max(1, min(rows, room // (self._row_blocks * backend.block_bytes)))
        self._pool = backend.allocate((self._rows + 1) * self._row_blocks)
        self._after_frame = None
        if self._frame:
            self._after_frame = self._run([Chunk(self._frame, 0, range(self._row_blocks))])
        self._nothing = (
            torch.zeros(1, spec.width, dtype=torch.bfloat16),
            torch.zeros(1, KEPT, dtype=torch.int32),
            torch.zeros(1, KEPT),
        )

    def write(self, scripts: Sequence[Script], first_number: int) -> list[Transcript]:
        transcripts: list[Transcript] = []
        for start in range(0, len(scripts), self._rows):
            wave = enumerate(scripts[start : start + self._rows])
            rows = [self._begin(script, first_number + start + i, i + 1) for i, script in wave]
            while active := [row for row in rows if not row.finished]:
                self._step(active)
            transcripts += [row.transcript() for row in rows]
        return transcripts

    def _begin(self, script: Script, number: int, slot: int) -> _Row:
        blocks = range(slot * self._row_blocks, (slot + 1) * self._row_blocks)
        row = _Row(script, self._limit, random.Random(f"transcript {self._seed} {number}"), blocks)
        size = len(self._frame)
        framed = len(row.tokens) > size and row.tokens[:size] == self._frame
        if self._after_frame and framed and number % _WHOLE_EVERY:
            shared = blocks_for(size)
            self._pool[blocks.start : blocks.start + shared] = self._pool[:shared]
            row.cached = size
            row.results.append(_kept(self._after_frame, slice(None)))
        else:
            row.results.append(self._nothing)
        return row

    def _step(self, rows: Sequence[_Row]) -> None:
        chunks, room = [], MAX_STEP_TOKENS
        for row in rows:
            if tokens := row.tokens[row.cached : row.cached + room]:
                chunks.append(Chunk(tokens, row.cached, row.blocks, len(tokens)))
                room -= len(tokens)
        results, end = self._run(chunks), 0
        for row, chunk in zip(rows, chunks, strict=False):
            start, end = end, end + chunk.outputs
            row.cached += chunk.outputs
            row.results.append(_kept(results, slice(start, end)))
            if row.cached == len(row.tokens):
                row.extend(results[1][end - 1].tolist(), results[2][end - 1].tolist(), self._ends)

    def _run(self, chunks: Sequence[Chunk]) -> Sequence[Tensor]:
        hidden, tops = self._backend.forward(chunks), []
        for part in torch.split(hidden, MAX_LOGIT_ROWS):
            logits = self._backend.logits(part)
            tops.append(logits.topk(min(_DRAWN_FROM, logits.shape[1])))
        values, ids = (torch.cat(parts).cpu() for parts in zip(*tops, strict=True))
        if not values.isfinite().all():
            raise QuantkitError(
                "The model predicts NaN or infinity, so there is nothing to learn from. "
                "Copy, download or quantize it again."
            )
        return hidden.to("cpu", torch.bfloat16), ids.int(), values


def _kept(results: Sequence[Tensor], rows: slice) -> Sequence[Tensor]:
    features, likeliest, logits = results
    return features[rows], likeliest[rows, :KEPT], logits[rows, :KEPT]
