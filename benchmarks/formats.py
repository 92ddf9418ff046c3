"""Time the CPU kernels on each weight format, as ratios to int4.

The model is the body of a random Llama, with layers the size of SmolLM2-1.7B's. The formats take
turns at every step, so none finds its weights in the cache, and each keeps its best time.
"""

import time
from collections import defaultdict
from functools import cache

import torch
from arguments import script_parser
from rich.console import Console
from rich.table import Table
from torch import Tensor

from quantkit.formats.weight import MXFP4, NVFP4, QuantizedWeight, Scheme
from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.cache import PagedCache
from quantkit.kernels.cpu.program import Program
from quantkit.kernels.cpu.threads import default_threads
from quantkit.kernels.graph import trace_body
from quantkit.models import layers
from quantkit.models.families import read_family
from quantkit.models.ops import Chunk
from quantkit.models.spec import ModelSpec
from quantkit.models.weights import Linear

FORMATS: dict[str, Scheme | None] = {
    **{f"int{bits}": Scheme(bits, symmetric=False, group_size=64) for bits in (2, 3, 4, 5, 6, 8)},
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
    "fp8": Scheme(8, "float"),
    "fp8-block": Scheme(8, "float", group_size=128, block_rows=128),
    "bf16": None,
}
ROWS = {"decode": 1, "batch": 8, "prefill": 128}
_WIDTH, _BLOCKS = 2048, 8
_CONFIG = {
    "model_type": "llama",
    "hidden_size": _WIDTH,
    "intermediate_size": 4 * _WIDTH,
    "num_attention_heads": 32,
    "vocab_size": 256,
}


@cache  # every layer has the same weights, which are packed apart
def _random_layer(scheme: Scheme | None, outputs: int, inputs: int) -> Linear:
    some = torch.randn(64, inputs)
    if scheme is None:
        return Linear((some / 64).bfloat16().repeat(outputs // 64, 1))
    number, groups = scheme.number, (outputs, inputs // (scheme.group_size or inputs))
    codes = number.round_((some * number.high / 2).clamp(number.low, number.high)).to(number.dtype)
    scales, zeros = torch.full(groups, 2**-9), torch.zeros(groups, dtype=torch.int8)
    overall = torch.ones(outputs, 1) if scheme.is_nvfp4 else None
    codes = codes.repeat(outputs // 64, 1)
    return Linear(QuantizedWeight(codes, scales, zeros, scheme, global_scale=overall))


class RandomWeights:
    def __init__(self, scheme: Scheme | None) -> None:
        self._scheme = scheme

    def tensor(self, name: str) -> Tensor:
        return torch.ones(_WIDTH)

    def table(self, table: layers.Table) -> Tensor:
        return torch.randn(table.rows, table.width)

    def scheme(self, projection: layers.Projection) -> Scheme | None:
        return self._scheme

    def input_scale(self, projection: layers.Projection) -> float:
        raise ValueError("no format here has static activations")

    def linear(self, projection: layers.Projection) -> Linear:
        return _random_layer(self._scheme, projection.outputs, projection.inputs)


def _compile(spec: ModelSpec, scheme: Scheme | None, build: str) -> Program:
    scales = [(1.0, 1.0)] * len(spec.attentions)
    kv_cache = PagedCache(spec.attentions, "float", scales, spec.vocabulary, spec.context)
    kv_cache.allocate(_BLOCKS)
    common = RandomWeights(scheme), library.load(build), max(ROWS.values()), kv_cache
    program = Program(trace_body(spec), *common)
    _random_layer.cache_clear()
    return program


def _best_seconds(
    programs: dict[str, Program], rows: int, threads: int, seconds: float
) -> dict[str, float]:
    chunks, deadline = [Chunk(range(rows), 0, range(_BLOCKS))], time.perf_counter() + seconds
    times = defaultdict(list)
    while not times or time.perf_counter() < deadline:
        for name, program in programs.items():
            start = time.perf_counter()
            program.run(rows, threads, chunks)
            times[name].append(time.perf_counter() - start)
    return {name: min(each) for name, each in times.items()}


def main() -> None:
    parser, builds = script_parser(__doc__), library.available()
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--build", choices=builds, default=builds[0])
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--seconds", type=float, default=30, help="for each count of rows")
    args = parser.parse_args()

    spec = read_family(_CONFIG | {"num_hidden_layers": args.layers}, None).spec()
    names = [name for name in FORMATS if name in ("int4", *args.formats)]
    programs = {name: _compile(spec, FORMATS[name], args.build) for name in names}
    best = {
        case: _best_seconds(programs, rows, args.threads, args.seconds)
        for case, rows in ROWS.items()
    }
    weights = sum(layer.inputs * layer.outputs for layer in spec.site_projections)
    table = Table("format", "bits a weight", "GB/s", *ROWS, box=None)
    for name, program in programs.items():
        size = sum(packed.weights.nbytes for packed in program.packed)
        ratios = (f"{found['int4'] / found[name]:.2f}" for found in best.values())
        reading = size / best["decode"][name] / 1e9
        table.add_row(name, f"{8 * size / weights:.2f}", f"{reading:.1f}", *ratios)
    rates = ", ".join(f"{case} {ROWS[case] / best[case]['int4']:.0f}" for case in ROWS)
    about = f"{weights / 1e6:.0f}M weights, {args.build} kernels, --threads {args.threads}."
    Console(markup=False).print(table, f"{about} int4 in tokens/s: {rates}.")


if __name__ == "__main__":
    main()
