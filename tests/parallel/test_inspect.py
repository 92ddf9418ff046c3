import json

import pytest
from click.testing import CliRunner
from ranks import on_threads
from tiny import save_tiny

from quantkit.cli import main
from quantkit.models.model import Model
from quantkit.runtime.parallel.layout import Layout

LLAMA_70B = {
    "model_type": "llama",
    "dtype": "float16",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}


def inspect(folder, *options):
    result = CliRunner().invoke(main, ["inspect", str(folder), *map(str, options), "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(("tp", "pp"), [(8, 1), (4, 2), (1, 8)])
def test_a_config_is_enough_and_the_ranks_add_up_to_the_model(tmp_path, tp, pp):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))
    facts = inspect(tmp_path, "--tp", tp, "--pp", pp)
    ranks = facts["ranks"]
    assert sum(rank["weight_bytes"] for rank in ranks) == 2 * facts["parameters"]
    assert {rank["kv_bytes_per_token"] for rank in ranks} == {80 * 2 * 128 * 2}
    table = CliRunner().invoke(main, ["inspect", str(tmp_path), "--tp", str(tp), "--pp", str(pp)])
    assert f"{ranks[-1]['weight_bytes'] / 1e9:.2f} GB" in table.stdout


@pytest.mark.parametrize("layout", [Layout(tp=2), Layout(pp=2)], ids=str)
def test_it_tells_what_a_rank_really_holds(quantized, tmp_path, layout, monkeypatch):
    monkeypatch.setenv("QUANTKIT_KERNELS", "portable")  # whose cache has no scales beside it
    sizes = {"hidden_size": 128, "vocab_size": 512}  # which the kernels need not pad
    folder = quantized(save_tiny(tmp_path, "llama-mha-tied", **sizes))
    first = inspect(folder, "--tp", layout.tp, "--pp", layout.pp)["ranks"][0]
    with on_threads(Model(folder), layout) as executor:
        backend = executor._stage.backend
    packed = [*backend._body.packed, *backend._head.packed]
    held = sum(each.weights.nbytes for each in packed)
    assert first["weight_bytes"] == held
    assert first["kv_bytes_per_token"] * 16 == backend.block_bytes
    assert first["collectives_per_step"] == len(backend._body._cuts)
