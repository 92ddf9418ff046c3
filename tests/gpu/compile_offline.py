"""Compile the launches of full-size models for GPUs that are not here, and print a JSON line each.

    python tests/gpu/compile_offline.py 80 89 90 100 [--all] [--only MODEL ...]

It is a process of its own because Triton either interprets or compiles. Weights are on the meta
device. Launches that differ only in a layer's sizes and last steps count as one, unless --all.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import dataclass, replace
from itertools import chain
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from quantkit.formats.coding import Coding
from quantkit.formats.table import PackedTable
from quantkit.formats.weight import MXFP4, NVFP4, QuantizedWeight, Scheme
from quantkit.kernels.gpu.backend import GpuBackend
from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.launch import compile_together
from quantkit.kernels.gpu.program import Program
from quantkit.kernels.gpu.step import Shape, Step
from quantkit.kernels.gpu.target import Target
from quantkit.kernels.gpu.tasks import TaskCounts
from quantkit.kernels.graph import Graph, Tracer
from quantkit.kernels.layer_groups import LayerGroups
from quantkit.models.families import read_family
from quantkit.models.layers import Activation, Convolution, Norm, Projection, Recurrence, Site
from quantkit.models.ops import normalize, project, split_heads
from quantkit.models.weights import Linear, int8_scheme

META = torch.device("meta")
MULTIPROCESSORS = {80: 108, 89: 128, 90: 132, 100: 148}  # A100, RTX 4090, H100, B200
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "num_hidden_layers": 2,
    "dtype": "bfloat16",
}
GEMMA_4B = LLAMA_8B | {
    "model_type": "gemma3_text",
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
}
QWEN3_30B = LLAMA_8B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_hidden_layers": 1,
}
GEMMA_26B = GEMMA_4B | {
    "model_type": "gemma4_text",
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "enable_moe_block": True,
    "moe_intermediate_size": 704,
    "num_experts": 32,  # of 128, so that their tiles have every height
    "top_k_experts": 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "layer_types": ["sliding_attention", "full_attention"],
}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_local_experts": 32, "num_hidden_layers": 2}
GROUPS_OF_512 = QWEN3_30B | {
    "model_type": "glm4_moe",
    "n_routed_experts": 512,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 0,
}
DEEPSEEK = {"model_type": "deepseek_v3", "num_hidden_layers": 1, "dtype": "bfloat16"}
GLM_FLASH = DEEPSEEK | {"model_type": "glm4_moe_lite"}
FP8_BLOCKS = Scheme(8, "float", group_size=128, block_rows=128, activations="dynamic")
MODELS = {
    "int4": (LLAMA_8B, Scheme(4, symmetric=False, group_size=128), "float"),
    "w8a8": (LLAMA_8B | {"dtype": "float16"}, Scheme(8, activations="dynamic"), "int8"),
    "fp8": (LLAMA_8B, Scheme(8, "float", activations="static"), "fp8"),
    "gemma": (GEMMA_4B, None, "float"),
    "gpt2": ({"model_type": "gpt2", "n_layer": 2}, None, "float"),
    "experts-int4": (QWEN3_30B, Scheme(4, symmetric=False, group_size=128), "float"),
    "gemma4-fp8": (GEMMA_26B, Scheme(8, "float", activations="static"), "float"),
    "gpt-oss": (GPT_OSS_20B | {"dtype": "bfloat16"}, None, "float"),
    "latent-int4": (DEEPSEEK, Scheme(4, symmetric=False, group_size=128), "float"),
}
MORE_MODELS = {
    "int4-float16": (LLAMA_8B | {"dtype": "float16"}, Scheme(4, group_size=32), "float"),
    "int8": (GEMMA_4B, Scheme(8, group_size=128), "int8"),
    "fp8-weights": (GEMMA_4B, Scheme(8, "float"), "fp8"),
    "experts-w8a8": (GROUPS_OF_512, Scheme(8, activations="dynamic"), "int8"),
    "gemma4-int8": (GEMMA_26B, Scheme(8, group_size=64), "int8"),
    "gpt-oss-float32": (GPT_OSS_20B, None, "fp8"),
    "latent-w8a8": (GLM_FLASH, Scheme(8, activations="dynamic"), "int8"),
    **{
        f"int{bits}": (LLAMA_8B, Scheme(bits, symmetric=False, group_size=64), "float")
        for bits in (2, 3, 5, 6)
    },
    "nvfp4": (LLAMA_8B, NVFP4, "float"),
    "gpt-oss-mxfp4": (GPT_OSS_20B | {"dtype": "bfloat16"}, MXFP4, "float"),
    "experts-fp8-blocks": (QWEN3_30B, FP8_BLOCKS, "float"),
    "latent-fp8": (GLM_FLASH, Scheme(8, "float", activations="static"), "fp8"),
}
# A recurrence, the taps of the convolution before it, and the groups of the norm after it.
MIXERS = {
    "delta-16": (Recurrence("mixer", 16, 16, 128, 128, True), 4, 16),
    "delta-64": (Recurrence("mixer", 64, 16, 128, 128, True), 4, 64),
    "mamba-48": (Recurrence("mixer", 48, 1, 128, 64, False), 3, 1),
    "mamba-128": (Recurrence("mixer", 128, 8, 128, 64, False), 4, 8),
    "mamba-256": (Recurrence("mixer", 256, 1, 256, 64, False), 4, 1),
}
# The type of a site's adapters, and whether they have a bias.
ADAPTERS = {"adapters-float16": (torch.float16, False), "adapters-float32": (torch.float32, True)}
# Between them, these take every path that the models above do not. A whole model takes long.
LAYERS = {
    "layer-int3": (Scheme(3, symmetric=False, group_size=64),),
    "layer-nvfp4": (NVFP4,),
    "layer-fp8-blocks": (FP8_BLOCKS,),
}
USUAL = MODELS | MIXERS | ADAPTERS | LAYERS
ALL = USUAL | MORE_MODELS
LAYER_SETTINGS = re.compile(
    r".*STRIDE|INPUTS|PADDED|WIDTH|SPLITS|READERS|ACTIVATION|GATED|LIMIT|ALPHA|y|out|bias"
)


class Weightless:
    """As much of a `Model` as a back end reads."""

    def __init__(self, config, scheme):
        self.spec, self._scheme = read_family(config, 64).spec(), scheme
        self.files, self.is_quantized = object(), scheme is not None
        self.permuted_layers = []
        self._packs_table = scheme is not None and scheme.bits in (2, 3, 5, 6)

    def table(self, table):
        if not self._packs_table:
            return torch.empty(table.rows, table.width, dtype=self.spec.dtype, device=META)
        weight = self.linear(table.projection).weight
        size = table.rows, table.width * weight.scheme.bits // 32
        tensors = {"weight_packed": torch.empty(size, dtype=torch.int32, device=META)}
        tensors |= {"weight_scale": weight.scales.bfloat16(), "weight_zero_point": weight.zeros}
        return PackedTable(tensors, Coding(weight.scheme, {}, None), table.width)

    def tensor(self, name):
        shapes = {vector.name: vector.shape for x in self.spec.sublayers for vector in x.vectors}
        return torch.ones(shapes.get(name, self.spec.width))

    def scheme(self, projection):
        if projection.name.endswith((".mlp.gate", ".router", ".router.proj")):
            return None
        head = self._scheme and projection == self.spec.head.projection
        return int8_scheme(projection.inputs) if head else self._scheme

    def input_scale(self, projection):
        return 0.1

    def linear(self, projection):
        scheme, shape = self.scheme(projection), (projection.outputs, projection.inputs)
        with META:
            bias = torch.empty(shape[0]) if projection.bias else None
            if scheme is None:
                return Linear(torch.empty(shape), bias)
            groups = shape[0], shape[1] // (scheme.group_size or shape[1])
            codes = torch.empty(shape, dtype=scheme.number.dtype)
            zeros = torch.empty(groups, dtype=torch.int8)
            weight = QuantizedWeight(codes, torch.empty(groups), zeros, scheme)
            overall = torch.empty(shape[0], 1) if scheme.is_nvfp4 else None
            return Linear(replace(weight, global_scale=overall), bias)


@dataclass
class AbsentGpu:
    """As much of a driver as compiling needs."""

    capability: int

    def get_current_device(self):
        return self.capability  # Triton keeps its kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)


def variants(launches):
    """Triton's own keys for the kernels that `launches` need. Nothing is compiled."""
    keys = set()

    def skip(*, key, **_):
        keys.add(key)
        return True

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = skip
        for launch in launches:
            launch.compile()
    return keys


