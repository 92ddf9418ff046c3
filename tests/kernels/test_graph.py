import json

import pytest
from click.testing import CliRunner
from tiny import FAMILIES, save_tiny

from quantkit.cli import main
from quantkit.kernels.cpu.fusion import rules
from quantkit.kernels.cpu.program import row_bytes
from quantkit.kernels.graph import trace_body
from quantkit.kernels.optimise import optimise, plan_buffers
from quantkit.kernels.served import ServedWeights
from quantkit.models.model import Model


def inspect(folder):
    result = CliRunner().invoke(main, ["inspect", str(folder), "--graph", "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["graph"]


def test_fusion_leaves_four_linears_a_layer(tiny):
    graph = inspect(tiny("llama"))
    assert graph["before"]["ops"]["linear"] == 2 * 7 + 1
    assert graph["after"]["ops"]["linear"] == 2 * 4 + 1
    assert not {"add", "activate", "rotate", "concat"} & graph["after"]["ops"].keys()


def test_offset_gains_and_rotary_tables_are_folded(tiny):
    graph = inspect(tiny("gemma3"))
    norms = graph["before"]["ops"]["norm"]
    assert graph["before"]["ops"]["affine"] == norms + 1
    assert graph["after"]["ops"]["affine"] == 1  # the embedding's scale
    assert graph["after"]["ops"]["constant"] == norms + 2  # a table for each layer type


def test_buffers_do_not_grow_with_depth(tmp_path):
    shallow, deep = (inspect(save_tiny(tmp_path / str(n), num_hidden_layers=n)) for n in (3, 12))
    assert deep["after"]["buffers"] == shallow["after"]["buffers"] < shallow["before"]["buffers"]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_buffer_is_overwritten_before_it_is_read(tiny, family):
    model = Model(tiny(family))
    graph = optimise(trace_body(model.spec), model.tensor, rules(ServedWeights(model)))
    homes, holding = plan_buffers(graph, row_bytes).homes, {}
    for node in graph.nodes:
        if node in homes:
            holding[homes[node]] = node
        for source in node.inputs.values():
            source = source.inputs["x"] if source.op == "slice" else source
            assert source not in homes or holding[homes[source]] is source


def test_inspect_prints_both_graphs(tiny):
    output = CliRunner().invoke(main, ["inspect", str(tiny()), "--graph"]).stdout
    traced, optimised = output.split("Optimised for the CPU: body")
    assert "= rotate(" in traced
    assert "self_attn.q_proj+0.self_attn.k_proj+" in optimised
