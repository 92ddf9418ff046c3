"""What quantkit can do with a model, and the memory that it takes, from the config alone."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from quantkit.errors import NoFamilyError, QuantkitError
from quantkit.formats.coding import FormatError
from quantkit.formats.source import Source
from quantkit.formats.weight import GROUP_MULTIPLE, Scheme
from quantkit.kernels.cpu.cache import PagedCache
from quantkit.kernels.general.decoder import cache_sizes
from quantkit.kernels.select import open_any
from quantkit.kernels.served import head_needs_floats
from quantkit.models.general.model import GeneralModel
from quantkit.models.general.skeleton import ForwardError
from quantkit.models.layers import Projection
from quantkit.models.model import Model
from quantkit.models.weights import int8_scheme
from quantkit.pipeline.estimate import LIBRARY_BYTES, estimate
from quantkit.pipeline.plan import Plan, make_plan
from quantkit.pipeline.request import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN
from quantkit.recipe import resolve

SERVED_TOKENS = 4096  # of the one sequence that the memory for serving counts
_GROUP_BYTES = 4  # of a scale and its zero point, on the kernels


@dataclass(frozen=True)
class Support:
    """`quantize` and `serve` are the answers of `inspect`, under their JSON keys."""

    model: Model | None  # as a float model if its format is not read, and None if nothing runs it
    unread: str | None  # what of its format is not read
    quantize: dict[str, Any]
    serve: dict[str, Any]


@contextmanager
def _no_advice() -> Iterator[None]:
    """A plan logs advice for a run, and none is about to start."""
    logger = logging.getLogger("quantkit.pipeline")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def sequence_bytes(model: Model) -> tuple[int, int]:
    """What a token adds to a sequence's cache, and what its recurrent state takes."""
    if isinstance(model, GeneralModel):
        return cache_sizes(model)
    spec = model.spec
    return sum(2 * x.kv_width for x in spec.attentions), sum(x.state_bytes for x in spec.stateful)


def _served_weights(model: Model, scheme_of: Callable[[str], Scheme | None], rounds: bool) -> int:
    """With `rounds`, a float head is held in int8."""
    spec = model.spec
    if model.is_general:
        return 4 * spec.parameters

    def saved(layer: Projection, scheme: Scheme | None) -> int:
        if scheme is None:
            return 0
        if scheme.is_k_quant:  # it is held in fp16
            return layer.outputs * layer.inputs * (spec.dtype.itemsize - 2)
        groups = -(-layer.inputs // (scheme.group_size or layer.inputs))
        coded = layer.inputs * scheme.bits // 8 + groups * _GROUP_BYTES
        return layer.outputs * (layer.inputs * spec.dtype.itemsize - coded)

    head = spec.head.projection
    rounded = int8_scheme(head.inputs) if rounds else None
    layers = {*spec.site_projections, *(table.projection for table in spec.tables)} - {head}
    savings = sum(saved(layer, scheme_of(layer.name)) for layer in layers)
    savings += 0 if head_needs_floats(spec) else saved(head, scheme_of(head.name) or rounded)
    return spec.parameters * spec.dtype.itemsize - savings


def _beyond_the_kernels(model: Model) -> str | None:
    """What a family's model has that they would refuse as it loads."""
    spec = model.spec
    schemes = {model.quantization.scheme(layer.name) for layer in spec.site_projections}
    free = (x for x in schemes if x and not (x.is_nvfp4 or x.is_k_quant))
    if any((x.group_size or 0) % GROUP_MULTIPLE for x in free):
        return f"The kernels need a group size that is a multiple of {GROUP_MULTIPLE}."
    try:
        PagedCache(spec.attentions, "float", [], 1, spec.context, stateful=spec.stateful)
    except QuantkitError as error:
        return str(error)
    return None


def _quantize(plain: Model | None, plan: Plan | None, refusal: str | None) -> dict[str, Any]:
    """The figures are those of the default recipe on the float model, if it can be planned."""
    answer: dict[str, Any] = {"supported": refusal is None, "on": None, "reason": refusal}
    answer |= dict.fromkeys(("memory_bytes", "memory_bytes_without_data", "output_bytes"))
    answer |= {"left_in_float": {}, "loading_fault": None}
    if not (plain and plan):
        return answer
    seq_len = min(DEFAULT_SEQ_LEN, plain.spec.context)
    needs = estimate(plain, plan, DEFAULT_SAMPLES, seq_len, writes=True)
    return answer | {
        "on": "transformers" if plain.is_general else "quantkit",
        "reason": refusal or plain.reason,
        "memory_bytes": LIBRARY_BYTES + needs.quantizing_memory,
        "memory_bytes_without_data": needs.memory,
        "output_bytes": needs.output,
        "left_in_float": plan.floats,
        "loading_fault": plan.loading_fault and str(plan.loading_fault),
    }


def _serve(model: Model | None, plan: Plan | None, refusal: str | None) -> dict[str, Any]:
    answer: dict[str, Any] = {"supported": refusal is None, "on": None, "reason": refusal}
    answer |= dict.fromkeys(("weight_bytes", "memory_bytes", "memory_bytes_in_int4"))
    if not model:
        return answer
    token, state = sequence_bytes(model)
    rest = LIBRARY_BYTES + state + token * min(SERVED_TOKENS, model.spec.context)
    if plan:
        answer["memory_bytes_in_int4"] = rest + _served_weights(model, plan.schemes.get, True)
    if refusal:
        return answer
    rounds = model.quantization.has_codes and not model.checkpoint.is_original
    weights = _served_weights(model, model.checkpoint.stated_scheme, rounds)
    return answer | {
        "on": "transformers" if model.is_general else "kernels",
        "reason": model.reason,
        "weight_bytes": weights,
        "memory_bytes": rest + weights,
    }


def assess(source: Source) -> Support:
    """An invalid config is an error. A valid one that nothing here can run is an answer."""
    unread = None
    try:
        try:
            model = open_any(source)
        except FormatError as error:
            model, unread = open_any(source.as_float()), error.what
    except (NoFamilyError, ForwardError) as error:
        return Support(
            None, None, _quantize(None, None, str(error)), _serve(None, None, str(error))
        )
    quantized = bool(unread) or not model.checkpoint.is_original
    plain = open_any(source.as_float()) if quantized and not unread else model
    plan, refusal = None, None
    try:
        with _no_advice():
            plan = make_plan(plain, resolve("int4", None, None, None))
    except QuantkitError as error:
        refusal = str(error)
    if quantized and not refusal:
        refusal = "It is already quantized. Give the float model that it was made from."
    unserved = unread and f"It uses {unread}, which quantkit does not read."
    unreadable = source.weights_refusal
    refusal, unserved = refusal or unreadable, unserved or unreadable
    if not unserved and not model.is_general:
        unserved = _beyond_the_kernels(model)
    return Support(model, unread, _quantize(plain, plan, refusal), _serve(model, plan, unserved))
