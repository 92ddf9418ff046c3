"""The one forward pass. Nothing here knows the back end, the weight format or the family."""

from collections.abc import Callable, Iterable

from quantkit.models.ops import Batch, Ops, T
from quantkit.models.spec import Collective, Embedding, Head, Mlp, ModelSpec, Norm, Site, Sublayer


def embed(ops: Ops[T], embedding: Embedding, batch: Batch[T]) -> T:
    x = ops.lookup(embedding.tokens, batch.tokens)
    if embedding.scale != 1:
        x = ops.affine(x, embedding.scale, 0.0)
    if embedding.positions:
        x = ops.add(x, ops.lookup(embedding.positions, batch.positions))
    return x


def normalize(ops: Ops[T], norm: Norm | None, x: T) -> T:
    if norm is None:
        return x
    gain = ops.parameter(f"{norm.name}.weight")
    if norm.offset:
        gain = ops.affine(gain, 1.0, norm.offset)
    bias = ops.parameter(f"{norm.name}.bias") if norm.centered else None
    return ops.norm(x, gain, bias, norm)


def project(ops: Ops[T], site: Site, x: T) -> T:
    parts = [ops.linear(x, projection) for projection in site.projections]
    y = ops.concat(parts) if len(parts) > 1 else parts[0]
    if site.adapter:
        down, up = site.adapter
        y = ops.add(y, ops.linear(ops.linear(x, down), up))
    return y


def mix(ops: Ops[T], sublayer: Sublayer, x: T, batch: Batch[T]) -> T:
    """From the output of `linear_in` to the input of `linear_out`."""
    kind = sublayer.mix
    if isinstance(kind, Mlp):
        return ops.activate(x, kind)
    q, k, v = ops.split(x, kind.widths)
    q, k = normalize(ops, kind.q_norm, q), normalize(ops, kind.k_norm, k)
    if kind.rope:
        table = ops.rotary_table(kind.rope)
        q, k = (ops.rotate(heads, table, batch.positions, kind.head_dim) for heads in (q, k))
    return ops.attend(q, k, v, kind, batch)


def _alone(x: T) -> T:
    return x


def _branch(
    ops: Ops[T],
    sublayer: Sublayer,
    x: T,
    batch: Batch[T],
    gather: Callable[[T], T] = _alone,
    reduce: Callable[[T], T] = _alone,
) -> T:
    h = project(ops, sublayer.linear_in, gather(normalize(ops, sublayer.norm, x)))
    h = reduce(project(ops, sublayer.linear_out, mix(ops, sublayer, h, batch)))
    return normalize(ops, sublayer.post_norm, h)


def run_sublayers(ops: Ops[T], sublayers: Iterable[Sublayer], x: T, batch: Batch[T]) -> T:
    for sublayer in sublayers:
        x = ops.add(x, _branch(ops, sublayer, x, batch))
    return x


def run_body(ops: Ops[T], spec: ModelSpec, batch: Batch[T]) -> T:
    """Tokens to the hidden states that the head reads."""
    x, sublayers = embed(ops, spec.embedding, batch), spec.sublayers
    if spec.input_projection:
        assert batch.hidden_states is not None, "a draft head needs hidden_states"
        pair = ops.concat([x, batch.hidden_states])
        x = run_head(ops, spec.input_projection, pair)
        if spec.attentions:
            x, sublayers = ops.add(x, _branch(ops, sublayers[0], pair, batch)), sublayers[1:]
    return run_sublayers(ops, sublayers, x, batch)


def run_share(
    ops: Ops[T], spec: ModelSpec, batch: Batch[T], collect: Callable[[Collective, T], T]
) -> T:
    """One rank's part of `run_body`, after the embedding. All its peers get the same result."""
    assert spec.shard, "only a share has peers"
    assert batch.hidden_states is not None, "a share starts from hidden_states"
    peers = spec.shard.peers

    def reduce(x: T) -> T:
        return collect("reduce_scatter" if peers.sequence else "all_reduce", x) if peers else x

    def gather(x: T) -> T:
        return collect("all_gather", x) if peers and peers.sequence else x

    x = reduce(batch.hidden_states)
    for sublayer in spec.sublayers:
        x = ops.add(x, _branch(ops, sublayer, x, batch, gather, reduce))
    return gather(x)


def run_head(ops: Ops[T], head: Head, x: T) -> T:
    return ops.linear(normalize(ops, head.norm, x), head.projection)
