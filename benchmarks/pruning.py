"""Print what pruning loses, as stock transformers runs each model.

It sets the `prune` pass, alone and in float, against removing the MLP channels with the smallest
weights and repairing nothing. Folders that are already there are scored as they are.
"""

import json
from pathlib import Path

import torch
from quality import print_table, table_parser
from transformers import AutoModelForCausalLM

import quantkit


@torch.no_grad()
def prune_by_magnitude(name: str, channels: int, out: Path) -> None:
    """For models laid out as Llama is. A channel's size is the norm of all its weights."""
    model = AutoModelForCausalLM.from_pretrained(name)
    for layer in model.model.layers:
        gate, up, down = layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj
        sizes = torch.cat([gate.weight, up.weight, down.weight.T], 1).float().norm(dim=1)
        kept = sizes.topk(channels).indices.sort().values
        gate.weight.data, up.weight.data = gate.weight[kept], up.weight[kept]
        down.weight.data = down.weight[:, kept].contiguous()
    model.config.intermediate_size = channels
    model.save_pretrained(out)


def main() -> None:
    parser = table_parser(__doc__)
    parser.add_argument("--samples", type=int, default=32)
    args = parser.parse_args()

    pruned, naive = args.out / "prune-alone", args.out / "magnitude"
    if not (pruned / "config.json").exists():
        recipe = quantkit.Recipe(passes=["prune"])
        quantkit.quantize(args.model, recipe, out=pruned, data=args.data, samples=args.samples)
    if not (naive / "config.json").exists():
        channels = json.loads((pruned / "config.json").read_text())["intermediate_size"]
        prune_by_magnitude(args.model, channels, naive)
    print_table(args.model, [naive, pruned, *args.also], args.text, args.windows)


if __name__ == "__main__":
    main()
