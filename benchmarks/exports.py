"""Print a checkpoint's perplexity in quantkit, onnxruntime-genai and llama.cpp, on the same tokens.

The windows are llama-perplexity's: the text's first runs of 512 tokens, each scored on its second
half. Needs the `test` extras, and llama-perplexity on the PATH.
"""

import math
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

import torch
from arguments import script_parser
from libraries import open_genai

from quantkit.kernels.backend import MAX_LOGIT_ROWS, OneSequence
from quantkit.kernels.select import open_backend
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer

WINDOW, SCORED = 512, 255
Predict = Callable[[list[int]], torch.Tensor]  # the logits of the last `SCORED` of these tokens


def perplexity(windows: list[list[int]], predict: Predict) -> float:
    losses = [
        torch.nn.functional.cross_entropy(predict(row[:-1]), torch.tensor(row[-SCORED:])).item()
        for row in windows
    ]
    return math.exp(sum(losses) / len(losses))


def in_quantkit(checkpoint: str, threads: int) -> Predict:
    backend = open_backend(Model(checkpoint), "cpu", threads)
    sequence = OneSequence(backend, WINDOW)

    def predict(tokens: list[int]) -> torch.Tensor:
        hidden = backend.forward([sequence.chunk(tokens, 0, SCORED)])
        return torch.cat([backend.logits(rows).clone() for rows in hidden.split(MAX_LOGIT_ROWS)])

    return predict


def in_genai(folder: str, threads: int) -> Predict:
    genai, model = open_genai(folder, threads)

    def predict(tokens: list[int]) -> torch.Tensor:
        settings = genai.GeneratorParams(model)
        settings.set_search_options(max_length=WINDOW)
        generator = genai.Generator(model, settings)
        generator.append_tokens(tokens)
        return torch.tensor(generator.get_output("logits")[0, -SCORED:])

    return predict


def in_llama_cpp(file: str, text: Path, windows: int, threads: int) -> float:
    options = f"-c {WINDOW} -b {WINDOW} --chunks {windows} -t {threads}".split()
    command = ["llama-perplexity", "-m", file, "-f", text, *options]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    log = done.stdout + done.stderr
    if not (found := re.search(r"PPL = ([\d.]+)", log)):
        raise SystemExit(f"llama-perplexity gave no perplexity. It ended with:\n{log[-500:]}")
    return float(found[1])


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--onnx", help="its export's folder, if ONNX holds the model")
    parser.add_argument("--gguf", required=True, help="its export's file")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()

    tokenizer = Tokenizer(Model(args.checkpoint).source.folder)
    text = args.text.read_bytes().decode()  # llama.cpp keeps carriage returns
    tokens, start = tokenizer.encode(text), tokenizer.encode("")
    windows = [  # llama.cpp puts a BOS in place of each first token, if the model has one
        start + tokens[i * WINDOW + len(start) : (i + 1) * WINDOW] for i in range(args.windows)
    ]
    found = {"quantkit": perplexity(windows, in_quantkit(args.checkpoint, args.threads))}
    if args.onnx:
        found["onnxruntime-genai"] = perplexity(windows, in_genai(args.onnx, args.threads))
    found["llama.cpp"] = in_llama_cpp(args.gguf, args.text, args.windows, args.threads)
    for runtime, value in found.items():
        print(f"{runtime:<20}{value:.3f}  {value / found['quantkit'] - 1:+.2%}")


if __name__ == "__main__":
    main()
