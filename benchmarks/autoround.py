"""Quantize with AutoRound onto the grid of `int4`. `quality.py --also` scores the result.

It is saved as float32 weights that lie on the grid, since the scorer expands them in any case.
"""

import json
from pathlib import Path

import torch
from arguments import script_parser
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

SAMPLE_TOKENS, GROUP_SIZE = 512, 64


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True, help='JSON lines with a "text"')
    parser.add_argument("--batch-size", type=int, default=8, help="Samples in each of 200 steps")
    parser.add_argument("-o", "--out", type=Path, required=True)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    lines = args.data.read_text(encoding="utf-8").splitlines()
    rows = [tokenizer(json.loads(line)["text"]).input_ids[:SAMPLE_TOKENS] for line in lines]
    tuned, _ = AutoRound(
        AutoModelForCausalLM.from_pretrained(args.model),
        tokenizer,
        bits=4,
        group_size=GROUP_SIZE,
        sym=False,
        dataset=[torch.tensor([row]) for row in rows],
        nsamples=len(rows),
        seqlen=SAMPLE_TOKENS,
        batch_size=args.batch_size,
        device_map="cpu",
        enable_torch_compile=False,
    ).quantize()
    plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    weights = tuned.state_dict()
    plain.load_state_dict({name: weights[name] for name in plain.state_dict()})
    plain.save_pretrained(args.out)
    tokenizer.save_pretrained(args.out)


if __name__ == "__main__":
    main()
