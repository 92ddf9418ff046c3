import pytest
import torch
from op_table import Source, random_linear

from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.cache import PagedCache
from quantkit.kernels.cpu.memory import Arena
from quantkit.kernels.cpu.packing import pack
from quantkit.kernels.cpu.program import Program
from quantkit.kernels.graph import Graph, Tracer
from quantkit.models.ops import Chunk
from quantkit.models.spec import Table


@pytest.mark.parametrize("build", library.available())
@pytest.mark.parametrize(
    ("form", "width"), [("f32", 75), ("f16", 3), ("bf16", 64), ("int8/64", 128), ("w8a8", 75)]
)
def test_every_row_is_read_back_from_the_packed_head(build, form, width):
    torch.manual_seed(0)
    table, tracer = Table("tokens", 150, width), Tracer()
    head = random_linear(form, table.rows, width, bias=False)
    cache = PagedCache([], "float", [], table.rows, 200)
    cache.allocate(10)
    graph, tied = Graph(tracer.lookup(table, tracer.batch.tokens)), pack([head], False, Arena())
    program = Program(graph, Source(), library.load(build), 150, cache, {"tokens": tied})
    program.run(150, 2, [Chunk(range(150), 0, range(10))])
    assert torch.equal(program.output, head.dense)
