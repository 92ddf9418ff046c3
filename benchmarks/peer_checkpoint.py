"""Quantize with llm-compressor 0.15, to compare with the recipe of the same name.

Run it in an environment of its own, as llm-compressor needs other versions than quantkit does.
`quality.py --also` scores the result.
"""

import json
from pathlib import Path
from typing import Any

from arguments import script_parser

SAMPLE_TOKENS, GROUP_SIZE = 512, 64


def modifiers(recipe: str) -> list[Any]:
    from llmcompressor.modifiers.quantization import GPTQModifier, QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.modifiers.transform.smoothquant import SmoothQuantModifier

    body = {"targets": "Linear", "ignore": ["lm_head"]}
    grid = {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": GROUP_SIZE}
    int4 = body | {"config_groups": {"int4": {"targets": ["Linear"], "weights": grid}}}
    if recipe == "gptq":
        return [GPTQModifier(**int4)]
    if recipe == "awq":
        return [AWQModifier(), QuantizationModifier(**int4)]
    if recipe == "smoothquant":
        return [SmoothQuantModifier(smoothing_strength=0.8), GPTQModifier(scheme="W8A8", **body)]
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    return [QuantizationModifier(scheme="FP8_DYNAMIC", kv_cache_scheme=cache, **body)]


def quantize(name: str, recipe: str, data: Path, out: Path) -> None:
    import torch
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    if not torch.cuda.is_available():  # its AWQ pins memory, which only a GPU allows
        torch.Tensor.pin_memory = lambda tensor: tensor
    tokenizer = PreTrainedTokenizerFast.from_pretrained(name)
    texts = [json.loads(line)["text"] for line in data.read_text(encoding="utf-8").splitlines()]
    samples = Dataset.from_dict(dict(tokenizer(texts, truncation=True, max_length=SAMPLE_TOKENS)))
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    sizes = {"num_calibration_samples": len(texts), "max_seq_length": SAMPLE_TOKENS}
    oneshot(model=model, recipe=modifiers(recipe), dataset=samples, **sizes)
    model.save_pretrained(out, save_compressed=True)
    tokenizer.save_pretrained(out)


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("recipe", choices=("gptq", "awq", "smoothquant", "fp8-kv"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", type=Path, required=True, help='JSON lines with a "text"')
    parser.add_argument("-o", "--out", type=Path, required=True)
    args = parser.parse_args()
    quantize(args.model, args.recipe, args.data, args.out)


if __name__ == "__main__":
    main()
