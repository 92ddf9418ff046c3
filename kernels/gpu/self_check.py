"""A short comparison with the reference ops, the first time that a GPU meets a model's shape."""

import hashlib
import logging
import re
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path

import torch
import triton
from torch import Tensor

from quantkit import __version__
from quantkit.errors import QuantkitError
from quantkit.kernels.backend import Backend, KvScales, KvType, OneSequence
from quantkit.kernels.eager import EagerBackend
from quantkit.kernels.gpu.backend import GpuBackend
from quantkit.kernels.gpu.target import Target
from quantkit.kernels.reference import ReferenceOps
from quantkit.kernels.served import ServedWeights
from quantkit.models.layers import Attention, Projection
from quantkit.models.model import DerivedModel, Model
from quantkit.models.spec import Sublayer
from quantkit.phrases import first_line

_log = logging.getLogger(__name__)
_PROMPT, _DECODED = 160, 5  # tokens. The prompt takes the large tiles, and the rest the small
_MOST_WEIGHTS = 2_000_000_000  # of the sublayers that are run, unless the first two have more
# Of the logits' spread. Rounding to 8 bits may leave a few hundredths, and a fault leaves about 1.
_TOLERANCE = 0.2
_failed: set[torch.device] = set()


def _records() -> Path:
    """Beside the compiled kernels, so that they go together."""
    return Path(triton.knobs.cache.dir, "quantkit-checks")


def _kind(weights: ServedWeights, sublayer: Sublayer) -> str:
    """All that chooses its kernels."""
    sites = {(x.inputs, x.outputs, str(weights.scheme(x.projections[0]))) for x in sublayer.sites}
    attentions = sublayer.block.find(Attention)
    heads = [(x.heads, x.kv_heads, x.head_dim, x.window, bool(x.borrower)) for x in attentions]
    return f"{type(sublayer.block).__name__} {sorted(sites)} {heads}"


class _FrugalOps(ReferenceOps):
    """It keeps no layer's float32 copy, since each is used once."""

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        y = super().linear(x, projection)
        vars(self.weights.linears[projection.name]).pop("dense", None)
        return y


def _logits(backend: Backend, tokens: list[int], width: int, cuts: list[int]) -> Tensor:
    """Of the last tokens, in steps that end at `cuts`. Those of one shape replay a CUDA graph."""
    sequence, first, parts = OneSequence(backend, len(tokens)), len(tokens) - 2 * _DECODED, []
    for start, stop in pairwise([0, *cuts]):
        chunk = sequence.chunk(tokens[start:stop], start, stop - max(start, first))
        hidden = backend.forward([chunk])[:, :width]  # a draft head's features may follow
        parts.append(backend.logits(hidden).to("cpu", copy=True))
    return torch.cat(parts)


class SelfCheck:
    """It runs the first sublayers, as far as every kind has appeared. More would add only noise."""

    def __init__(self, model: Model, kv_type: KvType, kv_scales: KvScales, threads: int) -> None:
        spec, weights = model.spec, ServedWeights(model)
        kinds = [_kind(weights, sublayer) for sublayer in spec.sublayers]
        depth = max(map(kinds.index, kinds)) + 1
        sizes = accumulate(sum(x.parameters for x in each.sites) for each in spec.sublayers)
        depth = min(depth, max(2, sum(size <= _MOST_WEIGHTS for size in sizes)))
        self._model = DerivedModel(model, replace(spec, sublayers=spec.sublayers[:depth]))
        self._cache, self._threads = (kv_type, kv_scales), threads
        ends = spec.vocabulary, weights.scheme(spec.head.projection)
        self._shape = spec.family, spec.dtype, ends, kv_type, sorted(set(kinds))
        count = max(min(_PROMPT + _DECODED, spec.context), 2 * _DECODED)
        seeded = torch.Generator().manual_seed(0)
        self._tokens = torch.randint(spec.vocabulary, (count,), generator=seeded).tolist()

    def choose(self, target: Target) -> Target | None:
        """`target`, or it without Hopper's own paths, or None if neither gives the right logits."""
        if target.device in _failed:  # for a model that this one may have to work with
            return None
        if self._model.spec.takes_hidden_states or len(self._tokens) > self._model.spec.context:
            return target
        if target.hopper and (fault := self._verdict(target, keep_fault=True)):
            _log.warning(
                f"The kernels failed their check on {target.name}: {fault}. They will be tried "
                "without TMA, early starts and Hopper's tiles. To check again at the next start, "
                f"delete {_records()}."
            )
            target = target.without_hopper()
        if fault := self._verdict(target, keep_fault=False):
            _log.warning(
                f"The kernels failed their check on {target.name}: {fault}. The model runs on the "
                "CPU. To use the GPU all the same, give --device cuda."
            )
            _failed.add(target.device)
            return None
        return target

    def _verdict(self, target: Target, keep_fault: bool) -> str:
        """The fault, if any. A bad access ends a process's use of CUDA, so it can be kept."""
        versions = __version__, torch.__version__, triton.__version__
        key = hashlib.sha256(repr((versions, target, self._shape)).encode()).hexdigest()
        record = _records() / key
        with suppress(OSError):
            return record.read_text(encoding="utf-8")
        _log.info("Checking the GPU kernels against the reference, once for this shape of model.")
        expected = self._expected
        try:
            fault = self._compare(target, expected)
        except QuantkitError:
            raise
        except Exception as error:  # Triton's compiler, its launcher and CUDA each have their own
            fault = f"{type(error).__name__}: {first_line(error)}".rstrip(".")
            keep_fault &= bool(re.search("illegal|misaligned", fault))  # others may not last
        if keep_fault or not fault:
            with suppress(OSError):  # then the next start checks again
                record.parent.mkdir(parents=True, exist_ok=True)
                record.write_text(fault, encoding="utf-8")
        return fault

    @cached_property
    def _expected(self) -> Tensor:
        backend = EagerBackend(self._model, *self._cache, self._threads, ops=_FrugalOps)
        return _logits(backend, self._tokens, self._model.spec.width, [len(self._tokens)])

    def _compare(self, target: Target, expected: Tensor) -> str:
        backend = GpuBackend(self._model, *self._cache, target, warm=False)
        cuts = [*range(len(self._tokens) - _DECODED, len(self._tokens) + 1)]
        actual = _logits(backend, self._tokens, self._model.spec.width, cuts)
        errors = (actual - expected).std(1) / expected.std(1).clamp(min=1e-20)
        for part, own in zip(("a prompt", "decoding"), errors.chunk(2), strict=True):
            # The median, since a near tie can send one token to another expert.
            if expected.isfinite().all() and not (median := own.median().item()) < _TOLERANCE:
                return f"the logits of {part} are {median:.0%} from the reference's"
        return ""
