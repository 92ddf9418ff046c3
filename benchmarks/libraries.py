"""TpGroup that are libraries, not servers. Each runs in a process of its own while it is timed."""

import json
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from client import Case, Timer

# Takes prompts and a count of tokens to write. Gives the seconds to the first token.
Generate = Callable[[list[list[int]], int], float]


def open_genai(folder: str, threads: int) -> tuple[Any, Any]:
    """The package onnxruntime_genai, and its model of this folder."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime_genai as genai

    config, session = genai.Config(folder), {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": session}}))
    return genai, genai.Model(config)


def _onnxruntime(folder: str, clients: int, threads: int) -> Generate:
    genai, model = open_genai(folder, threads)

    def generate(prompts: list[list[int]], count: int) -> float:
        settings, length = genai.GeneratorParams(model), len(prompts[0]) + count + 1
        settings.set_search_options(batch_size=clients, min_length=length, max_length=length)
        run = genai.Generator(model, settings)
        times = [time.perf_counter()]
        run.append_tokens(np.array(prompts, np.int32))
        while len(times) <= count:
            run.generate_next_token()
            times.append(time.perf_counter())
        return times[1] - times[0]

    return generate


def _openvino(folder: str, clients: int, threads: int) -> Generate:
    import openvino
    import openvino_genai as genai

    settings = {"INFERENCE_NUM_THREADS": threads}
    if clients == 1:
        pipeline = genai.LLMPipeline(folder, "CPU", **settings)
    else:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 2  # GB
        pipeline = genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", settings)

    def generate(prompts: list[list[int]], count: int) -> float:
        inputs = [openvino.Tensor(np.array([prompt])) for prompt in prompts]
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        if clients > 1:
            pipeline.generate(inputs, [config] * clients)
            return 0.0  # a batch is timed whole
        return float(pipeline.generate(inputs[0], config).perf_metrics.get_ttft().mean) / 1000

    return generate


def _transformers(dtype: str) -> Callable[[str, int, int], Generate]:
    def load(folder: str, clients: int, threads: int) -> Generate:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

        def generate(prompts: list[list[int]], count: int) -> float:
            ids, times = torch.tensor(prompts), [time.perf_counter()]

            def note_time(_: Any, scores: Any) -> Any:
                times.append(time.perf_counter())
                return scores

            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                min_new_tokens=count,
                max_new_tokens=count,
                logits_processor=[note_time],
            )
            return times[1] - times[0]

        return generate

    return load


LIBRARIES = {
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
    "transformers-float32": _transformers("float32"),
    "transformers-bfloat16": _transformers("bfloat16"),
}


@cache
def _loaded(library: str, folder: str, clients: int, threads: int) -> Generate:
    generate = LIBRARIES[library](folder, clients, threads)
    generate([[1] * 32] * clients, 4)
    return generate


def _rate(library: str, folder: str, threads: int, case: Case, vocabulary: int) -> float:
    generate = _loaded(library, folder, case.clients, threads)
    prompts = [case.draw_prompt(vocabulary) for _ in range(case.clients)]
    start = time.perf_counter()
    first = generate(prompts, case.output)
    return case.rate(first, time.perf_counter() - start)


@contextmanager
def running(library: str, folder: str, threads: int, vocabulary: int) -> Iterator[Timer]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield lambda case: process.submit(
            _rate, library, folder, threads, case, vocabulary
        ).result()
