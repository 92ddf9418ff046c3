"""Where a checkpoint came from, and how its channels differ from the original's."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.source import read_metadata
from quantkit.formats.tensors import TensorFiles
from quantkit.models.model import Model
from quantkit.models.spec import Attention, Projection, Sublayer

# A safetensors file, named so that loaders which take every *.safetensors pass it by.
SCALES_FILE = "quantkit.scales"


def source_record(model: Model) -> dict[str, Any]:
    """How a metadata file names a model, so that it can be found from any folder."""
    source = model.source
    name = source.name if source.revision else str(source.folder.resolve())
    return {"name": name, "revision": source.revision}


def model_identity(model: Model) -> list[object]:
    """It changes when the model does, and takes no reading of weights."""
    source = model.source
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in source.shards()]
    return [source.config, source.revision or files]


def feeding_rows(sublayer: Sublayer, channels: Tensor) -> Tensor:
    """From a value for each input of `linear_out` to one for each row of v or up."""
    mix = sublayer.mix
    if isinstance(mix, Attention):  # the query heads of one KV head all read the same rows of v
        return channels.view(mix.kv_heads, -1, mix.head_dim)[:, 0].flatten()
    return channels


@dataclass(frozen=True)
class Provenance:
    """What the metadata file of a checkpoint or an adapter says. A float model has none."""

    folder: Path
    metadata: Mapping[str, Any]
    channel_scales: Mapping[str, Tensor]  # by module

    @staticmethod
    def read(folder: Path) -> "Provenance":
        metadata = read_metadata(folder)
        if not metadata.get("channel_scales"):
            return Provenance(folder, metadata, {})
        if not (folder / SCALES_FILE).is_file():
            raise QuantkitError(
                f"{folder} lacks {SCALES_FILE}, the channel scales that were folded into its "
                "weights. Copy or download that file too."
            )
        files = TensorFiles([folder / SCALES_FILE])
        return Provenance(folder, metadata, {name: files.read(name) for name in files.entries})

    @property
    def source(self) -> tuple[str, str | None] | None:
        """The name and revision of the float model."""
        source = self.metadata.get("source")
        if not isinstance(source, dict) or not isinstance(source.get("name"), str):
            return None
        return source["name"], source.get("revision")

    def factors(self, sublayer: Sublayer, since: "Provenance") -> dict[str, tuple[Tensor, Tensor]]:
        """By module, what takes the rows [N, 1] and columns [K] of that relative's to ours."""

        def columns(projection: Projection) -> Tensor:
            ones = torch.ones(projection.inputs)
            ours, theirs = (
                each.channel_scales.get(projection.name, ones) for each in (self, since)
            )
            return ours / theirs

        layers = (projection for site in sublayer.sites for projection in site.projections)
        factors = {p.name: (torch.ones(p.outputs, 1), columns(p)) for p in layers}
        # What multiplies the columns of `linear_out` divides the rows that feed it, which are last.
        rows, _ = factors[sublayer.linear_in.projections[-1].name]
        divisors = feeding_rows(sublayer, columns(sublayer.linear_out.projections[-1]))
        rows[-len(divisors) :, 0] /= divisors
        return factors
