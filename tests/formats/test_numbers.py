import pytest
import torch

from quantkit import QuantkitError
from quantkit.export.gguf.blocks import type_for
from quantkit.export.onnx.linear import runs_in_integers
from quantkit.formats.numbers.integer import Integer
from quantkit.formats.weight import NUMBER_FORMATS, Scheme
from quantkit.kernels.cpu.packing import code_type


@pytest.mark.parametrize("number", NUMBER_FORMATS.values(), ids=lambda number: number.name)
def test_rounding_gives_the_nearest_code_and_packing_keeps_it(number):
    codes = torch.arange(256, dtype=torch.uint8).view(number.dtype).float()
    codes = codes[(codes >= number.low) & (codes <= number.high)]
    steps = torch.rand(7, 45, generator=torch.Generator().manual_seed(0)) ** 3
    steps = steps * number.high * torch.tensor([1, -1, 1]).repeat(15)
    nearest = codes[(steps[..., None] - codes).abs().argmin(-1)]
    assert torch.equal(number.round_(steps), nearest)
    assert torch.equal(number.unpack(number.pack(nearest.to(number.dtype)), 45).float(), nearest)


@pytest.mark.parametrize(("bits", "kind"), [(4, "float"), (3, "int")])
def test_a_scheme_needs_a_number_format(bits, kind):
    with pytest.raises(ValueError, match=f"no {bits}-bit {kind}"):
        Scheme(bits, kind)


@pytest.mark.parametrize("user", [code_type, runs_in_integers, lambda s: type_for(s, 64)])
def test_a_new_format_is_refused_where_it_is_not_listed(user, monkeypatch):
    monkeypatch.setitem(NUMBER_FORMATS, ("float", 4), Integer(4))
    with pytest.raises(QuantkitError, match="cannot take"):
        user(Scheme(4, "float"))
