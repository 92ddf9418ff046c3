"""What a file holds of a model: the settings in its header, and its tensors in order."""

from collections.abc import Iterator
from itertools import chain

from quantkit.models.blocks.attention import SelfAttention
from quantkit.models.blocks.experts import Experts
from quantkit.models.blocks.latent_attention import LatentAttention
from quantkit.models.blocks.mlp import Mlp
from quantkit.models.blocks.mlp_with_experts import MlpWithExperts
from quantkit.models.blocks.per_layer_gate import PerLayerGate
from quantkit.models.gguf.conversion import Conversion, Entry, Matrix, TokenTable
from quantkit.models.gguf.kinds import attention, feed_forward, latent_attention, recurrent
from quantkit.models.gguf.rope import add_rope
from quantkit.models.layers import Table
from quantkit.models.spec import Sublayer


def _describe(to: Conversion) -> None:
    writer, spec = to.writer, to.spec
    for site in spec.sites:
        biased = [layer.name for layer in site.projections if layer.bias]
        if biased and site.name.rpartition(".")[2] not in to.architecture.biases:
            raise to.refuse(f"the bias of {biased[0]}")
    writer.add_block_count(spec.depth)
    writer.add_context_length(spec.context)
    writer.add_vocab_size(spec.vocabulary)
    writer.add_embedding_length(spec.width)
    norm = spec.head.norm
    (writer.add_layer_norm_eps if norm.centered else writer.add_layer_norm_rms_eps)(norm.eps)
    for kind in (recurrent, attention, latent_attention, feed_forward):
        kind.describe(to)
    to.architecture.add_extras(writer, spec)


def _sublayer(to: Conversion, sublayer: Sublayer) -> Iterator[Entry]:
    at, block = f"blk.{sublayer.layer}", sublayer.block
    before, after = "attn_norm", "post_attention_norm"
    if isinstance(block, SelfAttention):
        inner = attention.tensors(to, at, block)
    elif isinstance(block, LatentAttention):
        inner = latent_attention.tensors(to, at, block)
    elif isinstance(block, recurrent.Recurrent):
        inner = recurrent.tensors(to, at, block)
    elif isinstance(block, Mlp | Experts | MlpWithExperts):
        before, after = to.architecture.mlp_norm, "post_ffw_norm"
        inner = feed_forward.tensors(to, at, block)
    elif isinstance(block, PerLayerGate):
        after = "post_norm"
        gate = to.linear(f"{at}.inp_gate", block.gate.projections)
        inner = chain(gate, to.linear(f"{at}.proj", block.out.projections))
    else:
        raise to.refuse(sublayer.name)
    yield from to.norm(f"{at}.{before}", sublayer.norm)
    yield from inner
    yield from to.norm(f"{at}.{after}", sublayer.post_norm)
    if sublayer.stream_scale:
        yield to.floats(f"{at}.layer_output_scale.weight", sublayer.stream_scale.name)


def _tensors(to: Conversion) -> Iterator[Entry]:
    spec, head = to.spec, to.spec.head.projection
    yield TokenTable("token_embd.weight", spec.embedding.tokens, spec.vocabulary)
    if positions := spec.embedding.positions:
        yield Matrix("position_embd.weight", [positions.projection], in_floats=True)
    if per_layer := spec.per_layer:
        yield TokenTable("per_layer_token_embd.weight", per_layer.table, spec.vocabulary)
        yield from to.linear("per_layer_model_proj", per_layer.projections)
        yield from to.norm("per_layer_proj_norm", per_layer.norm)
    for sublayer in spec.sublayers:
        yield from _sublayer(to, sublayer)
    yield from to.norm(to.architecture.final_norm, spec.head.norm)
    if to.model.scheme(head) and not spec.tied:
        yield from to.linear("output", [head])
    elif not (spec.tied and to.architecture.ties):
        table = Table(head.name, head.outputs, head.inputs)
        yield TokenTable("output.weight", table, table.rows)


def convert(to: Conversion) -> list[Entry]:
    """No weight is read here. Each is named, to be read when it is due."""
    _describe(to)
    return [*add_rope(to), *_tensors(to)]
