"""Check the GPU kernels at Llama-3-8B's shape, then time them beside cuBLAS, SDPA and transformers.

    python benchmarks/gpu.py
    python benchmarks/gpu.py --device cpu    # a dry run: a tiny shape, in Triton's interpreter

Experts have the shape of Qwen3-30B-A3B's, and recurrent layers have sizes of their own.
It runs from a bare checkout, on random weights. It needs 24 GB on the GPU, and 6 GB in TMPDIR.
The exit status is 1 if a result is wrong. A missed target is only reported.
"""

import os
import sys
import warnings
from pathlib import Path

from arguments import script_parser

PARTS = ("rows", "linear", "attention", "experts", "recurrent", "decode", "quantize")


def main() -> int:
    parser = script_parser(__doc__)
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N, or cpu for a dry run")
    parser.add_argument("--dtype", default="bfloat16", choices=("bfloat16", "float16"))
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    options = parser.parse_args()
    if options.device == "cpu":  # Triton reads this when it is imported
        os.environ.update(TRITON_INTERPRET="1", QUANTKIT_KERNELS="triton")
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # of padding
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

    import torch
    from gpu_parts import attention, decode, experts, layers, quantizing, recurrent
    from gpu_parts.bench import Bench

    from quantkit.errors import QuantkitError
    from quantkit.kernels.gpu.target import Target
    from quantkit.kernels.select import serving_device

    try:
        target = Target.of(serving_device(options.device))
    except QuantkitError as error:
        parser.error(str(error))
    if target.interpreted and options.device != "cpu":
        parser.error("There is no GPU here. For a dry run, give --device cpu.")
    bench = Bench(target, getattr(torch, options.dtype))
    parts = layers.rows, layers.linear, attention.run, experts.run, recurrent.run, decode.run
    parts += (quantizing.run,)
    torch.manual_seed(0)
    with target.current(), torch.no_grad():
        for name, part in zip(PARTS, parts, strict=True):
            if name in options.only:
                part(bench)
    return bench.conclude()


if __name__ == "__main__":
    sys.exit(main())
