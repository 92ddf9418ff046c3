"""The reference's attention on more queries than it takes at a time."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from quantkit.kernels.attention import attend
from quantkit.models.layers import Attention


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("cap", [None, 2.0])
@pytest.mark.parametrize(("queries", "window"), [(700, 300), (700, 9), (520, None), (1, 300)])
def test_it_is_one_masked_softmax(queries, window, cap):
    q, k, v = torch.randn(3, 1, 700, 1, 8, generator=torch.manual_seed(0))
    scores, age = q[0, :, 0] @ k[0, :, 0].T / 2, torch.arange(700)[:, None] - torch.arange(700)
    scores = cap * torch.tanh(scores / cap) if cap else scores
    expected = scores.masked_fill((age < 0) | (age >= (window or 700)), -torch.inf).softmax(1)
    layer = Attention("", 0, 1, 1, 8, 0.5, window=window, soft_cap=cap)
    actual = attend(q[:, -queries:], k, v, layer, None)
    torch.testing.assert_close(actual, (expected @ v[0, :, 0])[-queries:])


def test_a_window_needs_nothing_of_tokens_by_tokens():
    x = torch.zeros(1, 16_000, 1, 16)
    with Largest() as largest:
        attend(x, x, x, Attention("", 0, 1, 1, 16, 1.0, window=512), None)
    assert largest.size == x.numel()
