import random

import pytest
import torch
from click.testing import CliRunner
from tiny import save_tiny

from quantkit.cli import main


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    """1,500 tokens, since the tiny models have one for each byte."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("".join(random.Random(0).choices("etaoin shrdlu\n", k=1500)))
    return path


@pytest.fixture(scope="session")
def noisy(tmp_path_factory):
    """The tiny Llama with its linear layers disturbed, as quantizing would."""

    def disturb(model):
        for weight in model.model.layers.parameters():
            weight.add_(0.01 * torch.randn_like(weight))

    return save_tiny(tmp_path_factory.mktemp("noisy"), edit=disturb)


@pytest.fixture
def run():
    def invoke(*arguments, status=0):
        words = [*map(str, arguments), "--threads", "1"]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return invoke
