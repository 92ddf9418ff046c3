"""Check each recipe's config and tensors with vLLM's own parser and loader, on no GPU.

    python benchmarks/in_vllm.py --python vllm-env/bin/python

`--python` is that of an environment of its own, which has vLLM's wheel: see docs/checkpoints.md.
There vLLM reads the config, builds its model and loads the tensors into it. Its kernels are not
chosen, and nothing is run. The exit status is 1 if it disagrees with what `quantize` reported.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from arguments import script_parser

LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
GPT2 = {"model_type": "gpt2", "n_embd": 256, "n_layer": 1, "n_head": 4}
GPT2 |= {"activation_function": "gelu_pytorch_tanh"}  # which needs none of vLLM's kernels
_WORDS = 256
_MARK = "result:"  # vLLM logs to the same stream


def write_base(folder: Path, settings: dict[str, Any]) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    ends = {"vocab_size": _WORDS, "bos_token_id": 0, "eos_token_id": 1}
    config = transformers.AutoConfig.for_model(**settings, **ends)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(_WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def write_checkpoints(folder: Path) -> dict[str, bool]:
    """By folder, whether the report says that vLLM takes it."""
    import quantkit

    recipes = [path.stem for path in sorted((Path(__file__).parents[1] / "recipes").glob("*.yaml"))]
    cases = [("llama", recipe) for recipe in recipes] + [("gpt2", "int4"), ("gpt2", "smoothquant")]
    write_base(folder / "llama", LLAMA)
    write_base(folder / "gpt2", GPT2)
    (data := folder / "text.txt").write_text(" ".join(f"w{i * i % 251}" for i in range(2048)))
    said = {}
    for base, recipe in cases:
        out = folder / f"{base}-{recipe}"
        options = {"data": data, "samples": 8, "seq_len": 64}
        options |= {"bits": 6} if recipe == "mixed" else {}  # so that fused sites have each width
        result = quantkit.quantize(folder / base, recipe, out=out, **options)
        said[str(out)] = not result.loads_in["vLLM"].startswith("no")
    return said


def load(folder: str) -> str:
    """In vLLM's environment. It raises if a tensor has no parameter, or a parameter no tensor."""
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    config = EngineArgs(folder, enforce_eager=True, max_model_len=64).create_engine_config()
    with set_current_vllm_config(config):
        store = f"file://{Path(folder).with_name('store')}"
        init_distributed_environment(1, 0, store, 0, "gloo")
        ensure_model_parallel_initialized(1, 1)
        torch.set_default_dtype(config.model_config.dtype)
        model = initialize_model(config)
        tensors = get_model_loader(config.load_config).get_all_weights(config.model_config, model)
        loaded = model.load_weights(tensors)
    # vLLM's attention has scales of its own, of which a checkpoint may give two.
    scaled = getattr(config.quant_config, "kv_cache_scheme", None)
    unset = r"\.attn\.(q_scale|._zero_point)$" if scaled else r"\.attn\.._(scale|zero_point)$"
    left = [x for x, _ in model.named_parameters() if x not in loaded and not re.search(unset, x)]
    if left:
        raise ValueError(f"no tensor for {left[0]} and {len(left) - 1} more")
    schemes = {type(x.scheme).__name__ for x in model.modules() if getattr(x, "scheme", None)}
    return ", ".join(sorted(schemes)) or "float"


def load_all(folders: list[str]) -> None:
    from vllm.model_executor.layers.quantization.compressed_tensors import schemes
    from vllm.platforms import current_platform

    # This asks for what only running needs, which the wheel has for GPUs alone.
    type(current_platform).check_and_update_config = lambda *_: None
    # Choosing a kernel asks the GPU, and comes after all that a checkpoint can get wrong.
    for name, module in [*sys.modules.items()]:
        for each in vars(module) if name.startswith(schemes.__name__) else ():
            if each.startswith(("init_", "choose_")) and each.endswith("kernel"):
                setattr(module, each, lambda *_, **__: mock.MagicMock(__name__="no kernel"))
    for folder in folders:
        try:
            result = True, load(folder)
        except Exception as error:
            result = False, f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"
        print(_MARK, json.dumps([folder, *result]), flush=True)


def main() -> int:
    parser = script_parser(__doc__)
    chosen = parser.add_mutually_exclusive_group(required=True)
    chosen.add_argument("--python", type=Path, help="of the environment that has vLLM")
    chosen.add_argument("--load", nargs="+", metavar="FOLDER", help="in that one: check these")
    options = parser.parse_args()
    if options.load:
        os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_NO_USAGE_STATS="1")
        os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        load_all(options.load)
        return 0
    with tempfile.TemporaryDirectory() as name:
        said = write_checkpoints(Path(name))
        command = [options.python, __file__, "--load", *said]
        lines = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout.splitlines()
    results = [json.loads(line.removeprefix(_MARK)) for line in lines if line.startswith(_MARK)]
    agreed = 0
    for folder, loads, detail in results:
        agreed += (right := loads == said[folder])
        outcome = f"{'ok   ' if right else 'WRONG'} {'loads' if loads else 'is refused'}"
        print(f"{Path(folder).name:<26} {outcome}: {detail}")
    print(f"{agreed} of {len(said)} checkpoints do as their reports say.")
    return int(agreed < len(said))


if __name__ == "__main__":
    sys.exit(main())
