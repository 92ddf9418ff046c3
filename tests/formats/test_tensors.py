import torch
from safetensors.torch import save_file

from quantkit.formats.tensors import TensorFiles


def test_tensors_come_back_whole_and_codes_can_be_viewed_as_words(tmp_path):
    stored = {
        "scale": torch.tensor(0.5).bfloat16(),  # whose two bytes put the codes off a word's edge
        "codes": torch.arange(8, dtype=torch.int8).view(2, 4),
        "empty": torch.zeros(0, 3),
    }
    save_file(stored, path := tmp_path / "model.safetensors")
    files = TensorFiles([path])
    torch.testing.assert_close({name: files.read(name) for name in stored}, stored)
    assert files.entries["codes"].span.start % 4
    assert files.read("codes").view(torch.int32).equal(stored["codes"].view(torch.int32))
