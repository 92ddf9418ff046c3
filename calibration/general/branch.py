"""Following a layer's output until it has joined the residual stream.

Error compensation aims a branch's last site at the float model's stream, and so needs to know what
the output is added to. No module shows that, so the output is a tensor that watches what is done
to it.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from quantkit.models.general.skeleton import Stop
from quantkit.models.general.supply import METADATA, function_name, map_tensors, tensors_in

_KEEP_ROWS = {"view", "reshape", "view_as", "flatten", "contiguous", "clone", "dropout"}
_KEEP_ROWS |= {"to", "float", "type", "type_as", "unsqueeze", "squeeze"}
_ADD = {"add", "add_", "__add__", "__radd__", "__iadd__"}
_MULTIPLY = {"mul", "mul_", "__mul__", "__rmul__", "__imul__"}


@dataclass
class Join:
    """`total` is `scale` times the output, plus whatever has been added to that so far."""

    total: Tensor
    scale: float = 1.0
    added: bool = False

    def follow(self, x: Tensor) -> Tensor:
        self.total = x.reshape(self.total.shape).clone()
        branch = x.as_subclass(_Branch)
        branch.join = self
        return branch


class _Branch(Tensor):
    """Anything but a sum or a constant factor ends the forward pass."""

    join: Join

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, args, kwargs = function_name(func), tuple(args), dict(kwargs or {})
        if name in METADATA:
            return nn.Parameter.__torch_function__(func, (), args, kwargs)
        own = [x for x in tensors_in(args) if isinstance(x, cls)]
        factors = [x for x in args if isinstance(x, int | float) and x]
        adds, multiplies = name in _ADD and not kwargs, name in _MULTIPLY and bool(factors)
        if len(own) != 1 or not (adds or multiplies or (name in _KEEP_ROWS and own[0] is args[0])):
            raise Stop
        join = own[0].join
        plain = nn.Parameter.__torch_function__(Tensor.detach, (), (own[0],))
        result = func(*map_tensors(lambda x: plain if x is own[0] else x, args), **kwargs)
        if result.numel() != join.total.numel():
            raise Stop
        join.added |= adds
        join.scale *= factors[0] if multiplies else 1
        return join.follow(result)
