"""The table of op tests, which every back end runs against the reference ops.

A case is a function of `ops`, so the same lines are traced for the kernels and run in torch.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from quantkit.formats.coding import Coding
from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.numbers.fp8 import FP8
from quantkit.formats.numbers.integer import INT8
from quantkit.formats.table import PackedTable
from quantkit.formats.weight import MXFP4, NVFP4, QuantizedWeight, Scheme
from quantkit.kernels.cpu import packing
from quantkit.kernels.cpu.cache import PagedCache
from quantkit.kernels.cpu.memory import Arena
from quantkit.kernels.cpu.packing import kernel_group
from quantkit.kernels.cpu.program import Program
from quantkit.kernels.eager import ReferenceCache
from quantkit.kernels.graph import Graph, Tracer
from quantkit.kernels.reference import ReferenceOps, fake_quantize
from quantkit.models.layers import (
    Activation,
    Attention,
    Convolution,
    FeedForward,
    Norm,
    Projection,
    QueryScaling,
    Recurrence,
    Rope,
    Routing,
    Site,
    Stateful,
    Table,
    Vector,
)
from quantkit.models.ops import Chunk, StateBlocks, normalize, pack, project
from quantkit.models.weights import Linear, Weights

VOCABULARY, CONTEXT, BLOCKS = 150, 700, 64
KV_SCALES = [(0.02, 0.03), (0.004, 0.005)]  # the second layer's are small enough to saturate
SWIGLU = Activation("silu", True)
CLAMPED = Activation("clamped_swiglu", True, limit=1.5, alpha=1.702)
OUT_OF_RANGE = [
    Chunk([VOCABULARY], 0, [0]),
    Chunk([-1], 0, [0]),
    Chunk([0], 16, [0]),
    Chunk([0], 0, [BLOCKS]),
    Chunk([0], 0, [-1]),
    Chunk([0], CONTEXT, range(BLOCKS)),
]


class Source(Weights):
    """Weights in memory, as a compiler reads them."""

    def tensor(self, name):
        return self.tensors[name]

    def linear(self, projection):
        return self.linears[projection.name]

    def scheme(self, projection):
        return self.linear(projection).scheme

    def input_scale(self, projection):
        return self.linear(projection).weight.input_scale.item()


class Int8Inputs(ReferenceOps):
    """The reference, with the CPU's one shortcut: all codes but FP8 take int8 inputs by group."""

    def linear(self, x, projection):
        scheme = self.weights.scheme(projection)
        if scheme and scheme.number is not FP8 and not scheme.activations:
            groups = x.split(kernel_group(scheme, x.shape[1]), 1)
            x = torch.cat([fake_quantize(group, INT8) for group in groups], 1)
        return super().linear(x, projection)


def row_steps(*counts):
    return [[Chunk([7 * i % VOCABULARY for i in range(n)], 3, range(BLOCKS))] for n in counts]


@dataclass
class Case:
    width: int
    run: Callable  # (ops, x, batch) -> result
    weights: Source = field(default_factory=Source)
    steps: list = field(default_factory=lambda: row_steps(1, 2, 3, 4, 5, 6, 7, 8, 13, 67))
    attentions: Sequence[Attention] = (Attention("unused", 1, 1, 1, 16, 1.0),) * 2
    kv_type: str = "float"
    stored: str | None = None  # what the CPU holds that in, if it is another type
    inputs: Callable = torch.randn
    # Of the largest output. A value that falls on a rounding tie can move a whole step.
    tolerance: float = 2e-5
    nan: bool = False  # whether the reference may give NaN, as the kernels then must
    tied: Sequence[str] = ()  # tables that the CPU reads from the linear layer of that name
    stateful: Sequence[Stateful] = ()
    adapters: int = 0  # that its chunks choose from


CASES = {}


def case(**choices):
    """Adds the function to the table once for each combination of its arguments."""

    def register(make):
        for values in itertools.product(*choices.values()):
            name = "-".join([make.__name__, *(str(v).replace(" ", "") for v in values)])
            CASES[name] = lambda values=values: make(**dict(zip(choices, values, strict=True)))
        return make

    return register


