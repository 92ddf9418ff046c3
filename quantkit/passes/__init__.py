"""The steps that recipes are made of. Each works on one site at a time."""

from quantkit.passes.base import Pass
from quantkit.passes.clip import Clip
from quantkit.passes.compensate import Compensate
from quantkit.passes.prune import Prune
from quantkit.passes.rounding import Gptq, Rtn, TwoSided
from quantkit.passes.scaling import Awq, Equalize, SmoothQuant

_ALL: tuple[type[Pass], ...] = (
    Prune,
    Compensate,
    SmoothQuant,
    Awq,
    Equalize,
    Clip,
    Rtn,
    Gptq,
    TwoSided,
)
PASSES = {kind.name: kind for kind in _ALL}
