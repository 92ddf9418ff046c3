"""What a run will need, from the config alone."""

from dataclasses import dataclass

from quantkit.calibration.activations import BATCH_TOKENS
from quantkit.calibration.carried import carried_width
from quantkit.calibration.fisher import fisher_bytes, held_bytes, site_bytes
from quantkit.calibration.general.replay import LAYER_BYTES
from quantkit.calibration.general.runner import batch_tokens
from quantkit.calibration.gradients import GRADIENT_BATCH_TOKENS, MOST_LOGITS, ROUND_TOKENS
from quantkit.calibration.runner import cache_bytes
from quantkit.calibration.self_written import pool_bytes
from quantkit.calibration.statistics import SAMPLE_TOKENS, StatsLevel
from quantkit.evaluation.stages import STAGE_BYTES
from quantkit.formats import mxfp4
from quantkit.formats.files import read_json
from quantkit.formats.foreign import INDEX
from quantkit.formats.layouts import stored_bytes
from quantkit.kernels.free_memory import free_memory
from quantkit.kernels.products import ROUNDED_BYTES
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.general.model import GeneralModel
from quantkit.models.layers import Projection, Site
from quantkit.models.model import Model
from quantkit.models.spec import Sublayer
from quantkit.pipeline.plan import Plan
from quantkit.pipeline.stored_size import checkpoint_bytes
from quantkit.pipeline.tables import SLICE_WEIGHTS, table_layers

LIBRARY_BYTES = 520_000_000  # Python, torch, transformers and a tokenizer, as measured on Linux
_INT8_BYTES = 1 + 4 / 64  # of a weight, with its share of a scale


@dataclass(frozen=True)
class Estimate:
    """In bytes. A vision tower counts only in `output`, and only if the weights are at hand."""

    source: int
    output: int
    quantizing_memory: int  # at its peak
    writing_memory: int  # while the model writes its own samples, or 0 if it does not
    disk: int  # at its peak, output included
    download: int  # of the source, what is not on this machine yet

    @property
    def working_memory(self) -> int:
        return max(self.quantizing_memory, self.writing_memory)

    @property
    def memory(self) -> int:
        return LIBRARY_BYTES + self.working_memory


def _stored_bytes(plan: Plan, layer: Projection) -> int:
    return stored_bytes(plan.schemes.get(layer.name), layer.outputs, layer.inputs, plan.spec.dtype)


def _gradient_disk(plan: Plan, tokens: int) -> tuple[int, int]:
    """The output-side Hessians, which stay, and the hidden states of the backward pass."""
    tokens = min(plan.gradient_tokens(tokens), ROUND_TOKENS)
    states = 4 * tokens * plan.spec.width * (len(plan.spec.sublayers) + 1)
    return fisher_bytes(plan.spec) if plan.two_sided else 0, states


def _gradient_memory(model: Model, plan: Plan, tokens: int, seq_len: int) -> int:
    """Of the backward pass, whose peak is at the head, with three copies of its logits."""
    if not (tokens := plan.gradient_tokens(tokens)):
        return 0
    spec, batch = plan.spec, min(tokens, max(GRADIENT_BATCH_TOKENS, seq_len))
    head, logits = spec.head.site.parameters, batch * spec.head.site.outputs
    weights = (spec.dtype.itemsize + 4 + ROUNDED_BYTES) * head
    hessians = held_bytes(spec) if plan.two_sided else 0
    if model.is_general:  # each batch goes through the whole model, and keeps every layer's input
        states = 4 * batch * spec.width * spec.depth
        return weights + 12 * logits + hessians + states + min(LAYER_BYTES, 4 * spec.parameters)
    states = 4 * min(tokens, ROUND_TOKENS) * (spec.width + 2 * carried_width(spec))
    return states + max(weights + 12 * min(logits, MOST_LOGITS), hessians)


def _row_feedback_memory(plan: Plan, site: Site) -> int:
    """The output-side Hessian, and its factor."""
    return 2 * site_bytes(site) if plan.two_sided else 0


def _source_bytes(model: Model) -> tuple[int, int]:
    """On disk, and rounded on the kernels. An original's only codes are MXFP4's."""
    spec, size = model.spec, model.spec.dtype.itemsize
    coded = sum(p.inputs * p.outputs for p in spec.site_projections if model.scheme(p))
    rounded = spec.site_parameters + spec.head.site.parameters - coded
    floats = sum(layer.inputs * layer.outputs for layer in spec.float_layers)
    held = floats * size + rounded * _INT8_BYTES  # tables stay mapped from their files
    stored = (spec.parameters - coded) * size + coded * mxfp4.STORED_BYTES
    return int(stored), int(held + coded * mxfp4.HELD_BYTES)


def _download_bytes(model: Model, source: int) -> int:
    if model.source.has_weights or not model.source.revision:  # a folder is never downloaded
        return 0
    stated = read_json(model.source.folder / INDEX, optional=True).get("metadata")
    if isinstance(stated, dict) and isinstance(stated.get("total_size"), int):
        source = stated["total_size"]  # a config can omit or misstate the dtype
    return max(source - sum(x.stat().st_size for x in model.source.folder.glob("*.safetensors")), 0)


def _sublayer_memory(plan: Plan, sublayer: Sublayer, slice_tokens: int) -> float:
    if not sublayer.experts:
        return _pair_memory(plan, sublayer.sites[0], sublayer.sites[-1], slice_tokens)
    # One expert is solved at a time. All are held as they are stored, as codes, and packed twice.
    weights = (plan.spec.dtype.itemsize + 1) * sum(site.parameters for site in sublayer.sites)
    weights += 2 * sum(_stored_bytes(plan, each) for each in sublayer.projections)
    pairs = ((mlp.gate_up, mlp.down) for mlp in sublayer.block.find(Mlp))
    return weights + max(_pair_memory(plan, *pair, slice_tokens) for pair in pairs)


