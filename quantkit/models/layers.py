"""The layers that blocks are made of, described without their weights.

Each `name` is that of the module in transformers, unless a comment says otherwise.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import ClassVar, Literal

ActivationFunction = Literal[
    "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "clamped_swiglu"
]


@dataclass(frozen=True)
class Projection:
    """One linear layer."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    transposed: bool = False  # its float weight is stored as [inputs, outputs]
    sensitive: bool = False  # too small to be worth the loss, so recipes leave it in float


LowRank = tuple[Projection, Projection]  # LoRA's A and B


@dataclass(frozen=True)
class Site:
    """Linear layers that read one input, such as q, k and v. Their outputs are concatenated.

    They are quantized together, and served as one fused layer.
    """

    name: str  # as recipes know it, such as layers.3.qkv
    projections: tuple[Projection, ...]
    adapter: LowRank | None = None  # for every row
    experts: str | None = None  # in a routed expert, the name of all its layer's: layers.3.experts
    # A pooled site only gathers the layers of others that read one input, as all experts do. They
    # share its channel scales.
    pooled: bool = False
    # Where each chunk chooses one of the spec's adapters: their terms here, if any has one.
    adapters: tuple[LowRank | None, ...] = ()

    @property
    def unit(self) -> str:
        """The name of all that must share its scheme. Servers take one for a layer's experts."""
        return self.experts or self.name

    @property
    def inputs(self) -> int:
        return self.projections[0].inputs

    @property
    def outputs(self) -> int:
        return sum(projection.outputs for projection in self.projections)

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs

    @property
    def terms(self) -> tuple[LowRank, ...]:
        """Those of all its adapters."""
        return tuple(term for term in (self.adapter, *self.adapters) if term)

    def map_terms(self, change: Callable[[Projection, Projection], LowRank]) -> "Site":
        adapter, *adapters = (term and change(*term) for term in (self.adapter, *self.adapters))
        return replace(self, adapter=adapter, adapters=tuple(adapters))


@dataclass(frozen=True)
class Vector:
    """A small stored tensor."""

    name: str  # of the tensor
    width: int
    inner: tuple[int, ...] = ()  # its further dimensions, such as a convolution's taps

    @property
    def shape(self) -> tuple[int, ...]:
        return self.width, *self.inner


@dataclass(frozen=True)
class Carried:
    """A row for each token, which reaches a sublayer by another way than the residual stream."""

    name: str  # of no module
    width: int


@dataclass(frozen=True)
class Norm:
    """Normalises each run of `width` channels: the whole row, or one head of q, k or v."""

    name: str
    width: int
    eps: float
    centered: bool = False  # LayerNorm, with a bias, in place of RMSNorm
    offset: float = 0.0  # the gain is the stored weight plus this
    scale: float = 1.0  # and then times this
    gain: str | None = "weight"  # what its module calls the stored gain, if it has one
    groups: int = 1  # equal parts of a run that are normalised apart, each with its own gains

    @property
    def tensor_names(self) -> list[str]:
        """The gain's comes first."""
        keys = self.gain, "bias" if self.centered else None
        return [f"{self.name}.{key}" for key in keys if key]

    @property
    def vectors(self) -> tuple[Vector, ...]:
        return tuple(Vector(name, self.width) for name in self.tensor_names)


@dataclass(frozen=True)
class Table:
    """An embedding table."""

    name: str
    rows: int
    width: int

    @property
    def tensor_name(self) -> str:
        return f"{self.name}.weight"

    @property
    def projection(self) -> Projection:
        """As the linear layer that it is stored like, and that it is when the head is tied."""
        return Projection(self.name, self.width, self.rows)


@dataclass(frozen=True)
class Activation:
    function: ActivationFunction
    gated: bool  # reads [gate | up], and gives function(gate) * up
    # gpt-oss's clamped SwiGLU keeps the gate under `limit`, and up within it on both sides. Then it
    # gives gate * sigmoid(alpha * gate) * (up + 1).
    limit: float = 0.0
    alpha: float = 0.0

    @property
    def linear_in_up(self) -> bool:
        return self.gated and self.function != "clamped_swiglu"


SILU, SIGMOID = Activation("silu", gated=False), Activation("sigmoid", gated=False)


@dataclass(frozen=True)
class FeedForward:
    gate_up: Site  # only up, if the activation is not gated
    activation: Activation
    down: Site


