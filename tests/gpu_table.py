"""The op table on the Triton kernels: on a GPU if there is one, or else in Triton's interpreter."""

from dataclasses import replace

import torch
from op_table import BLOCKS, CONTEXT, KV_SCALES, VOCABULARY, assert_near, trace
from torch.nn import functional

from quantkit.kernels.eager import ReferenceCache
from quantkit.kernels.gpu.cache import PagedCache
from quantkit.kernels.gpu.launch import compile_together
from quantkit.kernels.gpu.program import Program
from quantkit.kernels.gpu.step import Step
from quantkit.kernels.gpu.target import Target
from quantkit.kernels.reference import ReferenceOps
from quantkit.kernels.select import choose_device
from quantkit.models.ops import pack

HERE = Target.of(choose_device("auto"))
AMPERE = replace(HERE, capability=80)  # no FP8 and no TMA, which any later GPU can do without
# Of the largest output. Both operands of a product are rounded to the type.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
_ON_TENSOR_CORES = {"linear", "attend", "experts", "adapt"}


class UnroundedGroups(ReferenceOps):
    """The reference, but as on a GPU, inputs that a scheme rounds by group are left as they are."""

    def linear(self, x, projection):
        layer = self.weights.linear(projection)
        if layer.scheme and layer.scheme.input_group:
            return functional.linear(x, layer.dense, layer.bias)
        return super().linear(x, projection)


class Compiled:
    def __init__(self, case, target=HERE, dtype=torch.float16):
        self.cache = PagedCache(
            target, case.attentions, case.kv_type, KV_SCALES, stateful=case.stateful
        )
        self.cache.allocate(BLOCKS).fill_(0xFF)  # NaN in every float type
        self.step = Step(
            target,
            case.attentions,
            512,
            VOCABULARY,
            CONTEXT,
            states=self.cache.states,
            adapters=case.adapters,
        )
        self.program = Program(trace(case), case.weights, target, dtype, 512, self.step, self.cache)

    def __call__(self, x, chunks):
        (buffer,) = self.program.inputs
        buffer.fill_(torch.nan)[: len(x)] = x  # padding may hold anything
        self.program.run(self.step.load(chunks, BLOCKS))
        return self.program.output[: len(x)].to("cpu", copy=True)


def check_on_gpu(case, target=HERE, dtype=torch.float16):
    """`dtype` is that of the model which the case is taken to be from."""
    compiled = Compiled(case, target, dtype)
    shapes = {compiled.step.load(chunks, BLOCKS) for chunks in case.steps}
    compile_together(call for shape in shapes for call in compiled.program.launches(shape))
    cache = ReferenceCache(case.attentions, case.kv_type, KV_SCALES, stateful=case.stateful)
    cache.allocate(BLOCKS)
    reference = UnroundedGroups(case.weights, cache)
    ops = {node.op for node in compiled.program.graph.nodes}
    tolerance = max(case.tolerance, TOLERANCES[dtype] if ops & _ON_TENSOR_CORES else 0)
    for chunks in case.steps:
        batch = pack(chunks)
        x = case.inputs(len(batch.tokens), case.width)
        expected = case.run(reference, x, batch)
        assert_near(compiled(x, chunks), expected, tolerance, case.nan)
    return compiled