FORMS = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "int2/64": Scheme(2, symmetric=False, group_size=64),
    "int3/128": Scheme(3, symmetric=False, group_size=128),
    "int3/row-symmetric": Scheme(3),
    "int5/64": Scheme(5, symmetric=False, group_size=64),
    "int6/128": Scheme(6, symmetric=False, group_size=128),
    "int6/row-symmetric": Scheme(6),
    "int4/32": Scheme(4, symmetric=False, group_size=32),
    "int4/64": Scheme(4, symmetric=False, group_size=64),
    "int4/128": Scheme(4, symmetric=False, group_size=128),
    "int4/192-symmetric": Scheme(4, group_size=192),
    "int4/row": Scheme(4, symmetric=False),
    "int8/64": Scheme(8, symmetric=False, group_size=64),
    "int8/128": Scheme(8, group_size=128),
    "int8/128-asymmetric": Scheme(8, symmetric=False, group_size=128),
    "w8a8": Scheme(8, activations="dynamic"),
    "w8a8-static": Scheme(8, activations="static"),
    "fp8-weights": Scheme(8, "float"),
    "fp8": Scheme(8, "float", activations="dynamic"),
    "fp8-static": Scheme(8, "float", activations="static"),
    "fp8-blocks-weights": Scheme(8, "float", group_size=64, block_rows=128),
    "fp8-blocks": Scheme(8, "float", group_size=128, block_rows=128, activations="dynamic"),
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
}