def configuration(launch):
    def shown(value):
        tensor = getattr(value, "base", value)  # of a tensor descriptor
        return str(getattr(tensor, "dtype", value))

    name = launch.kernel.__name__
    return {
        key: shown(value)
        for key, value in launch.arguments.items()
        if key != "rows" and not (name == "linear" and LAYER_SETTINGS.fullmatch(key))
    } | {"kernel": name}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    wanted = (
        r"\b(?:wgmma\.mma_async|tcgen05\.mma|mma\.sync|cp\.async\.(?:c[ag]|bulk\.tensor))[\w.]*"
    )
    loop = re.search(r"scf\.for.*scf\.yield", kernel.asm["ttgir"], re.S)
    before, wait, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
    return {
        "waits": bool(wait) and not re.search(r"st\.global|atom\.|cp\.async|\bret;", before),
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "instructions": sorted(set(re.findall(wanted, kernel.asm["ptx"]))),
        # Copies from registers to shared memory in the main loop, as opposed to direct ones.
        "restaged": len(re.findall(r"local_(?:alloc|store) %", loop[0])) if loop else 0,
        "moves_pointers": bool(re.search(r"convert_layout .*tt\.ptr", kernel.asm["ttgir"])),
    }


def model_steps(target, config, scheme, kv_type):
    """The body, its step, and what warming up runs."""
    model = Weightless(config, scheme)
    groups = LayerGroups.by_window(model.spec.attentions, 2**17)  # longer than any window
    backend = GpuBackend(model, kv_type, [(0.1, 0.2)] * 2, target, groups)
    backend.allocate(100_000)
    return backend._body, backend._step, backend.usual_steps()


