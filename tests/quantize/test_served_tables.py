"""Serving checkpoints whose embedding and head are packed."""

import pytest
import torch
from adapters import save_adapter
from checkpoints import INT4, TOKENS, kl, reference_logits, served_logits
from drafting import counts_of, load, save_proposer
from tiny import save_tiny

from quantkit import QuantkitError, Recipe, SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = "llama-mha-tied"
PACKED = Recipe(scheme=INT4, embedding=INT4 | {"bits": 5}, head={"bits": 6})
GREEDY = SamplingParams(max_tokens=12, temperature=0, logit_bias=dict.fromkeys([6, 8, 10], 50))


@pytest.fixture
def packed(convert, tiny):
    return lambda variant: convert(tiny(variant), PACKED)


@pytest.mark.usefixtures("forked_ranks")
@pytest.mark.parametrize(
    ("variant", "ranks"),
    [
        (TIED, {}),
        ("gemma4-per-layer", {}),
        *(
            pytest.param(variant, {name: 2}, marks=pytest.mark.slow, id=f"{variant}-{name}")
            for variant in ("llama", TIED, "gpt2", "gemma4-per-layer")
            for name in ("tp", "pp")
        ),
    ],
)
def test_the_engine_scores_as_the_reference_does(packed, variant, ranks):
    folder = packed(variant)
    expected = reference_logits(folder).log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]
    with load(folder, kv_cache="float", kv_memory="1MB", **ranks) as llm:
        [answer] = llm.generate([TOKENS], SamplingParams(max_tokens=1, prompt_logprobs=0))
    found = torch.tensor([each.logprob for each in answer.prompt_logprobs])
    assert (found - expected).square().mean().sqrt() < 0.05


def test_a_head_with_huge_inputs_is_served_without_rounding_them(convert, tmp_path):
    def shift(model):
        model.transformer.ln_f.bias.data[0] = 300
        model.transformer.wte.weight.data[:, 0] = 0

    folder = convert(save_tiny(tmp_path / "source", "gpt2", edit=shift), Recipe(head={"bits": 8}))
    assert kl(reference_logits(folder), served_logits(folder, None)) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["llama", TIED])
@pytest.mark.parametrize("kind", ["eagle", "draft"])
def test_proposers_of_the_original_change_no_token(packed, tiny, tmp_path, variant, kind):
    folder, prompt = packed(variant), [*TOKENS, 6, 8, 10]
    proposer = folder if kind == "draft" else save_proposer(tmp_path / "heads", kind, tiny(variant))
    with load(folder) as plain, load(folder, proposer) as llm:
        assert llm.generate([prompt], GREEDY) == plain.generate([prompt], GREEDY)
        assert counts_of(llm).drafted_tokens


@pytest.mark.slow
def test_an_adapter_knows_the_checkpoints_of_its_model(packed, tiny, tmp_path):
    folder, adapter = packed(TIED), tmp_path / "adapter"
    expected = save_adapter(tiny(TIED), adapter)
    with_it, without = (kl(expected, served_logits(folder, x)) for x in (adapter, None))
    assert with_it < without / 2

    def negate(model):
        model.model.embed_tokens.weight.neg_()

    save_adapter(save_tiny(tmp_path / "other", TIED, edit=negate), tmp_path / "another")
    with pytest.raises(QuantkitError, match="another model"):
        served_logits(folder, tmp_path / "another")
