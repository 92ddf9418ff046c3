"""Latent attention, in the form for which llama.cpp caches only the latent."""

from collections.abc import Iterator

import torch
from torch import Tensor

from quantkit.models.blocks.latent_attention import LatentAttention
from quantkit.models.gguf.conversion import Conversion, Entry, Matrix
from quantkit.models.gguf.rope import interleaved


def _taken_for_lite(to: Conversion) -> bool:
    """llama.cpp knows by their sizes some models whose queries have no latent."""
    return to.spec.depth in (26, 27) or (to.spec.depth, to.spec.vocabulary) == (48, 128256)


def describe(to: Conversion) -> None:
    if not (block := to.first(LatentAttention)):
        return
    writer, attention = to.writer, block.attention
    if block.q_up and _taken_for_lite(to):
        raise to.refuse(f"a q_lora_rank in this model of {to.spec.depth} layers")
    to.note_eps("attention's latents", block.kv_norm.eps)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(block.q_up.inputs if block.q_up else 0)
    writer.add_kv_lora_rank(attention.latent)
    writer.add_key_length(attention.head_dim)
    writer.add_value_length(attention.latent)
    writer.add_key_length_mla(block.plain_dim + attention.cached_parts[1])
    writer.add_value_length_mla(block.value_dim)


def _turned_rows(block: LatentAttention, heads: int, plain: int) -> Tensor | None:
    """The rows of heads that end in the part that turns, of which llama.cpp turns neighbours."""
    if block.interleaved:
        return None
    turned = block.attention.cached_parts[1]
    rows = torch.arange(heads * (plain + turned)).view(heads, -1)
    return torch.cat([rows[:, :plain], rows[:, plain + interleaved(turned, turned)]], 1).flatten()


def tensors(to: Conversion, at: str, block: LatentAttention) -> Iterator[Entry]:
    attention, (q, kv) = block.attention, block.qkv.projections
    queries = _turned_rows(block, attention.heads, block.plain_dim)
    if block.q_up:
        yield from to.linear(f"{at}.attn_q_a", [q])
        yield from to.norm(f"{at}.attn_q_a_norm", block.q_norm)
        yield from to.linear(f"{at}.attn_q_b", block.q_up.projections, queries)
    else:
        yield from to.linear(f"{at}.attn_q", [q], queries)
    yield from to.linear(f"{at}.attn_kv_a_mqa", [kv], _turned_rows(block, 1, attention.latent))
    yield from to.norm(f"{at}.attn_kv_a_norm", block.kv_norm)
    up, rows = block.kv_up.projections, torch.arange(block.kv_up.outputs).view(attention.heads, -1)
    yield Matrix(f"{at}.attn_k_b.weight", up, rows[:, : block.plain_dim], transposed=True)
    yield Matrix(f"{at}.attn_v_b.weight", up, rows[:, block.plain_dim :])
    yield from to.linear(f"{at}.attn_output", block.out.projections)
