"""Print the table of docs/speculation.md: each proposer against the same engine without one.

Answers are greedy, and the script fails if the two engines' tokens ever differ. They run on one
copy of the weights and take short turns, so that neither gets the better memory or the better
minute. One client is timed from its first token to its last. Several are timed from start to end,
with their prompts.
"""

import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from arguments import script_parser
from prompts import add_prompt_options, read_chats
from safetensors.torch import load_file, save_file

from quantkit import SamplingParams
from quantkit.runtime.engine import Engine
from quantkit.runtime.startup import EngineConfig

TURN_SECONDS = 0.5


@dataclass
class Run:
    """Prompts that are sent to an engine together."""

    engine: Engine
    prompts: list[list[int]]
    params: SamplingParams
    seconds: float = 0.0
    answers: list[list[int]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._request = self.engine.make_request([(prompt, self.params) for prompt in self.prompts])
        self.engine.add_request(self._request)
        self._before = self.engine.scheduler.counts.generated_tokens
        while len(self.prompts) == 1 and not self.tokens:
            self.engine.step()

    @property
    def tokens(self) -> int:
        return self.engine.scheduler.counts.generated_tokens - self._before

    def take_turn(self) -> None:
        started, outputs = time.perf_counter(), self._request.outputs
        while len(outputs) < len(self.prompts) and time.perf_counter() - started < TURN_SECONDS:
            self.engine.step()
        self.seconds += time.perf_counter() - started
        if len(outputs) == len(self.prompts):
            self.answers = [each.token_ids for each in sorted(outputs, key=lambda each: each.index)]


def compare(
    plain: Engine, speculating: Engine, batches: list[list[list[int]]], params: SamplingParams
) -> str:
    """The figures of a row."""
    plain.reset()
    speculating.reset()
    half = len(speculating.worker.pool) // 2  # each has its own half of the KV pool
    speculating.scheduler.cache.pool.size = plain.scheduler.cache.pool.touched = half
    tokens, seconds = 0, [0.0, 0.0]
    for number, batch in enumerate(batches, 1):
        wall, cpu = time.perf_counter(), time.process_time()
        runs = [Run(engine, batch, params) for engine in (plain, speculating)]
        while going := [run for run in runs if not run.answers]:
            min(going, key=lambda run: run.tokens).take_turn()
        if runs[0].answers != runs[1].answers:
            raise SystemExit("Speculation changed an answer.")
        # A busy neighbour shows as fewer cores, on which extra rows cost more.
        cores = (time.process_time() - cpu) / (time.perf_counter() - wall)
        times = f"{runs[0].seconds:.2f} s plain, {runs[1].seconds:.2f} s with it"
        print(f"{number} of {len(batches)}: {times}, on {cores:.2f} cores", file=sys.stderr)
        tokens += runs[0].tokens - (len(batch) == 1)
        seconds = [total + run.seconds for total, run in zip(seconds, runs, strict=True)]
    counts = speculating.scheduler.counts
    return (
        f"{tokens / seconds[0]:.1f} | {tokens / seconds[1]:.1f} | {seconds[0] / seconds[1]:.2f} | "
        f"{counts.accepted_tokens} of {counts.drafted_tokens}"
    )


def scramble(draft: str, folder: Path) -> Path:
    """A copy that costs as much to run and is never right: its tokens have changed embeddings."""
    model = EngineConfig(draft).model
    table = model.stored_name(f"{model.spec.embedding.tokens.name}.weight")
    shutil.copytree(model.source.folder, folder)
    for shard in folder.glob("*.safetensors"):
        if table in (tensors := load_file(shard)):
            tensors = {name: tensor.clone() for name, tensor in tensors.items()}
            tensors[table] = torch.roll(tensors[table], 1000, 0)
            save_file(tensors, shard, {"format": "pt"})
    return folder


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("speculate", nargs="+", help="values of --speculate, or useless:DRAFT")
    add_prompt_options(parser)
    parser.add_argument("--clients", type=int, nargs="+", default=[1])
    parser.add_argument("--threads", type=int)
    options = parser.parse_args()

    chats, tokenizer = (
        read_chats(options.prompts, options.kind),
        EngineConfig(options.model).tokenizer,
    )
    prompts = [tokenizer.encode_chat(chat) for chat in chats]
    params = SamplingParams(max_tokens=options.max_tokens, temperature=0)
    print("| Proposer | Clients | Plain, tokens/s | With it | Speed-up | Drafts accepted |")
    print("|---|---:|---:|---:|---:|---:|")
    for name in options.speculate:
        with tempfile.TemporaryDirectory() as scratch:
            draft = name.removeprefix("useless:")
            speculate = name if draft == name else scramble(draft, Path(scratch) / "useless")
            config = EngineConfig(options.model, threads=options.threads, speculate=speculate)
            engine = config.start()
            plain = Engine(
                engine.worker, config, proposer=None, idle_limit=None, groups=config.groups
            )
            for clients in options.clients:
                batches = [
                    [prompts[(first + i) % len(prompts)] for i in range(clients)]
                    for first in range(0, len(prompts), clients)
                ]
                figures = compare(plain, engine, batches, params)
                print(f"| {name} | {clients} | {figures} |", flush=True)
            del engine, plain, config


if __name__ == "__main__":
    main()
