"""How weights reach a transformers module that holds none.

Each of its tensors is a `Placeholder`, which takes no memory, and which any torch function swaps
for the real tensor as it reads it. So a weight is found however the model gets at it, and one that
is never read, as a vision tower's is not, is never loaded.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from quantkit.models.layers import Projection

if TYPE_CHECKING:
    from quantkit.models.general.experts import FusedExperts

# What a placeholder can tell without its values.
METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "is_floating_point"}
    | {"device", "is_cuda", "is_cpu", "is_meta", "layout", "requires_grad", "__hash__"}
)


class Supply(ABC):
    """The weights of one forward pass. Floats are in float32."""

    @abstractmethod
    def tensor(self, name: str) -> Tensor: ...

    def part(self, name: str, index: Any) -> Tensor:
        """Some rows of a table, or one expert of a 3-D tensor."""
        return self.tensor(name)[index]

    @abstractmethod
    def linear(self, x: Tensor, projection: Projection) -> Tensor: ...

    def experts(self, experts: "FusedExperts", x: Tensor, routes: Tensor) -> Tensor:
        """`routes` has each row's choices of an expert, and then their weights."""
        return experts.run(self, x, routes)

    def layer(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Each call of a decoder layer comes through here."""
        return forward(*args, **kwargs)

    def body(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """And so does that of the module which holds the layers, and gives the head its input."""
        return forward(*args, **kwargs)


class Wrapper(Supply):
    """Another supply's weights, for a subclass to step in somewhere."""

    def __init__(self, inner: Supply) -> None:
        self.inner = inner

    def tensor(self, name: str) -> Tensor:
        return self.inner.tensor(name)

    def part(self, name: str, index: Any) -> Tensor:
        return self.inner.part(name, index)

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        return self.inner.linear(x, projection)


SUPPLY: ContextVar[Supply] = ContextVar("supply")  # of the pass that is running


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Within tuples, lists and dicts."""
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(change, each) for each in value)
    if type(value) is dict:
        return {key: map_tensors(change, each) for key, each in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def function_name(function: Any) -> str:
    """An attribute, such as `shape`, goes by its own name and not by that of its getter."""
    return str(function.__self__.__name__ if function.__name__ == "__get__" else function.__name__)


class Placeholder(Tensor):
    tensor_name: str

    @classmethod
    def of(cls, name: str, like: Tensor, device: torch.device) -> Self:
        dtype = torch.float32 if like.is_floating_point() else like.dtype
        made = torch.zeros((), dtype=dtype, device=device).expand(like.shape).as_subclass(cls)
        made.tensor_name = name
        vars(made)["_is_param"] = isinstance(like, nn.Parameter)  # which `isinstance` then asks
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), dict(kwargs or {})
        if name in METADATA:
            return nn.Parameter.__torch_function__(func, (), tuple(args), kwargs)
        supply = SUPPLY.get()
        if func is functional.embedding and not kwargs.get("max_norm"):
            if not isinstance(args[0], cls):
                return supply.part(args[1].tensor_name, args[0])
        elif name == "__getitem__" and not any(isinstance(x, cls) for x in tensors_in(args[1])):
            return supply.part(args[0].tensor_name, args[1])

        def real(x: Tensor) -> Tensor:
            return supply.tensor(x.tensor_name) if isinstance(x, cls) else x

        return func(*map_tensors(real, tuple(args)), **map_tensors(real, kwargs))
