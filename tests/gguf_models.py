"""Tiny models that GGUF can hold, and reading files without quantkit."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from tiny import VARIANTS, save_tiny
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

from quantkit import evaluation

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-perplexity"), reason="llama.cpp is not on the PATH"
)
NO_WINDOW = {"sliding_window": None}
IGNORED_WINDOWS = ("mistral", "mixtral", "qwen2", "phi3")
UNHELD = "qwen3_moe-mixed", "granitemoehybrid-no-attention"
EXPORTABLE = [name for name in VARIANTS if name not in UNHELD]
TRUNCATED = {"truncate": True}
GPT_OSS = {"swiglu_limit": 7.0}
DELTA = {"linear_key_head_dim": 32}
STATE = {"ssm_state_size": 32}
HELD = {
    "deepseek_v3-plain": {"attention_bias": False},
    "glm4_moe_lite": {"attention_bias": False},
    "qwen3_5": DELTA,
    "qwen3_5_moe": DELTA,
    "qwen3_next": DELTA | {"mlp_only_layers": [], "norm_topk_prob": True, "attention_bias": False},
    "lfm2_moe": {"conv_bias": False, "routed_scaling_factor": 1.0},
    "nemotron_h": STATE,
    "nemotron_h-experts": STATE,
    "nemotron_h-latent": STATE | {"mlp_bias": False},
}


def held(variant):
    """The settings that bring a tiny variant within what llama.cpp computes."""
    if variant == "gpt_oss":
        return GPT_OSS | {"rope_parameters": VARIANTS[variant]["rope_parameters"] | TRUNCATED}
    if variant.startswith("qwen3_5") and "text_config" in VARIANTS[variant]:
        return {"text_config": VARIANTS[variant]["text_config"] | DELTA}
    return NO_WINDOW if variant.startswith(IGNORED_WINDOWS) else HELD.get(variant, {})


def read(path):
    """The type and the values of each tensor, as the gguf package decodes them."""
    return {
        each.name: (
            each.tensor_type.name,
            torch.tensor(gguf.dequantize(each.data, each.tensor_type)),
        )
        for each in gguf.GGUFReader(path).tensors
    }


def trained(folder, splitter):
    """A model with a real BPE vocabulary: of bytes, or SentencePiece's kind with no `splitter`."""
    special, alphabet = ["<unk>", "<s>", "</s>"], pre_tokenizers.ByteLevel.alphabet()
    core = Tokenizer(models.BPE(byte_fallback=splitter is None))
    core.pre_tokenizer = splitter or pre_tokenizers.Metaspace()
    trainer = BpeTrainer(
        vocab_size=700, special_tokens=special, initial_alphabet=alphabet if splitter else []
    )
    text = (Path(evaluation.__file__).parent / "held_out.yaml").read_text(encoding="utf-8")
    core.train_from_iterator(text.splitlines(), trainer)
    core.decoder = decoders.ByteLevel()
    if splitter is None:
        stated = json.loads(core.to_str())
        vocabulary = stated["model"]["vocab"]
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
        core = Tokenizer.from_str(json.dumps(stated | {"pre_tokenizer": None}))
        core.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    save_tiny(folder, vocab_size=1024)
    PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>"
    ).save_pretrained(folder)
    return folder


def split_by(pattern):
    raw = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), raw])
