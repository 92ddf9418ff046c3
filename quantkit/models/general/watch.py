"""Watching a forward pass on stand-ins for the weights, which shows how a model is wired.

So a config is enough to find its layers, and which of their linear layers read one tensor. The
stand-ins take no memory and almost no arithmetic, whatever the model's size.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.errors import NoFamilyError
from quantkit.models.general.experts import FusedExperts
from quantkit.models.general.skeleton import Skeleton
from quantkit.models.general.supply import Supply, function_name, map_tensors, tensors_in
from quantkit.models.layers import Projection

_TOKENS = 16
_LARGE = 1 << 22  # weights
_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm", "einsum")


def probe_tokens(count: int, vocabulary: int, start: int = 0) -> Tensor:
    """[1, count], clear of the first ids and of the last, which are often special."""
    return ((torch.arange(start, start + count) * 37 % 89 + 7) % vocabulary)[None]


def difference(actual: Tensor, expected: Tensor) -> float:
    """Relative to the size of all that is expected. Infinities, as in masks, are left out."""
    if actual.shape != expected.shape:
        return torch.inf
    finite = expected.isfinite()
    wanted = expected[finite].double()
    error, size = (actual[finite] - wanted).norm(), wanted.norm()
    return float((error / size.clamp(min=1e-30)).nan_to_num(torch.inf))


def check_causal(skeleton: Skeleton, logits: Tensor, other: Tensor, tolerance: float) -> None:
    """Of two rows that differ only in their second halves."""
    half = logits.shape[-2] // 2
    if difference(other[..., :half, :], logits[..., :half, :]) > tolerance:
        raise NoFamilyError(
            f"{type(skeleton.module).__name__} is not causal with this config.json: its tokens see "
            "later ones. Use a model that was trained as a decoder, with is_decoder if it has that."
        )


class _Large(Tensor):
    """A stand-in whose products are constants too, since computing one would fill it in."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function_name(func) not in _PRODUCTS:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        like = func(*map_tensors(lambda x: torch.empty(x.shape, device="meta"), tuple(args)))
        return torch.full(like.shape, 0.5, device=tensors_in(tuple(args))[0].device)


class StandIns(Supply):
    """Their outputs depend on their inputs, and stay within 1."""

    def __init__(self, skeleton: Skeleton) -> None:
        self._skeleton = skeleton
        self.read: set[str] = set()  # the tensors that were asked for

    def tensor(self, name: str) -> Tensor:
        """Writing to one raises an error, so a model that changes its own weights is refused."""
        self.read.add(name)
        if name in self._skeleton.initial:
            return self._skeleton.initial[name].to(self._skeleton.device)
        like = self._skeleton.shapes[name]
        value = 1 / like.shape[-1] if like.dim() > 1 else 1.0
        floats = like.is_floating_point()
        one = torch.tensor(value if floats else 0, dtype=torch.float32 if floats else like.dtype)
        whole = one.to(self._skeleton.device).expand(like.shape)
        return whole.as_subclass(_Large) if floats and like.numel() > _LARGE else whole

    def part(self, name: str, index: Any) -> Tensor:
        whole = self.tensor(name)
        if whole.dim() != 2 or not whole.is_floating_point() or not isinstance(index, Tensor):
            return whole[index]
        channels = torch.arange(1.0, whole.shape[1] + 1, device=index.device)
        return ((index[..., None] + 1) * channels).sin()

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        self.read.update(f"{projection.name}.{key}" for key in ("weight", "bias"))
        if x.shape[-1] != projection.inputs:
            raise ValueError(f"{projection.name} has {projection.inputs} inputs, not {x.shape[-1]}")
        copies = -(-projection.outputs // projection.inputs)
        return torch.cat([x.tanh()] * copies, -1)[..., : projection.outputs].contiguous()

    def experts(self, experts: FusedExperts, x: Tensor, routes: Tensor) -> Tensor:
        return x.tanh()


def _place(x: Tensor) -> Hashable:
    """The same for views that have the same rows."""
    plain = x.is_contiguous()
    return x.data_ptr(), x._version, (x.numel(), *x.shape[-1:]) if plain else (x.shape, x.stride())


@dataclass
class Call:
    """A module's first."""

    within: tuple[str, ...]  # the modules that were running, outermost first
    input: Hashable = None
    output: Hashable = None


@dataclass(frozen=True)
class Watched:
    calls: dict[str, Call]  # by module, in the order that they began
    layers: list[str]
    body: str  # the outermost module that holds all the layers, short of the model itself
    read: set[str]
    vocabulary: int


def _find_layers(skeleton: Skeleton, calls: dict[str, Call]) -> list[str]:
    """The items of the outermost lists of modules that have modules and matrices of their own."""
    layers: list[str] = []
    for name, call in calls.items():
        module, parent = skeleton.modules[name], skeleton.modules[name.rpartition(".")[0]]
        if isinstance(parent, nn.ModuleList) and not set(call.within) & set(layers):
            inner = (x for child in module.children() for x in child.parameters())
            layers += [name] if any(x.dim() > 1 for x in inner) else []
    return layers


@torch.inference_mode(False)  # in which tensors have no versions
@torch.no_grad()
def watch(skeleton: Skeleton, vocabulary: int) -> Watched:
    calls: dict[str, Call] = {}
    running: list[str] = []
    kept: list[Tensor] = []  # until their layer ends, or other tensors could take their places

    def is_listed(name: str) -> bool:
        return isinstance(skeleton.modules[name.rpartition(".")[0]], nn.ModuleList)

    def before(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        if name not in calls:
            given = tensors_in((args, kwargs))[:1]
            calls[name] = Call(tuple(running), _place(given[0]) if given else None)
            kept.extend(given)
        running.append(name)

    def after(name: str, module: nn.Module, args: Any, output: Any) -> None:
        running.pop()
        if isinstance(output, Tensor) and calls[name].output is None:
            calls[name].output = _place(output)
            kept.append(output)
        if is_listed(name) and not any(map(is_listed, running)):
            kept.clear()

    hooks = []
    for name, module in skeleton.modules.items():
        hooks.append(module.register_forward_pre_hook(partial(before, name), with_kwargs=True))
        hooks.append(module.register_forward_hook(partial(after, name)))
    supply, tokens = StandIns(skeleton), probe_tokens(_TOKENS, vocabulary)
    try:
        logits = getattr(skeleton.run(supply, tokens), "logits", None)
    finally:
        for hook in hooks:
            hook.remove()
    layers = _find_layers(skeleton, calls)
    if logits is None or logits.shape[:-1] != tokens.shape or not layers:
        raise NoFamilyError(
            f"{type(skeleton.module).__name__} is not a stack of layers that gives one row of "
            "logits for each token. Use a causal language model of text."
        )
    tokens[:, _TOKENS // 2 :] = probe_tokens(_TOKENS // 2, vocabulary, _TOKENS)
    check_causal(skeleton, logits, skeleton.run(supply, tokens).logits, 1e-3)
    holders = (name for name in calls[layers[0]].within[1:] if name not in layers)
    body = next((name for name in holders if all(name in calls[x].within for x in layers)), "")
    return Watched(calls, layers, body, supply.read, logits.shape[-1])
