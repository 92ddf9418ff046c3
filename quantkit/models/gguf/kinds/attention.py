"""Self-attention."""

import math
from collections.abc import Iterator

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.gguf.conversion import Conversion, Entry, one_or_each, period_of
from quantkit.models.gguf.rope import interleaved
from quantkit.models.layers import Attention


def _query_gain(to: Conversion, attention: Attention) -> float:
    """What queries need multiplying by, to make up for the attention scale that llama.cpp uses."""
    by_width = to.spec.depth == to.architecture.scaled_by_width_at
    size = to.spec.width // attention.heads if by_width else attention.head_dim
    return 1.0 if to.architecture.reads_scale else attention.scale * math.sqrt(size)


def _check(to: Conversion, block: SelfAttention) -> None:
    architecture, spec, attention = to.architecture, to.spec, block.attention
    if architecture.square and attention.widths[0] != spec.width:
        raise to.refuse(f"a head_dim of {attention.head_dim} at this width")
    if not block.q_norm and not math.isclose(_query_gain(to, attention), 1):
        raise to.refuse(f"the attention scale of {attention.name}")
    period = architecture.nope_every
    if period and (attention.rope is None) != ((attention.layer + 1) % period == 0):
        raise to.refuse(f"layers without RoPE, other than one in every {period}")
    if not architecture.windows and (attention.window or spec.context) < spec.context:
        to.note(
            f"llama.cpp ignores this model's sliding window, so beyond {attention.window} "
            "tokens it sees more than the model was trained to."
        )


def _add_heads(to: Conversion, layers: dict[int, Attention]) -> None:
    to.writer.add_head_count(one_or_each([each.heads for each in layers.values()]))
    kv_heads = {layer: each.kv_heads for layer, each in layers.items()}
    # Where the header does not list the recurrent layers, they are known by having no KV heads.
    listed = to.architecture.lists_recurrent
    to.writer.add_head_count_kv(one_or_each([*kv_heads.values()] if listed else to.fill(kv_heads)))
    local = to.architecture.local_heads
    for suffix in ("", "_swa") if local else ("",):
        sizes = {x.head_dim for x in layers.values() if not local or bool(x.window) == bool(suffix)}
        if len(sizes) != 1:
            raise to.refuse("a model without one head size for each type of layer")
        [size] = sizes
        for side in ("key", "value"):
            to.writer.add_uint32(to.key(f"attention.{side}_length{suffix}"), size)


def _add_windows(to: Conversion, windows: list[int | None]) -> None:
    """Older builds of llama.cpp read only a period, so a list is kept for pruned models."""
    to.writer.add_sliding_window(max(filter(None, windows)))
    key, sliding = to.key("attention.sliding_window_pattern"), [*map(bool, windows)]
    if (period := period_of(sliding)) and not to.architecture.local_heads:
        to.writer.add_uint32(key, period)
    elif to.architecture.window_list:
        to.writer.add_array(key, sliding)
    else:
        raise to.refuse("sliding windows that follow no period")


def describe(to: Conversion) -> None:
    if not (blocks := to.blocks(SelfAttention)):
        return
    for block in blocks.values():
        _check(to, block)
    _add_heads(to, {layer: block.attention for layer, block in blocks.items()})
    windows = [block.attention.window for block in blocks.values()]
    if to.architecture.windows and any(windows):
        _add_windows(to, windows)


def tensors(to: Conversion, at: str, block: SelfAttention) -> Iterator[Entry]:
    attention, (first, last) = block.attention, block.sites
    yield from to.norm(f"{at}.attn_q_norm", block.q_norm, _query_gain(to, attention))
    yield from to.norm(f"{at}.attn_k_norm", block.k_norm)
    if attention.sinks:
        yield to.floats(f"{at}.attn_sinks.weight", attention.sinks.name)
    # A layer of Gemma 4 may lack v, or both k and v, and llama.cpp does without them too.
    names = ["qkv"] if to.architecture.fused else ["q", "k", "v"]
    for name, layer in zip(names, first.projections, strict=False):
        turned = to.architecture.interleaved and name != "v"
        rows = interleaved(layer.outputs, attention.head_dim) if turned else None
        yield from to.linear(f"{at}.attn_{name}", [layer], rows)
    yield from to.linear(f"{at}.attn_output", last.projections)
