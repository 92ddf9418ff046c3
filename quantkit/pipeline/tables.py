"""Quantizing the embedding and the head. They go first, so that the layers make up for them."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from quantkit.calibration.activations import BATCH_TOKENS, batch_rows, spread_rows
from quantkit.calibration.runner import run_unchanged
from quantkit.calibration.sequential import Calibration
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.errors import QuantkitError
from quantkit.formats import compressed
from quantkit.formats.coding import Coding
from quantkit.formats.files import sync
from quantkit.formats.layouts import written_layout
from quantkit.formats.table import PackedTable
from quantkit.formats.tensors import TensorFiles, is_finite
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.general.model import GeneralModel
from quantkit.models.layers import Projection, Site
from quantkit.models.model import Model
from quantkit.models.ops import normalize
from quantkit.models.spec import ModelSpec
from quantkit.passes.clip import Clip, search_grid
from quantkit.passes.problem import Factor, Problem
from quantkit.passes.rounding import Gptq, Rtn
from quantkit.pipeline.dtypes import scale_dtype
from quantkit.pipeline.schemes import fit_scheme
from quantkit.recipe import RecipeSettings

_log = logging.getLogger(__name__)
SLICE_WEIGHTS = 1 << 23  # of a table, in float32 at a time
_SLICE_MULTIPLE = 32  # rows, whose zero points fill whole words at any width
_HESSIAN_TOKENS = 8192  # or twice the width, if that is more
# GPTQ's feedback enlarges a row's error, which does no harm in a head but does in an embedding.
_DAMPING, _TIED_DAMPING = 0.08, 0.2


class RoundedTables(NamedTuple):
    """Only the driver can read them."""

    patches: list[Path]  # their tensors, under the names to store
    embedding: PackedTable | None


def table_layers(spec: ModelSpec) -> list[Projection]:
    """The matrices outside the layers that can be quantized. A tied pair is one."""
    tables = [spec.embedding.tokens, *([spec.per_layer.table] if spec.per_layer else [])]
    return list(dict.fromkeys([*(table.projection for table in tables), spec.head.projection]))


def table_schemes(model: Model, recipe: RecipeSettings) -> dict[str, Scheme]:
    """By module, for the recipe's `embedding` and `head`."""
    spec, embedding, head = model.spec, recipe.embedding, recipe.head
    if isinstance(model, GeneralModel) and (embedding or head):
        raise model.refuse("Quantizing the embedding or the head")
    if spec.tied and head != embedding:
        key = "head" if head else "embedding"
        _log.info(f"The embedding and the head are one matrix, which takes the scheme of `{key}`.")
    of_head = head or (embedding if spec.tied else None)
    chosen = dict.fromkeys(table_layers(spec), embedding) | {spec.head.projection: of_head}
    return {
        layer.name: fit_scheme(settings, [Site(layer.name, (layer,))])
        for layer, settings in chosen.items()
        if settings
    }


def _observe_head(model: Model, calibration: Calibration) -> Statistics:
    """What the float model's head reads, on a few of the samples."""
    rows, workspace, group, progress = calibration
    spec, device = model.spec, group.device
    rows = spread_rows(rows, max(_HESSIAN_TOKENS, 2 * spec.width))
    statistics = Statistics(spec.width, 0, sum(map(len, rows)), StatsLevel.HESSIAN, device)
    (folder := workspace.folder / "head").mkdir(exist_ok=True)
    batches, depth = batch_rows(rows, BATCH_TOKENS, device), len(spec.sublayers)
    for done, cache in enumerate(run_unchanged(model, batches, folder, device)):
        progress("Observing the head", done, depth)
        if done == depth:
            ops = ReferenceOps(model.load(spec.head, device=device), device=device)
            for hidden in cache:
                statistics.add(normalize(ops, spec.head.norm, hidden))
        cache.clear()
    return statistics


def _damping(inputs: Statistics, tied: bool) -> float:
    """Of the Hessian's mean diagonal, which a few huge channels can own, as they do in GPT-2."""
    energy = inputs.hessian().diagonal()
    typical = (energy.median() / energy.mean()).nan_to_num(1).sqrt().item()
    return (_TIED_DAMPING if tied else _DAMPING) * typical


