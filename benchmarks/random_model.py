"""Write a float model with random weights in the shape of a published one.

Speed and memory depend on the shape alone, so this stands in for a model that is not at hand.
Its tokenizer is borrowed from another model, which may have fewer tokens.
"""

import json
from pathlib import Path

import torch
from arguments import script_parser
from safetensors.torch import save_file
from torch import Tensor

from quantkit.formats.files import write_json
from quantkit.formats.foreign import INDEX
from quantkit.formats.source import Source
from quantkit.formats.writer import copy_companions
from quantkit.models.model import Model

_NOISE = 1 << 24  # values, of which each weight is a window, since drawing them all takes long
_SHARD_BYTES = 1 << 30


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("config", type=Path, help="a config.json")
    parser.add_argument("-o", "--out", type=Path, required=True)
    parser.add_argument("--layers", type=int, help="keep only so many")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()

    config = json.loads(args.config.read_text(encoding="utf-8"))
    if args.layers:
        text = config.get("text_config") or config
        text["num_hidden_layers"] = args.layers
        for setting in {"layer_types", "layers_block_type", "hybrid_override_pattern"} & {*text}:
            text[setting] = text[setting][: args.layers]
    args.out.mkdir(parents=True)
    copy_companions(Source(args.tokenizer, None).folder, args.out, {"config.json": config})
    model = Model(args.out)
    torch.manual_seed(0)
    noise = (0.02 * torch.randn(2 * _NOISE)).to(model.spec.dtype)

    def draw(shape: tuple[int, ...]) -> Tensor:
        tensor = torch.ones(shape, dtype=noise.dtype)
        for part in tensor.view(-1).split(_NOISE) if len(shape) > 1 else ():
            part.copy_(noise[torch.randint(_NOISE, ()) :][: len(part)])
        return tensor

    homes: dict[str, str] = {}
    shard: dict[str, Tensor] = {}
    shapes = list(model.shapes())
    for name, shape in shapes:
        shard[name] = draw(shape)
        if name == shapes[-1][0] or sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            file = f"model-{len(homes):05}.safetensors"
            save_file(shard, args.out / file, {"format": "pt"})
            homes |= dict.fromkeys(shard, file)
            shard.clear()
    write_json(args.out / INDEX, {"weight_map": homes})


if __name__ == "__main__":
    main()
