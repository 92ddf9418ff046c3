"""The first stage of `qat`: each sublayer in turn learns to give the float model's outputs."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from quantkit.calibration.statistics import Detail, Statistics
from quantkit.calibration.sweep import SublayerOutput, Sweep
from quantkit.calibration.walk import Walk
from quantkit.formats import compressed
from quantkit.formats.tensors import TensorFiles
from quantkit.formats.weight import QuantizedWeight
from quantkit.models.model import Model
from quantkit.models.provenance import Provenance
from quantkit.models.spec import Site
from quantkit.models.weights import Linear, Weights
from quantkit.training.rounding import learn_rounding

_DAMPING = 0.03  # of the mean of the Hessian's diagonal
_STRENGTH = 0.5  # the share of earlier errors to make up for; all of them would fit their noise


def obstacle(model: Model, base: Model) -> str | None:
    """Why the checkpoint's layers cannot learn from the base's one by one."""
    schemes = (model.scheme(p) for p in model.spec.site_projections)
    if not any(scheme and scheme.bits == 4 for scheme in schemes):
        return "it has no 4-bit weights"
    if model.spec.sites != base.spec.sites:
        return "its layers have other sizes than the base's"
    provenance, since = (Provenance.read(each.source.folder) for each in (model, base))
    if provenance.metadata.get("pruned") != since.metadata.get("pruned"):
        return "it is not pruned as the base is"
    for sub in model.spec.sublayers:
        _, columns = provenance.factors(sub, since)[sub.linear_in.projections[0].name]
        ours, theirs = (
            each.tensor(f"{sub.norm.name}.weight").float() + sub.norm.offset
            for each in (model, base)
        )
        if (ours * columns).dist(theirs) > 0.01 * theirs.norm():
            return "its norms are no longer the base's"
    return None


def _learn_sublayer(
    model: Model, base: Model, provenances: Sequence[Provenance], index: int, walk: Walk | None
) -> SublayerOutput:
    """The walk goes on in the base's channels, and each layer learns in the checkpoint's."""
    assert walk is not None
    sublayer, device, output = base.spec.sublayers[index], walk.device, SublayerOutput()
    original = base.load(sublayer, device=device)
    factors = provenances[0].factors(sublayer, since=provenances[1])
    changed = Weights(original.tensors, dict(original.linears))

    def learn(site: Site, statistics: Statistics) -> None:
        hessian, cross = statistics.hessian(), statistics.cross
        assert cross is not None
        size = hessian.diagonal().mean().clamp(min=1e-30)
        for projection in site.projections:
            layer, exact = model.linear(projection, device), original.linears[projection.name].dense
            rows, columns = (factor.to(device) for factor in factors[projection.name])
            if isinstance(layer.weight, QuantizedWeight) and layer.weight.scheme.bits == 4:
                # After a norm the targets are the float inputs, and otherwise the outputs.
                wanted = exact @ cross if site is sublayer.linear_in else cross
                miss = (wanted - exact @ hessian) * (_STRENGTH / size) * rows / columns
                damped = hessian / size
                damped.diagonal().add_(_DAMPING)
                damped.div_(columns).div_(columns[:, None])
                aim: Tensor = (exact * rows * columns).contiguous()
                weight = learn_rounding(layer.weight, aim, damped, miss.contiguous())
                layer = Linear(weight)
                for key, tensor in compressed.encode(weight).items():
                    output.tensors[model.stored_name(f"{projection.name}.{key}")] = tensor.cpu()
            bias = original.linears[projection.name].bias
            changed.linears[projection.name] = Linear(layer.dense / rows / columns, bias)

    learn(sublayer.linear_in, walk.inputs(original))
    learn(sublayer.linear_out, walk.inner(original, changed)[0])
    output.error = walk.advance(original, changed, torch.ones((), device=device))
    return output


def learn_layers(model: Model, base: Model, sweep: Sweep) -> Model:
    """A checkpoint in the workspace. One sublayer's weights are in memory at a time."""
    provenances = [Provenance.read(each.source.folder) for each in (model, base)]
    job = partial(_learn_sublayer, model, base, provenances)
    layers = sweep.run("Training layer by layer", base, Detail.FLOAT_OUTPUTS, job, "layers")
    layers.complete(model, TensorFiles(layers.weight_files).entries, model.source.config)
    return Model(layers.folder, context=model.spec.context)