def random_fp4(scheme, outputs, inputs):
    codes = FP4.unpack(torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8), inputs)
    zeros = torch.zeros(outputs, inputs // scheme.group_size, dtype=torch.int8)
    if scheme.is_mxfp4:
        scales = 2.0 ** torch.randint(-10, -5, zeros.shape)
        return QuantizedWeight(codes, scales.bfloat16(), zeros, scheme)
    # Every positive E4M3 value, subnormals too. Each row has a global scale of its own.
    stored = torch.randint(127, zeros.shape, dtype=torch.uint8).view(FP8.dtype)
    overall = (torch.rand(outputs, 1) + 1) * 200 * inputs**0.5
    return QuantizedWeight(codes, stored.float() / overall, zeros, scheme, global_scale=overall)


def random_linear(form, outputs, inputs, bias):
    scheme, bias = FORMS[form], torch.randn(outputs) if bias else None
    if not isinstance(scheme, Scheme):
        return Linear((torch.randn(outputs, inputs) / inputs**0.5).to(scheme), bias)
    low, high = scheme.code_range
    shape = (outputs, inputs // (scheme.group_size or inputs))
    if scheme.number is FP4:
        return Linear(random_fp4(scheme, outputs, inputs), bias)
    if scheme.kind == "float":
        codes = (torch.randn(outputs, inputs) * 5 ** torch.randn(outputs, inputs) * 9).clamp(
            low, high
        )
    else:
        codes = torch.randint(low, high + 1, (outputs, inputs))
    zeros = torch.zeros(shape) if scheme.symmetric else torch.randint(low, high + 1, shape)
    scales = ((torch.rand(shape) + 0.5) / high / inputs**0.5).bfloat16()
    input_scale = torch.tensor([2.5 / high]) if scheme.activations == "static" else None
    codes = codes.to(scheme.number.dtype)
    return Linear(QuantizedWeight(codes, scales, zeros.to(torch.int8), scheme, input_scale), bias)


def add_linears(weights, inputs, bias, *layers):
    projections = [Projection(f"p{i}", inputs, n, bias) for i, (_, n) in enumerate(layers)]
    for projection, (form, outputs) in zip(projections, layers, strict=True):
        weights.linears[projection.name] = random_linear(form, outputs, inputs, bias)
    return projections


def add_norm(weights, norm):
    weights.tensors[f"{norm.name}.weight"] = torch.randn(norm.width)
    weights.tensors[f"{norm.name}.bias"] = torch.randn(norm.width)
    return norm


def grid_inputs(rows, width):
    """Multiples of 1/47, none of which is near a tie when it is rounded to int8."""
    x = torch.randint(-127, 128, (rows, width)) / 47
    x[:, ::16] = 127 / 47
    return x


@case(form=FORMS, outputs=[1, 77, 192])
def linear(form, outputs):
    weights = Source()
    inputs = 384 if getattr(FORMS[form], "group_size", None) or outputs == 192 else 75
    (projection,) = add_linears(weights, inputs, outputs == 77, (form, outputs))
    return Case(inputs, lambda ops, x, _: ops.linear(x, projection), weights, inputs=grid_inputs)


@case(form=["int4/32", "int4/128", "int5/64", "nvfp4"])
def linear_in_several_slabs(form):
    weights = Source()
    (projection,) = add_linears(weights, 1152, False, (form, 70))

    def run(ops, x, _):
        return ops.linear(x, projection)

    return Case(1152, run, weights, row_steps(27, 67), inputs=grid_inputs)


@case(
    form=[
        *("int2/64", "int3/128", "int4/32", "int4/64", "int4/128", "int5/64", "int6/128"),
        *("int8/128", "int8/128-asymmetric", "mxfp4"),
    ]
)
def linear_at_the_limits(form):
    """Every product as large as it can be, which overflows a sum that is too narrow."""
    weights = Source()
    (projection,) = add_linears(weights, 256, False, (form, 32))
    weight = weights.linears["p0"].weight
    weight.codes[0::2], weight.codes[1::2] = low, high = weight.scheme.code_range
    if not weight.scheme.symmetric:
        weight.zeros[0::2], weight.zeros[1::2] = high, low

    def inputs(rows, width):
        return torch.ones(rows, width) * (-1) ** torch.arange(rows)[:, None]

    return Case(256, lambda ops, x, _: ops.linear(x, projection), weights, inputs=inputs)


@case(form=["bf16", "int4/64", "fp8-weights", "nvfp4"], gated=[False, True], inner=[45, 128])
def linear_activation_and_residual(form, gated, inner):
    weights = Source()
    projections = add_linears(weights, 64, True, *[(form, inner)] * (1 + gated))

    def run(ops, x, _):
        x, residual = ops.split(x, [64, inner])
        h = ops.concat([ops.linear(x, projection) for projection in projections])
        return ops.add(residual, ops.activate(h, Activation("silu", gated)))

    return Case(64 + inner, run, weights, inputs=grid_inputs)


@case()
def linears_of_different_schemes():
    weights = Source()
    projections = add_linears(weights, 64, False, ("int4/32", 21), ("f16", 3), ("w8a8", 70))

    def run(ops, x, _):
        return ops.concat([ops.linear(x, projection) for projection in projections])

    return Case(64, run, weights, inputs=grid_inputs)


@case(form=["int4/32", "w8a8", "fp8", "nvfp4"], centered=[False, True])
def norm_then_linear(form, centered):
    weights = Source()
    norm = add_norm(weights, Norm("norm", 160, 1e-5, centered))
    (projection,) = add_linears(weights, 160, False, (form, 40))

    def run(ops, x, _):
        return ops.linear(normalize(ops, norm, x), projection)

    return Case(160, run, weights, tolerance=2e-3)


@case(shape=[(1, 1), (37, 1), (20, 3), (576, 1)], kind=["rms", "layer", "offset"])
def norm(shape, kind):
    weights, (width, runs) = Source(), shape
    norm = add_norm(weights, Norm("norm", width, 1e-5, kind == "layer", float(kind == "offset")))
    return Case(width * runs, lambda ops, x, _: normalize(ops, norm, x), weights)


@case(centered=[False, True])
def norm_in_groups(centered):
    weights = Source()
    norm = add_norm(weights, Norm("norm", 63, 1e-5, centered, groups=3))
    return Case(126, lambda ops, x, _: normalize(ops, norm, x), weights)


@case()
def norm_with_a_scale_and_no_gain():
    norm = Norm("norm", 20, 1e-5, scale=0.3, gain=None)
    return Case(60, lambda ops, x, _: normalize(ops, norm, x))


@case(count=[1, 37, 1100])
def select(count):
    channels = tuple(torch.randint(50, (count,)).tolist())
    return Case(50, lambda ops, x, _: ops.select(x, channels))


@case()
def slices_of_a_site_with_two_schemes():
    weights, forms = Source(), [("int4/32", 24), ("int4/32", 40), ("f16", 3), ("f16", 3)]
    site = Site("site", tuple(add_linears(weights, 64, False, *forms)))

    def run(ops, x, _):
        first, _, across, last = ops.split(project(ops, site, x), [4, 58, 4, 4])
        return ops.add(ops.multiply(first, across), last)

    return Case(64, run, weights, inputs=grid_inputs, tolerance=1e-4)


def with_terms(weights, site, form, ranks):
    """A rank of 0 is an adapter that leaves this site alone. The first has a bias."""

    def term(i, rank):
        pair = (
            Projection(f"a{i}", site.inputs, rank),
            Projection(f"b{i}", rank, site.outputs, not i),
        )
        weights.linears |= {p.name: random_linear(form, p.outputs, p.inputs, p.bias) for p in pair}
        return pair

    return replace(site, adapters=tuple(term(i, n) if n else None for i, n in enumerate(ranks)))


@case(form=["f32", "f16"], in_place=[False, True])
def adapt(form, in_place):
    weights, inputs = Source(), 600 if in_place else 75
    site = Site("site", tuple(add_linears(weights, inputs, False, (form, 77))))
    site = with_terms(weights, site, form, [3, 0, 16, 70])

    def run(ops, x, batch):
        x, output = ops.split(x, [inputs, 77])
        return project(ops, site, x, batch) if in_place else ops.adapt(output, x, site, batch)

    def step(*pairs):
        return [Chunk([0] * n, 0, range(BLOCKS), adapter=adapter) for adapter, n in pairs]

    steps = [
        step((2, 1)),
        step((0, 2), (None, 1), (3, 40), (1, 3), (0, 1), (2, 9), (None, 4), (3, 30)),
        step((None, 5)),
        step((1, 2), (0, 1)),
    ]
    return Case(inputs + 77, run, weights, steps, adapters=4)


FUNCTIONS = ["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"]


@case(activation=FUNCTIONS, gated=[False, True], size=[1, 200])
def activate(activation, gated, size):
    return Case(
        74,
        lambda ops, x, _: ops.activate(x, Activation(activation, gated)),
        inputs=lambda *shape: torch.randn(shape) * size,
    )


@case(size=[1, 200])
def clamped_swiglu(size):
    return Case(
        74, lambda ops, x, _: ops.activate(x, CLAMPED), inputs=lambda *n: torch.randn(n) * size
    )


@case(size=[1, 30, 3000])
def soft_cap(size):
    def inputs(*shape):
        return torch.randn(shape) * size

    return Case(75, lambda ops, x, _: ops.soft_cap(x, 30.0), inputs=inputs)


@case()
def multiply():
    return Case(150, lambda ops, x, _: ops.multiply(*ops.split(x, [75, 75])))


@case()
def multiply_by_a_stored_number():
    weights = Source(tensors={"scalar": torch.tensor([0.37])})
    return Case(75, lambda ops, x, _: ops.multiply(x, ops.parameter("scalar")), weights)


@case()
def norm_with_no_gain():
    norm = Norm("norm", 25, 1e-6, gain=None)
    return Case(75, lambda ops, x, _: normalize(ops, norm, x))


@case()
def scaled_residual():
    def run(ops, x, _):
        residual, branch = ops.split(x, [75, 75])
        return ops.add(residual, ops.affine(branch, 0.26, 0.0))

    return Case(150, run)


@case(form=["f32", "f16", "bf16"], width=[3, 64, 75])
def lookup_affine_and_add(form, width):
    tokens, positions = Table("tokens", VOCABULARY, width), Table("positions", CONTEXT, width)
    weights = Source()
    for table in (tokens, positions):
        weights.tensors[f"{table.name}.weight"] = torch.randn(table.rows, width).to(FORMS[form])

    def run(ops, x, batch):
        scaled = ops.affine(ops.lookup(tokens, batch.tokens), 1.7, -0.3)
        return ops.add(ops.add(scaled, ops.lookup(positions, batch.positions)), x)

    return Case(width, run, weights)


TABLES = [
    *[("int2/64", 128), ("int3/row-symmetric", 75), ("int4/32", 96)],
    *[("int5/64", 192), ("int6/row-symmetric", 75), ("int8/64", 128)],
]


@case(head=[*TABLES, ("f32", 75), ("f16", 3), ("bf16", 64), ("w8a8", 75)])
def lookup_in_a_tied_head(head):
    weights, table = Source(), Table("tokens", VOCABULARY, head[1])
    layer = weights.linears["tokens"] = random_linear(head[0], table.rows, table.width, False)
    weights.tensors["tokens.weight"] = layer.dense

    def run(ops, x, batch):
        return ops.add(ops.lookup(table, batch.tokens), x)

    return Case(table.width, run, weights, row_steps(1, 67), tied=["tokens"])


@case(stored=TABLES)
def lookup_in_a_packed_table(stored):
    table = Table("tokens", VOCABULARY, stored[1])
    weight = random_linear(stored[0], table.rows, table.width, False).weight
    scheme, dtype = weight.scheme, FORMS[["bf16", "f16", "f32"][weight.scheme.bits % 3]]
    tensors = {"weight_packed": scheme.number.pack(weight.codes)}
    tensors["weight_scale"] = weight.scales.to(dtype)
    tensors |= {} if scheme.symmetric else {"weight_zero_point": weight.zeros}

    def decode(read):
        codes, scales = (
            scheme.number.unpack(read("weight_packed"), table.width),
            read("weight_scale"),
        )
        return QuantizedWeight(codes, scales, torch.zeros_like(scales, dtype=torch.int8), scheme)

    packed = PackedTable(tensors, Coding(scheme, {}, decode), table.width)

    def run(ops, x, batch):
        return ops.add(ops.affine(ops.lookup(table, batch.tokens), 1.7, -0.3), x)

    return Case(table.width, run, Source(packed_tables={"tokens": packed}), row_steps(1, 151))


ROUTINGS = {
    "one_of_one": Routing(1, 1),
    "all": Routing(5, 5, renormalize=False),
    "softmax": Routing(37, 3, renormalize=False, scale=2.5),
    "sigmoid": Routing(160, 8, "sigmoid"),
    "groups": Routing(21, 5, "sigmoid", scale=1.5, groups=7, top_groups=3),
    "most": Routing(512, 10),
}


@case(name=ROUTINGS, extras=[False, True])
def route(name, extras):
    """`extras` are a bias, which makes most merits negative, and a gain."""
    count, top_k = ROUTINGS[name].experts, ROUTINGS[name].top_k
    weights = Source({"bias": torch.randn(count) * 0.2 - 0.7, "gain": torch.rand(count) + 0.5})

    def run(ops, x, _):
        vectors = map(ops.parameter, ["bias", "gain"] if extras else [])
        chosen, shares = ops.split(ops.route(x, ROUTINGS[name], *vectors), [top_k, top_k])
        return ops.concat([ops.affine(chosen, 1 / count, 0.0), shares])  # one tolerance suits both

    return Case(count, run, weights)


def add_experts(weights, forms, width, inner, activation=SWIGLU, bias=False):
    """`forms` has each expert's, for its first site and for its second."""

    def site(name, form, parts, inputs, outputs):
        layers = tuple(Projection(f"{name}.{i}", inputs, outputs, bias) for i in range(parts))
        spread = 0.5 + torch.rand(1)
        for layer in layers:
            linear = weights.linears[layer.name] = random_linear(form, outputs, inputs, bias)
            if linear.scheme and linear.scheme.activations == "static":
                linear.weight.input_scale.mul_(spread)
        return Site(name, layers)

    return tuple(
        FeedForward(
            site(f"experts.{i}.gate_up", first, 1 + activation.gated, width, inner),
            activation,
            site(f"experts.{i}.down", second, 1, inner, width),
        )
        for i, (first, second) in enumerate(forms)
    )


def experts_case(forms, width, inner, top_k, activation=SWIGLU, bias=False):
    """With a residual. Every row chooses the last expert, and none chooses expert 1."""
    weights = Source()
    layers = add_experts(weights, forms, width, inner, activation, bias)

    def inputs(rows, _):
        merit = torch.rand(rows, len(layers))
        merit[:, 1], merit[:, -1] = -1, 2
        chosen = merit.topk(top_k).indices.gather(1, torch.rand(rows, top_k).argsort())
        shares, residual = torch.rand(rows, top_k), torch.randn(rows, width) / 4
        return torch.cat([grid_inputs(rows, width), chosen, shares, residual], 1)

    def run(ops, x, _):
        x, routes, residual = ops.split(x, [width, 2 * top_k, width])
        return ops.add(residual, ops.experts(x, routes, layers))

    # What the second site reads is rounded too, and may fall on a tie.
    schemes = [FORMS[second] for _, second in forms if isinstance(FORMS[second], Scheme)]
    tolerance = max((1e-2 if x.number is FP8 else 3e-3 for x in schemes), default=2e-5)
    steps = row_steps(1, 2, 5, 13, 67)
    return Case(2 * (width + top_k), run, weights, steps, inputs=inputs, tolerance=tolerance)


@case(form=FORMS)
def experts(form):
    group = getattr(FORMS[form], "group_size", None)
    width, inner = (2 * group, group) if group else (75, 45)
    return experts_case([(form, form)] * 5, width, inner, 2, bias=group != 32)


@case(
    forms=[
        ("int4/32", "f16"),
        ("f32", "w8a8-static"),
        ("fp8-static", "int8/64"),
        ("int3/row-symmetric", "int5/64"),
    ]
)
def experts_whose_sites_differ(forms):
    return experts_case([forms] * 5, 96, 64, 3)


@case(name=["clamped", "ungated"])
def experts_with_another_activation(name):
    activation = CLAMPED if name == "clamped" else Activation("relu", False)
    return experts_case([("bf16", "bf16")] * 4, 33, 131, 2, activation, bias=True)


@case(form=["f16", "int4/32"])
def experts_with_every_row_on_one(form):
    return replace(experts_case([(form, form)] * 3, 32, 32, 1), steps=row_steps(1, 64, 65, 150))


def mixture_case(routing, width=16):
    """From a router's logits on. They follow the experts' input in each row."""
    weights = Source()
    layers = add_experts(weights, [("f16", "f16")] * routing.experts, width, 8)

    def run(ops, x, _):
        x, logits = ops.split(x, [width, routing.experts])
        return ops.experts(x, ops.route(logits, routing), layers)

    return Case(width + routing.experts, run, weights, row_steps(1, 7, 40))


@case()
def mixture_of_512():
    return mixture_case(Routing(512, 3))


@case(name=["softmax", "groups"])
def mixture_with_nan_logits(name):
    """Such a row must choose experts that exist, and spoil no other."""

    def inputs(rows, width):
        x = torch.randn(rows, width)
        x[::3, -ROUTINGS[name].experts :] = torch.nan
        return x

    return replace(mixture_case(ROUTINGS[name]), inputs=inputs, nan=True)


def attention_steps():
    """Three sequences in shuffled blocks: prompts in pieces, decoding, and both in one step."""
    order = torch.randperm(BLOCKS).tolist()
    tables, starts = [order[:36], order[36:54], order[54:]], [0, 0, 0]
    steps = []
    for counts in [
        (1, 0, 0),
        (14, 3, 17),
        (1, 1, 1),
        (239, 250, 0),
        (2, 5, 30),
        (262, 1, 0),
        (1, 0, 0),
    ]:
        steps.append([])
        for i, count in enumerate(counts):
            if count:
                held = tables[i][: -(-(starts[i] + count) // 16)]
                steps[-1].append(Chunk([0] * count, starts[i], held))
                starts[i] += count
    return steps


@case(
    kv_type=["float", "int8", "fp8"],
    # heads, KV heads, head size, channels that turn, window
    shape=[
        (2, 2, 64, 64, None),
        (9, 3, 64, 64, None),
        (7, 1, 24, 18, None),
        (2, 1, 80, 0, 1),
        (4, 2, 6, 6, 21),
        (3, 1, 256, 256, 300),
    ],
)
def attention(kv_type, shape):
    heads, kv_heads, head_dim, turned, window = shape
    rope = Rope(tuple(torch.rand(turned // 2).tolist()), 1.1, CONTEXT) if turned else None
    layer = int(heads % 2 == 0)
    mix = Attention("attention", layer, heads, kv_heads, head_dim, head_dim**-0.5, rope, window)
    return attention_case(kv_type, mix)


def attend(ops, x, batch, mix):
    q, k, v = ops.split(x, mix.widths)
    if mix.rope:
        table = ops.rotary_table(mix.rope)
        q, k = (ops.rotate(each, table, batch.positions, mix.head_dim) for each in (q, k))
    return ops.attend(q, k, v, mix, batch)


def attention_case(kv_type, mix):
    run, steps = partial(attend, mix=mix), attention_steps()
    return Case(
        sum(mix.widths), run, steps=steps, attentions=[mix] * 2, kv_type=kv_type, tolerance=1e-4
    )


@case(kv_type=["float", "int8", "fp8"])
def attention_with_a_soft_cap_and_scaled_queries(kv_type):
    extras = {"soft_cap": 1.5, "query_scaling": QueryScaling(0.4, 50)}
    return attention_case(kv_type, Attention("attention", 0, 4, 2, 16, 0.25, **extras))


@case(kv_type=["float", "int8"], window=[None, 21])
def attention_with_sinks(kv_type, window):
    """From a sink that takes nothing to one that takes nearly all."""
    mix = Attention("attention", 0, 6, 2, 16, 0.25, window=window, sinks=Vector("sinks", 6))
    weights = Source({"sinks": torch.tensor([-90.0, 0.5, 3.0, 6.0, -1.0, 90.0])})
    return replace(attention_case(kv_type, mix), weights=weights)


@case(kv_type=["float", "int8", "fp8"])
def attention_in_layers_of_two_shapes(kv_type, head_dim=160):
    """As in Gemma 4, the global layer has fewer KV heads, and longer ones."""
    rope = Rope(tuple(torch.rand(64).tolist()), 1.0, CONTEXT)
    layers = [
        Attention("windowed", 0, 4, 2, 24, 0.2, window=21),
        Attention("global", 1, 3, 1, head_dim, 0.04, rope),
    ]
    widths = [sum(layer.widths) for layer in layers]

    def run(ops, x, batch):
        parts = zip(ops.split(x, widths), layers, strict=True)
        return ops.concat([attend(ops, part, batch, layer) for part, layer in parts])

    steps = attention_steps()[:5]
    return Case(sum(widths), run, steps=steps, attentions=layers, kv_type=kv_type, tolerance=1e-4)


def latent_case(kv_type, shape, form="f32", rank=0, ranks=()):
    """`rank` is that of an adapter on the layer that expands the latent, or `ranks` of several."""
    heads, latent, turned, plain, values = shape
    rope, weights = Rope(tuple(torch.rand(turned // 2).tolist()), 1.1, CONTEXT), Source()
    scale = (plain + turned) ** -0.5
    mix = Attention("attention", heads % 2, heads, 1, latent + turned, scale, rope, latent=latent)
    up = Site("up", tuple(add_linears(weights, latent, False, (form, heads * (plain + values)))))
    if rank:
        pair = Projection("a", latent, rank), Projection("b", rank, up.outputs, bias=True)
        weights.linears |= {p.name: random_linear("f32", p.outputs, p.inputs, p.bias) for p in pair}
        up = replace(up, adapter=pair)
    up = with_terms(weights, up, form, ranks)
    widths = [heads * plain, heads * turned, latent, turned]

    def run(ops, x, batch):
        q, q_turned, compressed, key = ops.split(x, widths)
        table = ops.rotary_table(rope)
        q_turned, key = (ops.rotate(y, table, batch.positions, turned) for y in (q_turned, key))
        return ops.attend_latent(q, q_turned, compressed, key, up, mix, batch)

    steps = attention_steps()
    return Case(sum(widths), run, weights, steps, [mix] * 2, kv_type, tolerance=1e-4)


# heads, latent, channels that turn, plain channels, values
@case(kv_type=["float", "int8", "fp8"], shape=[(1, 3, 2, 1, 1), (5, 72, 18, 20, 7)])
def latent_attention(kv_type, shape):
    return latent_case(kv_type, shape)


@case(shape=[(128, 32, 16, 2, 3), (20, 512, 64, 192, 256)])
def latent_attention_in_real_sizes(shape):
    whole = latent_case("float", shape)
    return replace(whole, steps=whole.steps[:3])


@case(form=["bf16", "int4/32", "int8/64", "w8a8-static", "fp8"], rank=[0, 3])
def latent_attention_absorbs(form, rank):
    """The reference decodes the weights, and rounds neither them nor their inputs again."""
    whole = latent_case("float", (3, 64, 8, 40, 24), form, rank)
    tolerance = 1e-4 if form == "bf16" else 2e-3 if rank else 2.5e-2
    return replace(whole, steps=whole.steps[:3], tolerance=tolerance)


@case()
def latent_attention_with_several_adapters():
    whole = latent_case("float", (3, 64, 8, 40, 24), ranks=[3, 18])
    chosen = {0: 1, 1: None, 2: 0}
    steps = [[replace(c, adapter=chosen[i]) for i, c in enumerate(x)] for x in whole.steps[:3]]
    return replace(whole, steps=steps, adapters=2)


def state_steps():
    """Prompts in pieces, decoding, a snapshot that another sequence starts from, and drafts."""
    order = torch.randperm(BLOCKS - 8).tolist()
    a, b, c, snapshot, first, second = (order[i : i + 8] for i in range(0, 48, 8))

    def chunk(start, count, source, **saves):
        saves = {start + int(key[1:]): blocks for key, blocks in saves.items()}
        return Chunk([0] * count, start, range(BLOCKS), state=StateBlocks(source, saves))

    return [
        [chunk(0, 1, a, _1=a)],
        [chunk(1, 70, a, _31=snapshot, _70=a), chunk(0, 2, (), _2=b)],
        [chunk(71, 1, a, _1=a), chunk(2, 1, b, _1=b), chunk(32, 5, snapshot, _5=c)],
        [chunk(72, 3, a, _1=a, _2=first, _3=second), chunk(32, 2, snapshot)],
        [chunk(74, 1, first, _1=first), chunk(37, 130, c, _130=c), chunk(3, 1, b, _1=b)],
        [chunk(73, 1, a), chunk(75, 1, second), chunk(167, 2, c)],
    ]


def stateful_case(width, run, weights, layers):
    attentions = [Attention("unused", 1, 1, 1, 128, 1.0)] * 2  # for blocks that hold a few pieces
    return Case(width, run, weights, state_steps(), attentions, tolerance=1e-4, stateful=layers)


def add_vectors(weights, layer):
    weights.tensors |= {each.name: torch.randn(each.shape) for each in layer.vectors}
    return layer


@case(shape=[(3, 2), (64, 4), (75, 3), (600, 4)], extras=[False, True])
def convolve(shape, extras):
    weights = Source()
    layer = add_vectors(weights, Convolution("conv", *shape, bias=extras, silu=extras))
    return stateful_case(shape[0], lambda ops, x, b: ops.convolve(x, layer, b), weights, [layer])


def recur_on(ops, x, batch, layer):
    q, k, v, gates = ops.split(x, layer.widths)
    k = ops.affine(k, 0.8 * layer.key_dim**-0.5, 0.0)  # the delta rule diverges on long keys
    return ops.recur(q, k, v, gates, layer, batch)


# heads, key heads, key size, value size
@case(shape=[(1, 1, 1, 1), (4, 2, 16, 16), (6, 1, 23, 21), (2, 2, 128, 64)], delta=[False, True])
def recur(shape, delta):
    weights, limits = Source(), (0.3, 1.2) if shape[0] == 6 else (0.0, torch.inf)
    layer = add_vectors(weights, Recurrence("mixer", *shape, delta, limits))
    weights.tensors["mixer.A_log"] = torch.linspace(-5, 4, shape[0])  # from long memory to none
    return stateful_case(sum(layer.widths), partial(recur_on, layer=layer), weights, [layer])


@case()
def convolve_then_recur():
    """The states of two layers lie in the same blocks."""
    weights = Source()
    layer = add_vectors(weights, Recurrence("mixer", 3, 3, 40, 48, False))
    first = add_vectors(weights, Convolution("conv", sum(layer.widths), 4))

    def run(ops, x, batch):
        return recur_on(ops, ops.convolve(x, first, batch), batch, layer)

    return stateful_case(first.width, run, weights, [first, layer])


def make_case(name):
    torch.manual_seed(0)
    return CASES[name]()


def trace(case):
    tracer = Tracer()
    return Graph(case.run(tracer, tracer.input(case.width), tracer.batch))


def compile_for_cpu(case, kernels):
    sizes = case.attentions, case.stored or case.kv_type, KV_SCALES, VOCABULARY, CONTEXT
    cache = PagedCache(*sizes, stateful=case.stateful)
    cache.allocate(BLOCKS).fill_(0xFF)  # NaN in every float type, as a stale block may hold
    tied = {name: packing.pack([case.weights.linears[name]], False, Arena()) for name in case.tied}
    return Program(trace(case), case.weights, kernels, 512, cache, tied)


def run_program(program, x, chunks, threads):
    program.inputs[0][: len(x)] = x
    program.run(len(x), threads, chunks)
    return program.output[: len(x)].clone()


def assert_near(actual, expected, tolerance, nan):
    atol = tolerance * expected.nan_to_num().abs().max().clamp(min=1).item()
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0, equal_nan=nan)


def one_by_one(chunk):
    """A chunk for each token. A state that the chunk does not save passes through spare blocks."""
    source = chunk.state.source
    for position, token in enumerate(chunk.tokens, chunk.start):
        saved = chunk.state.saves.get(position + 1, range(BLOCKS - 8, BLOCKS))
        state = StateBlocks(source, {position + 1: saved})
        yield Chunk([token], position, chunk.blocks, state=state, adapter=chunk.adapter)
        source = saved


# The CPU can also hold a 16-bit cache in integers. The reference keeps rounding it to float16.
_IN_INT16 = [f"{x} in int16" for x in CASES if x.startswith("attention") and "-float" in x]
CPU_CASES = [*CASES, *_IN_INT16]


def check_case(name, build, each_row=True):
    case = make_case(name.removesuffix(" in int16"))
    if name in _IN_INT16:
        case = replace(case, stored="int16", tolerance=1e-3)
    check(case, build, each_row)


def check(case, build, each_row=True):
    """`build` compiles a case into a function of (x, chunks, threads).

    Its results must match the reference, and, with `each_row`, equal to the bit those of each row
    run alone on one thread.
    """
    together, alone = build(case), each_row and build(case)
    cache = ReferenceCache(case.attentions, case.kv_type, KV_SCALES, stateful=case.stateful)
    cache.allocate(BLOCKS)
    reference = Int8Inputs(case.weights, cache)
    for chunks in case.steps:
        batch = pack(chunks)
        x = case.inputs(len(batch.tokens), case.width)
        expected, actual = case.run(reference, x, batch), together(x, chunks, threads=3)
        assert_near(actual, expected, case.tolerance, case.nan)
        if not alone:
            continue
        singles = [single for chunk in chunks for single in one_by_one(chunk)]
        rows = [alone(x[i, None], [single], threads=1) for i, single in enumerate(singles)]
        assert_near(torch.cat(rows), actual, 0, case.nan)
