"""The layers that blocks are made of, described without their weights.

Each `name` is that of the module in transformers, unless a comment says otherwise.
"""

from dataclasses import dataclass, field
from typing import Literal

ActivationFunction = Literal["silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu"]


@dataclass(frozen=True)
class Projection:
    """One linear layer."""

    name: str
    inputs: int
    outputs: int
    bias: bool = False
    transposed: bool = False  # its float weight is stored as [inputs, outputs]


@dataclass(frozen=True)
class Site:
    """Linear layers that read one input, such as q, k and v. Their outputs are concatenated.

    They are quantized together, and served as one fused layer.
    """

    name: str  # as recipes know it, such as layers.3.qkv
    projections: tuple[Projection, ...]
    adapter: tuple[Projection, Projection] | None = None  # LoRA's A and B
    experts: str | None = None  # in a routed expert, the name of all its layer's: layers.3.experts
    # A pooled site only gathers the layers of others that read one input, as all experts do. They
    # share its channel scales.
    pooled: bool = False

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


@dataclass(frozen=True)
class Vector:
    """A small stored tensor."""

    name: str  # of the tensor
    width: int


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

    @property
    def widths(self) -> tuple[int, int, int]:
        """Of q, k and v."""
        kv = self.kv_heads * self.head_dim
        return self.heads * self.head_dim, kv, kv

    @property
    def kv_width(self) -> int:
        """The channels that a token adds to the cache, keys and values together."""
        return 2 * self.kv_heads * self.head_dim
