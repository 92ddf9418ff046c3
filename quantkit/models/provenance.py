"""Where a checkpoint came from, and how its channels differ from the original's."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.source import read_metadata
from quantkit.formats.tensors import TensorFiles, is_finite
from quantkit.models.blocks.base import OutputRows
from quantkit.models.layers import Projection
from quantkit.models.spec import Sublayer

# A safetensors file, named so that loaders which take every *.safetensors pass it by.
SCALES_FILE = "quantkit.scales"


@dataclass(frozen=True)
class Provenance:
    """What the metadata file of a checkpoint or an adapter says. A float model has none."""

    folder: Path
    metadata: Mapping[str, Any]
    channel_scales: Mapping[
        str, Tensor
    ]  # by module, or by the pooled site of modules that share them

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
        scales = {name: files.read(name) for name in files.entries}
        for name, each in scales.items():
            if not (each.is_floating_point() and is_finite(each) and each.float().all()):
                raise QuantkitError(
                    f"{folder / SCALES_FILE} is damaged: the scales of {name} are not all finite "
                    "floats other than 0. Copy or download that file again."
                )
        return Provenance(folder, metadata, scales)

    @property
    def source(self) -> tuple[str, str | None] | None:
        """The name and revision of the float model."""
        source = self.metadata.get("source")
        if not isinstance(source, dict) or not isinstance(source.get("name"), str):
            return None
        return source["name"], source.get("revision")

    def factors(self, sublayer: Sublayer, since: "Provenance") -> dict[str, tuple[Tensor, Tensor]]:
        """By module, what takes the rows [N, 1] and columns [K] of that relative's to ours."""

        pooled = (site for site in sublayer.block.calibrated if site.pooled)
        shared = {projection.name: site.name for site in pooled for projection in site.projections}

        def columns(projection: Projection) -> Tensor:
            ones, name = torch.ones(projection.inputs), shared.get(projection.name, projection.name)
            ours, theirs = (each.channel_scales.get(name, ones) for each in (self, since))
            return ours / theirs

        layers = [projection for site in sublayer.sites for projection in site.projections]
        layers += sublayer.block.float_layers
        factors = {p.name: (torch.ones(p.outputs, 1), columns(p)) for p in layers}
        for site in sublayer.sites:  # what multiplies its columns divides the rows that feed it
            if isinstance(target := sublayer.fold_target(site), OutputRows):
                rows, _ = factors[target.projection.name]
                rows[-target.count :, 0] /= target.by_row(columns(site.projections[-1]))
        return factors
