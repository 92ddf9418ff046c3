"""Print what each recipe loses, as stock transformers runs it.

Checkpoints that are already in --out are scored as they are, and so is any folder after --also,
such as another quantizer's. Needs the `test` extras.
"""

import math
from argparse import ArgumentParser
from collections.abc import Iterator
from pathlib import Path

import torch
from arguments import script_parser
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import quantkit

WINDOW_TOKENS = 512
# The name of each row's folder, and its options.
ROWS = {
    "rtn": {"recipe": "rtn", "data": None},
    "gptq": {"recipe": "gptq"},
    "awq": {"recipe": "awq"},
    "int4-quick": {"recipe": "int4-quick"},
    "int4": {"recipe": "int4"},
    "int4-self": {"recipe": "int4", "data": None, "samples": 128},
    "mixed": {"recipe": "mixed", "bits": 4.5},
    "fp8-kv": {"recipe": "fp8", "kv": "fp8"},
    "smoothquant": {"recipe": "smoothquant"},
}


def read_windows(model: str, path: Path, count: int) -> torch.Tensor:
    """Evenly spaced through the file."""
    tokenizer, text = (
        PreTrainedTokenizerFast.from_pretrained(model),
        path.read_text(encoding="utf-8"),
    )
    ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    count = min(count, len(ids) // WINDOW_TOKENS)
    if not count:
        raise SystemExit(f"{path} has fewer than {WINDOW_TOKENS} tokens. Give a longer text.")
    return ids.unfold(0, WINDOW_TOKENS, len(ids) // count)[:count]


@torch.no_grad()
def predict(model: str | Path, windows: torch.Tensor) -> Iterator[torch.Tensor]:
    """The log-probabilities of each window's next tokens, in float32."""
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
    for window in windows:
        yield loaded(window[None]).logits[0, :-1].log_softmax(-1)


def table_row(folder: Path, windows: torch.Tensor, original: list[torch.Tensor]) -> str:
    scores = [
        [
            kl_div(q, p, reduction="batchmean", log_target=True),
            nll_loss(q, window[1:]),
            (q.argmax(-1) == p.argmax(-1)).float().mean(),
        ]
        for window, p, q in zip(windows, original, predict(folder, windows), strict=True)
    ]
    kl, loss, top1 = torch.tensor(scores).mean(0).tolist()
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    return f"| {folder.name} | {size / 1e6:.0f} | {kl:.4f} | {math.exp(loss):.2f} | {top1:.1%} |"


def print_table(model: str, folders: list[Path], text: Path, count: int) -> None:
    windows = read_windows(model, text, count)
    original = list(predict(model, windows))
    losses = [nll_loss(p, window[1:]) for window, p in zip(windows, original, strict=True)]
    print(f"The original's perplexity is {torch.stack(losses).mean().exp():.3f}.\n")
    print("| Checkpoint | MB | KL | Perplexity | Same top token |\n|---|---:|---:|---:|---:|")
    for folder in folders:
        print(table_row(folder, windows, original), flush=True)


def table_parser(description: str | None) -> ArgumentParser:
    parser = script_parser(description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", required=True, help="calibration data")
    parser.add_argument("--text", type=Path, required=True, help="other text, to score on")
    parser.add_argument("-o", "--out", type=Path, required=True, help="holds a folder for each row")
    parser.add_argument("--also", nargs="+", type=Path, default=[], help="more folders to score")
    parser.add_argument("--windows", type=int, default=24)
    return parser


def main() -> None:
    parser = table_parser(__doc__)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    args = parser.parse_args()

    folders = {name: args.out / name for name in args.rows}
    for name, folder in folders.items():
        if not (folder / "config.json").exists():
            options = {"data": args.data, "samples": 64} | ROWS[name]
            quantkit.quantize(args.model, out=folder, **options)
    print_table(args.model, [*folders.values(), *args.also], args.text, args.windows)


if __name__ == "__main__":
    main()
