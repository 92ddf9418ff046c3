"""Joining the finished sublayers and the rest of the source into a checkpoint."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save

from quantkit.calibration.sequential import SequentialPipeline
from quantkit.formats import compressed
from quantkit.formats.coding import HEAD
from quantkit.formats.source import write_metadata
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.writer import write_checkpoint
from quantkit.models.identity import ancestor
from quantkit.models.model import Model
from quantkit.models.provenance import SCALES_FILE, Provenance
from quantkit.phrases import name_some
from quantkit.pipeline.plan import Plan

_log = logging.getLogger(__name__)
_DERIVED = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")  # buffers of old models


def assemble(
    folder: Path,
    model: Model,
    plan: Plan,
    layers: SequentialPipeline,
    provenance: Mapping[str, Any],
) -> None:
    stored = model.files.entries
    holders = {name: model.checkpoint.holder(name) for name, _ in model.shapes()}
    known = set(holders.values())
    tied_head = model.stored_name(f"{HEAD}.weight") if model.spec.tied else None
    others = [name for name in stored if name not in known]
    dropped = [name for name in others if name == tied_head or _DERIVED.search(name)]
    foreign = [name for name in others if name not in dropped]
    if dropped:
        _log.info(f"Dropped {name_some(dropped)}, which loaders derive from the config.")
    if foreign:
        _log.info(f"Copied {name_some(foreign)} unquantized: the language model has no such part.")

    # The source may be a float model that an earlier run scaled or pruned.
    earlier, folded = Provenance.read(model.source.folder), TensorFiles(layers.files("scales"))
    scales = dict(earlier.channel_scales)
    scales |= {name: folded.read(name) * scales.get(name, 1) for name in folded.entries}
    if scales:
        (folder / SCALES_FILE).write_bytes(save(scales))

    config = dict(model.source.config)
    config.pop("quantization_config", None)  # that of an MXFP4 source
    if plan.schemes or plan.kv_scales:
        modules = [p.name for p in model.spec.site_projections]
        dense = [module for module in modules if plan.schemes and module not in plan.schemes]
        dense += [p.name for p in model.spec.float_layers]
        ignore = [HEAD, *dense, *model.foreign_modules(foreign)]
        config["quantization_config"] = compressed.write_config(
            plan.schemes, ignore, plan.kv_scales
        )
    metadata = {
        **({"pruned": earlier.metadata["pruned"]} if "pruned" in earlier.metadata else {}),
        **provenance,
        "channel_scales": SCALES_FILE if scales else None,
        "ancestor": ancestor(model),
    }
    write_metadata(folder, metadata)
    replaced = {model.stored_name(f"{module}.weight") for module in plan.schemes}
    replaced |= {holder for name, holder in holders.items() if holder != model.stored_name(name)}
    write_checkpoint(folder, model.source, layers.files("weights"), {*replaced, *dropped}, config)
