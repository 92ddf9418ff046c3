"""Time `quantkit serve` from a client's side, beside other servers and libraries.

They take turns, one running at a time, and each keeps its best round. A --peer is any
OpenAI-compatible server that takes token ids and `ignore_eos`. In its command, {port} and
{clients} are filled in. docs/performance.md has examples.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, astuple
from functools import cache
from itertools import groupby
from pathlib import Path

from arguments import script_parser
from ceilings import Ceilings, measure_ceilings
from client import ALL_CASES, CASES, Timer, serve_command, serving
from libraries import LIBRARIES, running
from rich.console import Console
from rich.table import Table

from quantkit.kernels.cpu.packing import packed_bytes
from quantkit.kernels.cpu.threads import default_threads
from quantkit.kernels.served import ServedWeights
from quantkit.models.layers import Projection
from quantkit.models.model import Model

Start = Callable[[str, int], AbstractContextManager[Timer]]  # a runtime, for so many clients
Rates = dict[str, dict[str, float]]  # tokens a second, by runtime and case


def ceiling_rates(model: Model, ceilings: Ceilings) -> dict[str, float]:
    """Each case's rate if its steps took no longer than their reads or their linear layers."""
    spec, weights = model.spec, ServedWeights(model)

    def size(layer: Projection) -> float:
        scheme = weights.scheme(layer)
        each = packed_bytes(scheme, layer.inputs) if scheme else spec.dtype.itemsize
        return each * layer.inputs * layer.outputs

    routers = (layer for sublayer in spec.sublayers for layer in sublayer.block.float_layers)
    dense = (layer for site in spec.sites if not site.experts for layer in site.projections)
    dense_bytes = sum(map(size, [*routers, *dense, spec.head.projection]))
    kv_bytes = sum(2 * attention.kv_width for attention in spec.attentions)
    state_bytes = sum(layer.state_bytes for layer in spec.stateful)
    products = spec.active_parameters

    def weight_bytes(rows: int) -> float:
        """Of experts, those that so many tokens reach, if each is as likely as any other."""
        total = dense_bytes
        for block in spec.experts:
            count, one = len(block.routed), block.routed[0]
            reached = count * (1 - (1 - block.routing.top_k / count) ** rows)
            total += reached * sum(size(layer) for site in one.sites for layer in site.projections)
        return total

    def step(rows: int, outputs: int, cached: int) -> float:
        multiplying = rows * products + outputs * spec.width * spec.vocabulary
        kept = cached * kv_bytes + outputs * state_bytes
        reading = (weight_bytes(rows) + kept) / ceilings.bytes_per_second
        return max(reading, multiplying / ceilings.multiply_adds_per_second)

    rates = {}
    for name, case in ALL_CASES.items():
        n, prompt, output = case.clients, case.prompt, case.output
        first = step(n * prompt, n, 0)
        rest = sum(step(n, n, n * (prompt + i)) for i in range(1, output))
        rates[name] = case.rate(first, first + rest)
    return rates


def _run_round(start: Start, best: Rates, repeats: int) -> None:
    """Raise the rates in `best` where this round beats them."""
    for runtime, found in best.items():
        for clients, names in groupby(found, lambda name: ALL_CASES[name].clients):
            with start(runtime, clients) as timer:
                for name in names:
                    rates = [timer(ALL_CASES[name]) for _ in range(repeats)]
                    print(runtime, name, *(f"{rate:.1f}" for rate in rates), file=sys.stderr)
                    found[name] = max(found[name], statistics.median(rates))


def print_table(best: Rates, ceilings: Ceilings, limits: dict[str, float]) -> None:
    ours = best["quantkit"]
    table = Table("tokens/s", *ours, box=None)
    for runtime, found in best.items():
        table.add_row(runtime, *(f"{rate:.1f}" for rate in found.values()))
    table.add_row("share of ceiling", *(f"{ours[case] / limits[case]:.0%}" for case in ours))
    Console(markup=False).print(table, f"Ceilings: {ceilings}.")


def _pair(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{text!r} needs a name, then =, then a value")
    return name, value


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model", help="a checkpoint for quantkit")
    parser.add_argument("--peer", action="append", type=_pair, default=[], metavar="NAME=COMMAND")
    parser.add_argument(
        "--library",
        action="append",
        type=_pair,
        default=[],
        metavar="NAME=MODEL",
        help=f"one that is installed, of: {', '.join(LIBRARIES)}",
    )
    parser.add_argument("--cases", nargs="+", choices=ALL_CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3, help="a round takes their median")
    parser.add_argument(
        "--together",
        action="store_true",
        help="keep them all loaded, so that many short rounds can follow a noisy machine",
    )
    parser.add_argument("--busy", type=int, default=0, metavar="N", help="run beside N busy loops")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rates here")
    args = parser.parse_args()

    libraries = dict(args.library)
    if unknown := libraries.keys() - LIBRARIES.keys():
        parser.error(f"there is no library {unknown.pop()}. Use one of: {', '.join(LIBRARIES)}")
    model = Model(args.model)
    # Answers to random prompts repeat themselves, which would flatter lookup.
    ours = serve_command(args.model, "--device", "cpu", "--speculate", "off")
    commands = {"quantkit": ours} | dict(args.peer)

    def start(runtime: str, clients: int) -> AbstractContextManager[Timer]:
        if runtime in commands:
            return serving(commands[runtime], clients, model.spec.vocabulary)
        return running(runtime, libraries[runtime], default_threads(), model.spec.vocabulary)

    with ExitStack() as loaded:
        for _ in range(args.busy):
            loop = loaded.enter_context(subprocess.Popen([sys.executable, "-c", "while True: 0"]))
            loaded.callback(loop.kill)

        @cache
        def keep(runtime: str, clients: int) -> AbstractContextManager[Timer]:
            return nullcontext(loaded.enter_context(start(runtime, clients)))

        best = {runtime: dict.fromkeys(args.cases, 0.0) for runtime in (*commands, *libraries)}
        seen = []
        for _ in range(args.rounds):
            seen.append(measure_ceilings())
            _run_round(keep if args.together else start, best, args.repeats)

    ceilings = Ceilings(*map(max, zip(*map(astuple, seen), strict=True)))
    print_table(best, ceilings, ceiling_rates(model, ceilings))
    if args.json:
        args.json.write_text(json.dumps({"rates": best, "ceilings": asdict(ceilings)}, indent=2))


if __name__ == "__main__":
    main()
