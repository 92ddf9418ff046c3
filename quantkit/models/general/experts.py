"""transformers' fused experts, taken as an MLP for each, which is how checkpoints hold them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from quantkit.formats.stack import Stack
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.general.supply import SUPPLY, Supply
from quantkit.models.layers import Activation, Projection, Site

# In a compressed checkpoint, transformers puts a list of MLPs in the place of this class.
_UNFUSED_ON_LOAD = "Llama4TextExperts"


@dataclass(frozen=True)
class ModuleActivation(Activation):
    """Whatever an experts module computes between its products. `function` means nothing."""

    apply: Callable[[Tensor], Tensor] = field(kw_only=True, compare=False)

    @cached_property
    def linear_in_up(self) -> bool:
        """Tried on values that are large enough to meet any clamp."""
        gate, up = torch.linspace(-3, 3, 8)[None], torch.linspace(2, -1, 8)[None]
        small, large = (self.apply(torch.cat([gate, up * size], -1)) for size in (1, 4096))
        return self.gated and torch.allclose(small * 4096, large, rtol=1e-4)


def is_fused(module: nn.Module) -> bool:
    """Whether it has transformers' common interface for experts, or is Llama 4's."""
    return hasattr(module, "is_concatenated") or type(module).__name__ == _UNFUSED_ON_LOAD


class FusedExperts:
    """One module's. Its sites are named under `unit`."""

    def __init__(self, name: str, module: Any, unit: str) -> None:
        self.name, self._unit = name, unit
        self.unfused_on_load = type(module).__name__ == _UNFUSED_ON_LOAD
        self._transposed = self.unfused_on_load or module.is_transposed
        gated = self.unfused_on_load or module.has_gate
        self._parts = ("gate_proj", "up_proj") if gated else ("up_proj",)
        self._fused = "gate_up_proj" if gated else "up_proj"
        self.count, self.width, self._inner = module.down_proj.shape
        if self._transposed:
            self.width, self._inner = self._inner, self.width
        # With biases, norms or interleaved rows, it is more than these MLPs say.
        tensors = {name for name, _ in (*module.named_parameters(), *module.named_buffers())}
        self.plain = tensors == {self._fused, "down_proj"} and (
            self.unfused_on_load or (module.is_concatenated and not module.has_post_expert_norm)
        )

        def apply(x: Tensor) -> Tensor:
            if self.unfused_on_load:
                gate, up = x.chunk(2, -1)
                return up * torch.as_tensor(module.act_fn(gate))
            return torch.as_tensor(module._apply_gate(x) if gated else module.act_fn(x))

        self._activation = ModuleActivation("silu", gated, apply=apply)

    @cached_property
    def mlps(self) -> tuple[Mlp, ...]:
        def site(index: int, name: str, parts: tuple[str, ...], *sizes: int) -> Site:
            layers = tuple(
                Projection(f"{self.name}.{index}.{p}", sizes[0], sizes[1]) for p in parts
            )
            return Site(f"{self._unit}.{index}.{name}", layers, experts=self._unit)

        return tuple(
            Mlp(
                site(index, "gate_up", self._parts, self.width, self._inner),
                self._activation,
                site(index, "down", ("down_proj",), self._inner, self.width),
            )
            for index in range(self.count)
        )

    @cached_property
    def stacks(self) -> tuple[Stack, Stack]:
        """The module's two tensors."""

        def stack(name: str, parts: tuple[str, ...], shape: tuple[int, int]) -> Stack:
            members = tuple(
                tuple(f"{self.name}.{index}.{part}.weight" for part in parts)
                for index in range(self.count)
            )
            return Stack(f"{self.name}.{name}", members, shape, self._transposed, required=False)

        first = stack(self._fused, self._parts, (self._inner, self.width))
        return first, stack("down_proj", ("down_proj",), (self.width, self._inner))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """In place of the module's own."""
        x, *routes = *args, *kwargs.values()
        if routes:
            return SUPPLY.get().experts(self, x, torch.cat([each.float() for each in routes], -1))
        # Llama 4 gives each expert all the tokens, weighted already, so most rows are zeros.
        sizes = x.detach().abs().amax(-1).view(self.count, -1)
        chosen = sizes.topk(int((sizes > 0).sum(0).max()) or 1, 0).indices
        rows = (chosen * sizes.shape[1] + torch.arange(sizes.shape[1], device=x.device)).flatten()
        experts = chosen.flatten().float()
        y = SUPPLY.get().experts(self, x[rows], torch.stack([experts, torch.ones_like(experts)], 1))
        return torch.zeros_like(x).index_copy(0, rows, y)

    def run(self, supply: Supply, x: Tensor, routes: Tensor) -> Tensor:
        chosen, weights = routes.chunk(2, -1)
        y = torch.zeros_like(x)
        for index in chosen.detach().long().unique().tolist():
            if 0 <= index < self.count:  # any other stands for no expert
                mlp, (rows, slots) = self.mlps[index], torch.where(chosen == index)
                inputs = x[rows]
                inner = torch.cat([supply.linear(inputs, p) for p in mlp.gate_up.projections], -1)
                out = supply.linear(self._activation.apply(inner), mlp.down.projections[0])
                y.index_add_(0, rows, out * weights[rows, slots, None])
        return y