def _round(
    model: Model, layer: Projection, scheme: Scheme, inputs: Statistics | None, device: torch.device
) -> Iterator[QuantizedWeight]:
    """A slice of rows at a time. With no `inputs`, every column counts the same."""
    dtype = scale_dtype(model, [layer])
    damping = _damping(inputs, model.spec.tied) if inputs else 0
    size = max(1, SLICE_WEIGHTS // layer.inputs // _SLICE_MULTIPLE) * _SLICE_MULTIPLE
    factor: Factor | None = None
    for start in range(0, layer.outputs, size):
        stored = model.tensor(f"{layer.name}.weight")  # anew, so that its pages can leave memory
        weight = stored[start : start + size].to(device, torch.float32, copy=True)
        if not is_finite(weight):
            raise QuantkitError(
                f"{layer.name}.weight in {model.source.name} holds NaN or infinity. "
                "Copy or download the model again."
            )
        problem = Problem(
            layer.name, weight, scheme, dtype, inputs, None, False, damping, act_order=True
        )
        if inputs:
            problem.factor = factor = factor or problem.factor
            Clip(signed=True).apply(problem)
            Gptq().apply(problem)
        else:
            search_grid(problem, None, Tensor.square_, signed=True)
            Rtn().apply(problem)
        assert problem.result
        yield problem.result


def _write_table(
    path: Path,
    model: Model,
    layer: Projection,
    slices: Iterator[QuantizedWeight],
    report: Callable[[int, int], object],
) -> None:
    parts: dict[str, list[Tensor]] = {}
    report(done := 0, layer.outputs)
    for weight in slices:
        for key, tensor in compressed.encode(weight).items():
            parts.setdefault(key, []).append(tensor.cpu())
        report(done := done + len(weight.codes), layer.outputs)
    tensors = {key: torch.cat(parts.pop(key)) for key in list(parts)}
    if "weight_shape" in tensors:
        tensors["weight_shape"] = torch.tensor([layer.outputs, layer.inputs])
    save_file({model.stored_name(f"{layer.name}.{k}"): x for k, x in tensors.items()}, path)
    sync(path)


def _read_table(path: Path, model: Model, layer: Projection, scheme: Scheme) -> PackedTable:
    files, layout = TensorFiles([path]), written_layout(scheme)
    sizes = layer.outputs, layer.inputs
    coding = Coding(scheme, layout.shapes(*sizes), partial(layout.unpack, *sizes))
    return PackedTable.read(
        coding, layer.inputs, lambda key: files.read(model.stored_name(f"{layer.name}.{key}"))
    )


def quantize_tables(
    model: Model, schemes: Mapping[str, Scheme], level: StatsLevel, calibration: Calibration
) -> RoundedTables:
    """Those that have `schemes`. The head gets GPTQ if the layers get Hessians at this `level`."""
    _, workspace, group, progress = calibration
    spec = model.spec
    paths = {
        layer: workspace.folder / f"{layer.name}.weights"
        for layer in table_layers(spec)
        if layer.name in schemes
    }

    def write(layer: Projection, path: Path) -> None:
        if path.exists() and workspace.recall(layer.name) == path.stat().st_size:
            return
        is_head = layer == spec.head.projection
        calibrated = is_head and level >= StatsLevel.HESSIAN
        inputs = _observe_head(model, calibration) if calibrated else None
        stage = "Quantizing the head" if is_head else "Quantizing the embedding"
        slices = _round(model, layer, schemes[layer.name], inputs, group.device)
        _write_table(path, model, layer, slices, partial(progress, stage))
        workspace.record(layer.name, path.stat().st_size)

    for layer, path in paths.items():
        group.on_driver(write, layer, path)
    tokens = spec.embedding.tokens.projection
    if not group.is_driver or tokens not in paths:
        return RoundedTables([*paths.values()], None)
    embedding = _read_table(paths[tokens], model, tokens, schemes[tokens.name])
    return RoundedTables([*paths.values()], embedding)
