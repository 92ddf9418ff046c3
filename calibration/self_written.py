"""Calibration text that the model writes itself, for when the user brings none."""

import gc
import random
from collections.abc import Sequence
from itertools import takewhile

from quantkit.calibration.data import Samples
from quantkit.calibration.openings import Opening, choose_openings
from quantkit.models.model import Model
from quantkit.models.ops import BLOCK_TOKENS
from quantkit.models.spec import ModelSpec
from quantkit.models.tokenizer import Tokenizer
from quantkit.progress import Progress
from quantkit.runtime.llm import LLM
from quantkit.runtime.memory import free_memory
from quantkit.runtime.params import SamplingParams

_STAGE = "Writing calibration text"
_MOST_ROWS = 64  # at a time; beyond this, reading the weights once for all of them saves little


def kv_budget(spec: ModelSpec) -> int:
    """Bytes of KV pool: a quarter of the 16-bit weights, or enough for a small model."""
    return max(512_000_000, spec.parameters // 2)


def common_start(one: Sequence[int], other: Sequence[int]) -> list[int]:
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


def opening_tokens(tokenizer: Tokenizer, opening: Opening) -> list[int]:
    if not opening.chat:
        return tokenizer.encode(opening.text)
    if not tokenizer.has_chat_template:
        return tokenizer.encode(f"Question: {opening.text}".rstrip())
    # An unfinished turn is what two turns that end differently have in common.
    one, other = (
        tokenizer.encode_chat(
            [{"role": "user", "content": f"{opening.text} {word}".lstrip()}], fixed_date=True
        )
        for word in ("one", "two")
    )
    return common_start(one, other)


def write_samples(
    model: Model,
    *,
    samples: int,
    seq_len: int,
    seed: int,
    progress: Progress,
    threads: int | None = None,
    share: slice = slice(None),  # of the samples, to write only some
) -> Samples:
    """Plain samples of the model's distribution, which run on past its end token."""
    spec, tokenizer = model.spec, Tokenizer(model.source.folder)
    seq_len = min(seq_len, spec.context)
    rng = random.Random(f"self-written {seed}")
    openings = choose_openings(samples, rng)
    prompts = [opening_tokens(tokenizer, opening)[: (seq_len + 1) // 2] for opening in openings]
    params = [
        # Every setting is spelt out, or the model's generation config would narrow the text.
        SamplingParams(
            max_tokens=seq_len - len(prompt),
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            min_p=0.0,
            repetition_penalty=1.0,
            seed=rng.getrandbits(63),
            ignore_eos=True,
        )
        for prompt in prompts
    ]
    prompts, params, samples = prompts[share], params[share], len(prompts[share])
    # An int8 cache holds twice the rows. Their number changes the time, and never the text.
    token_bytes = sum(2 * layer.kv_heads * (layer.head_dim + 4) for layer in spec.attentions)
    row_bytes = token_bytes * (seq_len + 2 * BLOCK_TOKENS)
    fit = max(1, min(kv_budget(spec), free_memory() // 4) // row_bytes)
    waves = -(-samples // min(fit, _MOST_ROWS))
    rows: list[list[int]] = []
    progress(_STAGE, 0, samples)
    with LLM(
        model.source.name,
        revision=model.source.revision,
        threads=threads,
        kv_cache="int8",
        kv_memory=max(min(fit, _MOST_ROWS, samples) * row_bytes, 32_000_000),
        max_model_len=max(seq_len, 2),
        max_requests=_MOST_ROWS,
    ) as llm:
        for wave in range(waves):
            part = slice(len(rows), samples * (wave + 1) // waves)
            answers = llm.generate(prompts[part], params[part])
            rows += [answer.prompt_token_ids + answer.token_ids for answer in answers]
            progress(_STAGE, len(rows), samples)
    gc.collect()  # the weights must be gone before calibration starts
    return Samples(rows, "text that the model wrote itself")
