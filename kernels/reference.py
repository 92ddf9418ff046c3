"""`Ops` in plain, differentiable torch: for calibration, and as the oracle of other back ends."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from quantkit.formats.numbers.base import NumberFormat
from quantkit.formats.weight import QuantizedWeight
from quantkit.kernels import recurrent
from quantkit.kernels.attention import attend, attend_absorbed, attend_expanded, by_length
from quantkit.models.layers import (
    Activation,
    ActivationFunction,
    Attention,
    Convolution,
    FeedForward,
    Norm,
    Projection,
    Recurrence,
    Rope,
    Routing,
    Site,
    Stateful,
    Table,
)
from quantkit.models.ops import (
    Batch,
    Chunk,
    Collective,
    TpGroup,
    feed_forward,
    project,
    rows_by_adapter,
)
from quantkit.models.weights import Weights, merge_adapter

_ACTIVATIONS: dict[ActivationFunction, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x).square(),
    "sigmoid": torch.sigmoid,
}


Scan = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From inputs [sequences, tokens, channels] and states, to outputs and the states after them."""


class Cache(Protocol):
    def extend(
        self, attention: Attention, chunk: Chunk, k: Tensor, v: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Store a chunk's [tokens, kv_heads, channels], and return the whole sequence's."""

    def scan(self, layer: Stateful, chunk: Chunk, x: Tensor, scan: Scan) -> Tensor:
        """A chunk's outputs, going on from its state, which is saved wherever the chunk asks."""


def straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """The values of `rounded`, with the gradient of `exact`."""
    return rounded.detach() + (exact - exact.detach()) if exact.requires_grad else rounded


def fake_quantize(
    x: Tensor, number: NumberFormat, scale: Tensor | float | None = None, group: int | None = None
) -> Tensor:
    """`x` as it comes back from symmetric codes.

    With no `scale`, each row takes its own, or each `group` of its values does.
    """
    if group:
        return fake_quantize(torch.unflatten(x, -1, (-1, group)), number, scale).flatten(-2)
    values, limit = x.detach(), number.high
    if scale is None:
        scale = (values.abs().amax(-1, keepdim=True) / limit).clamp(min=1e-30)
    steps = (values / scale).clamp(-limit, limit)  # some builds cast an overflow to NaN
    return straight_through(x, number.round_(steps) * scale)


@lru_cache(maxsize=4)
def _rotary_table(rope: Rope, device: torch.device) -> Tensor:
    angles = torch.arange(rope.length, dtype=torch.float32)[:, None] * torch.tensor(
        rope.frequencies
    )
    return (torch.cat([angles.cos(), angles.sin()], 1) * rope.magnitude).to(device)


def by_expert(routes: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """For each of `count` experts, the rows that are routed to it, and their weights [rows, 1]."""
    chosen, weights = routes.chunk(2, -1)
    experts = chosen.detach().long().flatten()
    for pairs in experts.argsort(stable=True).split(experts.bincount(minlength=count).tolist()):
        rows = pairs // chosen.shape[1]
        yield rows, weights[rows, pairs % chosen.shape[1], None]


class ReferenceOps:
    """With no `cache`, every chunk must be a whole sequence."""

    def __init__(
        self, weights: Weights, cache: Cache | None = None, device: torch.device | str = "cpu"
    ) -> None:
        self.weights, self.cache, self.device = weights, cache, torch.device(device)

    def parameter(self, name: str) -> Tensor:
        return self.weights.tensors[name]

    def rotary_table(self, rope: Rope) -> Tensor:
        return _rotary_table(rope, self.device)

    def lookup(self, table: Table, index: Tensor) -> Tensor:
        return self.weights.table(table)[index].float()

    def affine(self, x: Tensor, scale: float, shift: float) -> Tensor:
        return x * scale + shift

    def norm(self, x: Tensor, gain: Tensor | None, bias: Tensor | None, norm: Norm) -> Tensor:
        runs = x.unflatten(-1, (-1, norm.width))
        if norm.groups > 1:
            one = replace(norm, width=norm.width // norm.groups, groups=1)
            runs = self.norm(runs, None, None, one) * (1 if gain is None else gain)
            return (runs if bias is None else runs + bias).flatten(-2)
        if norm.centered:
            return functional.layer_norm(runs, [norm.width], gain, bias, norm.eps).flatten(-2)
        return functional.rms_norm(runs, [norm.width], gain, norm.eps).flatten(-2)

    def linear(self, x: Tensor, projection: Projection) -> Tensor:
        layer = self.weights.linears[projection.name]
        if isinstance(weight := layer.weight, QuantizedWeight) and weight.scheme.activations:
            scheme = weight.scheme
            x = fake_quantize(x, scheme.input_number, weight.input_scale, scheme.input_group)
        return functional.linear(x, layer.dense, layer.bias).float()  # autocast may give 16 bits

    def adapt(self, x: Tensor, y: Tensor, site: Site, batch: Batch[Tensor]) -> Tensor:
        for adapter, listed in rows_by_adapter(batch.chunks).items():
            if term := site.adapters[adapter]:
                rows = torch.tensor(listed, device=x.device)
                x = x.index_add(0, rows, self.linear(self.linear(y[rows], term[0]), term[1]))
        return x

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), -1)

    def split(self, x: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(x, list(widths), -1)

    def select(self, x: Tensor, channels: tuple[int, ...]) -> Tensor:
        return x.index_select(-1, torch.tensor(channels, device=x.device))

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        if not activation.gated:
            return _ACTIVATIONS[activation.function](x)
        gate, up = x.chunk(2, -1)
        if activation.function == "clamped_swiglu":
            limit = activation.limit
            gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
            return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)
        return _ACTIVATIONS[activation.function](gate) * up

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return cap * torch.tanh(x / cap)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return x * y

    def rotate(self, x: Tensor, table: Tensor, positions: Tensor, head_dim: int) -> Tensor:
        cos, sin = table[positions, None].chunk(2, -1)
        half = cos.shape[-1]
        a, b, rest = self.split(x.view(len(x), -1, head_dim), [half, half, head_dim - 2 * half])
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1).flatten(-2)

    def as_cached(self, attention: Attention, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Where training, which has no cache, rounds them as one would."""
        return k, v

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, attention: Attention, batch: Batch[Tensor]
    ) -> Tensor:
        qkv = [
            x.view(len(x), -1, attention.head_dim) for x in (q, *self.as_cached(attention, k, v))
        ]
        sinks = self.parameter(attention.sinks.name) if attention.sinks else None
        results = []
        for chunks, (q, k, v) in by_length(batch, *qkv):
            if self.cache is None:
                results.append(attend(q, k, v, attention, sinks))
                continue
            for i, chunk in enumerate(chunks):
                keys, values = self.cache.extend(attention, chunk, k[i], v[i])
                results.append(attend(q[i, None], keys[None], values[None], attention, sinks))
        return torch.cat(results) if len(results) > 1 else results[0]

    def attend_latent(
        self,
        q: Tensor,
        q_turned: Tensor,
        latent: Tensor,
        key: Tensor,
        up: Site,
        attention: Attention,
        batch: Batch[Tensor],
    ) -> Tensor:
        latent, key = self.as_cached(attention, latent, key)
        if self.cache is None:
            expanded = project(self, up, latent, batch)
            return attend_expanded(q, q_turned, expanded, key, attention, batch)
        layers = {
            adapter: merge_adapter(up, lambda each: self.weights.linears[each.name], adapter)
            for adapter in {chunk.adapter for chunk in batch.chunks}
        }
        heads, plain, results = (attention.heads, -1), q.shape[1] // attention.heads, []
        parts = q.unflatten(1, heads), q_turned.unflatten(1, heads), latent, key
        for chunks, (qs, turned, latents, keys) in by_length(batch, *parts):
            for i, chunk in enumerate(chunks):
                layer = layers[chunk.adapter]
                to_keys, to_values = layer.dense.unflatten(0, heads).tensor_split([plain], 1)
                queries = torch.cat([torch.einsum("thd,hdc->thc", qs[i], to_keys), turned[i]], 2)
                held = self.cache.extend(attention, chunk, latents[i, :, None], keys[i, :, None])
                mixed = attend_absorbed(queries, held[0][:, 0], held[1][:, 0], attention.scale)
                y = torch.einsum("thc,hdc->thd", mixed, to_values)
                results.append(y if layer.bias is None else y + layer.bias.view(heads)[:, plain:])
        return torch.cat(results).flatten(1)

    def convolve(self, x: Tensor, convolution: Convolution, batch: Batch[Tensor]) -> Tensor:
        vectors = [self.parameter(each.name) for each in convolution.vectors]
        return self._scan(convolution, x, batch, partial(recurrent.convolve, convolution, vectors))

    def recur(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gates: Tensor,
        recurrence: Recurrence,
        batch: Batch[Tensor],
    ) -> Tensor:
        vectors = [self.parameter(each.name) for each in recurrence.vectors]
        scan = partial(recurrent.recur, recurrence, vectors)
        return self._scan(recurrence, self.concat([q, k, v, gates]), batch, scan)

    def _scan(self, layer: Stateful, x: Tensor, batch: Batch[Tensor], scan: Scan) -> Tensor:
        results = []
        for chunks, (xs,) in by_length(batch, x):
            if self.cache is None:
                ys, _ = scan(xs, x.new_zeros(len(chunks), *layer.state_shape))
                results.append(ys.flatten(0, 1))
            else:
                results += [self.cache.scan(layer, c, xs[i], scan) for i, c in enumerate(chunks)]
        return torch.cat(results)

    def route(
        self, x: Tensor, routing: Routing, bias: Tensor | None = None, gain: Tensor | None = None
    ) -> Tensor:
        scores = x.softmax(-1) if routing.scoring == "softmax" else x.sigmoid()
        merit = scores if bias is None else scores + bias
        if routing.top_groups < routing.groups:
            groups = torch.unflatten(merit, -1, (routing.groups, -1))
            losers = routing.groups - routing.top_groups
            worst = groups.topk(2).values.sum(-1).topk(losers, largest=False).indices
            merit = groups.scatter(1, worst[..., None].expand(-1, -1, groups.shape[2]), -torch.inf)
        chosen = merit.flatten(1).topk(routing.top_k).indices
        weights = scores.gather(1, chosen)
        if routing.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        weights = weights * (routing.scale if gain is None else routing.scale * gain[chosen])
        return torch.cat([chosen.float(), weights], -1)

    def experts(self, x: Tensor, routes: Tensor, experts: tuple[FeedForward, ...]) -> Tensor:
        y = x.new_zeros(len(x), experts[0].down.outputs)
        for expert, (rows, weights) in zip(experts, by_expert(routes, len(experts)), strict=True):
            if len(rows):
                y.index_add_(0, rows, weights * feed_forward(self, expert, x[rows]))
                self.weights.forget_floats(expert)
        return y

    def collective(self, op: Collective, x: Tensor, group: TpGroup, batch: Batch[Tensor]) -> Tensor:
        x, rows = x.contiguous(), len(batch.tokens)
        count = len(group.own(rows)) if op == "reduce_scatter" else rows
        out = x if op == "all_reduce" else x.new_empty(count, x.shape[1])
        getattr(group, op)(x, out)
        return out
