"""What ranks gain on the CPU: throughput, each one's share of the weights, and --sp's memory.

Every process gets one thread. Memory is what Linux finds resident, so it includes all that a rank
keeps beside its weights.
"""

import ctypes
import json
import subprocess
import sys

from arguments import script_parser
from client import Case, serve_command, serving

from quantkit.models.model import Model

PARTS = ("throughput", "weights", "activations")
_NO_HUGE_PAGES = 41  # for prctl. They would round each buffer up to 2 MB
# It prints each rank's memory after imports, loaded and after a prompt; and rank 0's buffers.
_PROBE = """
import json, sys, psutil
from quantkit import LLM, SamplingParams
import quantkit.runtime.parallel.start
from quantkit.runtime.startup import EngineConfig

def resident():
    ranks = psutil.Process(), *psutil.Process().children()
    return [(each.memory_info().rss - each.memory_info().shared) for each in ranks]

model, length, layout = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
EngineConfig(model).model
bare = resident()
layout |= {"speculate": "off"}
with LLM(model, device="cpu", threads=1, max_model_len=length + 1, **layout) as llm:
    llm.generate([0], SamplingParams(max_tokens=1))
    loaded = resident()
    llm.generate([1 + i % 200 for i in range(length)], SamplingParams(max_tokens=1))
    backend = llm._sync.engine.worker.backend
    body = (backend._stage.backend if layout else backend)._body
    print(json.dumps([bare, loaded, resident(), [body.buffer_bytes]]))
"""


def probe(model: str, length: int, **layout: object) -> list[list[int]]:
    command = [sys.executable, "-c", _PROBE, model, str(length), json.dumps(layout)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def throughput(model: str, case: Case, layouts: list[str], repeats: int) -> None:
    vocabulary, rates = Model(model).spec.vocabulary, []
    for layout in ["", *layouts]:
        command = serve_command(model, "--device", "cpu", "--threads", "1", *layout.split())
        with serving(command, case.clients, vocabulary) as timer:
            rates.append(max(timer(case) for _ in range(repeats)))
        name, gain = layout or "one process", rates[-1] / rates[0]
        print(f"{name}: {rates[-1]:.1f} tokens a second, {gain:.2f} times", flush=True)


def weights(model: str) -> None:
    """Rank 0 also holds the tokenizer, as one process does."""
    (bare,), (alone,), *_ = probe(model, 16)
    print(f"one process: {(alone - bare) / 1e6:.0f} MB beyond its imports", flush=True)
    for option in ("tp", "pp"):
        held = [each - bare for each in probe(model, 16, **{option: 2})[1]]
        shares = (f"{each / 1e6:.0f} MB ({each / (alone - bare):.0%})" for each in held)
        print(f"--{option} 2:", " and ".join(shares), flush=True)


def activations(model: str, length: int) -> None:
    """Both runs hold the same weights and cache, so what differs is their activations."""
    for sp in (False, True):
        _, _, ranks, (buffers,) = probe(model, length, tp=2, sp=sp)
        held = " and ".join(f"{each / 1e6:.1f}" for each in ranks)
        name = f"--tp 2{' --sp' * sp}"
        print(f"{name}: {buffers / 1e6:.1f} MB of buffers, {held} MB resident", flush=True)


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--layout", action="append", help="as --layout='--tp 2'  [default: --pp 2]")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--input-len", type=int, default=64)
    parser.add_argument("--output-len", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=1, help="the best counts")
    parser.add_argument("--long-prompt", type=int, default=528, help="tokens, for the activations")
    args = parser.parse_args()
    if "throughput" in args.parts:
        case = Case(args.clients, args.input_len, args.output_len)
        throughput(args.model, case, args.layout or ["--pp 2"], args.repeats)
    ctypes.CDLL(None).prctl(_NO_HUGE_PAGES, 1, 0, 0, 0)  # its children inherit that
    if "weights" in args.parts:
        weights(args.model)
    if "activations" in args.parts:
        activations(args.model, args.long_prompt)


if __name__ == "__main__":
    main()
