"""A whole int4 checkpoint, through the public engine, beside transformers in float16."""

import gc
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM

from gpu_parts.bench import INT4, Bench
from gpu_parts.checkpoint import write_checkpoint
from quantkit import LLM, SamplingParams
from quantkit.kernels.reference import ReferenceOps
from quantkit.models.model import Model
from quantkit.models.ops import Chunk, pack

_GOAL = 5e-3


def _reference_logprobs(bench: Bench, folder: Path, tokens: list[int]) -> Tensor:
    """After each of `tokens`. One sublayer is in float32 at a time."""
    model, batch = Model(folder), pack([Chunk(tokens)], bench.device)

    def ops(part: Any) -> ReferenceOps:
        return ReferenceOps(model.load(part, device=bench.device), device=bench.device)

    x = model.spec.embedding.forward(ops(model.spec.embedding), batch)
    for sublayer in model.spec.sublayers:
        x = sublayer.forward(ops(sublayer), x, batch)
    return model.spec.head.forward(ops(model.spec.head), x).log_softmax(-1).cpu()


def _prompts(bench: Bench, batch: int) -> Tensor:
    """Fresh ones, so that no prefix cache helps."""
    return torch.randint(2, bench.spec.vocabulary, (batch, 4 if bench.dry else 128))


def _step_time(bench: Bench, generate: Callable[[Tensor, int], Any], batch: int) -> float:
    """What each further token adds to a call, so the prompts' cost cancels."""
    few, many, rounds = (1, 3, 1) if bench.dry else (32, 160, 3)

    def best(count: int) -> float:
        prompts = [_prompts(bench, batch) for _ in range(rounds)]
        return min(bench.seconds(lambda ids=ids: generate(ids, count)) for ids in prompts)

    generate(_prompts(bench, batch), few)
    return (best(many) - best(few)) / (many - few)


def _ours(bench: Bench, batches: tuple[int, ...]) -> list[float]:
    with tempfile.TemporaryDirectory() as name:
        write_checkpoint(bench, folder := Path(name), bench.config, INT4)
        with LLM(folder, device=str(bench.device), speculate="off") as llm:

            def generate(ids: Tensor, count: int, **settings: Any) -> Any:
                settings = {"max_tokens": count, "temperature": 0, "ignore_eos": True} | settings
                return llm.generate(ids.tolist(), SamplingParams(**settings))

            settings = {"logprobs": 5, "temperature": 1, "top_p": 0.9, "seed": 0}
            answer = generate(_prompts(bench, 3), 2 if bench.dry else 40, **settings)[-1]
            times = [_step_time(bench, generate, batch) for batch in batches]
        gc.collect()
        tokens = answer.prompt_token_ids + answer.token_ids[:-1]
        expected = _reference_logprobs(bench, folder, tokens)[-len(answer.token_ids) :]
    scores = [{**score.top, score.token_id: score.logprob} for score in answer.logprobs]
    actual = torch.tensor([logprob for score in scores for logprob in score.values()])
    expected = torch.cat([row[list(score)] for row, score in zip(expected, scores, strict=True)])
    bench.check("the engine's log-probabilities, while sampling", actual, expected, 2e-2)
    return times


def _transformers(bench: Bench, batches: tuple[int, ...]) -> list[float]:
    """`generate` as it comes: SDPA, a dynamic cache and no compilation."""
    with bench.device:
        config = AutoConfig.for_model(**bench.config)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()

    def generate(ids: Tensor, count: int) -> None:
        ids = ids.to(bench.device)
        counts = {"min_new_tokens": count, "max_new_tokens": count}
        mask = torch.ones_like(ids)
        model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=1, **counts)

    # Not cuDNN's attention, which would spend minutes on a plan for each length of the cache.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return [_step_time(bench, generate, batch) for batch in batches]


def run(bench: Bench) -> None:
    batches = (1,) if bench.dry else (1, 16, 64)
    times = zip(batches, _ours(bench, batches), _transformers(bench, batches), strict=True)
    for batch, ours, theirs in times:
        name = f"int4 decoding, a step of {batch} sequence{'s' * (batch > 1)}"
        bench.compare(name, ours, "transformers", theirs)
        if batch == 1:
            bench.goal(f"{name}, under {_GOAL * 1e3:.0f} ms", f"{ours * 1e3:.2f} ms", ours < _GOAL)
