"""Joining the finished sublayers and the rest of the source into a checkpoint."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save, save_file
from torch import nn

from quantkit.calibration.sequential import SequentialPipeline
from quantkit.formats.coding import HEAD
from quantkit.formats.inventory import DERIVED
from quantkit.formats.source import write_metadata
from quantkit.formats.table import write_config
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.weight import Scheme
from quantkit.formats.writer import write_checkpoint
from quantkit.models.general.model import GeneralModel
from quantkit.models.identity import ancestor
from quantkit.models.in_transformers import must_dequantize
from quantkit.models.model import Model
from quantkit.models.provenance import SCALES_FILE, Provenance
from quantkit.phrases import name_some
from quantkit.pipeline.plan import Plan

_log = logging.getLogger(__name__)


class Layout(NamedTuple):
    """How the source's tensors and modules reach the checkpoint."""

    replaced: set[str]  # of the stored tensors, as are the next two
    dropped: list[str]
    foreign: list[str]  # which are copied
    converted: list[str]  # float tensors that are written as transformers makes them on loading
    schemes: Mapping[str, Scheme]  # by all the names that the config gives them
    ignore: list[str]


def _sort_out(others: Sequence[str], tied_head: str | None = None) -> tuple[list[str], list[str]]:
    """Of the stored tensors that the model does not read, those to drop and those to copy."""
    dropped = [name for name in others if name == tied_head or DERIVED.search(name)]
    return dropped, [name for name in others if name not in dropped]


def _family_layout(model: Model, plan: Plan) -> Layout:
    holders = {name: model.checkpoint.holder(name) for name, _ in model.shapes()}
    known = set(holders.values())
    tied_head = model.stored_name(f"{HEAD}.weight") if model.spec.tied else None
    dropped, foreign = _sort_out([x for x in model.files.entries if x not in known], tied_head)
    modules = [p.name for p in model.spec.site_projections]
    dense = [module for module in modules if plan.schemes and module not in plan.schemes]
    dense += [p.name for p in model.spec.float_layers]
    replaced = {model.stored_name(f"{module}.weight") for module in plan.schemes}
    replaced |= {holder for name, holder in holders.items() if holder != model.stored_name(name)}
    ignore = [HEAD, *dense, *model.foreign_modules(foreign)]
    return Layout(replaced, dropped, foreign, [], plan.schemes, ignore)


def _general_layout(model: GeneralModel, plan: Plan) -> Layout:
    checkpoint, spec = model.checkpoint, model.spec
    dropped, foreign = _sort_out(checkpoint.unread)
    written = {vector.name for sublayer in spec.sublayers for vector in sublayer.vectors}
    written |= {f"{p.name}.{key}" for p in spec.site_projections for key in ("weight", "bias")}
    written |= {stack.name for stack in checkpoint.stacks}
    replaced = {key for name in written for key in checkpoint.holders(name)}
    converted = [name for name in checkpoint.rewritten(replaced) if name not in written]
    replaced |= {key for name in converted for key in checkpoint.holders(name)}
    linears = [name for name, x in model.skeleton.modules.items() if isinstance(x, nn.Linear)]
    linears += [p.name for site in spec.sites if site.experts for p in site.projections]
    linears += spec.routers  # which are Linears to vLLM
    dense = [each for x in linears if x not in plan.schemes for each in model.config_names(x)]
    ignore = list(dict.fromkeys([HEAD, *dense, *model.foreign_modules(foreign)]))
    schemes = {each: x for name, x in plan.schemes.items() for each in model.config_names(name)}
    return Layout(replaced, dropped, foreign, converted, schemes, ignore)


def lay_out(model: Model, plan: Plan) -> Layout:
    if isinstance(model, GeneralModel):
        return _general_layout(model, plan)
    return _family_layout(model, plan)


def assemble(
    folder: Path,
    model: Model,
    plan: Plan,
    layers: SequentialPipeline,
    tables: Sequence[Path],
    provenance: Mapping[str, Any],
) -> None:
    layout, patches = lay_out(model, plan), [*layers.files("weights"), *tables]
    if layout.dropped:
        _log.info(f"Dropped {name_some(layout.dropped)}, which loaders derive from the config.")
    if foreign := layout.foreign:
        _log.info(f"Copied {name_some(foreign)} unquantized: the language model has no such part.")
    for number, name in enumerate(layout.converted):
        patches.append(path := layers.folder / f"converted-{number}.weights")
        save_file({name: model.checkpoint.tensor(name).contiguous()}, path)

    # The source may be a float model that an earlier run scaled or pruned.
    earlier, folded = Provenance.read(model.source.folder), TensorFiles(layers.files("scales"))
    scales = dict(earlier.channel_scales)
    scales |= {name: folded.read(name) * scales.get(name, 1) for name in folded.entries}
    if scales:
        (folder / SCALES_FILE).write_bytes(save(scales))

    config = dict(model.source.config)
    config.pop("quantization_config", None)  # that of an MXFP4 source
    if plan.schemes or plan.kv_scales:
        names, tied = [table.name for table in plan.spec.tables], plan.spec.tied
        config["quantization_config"] = write_config(
            layout.schemes, names, tied, layout.ignore, plan.kv_scales
        )
        if must_dequantize(model.spec, plan.schemes):
            config["quantization_config"]["dequantize"] = True
    metadata = {
        **({"pruned": earlier.metadata["pruned"]} if "pruned" in earlier.metadata else {}),
        **provenance,
        "channel_scales": SCALES_FILE if scales else None,
        "ancestor": ancestor(model),
    }
    write_metadata(folder, metadata)
    write_checkpoint(folder, model.source, patches, {*layout.replaced, *layout.dropped}, config)
