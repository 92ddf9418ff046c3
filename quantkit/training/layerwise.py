"""The first stage of `qat`: each sublayer in turn learns to give the float model's outputs."""

from collections.abc import Sequence

from torch import Tensor

from quantkit.calibration.runner import Runner
from quantkit.calibration.sequential import Calibration, SequentialPipeline, SublayerOutput
from quantkit.calibration.statistics import Statistics, StatsLevel
from quantkit.formats import compressed
from quantkit.formats.table import PackedTable
from quantkit.formats.weight import QuantizedWeight, Scheme
from quantkit.formats.writer import write_checkpoint
from quantkit.models.layers import Site
from quantkit.models.model import Model
from quantkit.models.provenance import Provenance
from quantkit.models.weights import Linear, Weights
from quantkit.training.rounding import learn_rounding

_DAMPING = 0.03  # of the mean of the Hessian's diagonal
_STRENGTH = 0.5  # the fraction of earlier errors to make up for; all of them would fit their noise


def _learns_codes(scheme: Scheme | None) -> bool:
    return scheme is not None and scheme.kind == "int" and scheme.bits < 8


def obstacle(model: Model, base: Model) -> str | None:
    """Why the checkpoint's layers cannot learn from the base's one by one."""
    schemes = (model.scheme(p) for p in model.spec.site_projections)
    if not any(map(_learns_codes, schemes)):
        return "it has no integer weights of under 8 bits"
    if model.spec.experts:
        return "experts cannot learn layer by layer"
    if model.spec.sites != base.spec.sites:
        return "its layers have other sizes than the base's"
    provenance, since = (Provenance.read(each.source.folder) for each in (model, base))
    if provenance.metadata.get("pruned") != since.metadata.get("pruned"):
        return "it is not pruned as the base is"
    for sub in model.spec.sublayers:
        if not (norm := sub.norm):
            continue
        _, columns = provenance.factors(sub, since)[sub.projections[0].name]
        ours, theirs = (
            x.tensor(f"{norm.name}.weight").float() + norm.offset for x in (model, base)
        )
        if (ours * columns).dist(theirs) > 0.01 * theirs.norm():
            return "its norms are no longer the base's"
    return None


def _learn_sublayer(
    model: Model, base: Model, provenances: Sequence[Provenance], runner: Runner
) -> SublayerOutput:
    """The runner goes on in the base's channels, and each layer learns in the checkpoint's."""
    sublayer, device, output = runner.sublayer, runner.device, SublayerOutput()
    original = base.load(sublayer, device=device)
    factors = provenances[0].factors(sublayer, since=provenances[1])
    changed = Weights(original.tensors, dict(original.linears))

    def learn(site: Site, statistics: Statistics) -> None:
        hessian, cross = statistics.hessian(), statistics.cross
        size = hessian.diagonal().mean().clamp(min=1e-30)
        for projection in site.projections:
            layer, exact = model.linear(projection, device), original.linears[projection.name].dense
            rows, columns = (factor.to(device) for factor in factors[projection.name])
            if isinstance(layer.weight, QuantizedWeight) and _learns_codes(layer.scheme):
                # The last site's targets are outputs, and the others' are the float inputs.
                wanted = cross if site == sublayer.sites[-1] else exact @ cross
                miss = (wanted - exact @ hessian) * (_STRENGTH / size) * rows / columns
                damped = hessian / size
                damped.diagonal().add_(_DAMPING)
                damped.div_(columns).div_(columns[:, None])
                target: Tensor = (exact * rows * columns).contiguous()
                weight = learn_rounding(layer.weight, target, damped, miss.contiguous())
                layer = Linear(weight)
                for key, tensor in compressed.encode(weight).items():
                    name = model.checkpoint.entry_name(f"{projection.name}.{key}")
                    output.tensors[name] = tensor.cpu()
            bias = original.linears[projection.name].bias
            changed.linears[projection.name] = Linear(layer.dense / rows / columns, bias)

    for site in sublayer.sites:
        learn(site, runner.observe(site, original, changed))
    output.error = runner.advance(changed, original)
    return output


def learn_layers(model: Model, base: Model, calibration: Calibration) -> Model:
    """Write a trained checkpoint into the workspace, with one sublayer in memory at a time."""
    provenances = [Provenance.read(each.source.folder) for each in (model, base)]
    stage = "Training layer by layer"
    table = model.table(model.spec.embedding.tokens)
    packed = table if isinstance(table, PackedTable) else None
    level = StatsLevel.FLOAT_OUTPUTS
    layers = SequentialPipeline(calibration, base, level, stage, "layers", packed)
    assert isinstance(layers.runner, Runner)
    for sublayer in layers:
        layers.save(sublayer, _learn_sublayer(model, base, provenances, layers.runner))
    write_checkpoint(layers.folder, model.source, layers.files("weights"))
    return Model(layers.folder, context=model.spec.context)
