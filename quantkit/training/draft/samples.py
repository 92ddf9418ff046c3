"""Distillation samples: text that the target writes, with its hidden states and top logits."""

import math
import random
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor
from torch.nn import functional

from quantkit.data.tokens import chat_affixes
from quantkit.formats.files import write_atomic
from quantkit.formats.tensors import TensorFiles
from quantkit.runtime.engine import Engine
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.request import Request
from quantkit.training.draft.seed_prompts import DistillationPrompt

SAMPLE_TOKENS = 256  # at most, after the chat template's prefix
_TOP = 8  # likeliest tokens kept at each position
_REPLY_TOKENS = 160  # many short replies teach more than a few long ones
_REPLY_TEMPERATURE = 0.5  # near what is drafted best, and still varied
_WHOLE_EVERY = 16  # the other samples leave out the template's prefix, which never varies
# Every filter is spelt out, or the model's generation config would narrow the text.
_SAMPLING = SamplingParams(
    top_k=40, top_p=1.0, min_p=0.0, repetition_penalty=1.0, logprobs=_TOP, prompt_logprobs=_TOP
)
_STORED = ("tokens", "features", "likeliest", "logits", "reply")  # a file's names for the fields


@dataclass(frozen=True)
class DistillationSample:
    """A row for each token. The first is only there to give the second a hidden state to read."""

    tokens: Tensor
    hidden_states: Tensor  # in bf16, since they may be beyond the range of fp16
    likeliest: Tensor  # [tokens, _TOP]: the target's candidates for the next token, best first
    logits: Tensor  # of those, normalised as log-probabilities
    reply: Tensor  # whether the target wrote the token as part of its reply


def save_samples(path: Path, samples: Sequence[DistillationSample]) -> None:
    columns = zip(*(vars(sample).values() for sample in samples), strict=True)
    tensors = dict(zip(_STORED, map(torch.cat, columns), strict=True))
    lengths = torch.tensor([len(sample.tokens) for sample in samples])
    write_atomic(path, save(tensors | {"lengths": lengths}))


def read_samples(path: Path) -> list[DistillationSample]:
    """They stay mapped from the file."""
    files = TensorFiles([path])
    columns = [files.read(name) for name in _STORED]
    edges = pairwise(accumulate(files.read("lengths").tolist(), initial=0))
    return [DistillationSample(*(x[start:stop] for x in columns)) for start, stop in edges]


class _Writer:
    """Writes one sample in two requests: the rest of the user's turn, and then the reply."""

    def __init__(self, engine: Engine, tokens: list[int], skipped: int) -> None:
        """The first `skipped` tokens get no rows, so they can come from the prefix cache."""
        self._engine, self._tokens, self._skipped = engine, tokens, skipped
        self._hidden_states: list[Tensor] = []
        self._top: list[list[tuple[int, float]]] = []
        self._reply_start = math.inf

    def requests(self, prompt: DistillationPrompt, limit: int, seed: int) -> Iterator[Request]:
        """The caller runs each request to its end before it asks for the next."""
        if room := min(prompt.user_tokens, limit - len(self._tokens)):
            stopped = yield from self._generate(room, 1.0, seed)
            if stopped and not prompt.suffix:
                return
        self._tokens = [*self._tokens, *prompt.suffix][:limit]
        self._reply_start = len(self._tokens)
        # The last token of an answer is never run, so it gets no row: ask for one more.
        room = min(_REPLY_TOKENS, limit - len(self._tokens)) + 1
        yield from self._generate(room, 0.0 if prompt.greedy else _REPLY_TEMPERATURE, seed)

    def _generate(self, room: int, temperature: float, seed: int) -> Generator[Request, None, bool]:
        """Returns whether the target wrote an end token, which is left out."""
        params = replace(_SAMPLING, max_tokens=room, temperature=temperature, seed=seed)
        request = self._engine.make_request([(self._tokens, params)])
        (sequence,) = request.sequences
        sequence.logits_from = self._skipped + len(self._top)
        yield request
        output = request.next_output()
        stopped = output.finish_reason == "stop"
        self._tokens = self._tokens + output.token_ids[: -1 if stopped else None]
        self._hidden_states += sequence.hidden_states
        logprobs = (*(output.prompt_logprobs or ()), *(output.logprobs or ()))
        self._top += [[*each.top.items()] for each in logprobs]
        return stopped

    def sample(self) -> DistillationSample:
        top = torch.tensor(self._top, dtype=torch.float64)
        rows = [torch.cat(self._hidden_states).bfloat16(), top[..., 0].int(), top[..., 1].float()]
        positions = torch.arange(len(top)) + self._skipped
        if not self._skipped:  # position 0 reads a hidden state of zeros
            rows = [functional.pad(x, (0, 0, 1, 0)) for x in rows]
            positions = functional.pad(positions, (1, 0))
        tokens, (hidden_states, likeliest, logits) = torch.tensor(self._tokens)[positions], rows
        reply = positions >= self._reply_start
        return DistillationSample(tokens, hidden_states, likeliest, logits, reply)


def write_samples(
    engine: Engine, prompts: Sequence[DistillationPrompt], first_number: int, seed: int
) -> list[DistillationSample]:
    """A sample depends on its number and the seed, never on those that are batched with it."""
    engine.return_hidden_states = True
    prefix = chat_affixes(engine.tokenizer)[0][: engine.context // 2]
    limit = min(engine.context - 1, len(prefix) + SAMPLE_TOKENS)
    writers, running = [], dict[Request, Iterator[Request]]()

    def advance(requests: Iterator[Request]) -> None:
        if request := next(requests, None):
            running[request] = requests
            engine.add_request(request)

    for number, prompt in enumerate(prompts, first_number):
        tokens = list(prompt.tokens[: limit * 3 // 4])
        skips = number % _WHOLE_EVERY and tokens[: len(prefix)] == prefix != tokens
        writers.append(_Writer(engine, tokens, max(len(prefix) - 1, 0) if skips else 0))
        own_seed = random.Random(f"distillation {seed} {number}").getrandbits(63)
        advance(writers[-1].requests(prompt, limit, own_seed))
    while running:
        for request in engine.step():
            advance(running.pop(request))
    return [writer.sample() for writer in writers]
