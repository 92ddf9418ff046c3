"""Gated DeltaNet, Mamba2 and the gated short convolution."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from quantkit.models.blocks.gated_delta import GatedDeltaNet
from quantkit.models.blocks.mamba import Mamba2
from quantkit.models.blocks.short_convolution import ShortConvolution
from quantkit.models.gguf.conversion import Constant, Conversion, Entry, Floats, Matrix, period_of
from quantkit.models.layers import Convolution, Recurrence
from quantkit.models.ops import by_part

Recurrent = GatedDeltaNet | Mamba2 | ShortConvolution
_DELTA_EPS = 1e-6  # of Gated DeltaNet's norms on q and k, whatever the config says


def _check_delta(to: Conversion, layer: Recurrence) -> None:
    if layer.key_dim != layer.value_dim:
        raise to.refuse("a linear_key_head_dim that differs from linear_value_head_dim")
    to.note_eps("Gated DeltaNet's queries and keys", _DELTA_EPS)


def _check_mamba(to: Conversion, block: Mamba2) -> None:
    layer, expansion = block.recurrence, to.architecture.expansion
    if layer.step_limits != (0, math.inf):
        raise to.refuse(f"a time_step_limit of {list(layer.step_limits)}")
    if expansion and block.out.inputs != expansion * to.spec.width:
        raise to.refuse(f"a mamba_expand other than {expansion}")
    if block.out.inputs % layer.key_dim:
        to.note_new_build("a state size that does not divide Mamba's inner width")


def _add_pattern(to: Conversion, recurrent: list[bool]) -> None:
    if period := period_of(recurrent):
        to.writer.add_full_attention_interval(period)
    else:
        to.writer.add_array(to.key("attention.recurrent_layers"), recurrent)
        to.note_new_build("attention layers that follow no period")


def describe(to: Conversion) -> None:
    if not to.architecture.hybrid:
        return
    writer = to.writer
    blocks: dict[int, Recurrent] = {
        **to.blocks(GatedDeltaNet),
        **to.blocks(Mamba2),
        **to.blocks(ShortConvolution),
    }
    if not (blocks and to.spec.attentions):
        raise to.refuse(f"a model with no {'attention' if blocks else 'recurrent'} layer")
    block = next(iter(blocks.values()))
    if isinstance(block, ShortConvolution):
        writer.add_shortconv_l_cache(block.convolution.taps)
        return
    layer = block.recurrence
    if isinstance(block, Mamba2):
        _check_mamba(to, block)
    else:
        _check_delta(to, layer)
    writer.add_ssm_conv_kernel(block.convolution.taps)
    writer.add_ssm_inner_size(block.out.inputs)
    writer.add_ssm_state_size(layer.key_dim)
    writer.add_ssm_group_count(layer.key_heads)
    writer.add_ssm_time_step_rank(layer.heads)  # the name is from Mamba 1
    if to.architecture.lists_recurrent:
        _add_pattern(to, [index in blocks for index in range(to.spec.depth)])


def _taps(to: Conversion, name: str, convolution: Convolution, channels: Tensor | slice) -> Floats:
    return to.floats(name, convolution.vectors[0].name, lambda taps: taps[channels, 0])


def _decays(to: Conversion, at: str, layer: Recurrence, heads: Tensor) -> Iterator[Entry]:
    """Each head's A, which llama.cpp wants itself and not as a logarithm, and its step's bias."""
    logarithm, bias = (each.name for each in layer.vectors[:2])
    yield Floats(f"{at}.ssm_a", (logarithm,), heads, factor=-1, exponential=True)
    yield Floats(f"{at}.ssm_dt.bias", (bias,), heads.flatten())


def _gated_delta(to: Conversion, at: str, block: GatedDeltaNet) -> Iterator[Entry]:
    layer, layers = block.recurrence, block.in_proj.projections
    (q, k, v, _), count = layer.widths, layer.key_heads
    heads, channels = torch.arange(layer.heads), torch.arange(q + k + v)
    if block.by_key_head:
        order = torch.tensor(by_part(count, [width // count for width in (q, k, v, v)]))
        yield Matrix(f"{at}.attn_qkv.weight", layers[:1], order[:-v])
        yield Matrix(f"{at}.attn_gate.weight", layers[:1], order[-v:])
        yield Matrix(f"{at}.ssm_ba.weight", layers[1:])
    else:
        # In this architecture value head h has the key head h % count, so they change places.
        heads = heads.view(count, -1).T.flatten()
        values = torch.arange(v).view(layer.heads, -1)[heads].flatten()
        channels[-v:] = q + k + values
        orders = {"attn_qkv": channels, "attn_gate": values, "ssm_alpha": heads, "ssm_beta": heads}
        for (name, rows), each in zip(orders.items(), layers, strict=True):
            yield Matrix(f"{at}.{name}.weight", [each], rows)
    yield _taps(to, f"{at}.ssm_conv1d.weight", block.convolution, channels)
    yield from _decays(to, at, layer, heads)
    yield from to.norm(f"{at}.ssm_norm", block.norm)
    moved = not heads.equal(torch.arange(layer.heads))
    yield Matrix(f"{at}.ssm_out.weight", block.out.projections, heads=heads if moved else None)


def _mamba(to: Conversion, at: str, block: Mamba2) -> Iterator[Entry]:
    layer, convolution = block.recurrence, block.convolution
    yield from to.linear(f"{at}.ssm_in", block.in_proj.projections)
    yield _taps(to, f"{at}.ssm_conv1d.weight", convolution, slice(None))
    if convolution.bias:
        yield to.floats(f"{at}.ssm_conv1d.bias", convolution.vectors[1].name)
    else:  # llama.cpp loads a file without one, and then crashes
        yield Constant(f"{at}.ssm_conv1d.bias", torch.zeros(convolution.width))
    yield from _decays(to, at, layer, torch.arange(layer.heads)[:, None])
    yield to.floats(f"{at}.ssm_d", layer.vectors[2].name, lambda x: x[:, None])
    for gain in to.norm(f"{at}.ssm_norm", block.norm):
        yield replace(gain, places=gain.places.view(layer.key_heads, -1))
    yield from to.linear(f"{at}.ssm_out", block.out.projections)


def tensors(to: Conversion, at: str, block: Recurrent) -> Iterator[Entry]:
    if isinstance(block, GatedDeltaNet):
        yield from _gated_delta(to, at, block)
    elif isinstance(block, Mamba2):
        yield from _mamba(to, at, block)
    else:
        yield from to.linear(f"{at}.shortconv.in_proj", block.in_proj.projections)
        yield _taps(to, f"{at}.shortconv.conv.weight", block.convolution, slice(None))
        yield from to.linear(f"{at}.shortconv.out_proj", block.out.projections)
