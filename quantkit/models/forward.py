"""The one forward pass. Nothing here knows the back end, the weight format or the family."""

from collections.abc import Iterable

from quantkit.models.ops import Batch, Ops, T
from quantkit.models.spec import Embedding, Head, Mlp, ModelSpec, Norm, Site, Sublayer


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


def run_sublayers(ops: Ops[T], sublayers: Iterable[Sublayer], x: T, batch: Batch[T]) -> T:
    for sublayer in sublayers:
        h = project(ops, sublayer.linear_in, normalize(ops, sublayer.norm, x))
        h = project(ops, sublayer.linear_out, mix(ops, sublayer, h, batch))
        x = ops.add(x, normalize(ops, sublayer.post_norm, h))
    return x


def run_body(ops: Ops[T], spec: ModelSpec, batch: Batch[T]) -> T:
    """Tokens to the hidden states that the head reads."""
    x = embed(ops, spec.embedding, batch)
    if spec.intake:
        assert batch.features is not None, "a draft head needs features"
        token, features = spec.intake
        x = ops.add(run_head(ops, token, x), run_head(ops, features, batch.features))
    return run_sublayers(ops, spec.sublayers, x, batch)


def run_head(ops: Ops[T], head: Head, x: T) -> T:
    return ops.linear(normalize(ops, head.norm, x), head.projection)
