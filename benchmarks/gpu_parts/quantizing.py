"""Quantizing one layer on the device, with the default recipe and the default count of tokens."""

import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import quantkit
from gpu_parts.bench import Bench
from gpu_parts.checkpoint import write_checkpoint

_WORDS = 4096  # a small vocabulary, so that the head takes next to none of the time


class _Stages:
    """The seconds from each stage's first report to its last."""

    def __init__(self) -> None:
        self.seconds, self._last = Counter[str](), ("", 0.0)

    def __call__(self, stage: str, done: int, total: int) -> None:
        (before, then), now = self._last, time.perf_counter()
        if stage == before:
            self.seconds[stage] += now - then
        self._last = stage, now


def run(bench: Bench) -> None:
    from quantkit.pipeline.request import DEFAULT_SAMPLES, DEFAULT_SEQ_LEN  # it needs pydantic

    if bench.dry:  # the quality report would take minutes in the interpreter
        del os.environ["QUANTKIT_KERNELS"]
    words = min(_WORDS, bench.spec.vocabulary)
    config = bench.config | {"num_hidden_layers": 1, "vocab_size": words}
    samples, length = (4, 32) if bench.dry else (DEFAULT_SAMPLES, DEFAULT_SEQ_LEN)
    rows = torch.randint(2, words, (samples, length)).tolist()
    with tempfile.TemporaryDirectory() as name:
        base, data = Path(name, "base"), Path(name, "rows.jsonl")
        write_checkpoint(bench, base, config, None)
        texts = (" ".join(f"w{token}" for token in row) for row in rows)
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        for recipe in "int4-quick", "int4":
            sizes = {"samples": samples, "seq_len": length, "device": str(bench.device)}
            out, stages = Path(name, recipe), _Stages()
            with torch.enable_grad():
                result = quantkit.quantize(
                    base, recipe, out=out, data=data, progress=stages, **sizes
                )
            bench.verdict(f"{recipe} on one layer", 0 < result.kl < 0.1, f"KL {result.kl:.4f}")
            for stage, seconds in stages.seconds.items():
                bench.took(f"{recipe} on one layer, {stage.lower()}", seconds)