@dataclass(frozen=True)
class Routing:
    """How a router's logits choose a token's experts, and weight their outputs."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = True  # the chosen weights add up to 1
    scale: float = 1.0  # and are then times this
    # As in DeepSeek-V3, only experts of the best `top_groups` are chosen. A group counts as its two
    # best experts.
    groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class Rope:
    """Rotates channels i and i + len(frequencies) of each head. Any beyond them pass through."""

    frequencies: tuple[float, ...] = field(repr=False)
    magnitude: float
    length: int  # positions that it covers
    short_context: int | None = None  # LongRoPE on its long factors: the most for its short ones


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's attention temperature: queries are times 1 + beta ln(1 + position // interval)."""

    beta: float
    interval: int


@dataclass(frozen=True)
class Attention:
    """Attention proper, with its KV cache. Query head h uses KV head h // (heads // kv_heads)."""

    name: str
    layer: int  # its place in the KV cache
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None = None
    window: int | None = None  # tokens that a query sees, counting itself
    soft_cap: float | None = None  # on the scaled scores
    query_scaling: QueryScaling | None = None
    sinks: Vector | None = None  # a score for each head, which joins its softmax and has no value
    # The module of a later layer that attends to these keys and values, and has none of its own.
    # It is left out of comparisons, since that is the same cache.
    borrower: str | None = field(default=None, compare=False)
    # Latent attention has one KV head, whose first so many channels are its values too. RoPE turns
    # the rest. As transformers does, its cache gives the two parts `k_scale` and `v_scale`.
    latent: int = 0

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of q, k and v."""
        kv = self.kv_heads * self.head_dim
        return self.heads * self.head_dim, kv, 0 if self.latent else kv

    @property
    def cached_parts(self) -> tuple[int, int]:
        """The sizes of a KV head's key and value, or of the latent and the rest of the key."""
        return self.latent or self.head_dim, self.head_dim - self.latent

    @property
    def kv_width(self) -> int:
        """The channels that a token adds to the cache, keys and values together."""
        return sum(self.widths[1:])


@dataclass(frozen=True)
class Stateful(ABC):
    """A layer that keeps a state of fixed size for each sequence, in pieces of float32."""

    name: str

    @property
    @abstractmethod
    def vectors(self) -> tuple[Vector, ...]: ...

    @property
    @abstractmethod
    def state_shape(self) -> tuple[int, int, int]:
        """[matrices, rows, columns]. A piece is `piece_columns` of one matrix, row after row."""

    piece_columns: ClassVar[int]

    @property
    def pieces(self) -> int:
        return self.state_shape[0] * math.ceil(self.state_shape[2] / self.piece_columns)

    @property
    def piece_floats(self) -> int:
        return self.state_shape[1] * self.piece_columns

    @property
    def state_bytes(self) -> int:
        return 4 * self.pieces * self.piece_floats


@dataclass(frozen=True)
class Convolution(Stateful):
    """A causal depthwise convolution. Its state is a sequence's last inputs, oldest first."""

    piece_columns: ClassVar[int] = 64

    width: int
    taps: int
    bias: bool = False
    silu: bool = True  # on its output

    @property
    def vectors(self) -> tuple[Vector, ...]:
        """Its weight, and its bias if it has one."""
        weight = Vector(f"{self.name}.weight", self.width, (1, self.taps))
        return (weight, Vector(f"{self.name}.bias", self.width)) if self.bias else (weight,)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return 1, self.taps - 1, self.width


@dataclass(frozen=True)
class Recurrence(Stateful):
    """The linear recurrence of Mamba2 or Gated DeltaNet. Each head's state S is a matrix.

    With step = softplus(a + dt_bias), a token decays S by exp(-exp(A_log) * step), and adds the
    outer product of k and an update u. Its output is q S. In Mamba2, whose C, B and x are q, k and
    v, u is step * v, and the output gains D * v. Under the delta rule, u is sigmoid(b) * (v - k S).
    """

    piece_columns: ClassVar[int] = 16

    heads: int
    key_heads: int  # of q and k. Head h uses key head h // (heads // key_heads)
    key_dim: int
    value_dim: int
    delta: bool
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def widths(self) -> tuple[int, int, int, int]:
        """Of q, k, v and the gates. Those are every head's a, then any b."""
        keys = self.key_heads * self.key_dim
        return keys, keys, self.heads * self.value_dim, self.heads * (1 + self.delta)

    @property
    def vectors(self) -> tuple[Vector, ...]:
        keys = ("A_log", "dt_bias") if self.delta else ("A_log", "dt_bias", "D")
        return tuple(Vector(f"{self.name}.{key}", self.heads) for key in keys)

    @property
    def state_shape(self) -> tuple[int, int, int]:
        return self.heads, self.key_dim, self.value_dim
