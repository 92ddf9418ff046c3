import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import FP4_E2M1_DATA

from quantkit.formats.numbers.fp4 import FP4
from quantkit.formats.weight import NUMBER_FORMATS, NVFP4, QuantizedWeight

NUMBERS = pytest.mark.parametrize("number", NUMBER_FORMATS.values(), ids=lambda each: each.name)


def random_codes(number, rows, columns):
    random = torch.Generator().manual_seed(columns)
    picks = torch.randint(len(number.levels), (rows, columns), generator=random)
    return number.levels[picks].to(number.dtype)


@NUMBERS
def test_rounding_gives_the_nearest_level(number):
    levels = number.levels
    assert (levels.diff() > 0).all()
    assert (levels[0], levels[-1]) == (number.low, number.high)
    values = torch.cat([levels, torch.linspace(number.low, number.high, 4001)])
    rounded = number.round_(values.clone())
    assert torch.equal(rounded.unique(), levels)
    assert torch.equal((rounded - values).abs(), (values[:, None] - levels).abs().amin(1))


@NUMBERS
@pytest.mark.parametrize("columns", [1, 7, 32, 45, 96])
def test_unpacking_undoes_packing(number, columns):
    codes = random_codes(number, 5, columns)
    for each in (codes, codes.T):
        before = each.float()
        assert torch.equal(number.unpack(number.pack(each), each.shape[1]).float(), before)
        assert torch.equal(each.float(), before)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("columns", [7, 45, 96])
def test_integers_are_packed_as_compressed_tensors_packs_them(bits, columns):
    number = NUMBER_FORMATS["int", bits]
    codes = random_codes(number, 5, columns)
    assert torch.equal(number.pack(codes), pack_to_int32(codes, bits))


def test_fp4_is_that_of_compressed_tensors():
    packed = torch.arange(256, dtype=torch.uint8).view(16, 16)
    codes = FP4.unpack(packed, 32)
    assert torch.equal(codes.float(), unpack_fp4_from_uint8(packed, 16, 32).float())
    assert torch.equal(FP4.pack(codes), packed)
    ties = torch.arange(-24, 25) / 4
    assert torch.equal(FP4.round_(ties.clone()), FP4_E2M1_DATA.cast_to_fp4(ties.clone()))


def test_each_row_keeps_its_global_scale_when_cut_and_stacked():
    def weight(rows, scale):
        ones, codes = torch.ones(rows, 1), random_codes(FP4, rows, 16)
        return QuantizedWeight(codes, ones / scale, 0 * ones, NVFP4, global_scale=scale * ones)

    part = QuantizedWeight.stack([weight(3, 5.0), weight(2, 7.0)]).rows(2, 4)
    assert part.global_scale.flatten().tolist() == [5, 7]
