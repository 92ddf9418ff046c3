import pytest
import torch
from compressed_tensors.compressors import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import match_name

from quantkit import QuantkitError
from quantkit.formats.coding import StoredLayer
from quantkit.formats.compressed import Quantization, encode, layout, write_config
from quantkit.formats.weight import QuantizedWeight, Scheme

SCHEMES = [
    Scheme(4, symmetric=False, group_size=32),
    Scheme(4, group_size=64),
    Scheme(8, symmetric=False, group_size=32),
    Scheme(8),
    Scheme(8, activations="dynamic"),
    Scheme(8, activations="static"),
    Scheme(8, "float", activations="dynamic"),
]


def random_weight(scheme, outputs=21, inputs=128):
    torch.manual_seed(0)
    low, high = map(int, scheme.code_range)
    groups = (outputs, inputs // (scheme.group_size or inputs))
    codes = torch.randint(low, high + 1, (outputs, inputs))
    zeros = torch.randint(low, high + 1, groups) * (not scheme.symmetric)
    return QuantizedWeight(
        codes.float().to(scheme.number.dtype),
        torch.rand(groups).bfloat16(),
        zeros.to(torch.int8),
        scheme,
        torch.tensor([0.5]) if scheme.activations == "static" else None,
    )


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_weights_come_back_whole(scheme):
    weight = random_weight(scheme)
    tensors = encode(weight)
    shapes = {name: tuple(t.shape) for name, t in tensors.items()}
    assert shapes == layout(scheme, 21, 128)
    layer = StoredLayer("layer", 21, 128, shapes.get, tensors.__getitem__)
    config = write_config({"layer": scheme}, [], kv_scales=False)
    restored = Quantization(config).coding(layer).decode(layer.read)
    assert torch.equal(restored.dequantize(), weight.dequantize())
    assert restored.input_scale == weight.input_scale


@pytest.mark.parametrize("bits", [4, 8])
def test_compressed_tensors_unpacks_our_integers(bits):
    weight = random_weight(Scheme(bits, symmetric=False, group_size=32))
    tensors = encode(weight)
    codes = unpack_from_int32(tensors["weight_packed"], bits, weight.codes.shape)
    zeros = unpack_from_int32(tensors["weight_zero_point"], bits, weight.zeros.shape, packed_dim=0)
    assert torch.equal(codes, weight.codes)
    assert torch.equal(zeros, weight.zeros)


def test_a_mixed_config_is_valid_and_reads_back():
    schemes = {f"model.layers.{i}.mlp.up_proj": scheme for i, scheme in enumerate(SCHEMES)}
    config = write_config(schemes, ["lm_head"], kv_scales=True)
    assert QuantizationConfig.model_validate(config).format == "mixed-precision"
    quantization = Quantization(config)
    assert {name: quantization.scheme(name) for name in schemes} == schemes
    assert quantization.scheme("lm_head") is None
    assert quantization.kv_scales


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"num_bits": 7}, "7-bit"),
        ({"strategy": "block"}, "block"),
        ({"codebook": "nf4"}, "codebook"),
        ({"symmetric": "no"}, "symmetric 'no'"),
        ({"actorder": "random"}, "actorder 'random'"),
        ({"dynamic": True}, "dynamic"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(change, named):
    config = write_config({"layer": SCHEMES[0]}, [], kv_scales=False)
    config["config_groups"]["group_0"]["weights"] |= change
    with pytest.raises(QuantkitError, match=named):
        Quantization(config)


def test_a_quantized_head_is_named_among_the_targets():
    schemes = dict.fromkeys(["model.layers.0.mlp.up_proj", "lm_head"], Scheme(4, group_size=32))
    (group,) = write_config(schemes, [], kv_scales=False)["config_groups"].values()
    assert group["targets"] == ["Linear", "lm_head"]


def test_the_experts_of_whole_layers_are_one_pattern():
    def experts(layer):
        return [f"model.layers.{layer}.block_sparse_moe.experts.{i}.w1" for i in range(12)]

    shared, odd = "model.layers.1.mlp.shared_experts.up_proj", experts(3)[0]
    schemes = dict.fromkeys([*experts(1), *experts(2), *experts(3)], SCHEMES[1])
    schemes |= dict.fromkeys([*experts(11), shared, odd], SCHEMES[3])
    config = write_config(schemes, experts(21), kv_scales=False)
    quantization = Quantization(config)
    assert {name: quantization.scheme(name) for name in schemes} == schemes
    assert quantization.scheme(experts(21)[0]) is None
    first, second = (group["targets"] for group in config["config_groups"].values())
    assert (first[:-1], second[:-1], len(config["ignore"])) == (experts(3)[1:], [odd, shared], 1)
    # vLLM has its own prefix and its own names for an expert's layers.
    assert match_name("language_model.model.layers.2.moe.experts.0.gate_proj", first[-1])