def mixer_steps(target, layer, taps, groups):
    """The same, for what lies between the products of a recurrent block."""
    *widths, gate_width = layer.widths
    first = Convolution("conv", sum(widths), taps, bias=not layer.delta, silu=taps == 4)
    norm, ops = Norm("norm", widths[2], 1e-5, groups=groups), Tracer()
    parts = [first.width, gate_width, norm.width]
    x, gates, z = ops.split(ops.input(sum(parts)), parts)
    x = ops.convolve(x, first, ops.batch)
    qkv = split_heads(ops, x, layer.key_heads, [width // layer.key_heads for width in widths])
    y, z = ops.recur(*qkv, gates, layer, ops.batch), ops.activate(z, Activation("silu", False))
    if layer.delta:
        graph = Graph(ops.multiply(normalize(ops, norm, y), z))
    else:
        graph = Graph(normalize(ops, norm, ops.multiply(y, z)))
    shapes = {vector.name: vector.shape for vector in (*first.vectors, *layer.vectors)}
    weights = SimpleNamespace(tensor=lambda name: torch.ones(shapes.get(name, norm.width)))
    cache = PagedCache(target, [], "float", [], stateful=[first, layer])
    cache.allocate(100_000)
    step = Step(target, [], 512, 1, 512, states=cache.states)
    body = Program(graph, weights, target, torch.bfloat16, 512, step, cache)
    return body, step, [(body, shape) for shape in step.usual_shapes()]


def adapter_steps(target, dtype, bias):
    """The same, for a site with adapters of three ranks."""

    def linear(layer):
        weight = torch.empty(layer.outputs, layer.inputs, dtype=dtype, device=META)
        return Linear(weight, torch.empty(layer.outputs, device=META) if layer.bias else None)

    terms = [(Projection("a", 4096, n), Projection("b", n, 6144, bias)) for n in (8, 48, 192)]
    site, ops = Site("qkv", (Projection("qkv", 4096, 6144),), adapters=tuple(terms)), Tracer()
    graph = Graph(project(ops, site, ops.input(site.inputs), ops.batch))
    weights = SimpleNamespace(tensor=None, scheme=lambda layer: None, linear=linear)
    step = Step(target, [], 512, 1, 512, adapters=len(terms))
    body = Program(graph, weights, target, torch.bfloat16, 512, step)
    return body, step, [(body, shape) for shape in step.usual_shapes()]


def layer_steps(target, scheme):
    """The same, for an embedding and one layer, at few rows and at many."""
    model, ops = Weightless(LLAMA_8B, scheme), Tracer()
    x = ops.lookup(model.spec.embedding.tokens, ops.batch.tokens)
    graph = Graph(ops.linear(x, Projection("up", x.width, 28672)))
    step = Step(target, [], 512, 1, 512)
    body = Program(graph, model, target, torch.bfloat16, 512, step)
    return body, step, [(body, Shape(rows)) for rows in (1, 512)]


def compile_for(capability, names, every_layer):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    target, seen = Target(META, capability, MULTIPROCESSORS[capability], "an absent GPU"), {}
    for name in names:
        kinds = (MIXERS, mixer_steps), (ADAPTERS, adapter_steps), (LAYERS, layer_steps)
        steps = next((steps for kind, steps in kinds if name in kind), model_steps)
        body, step, usual = steps(target, *ALL[name])
        launches = [x for program, shape in usual for x in program.launches(shape)]
        # Counts of 1 and multiples of 16 are what Triton would specialise on.
        shapes = [Shape(n, (TaskCounts(n, n),) * len(step.planners), n, True) for n in (1, 4, 16)]
        small = [body.launches(shape) for shape in shapes]
        # A grouped product's tiles and splits follow its count of choices.
        dense = [variants(x for x in each if not x.arguments.get("EXPERTS")) for each in small]
        steady = dense[0] == dense[1] == dense[2] and variants(chain(*small)) <= variants(launches)
        print(json.dumps({"sm": capability, "model": name, "steady": steady}))
        keys = (str(variants([x]) if every_layer else configuration(x)) for x in launches)
        new = [x for x, key in zip(launches, keys, strict=True) if seen.setdefault(key, x) is x]
        compile_together(new)
        for launch in new:
            result = {"sm": capability, "model": name} | describe(launch.compile())
            print(json.dumps(result | configuration(launch)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capabilities", type=int, nargs="+", choices=MULTIPROCESSORS)
    parser.add_argument("--all", action="store_true", help="every layer, and more models")
    parser.add_argument("--only", nargs="+", choices=ALL, help="these models alone")
    options = parser.parse_args()
    names = options.only or (ALL if options.all else USUAL)
    for capability in options.capabilities:
        compile_for(capability, names, options.all)
