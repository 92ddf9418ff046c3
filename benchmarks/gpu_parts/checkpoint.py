"""A checkpoint of random weights, with a tokenizer whose words are w0, w1 and so on."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from gpu_parts.bench import Bench
from quantkit.formats import compressed
from quantkit.formats.files import write_json
from quantkit.formats.foreign import INDEX
from quantkit.formats.weight import Scheme
from quantkit.models.families import read_family


def write_checkpoint(
    bench: Bench, folder: Path, config: dict[str, Any], scheme: Scheme | None
) -> None:
    spec, homes = read_family(config, None).spec(), dict[str, str]()
    folder.mkdir(exist_ok=True)

    def save(norm: str, tensors: dict[str, Tensor]) -> None:
        tensors[f"{norm}.weight"] = torch.ones(spec.width, dtype=bench.dtype)
        file = f"model-{len(homes)}.safetensors"
        save_file({name: tensor.cpu() for name, tensor in tensors.items()}, folder / file)
        homes.update(dict.fromkeys(tensors, file))

    for sublayer in spec.sublayers:
        tensors = {}
        for layer in sublayer.projections:
            weight = bench.weight(layer, scheme)
            parts = {"weight": weight} if isinstance(weight, Tensor) else compressed.encode(weight)
            tensors |= {f"{layer.name}.{key}": part for key, part in parts.items()}
        save(sublayer.norm.name, tensors)
    table, head = spec.embedding.tokens, spec.head.projection
    ends = {
        f"{table.name}.weight": bench.normal(table.rows, table.width, dtype=bench.dtype),
        f"{head.name}.weight": bench.weight(head, None),
    }
    save(spec.head.norm.name, ends)
    if scheme:
        schemes = {each.name: scheme for each in spec.site_projections}
        quantization = compressed.write_config(schemes, [head.name], kv_scales=False)
        config = config | {"quantization_config": quantization}
    write_json(folder / INDEX, {"weight_map": homes})
    write_json(folder / "config.json", config)
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(spec.vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