def _pair_memory(plan: Plan, first: Site, second: Site, slice_tokens: int) -> float:
    sizes = [first.parameters, second.parameters]
    source = (plan.spec.dtype.itemsize + 4) * sum(sizes)  # as stored, and in float32
    if plan.stats_level == StatsLevel.NONE:
        return source + 14 * max(sizes)
    coded = 5 * sizes[0]  # the first site's codes, and their values in float32
    wide, narrow = (
        4 * site.inputs**2 * (plan.stats_level >= StatsLevel.HESSIAN) for site in (second, first)
    )
    cross = 4 * sizes[1] * (plan.stats_level >= StatsLevel.FLOAT_OUTPUTS)
    held = source + coded + wide + cross + 4 * SAMPLE_TOKENS * second.inputs
    return max(
        # Solving the first takes a factor, and working copies.
        source + 2 * narrow + 14 * sizes[0] + _row_feedback_memory(plan, first),
        held + 4 * slice_tokens * (2 * first.outputs + 3 * second.inputs),  # observing the last
        held + wide + 14 * sizes[1] + _row_feedback_memory(plan, second),  # solving it
    )


def _layer_memory(plan: Plan, sublayer: Sublayer, slice_tokens: int) -> float:
    """On the general path. All of a layer's dense sites are held in float32, old and new."""
    held = 0.0
    for site in sublayer.sites:
        held += site.parameters * (plan.spec.dtype.itemsize + (1 if site.experts else 9))
        held += 2 * sum(_stored_bytes(plan, layer) for layer in site.projections)
    hessian = plan.stats_level >= StatsLevel.HESSIAN
    solving = (
        18 * site.parameters
        + _row_feedback_memory(plan, site)
        + 12 * site.inputs**2 * hessian
        + 20 * slice_tokens * (site.inputs + site.outputs) * bool(plan.stats_level)
        for site in sublayer.sites
    )
    return held + max(solving, default=0) + min(LAYER_BYTES, 4 * plan.spec.parameters)


def _estimate_general(
    model: GeneralModel, plan: Plan, tokens: int, seq_len: int, pool: int
) -> Estimate:
    spec, size = model.spec, model.spec.dtype.itemsize
    layers = sum(_stored_bytes(plan, layer) for layer in spec.site_projections)
    output = checkpoint_bytes(model, plan)
    slice_tokens = min(tokens, max(batch_tokens(model), seq_len))
    stages = [_layer_memory(plan, sublayer, slice_tokens) for sublayer in spec.sublayers]
    stages.append(_gradient_memory(model, plan, tokens, seq_len))
    # The quality report has two heads.
    stages.append(min(4 * spec.parameters, STAGE_BYTES) + 8 * spec.outputs * spec.width)
    writing = pool and pool + min(4 * spec.parameters, free_memory() // 2)  # see weight_budget
    streams = (plan.stats_level > StatsLevel.NONE) + (plan.stats_level >= StatsLevel.FLOAT_OUTPUTS)
    cached = 4 * tokens * spec.width * streams * (2 + 3 * bool(model.experts))
    disk = _gradient_disk(plan, tokens)[0] + layers + max(cached, output)
    source = spec.parameters * size
    return Estimate(source, output, int(max(stages)), writing, disk, _download_bytes(model, source))


def estimate(
    model: Model, plan: Plan, samples: int, seq_len: int, writes: bool, tokens: int = 0
) -> Estimate:
    """`writes` is whether the model makes its own samples. `tokens` are theirs, once drawn."""
    pool = pool_bytes(model, samples, seq_len) if writes else 0
    spec, tokens = plan.spec, tokens or samples * seq_len
    if isinstance(model, GeneralModel):
        return _estimate_general(model, plan, tokens, seq_len, pool)
    tables = [_stored_bytes(plan, x) for x in table_layers(spec) if x.name in plan.schemes]
    layers = sum(_stored_bytes(plan, p) for p in spec.site_projections) + sum(tables)
    original = model.spec
    (source, loaded), output = _source_bytes(model), checkpoint_bytes(model, plan)

    slice_tokens = min(tokens, max(BATCH_TOKENS, seq_len))
    head = spec.vocabulary * spec.width
    stages = [_sublayer_memory(plan, sublayer, slice_tokens) for sublayer in spec.sublayers]
    stages.append(min(layers, STAGE_BYTES) + (spec.dtype.itemsize + 4) * head)  # the quality report
    stages += [2 * table + 24 * min(head, SLICE_WEIGHTS) + 12 * spec.width**2 for table in tables]
    stages.append(_gradient_memory(model, plan, tokens, seq_len))
    if plan.pruning:
        pruning_plan = Plan(original, (plan.pruning.step,), schemes={})
        mlps = (each for each in original.sublayers if isinstance(each.block, Mlp))
        mlp = max(mlps, key=lambda each: each.sites[-1].inputs)
        inverse = 4 * mlp.sites[-1].inputs ** 2
        stages.append(_sublayer_memory(pruning_plan, mlp, slice_tokens) + inverse)
    writing = loaded + (spec.dtype.itemsize + 1) * head + pool if writes else 0

    level = plan.pruning.step.stats_level if plan.pruning else plan.stats_level
    cached = cache_bytes(original, tokens, level)
    hessians, states = _gradient_disk(plan, tokens)
    disk = hessians + max(layers + max(cached, output), states)
    disk += spec.parameters * spec.dtype.itemsize if plan.pruning else 0  # the pruned float model
    return Estimate(source, output, int(max(stages)), writing, disk, _download_bytes(model, source))
