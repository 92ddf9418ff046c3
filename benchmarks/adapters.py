"""Print the speed of requests for several adapters, as a fraction of the speed with none.

The adapters are random, on every linear layer. Each round times every case in turn, and the table
has the medians of the rounds' ratios. Decoding is the time that more tokens add to a prompt's.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

import torch
from arguments import script_parser

from quantkit import LLM, SamplingParams
from quantkit.formats.lora import Lora, write_adapter
from quantkit.models.model import Model


def write_random(folder: Path, model: Model, rank: int) -> Path:
    layers = [p for site in model.spec.sites if not site.experts for p in site.projections]
    modules = {
        p.name: Lora(torch.randn(rank, p.inputs) / 100, torch.randn(p.outputs, rank) / 100, None)
        for p in layers
    }
    folder.mkdir()
    write_adapter(folder, modules, model.source.name, None, layers[0].transposed)
    return folder


def seconds(llm: LLM, names: Sequence[str | None], clients: int, prompt: int, new: int) -> float:
    prompts = [random.choices(range(200), k=prompt) for _ in range(clients)]
    params = [
        SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, adapter=name)
        for name, _ in zip(cycle(names), prompts)
    ]
    start = time.perf_counter()
    llm.generate(prompts, params)
    return time.perf_counter() - start


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--input-len", type=int, default=32)
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    model, names = Model(args.model), [f"adapter-{i}" for i in range(args.adapters)]
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folders = {name: write_random(home / name, model, args.rank) for name in names}
        none, one, several = (
            stack.enter_context(
                LLM(args.model, adapter=adapter, speculate="off", threads=args.threads)
            )
            for adapter in (None, folders[names[0]], folders)
        )
        cases: dict[str, tuple[LLM, Sequence[str | None]]] = {
            "no adapter": (none, [None]),
            "one adapter, unnamed": (one, [None]),
            f"{len(names)} loaded, the base asked for": (several, [None]),
            f"{len(names)} loaded, one asked for": (several, names[:1]),
            f"{len(names)} loaded, the base and all asked for": (several, [None, *names]),
        }
        decoding: dict[str, list[float]] = {label: [] for label in cases}
        prompts: dict[str, list[float]] = {label: [] for label in cases}
        for case in cases.values():  # brings the weights into memory
            seconds(*case, args.clients, 1, 2)
        for _ in range(args.rounds):
            for label, case in cases.items():
                prompts[label].append(first := seconds(*case, args.clients, args.input_len, 1))
                whole = seconds(*case, args.clients, args.input_len, 1 + args.output_len)
                decoding[label].append(whole - first)
    print("| Case | Decoding | Tokens/s | Prompts | Tokens/s |\n|---|---|---|---|---|")
    for label in cases:
        cells = [label]
        for times, tokens in (decoding, args.output_len), (prompts, args.input_len):
            ratios = [a / b for a, b in zip(times["no adapter"], times[label], strict=True)]
            rate = args.clients * tokens / statistics.median(times[label])
            cells += [f"{statistics.median(ratios):.2f}", f"{rate:.0f}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
