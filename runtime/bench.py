"""Latency and throughput of an engine under a steady load of random prompts."""

import random
import time
from dataclasses import dataclass

import numpy as np

from quantkit.errors import QuantkitError
from quantkit.progress import Progress, silent
from quantkit.runtime.engine import Engine
from quantkit.runtime.params import SamplingParams
from quantkit.runtime.request import Request

Lengths = tuple[int, int]  # the least and the most; each request draws its own
Percentiles = dict[str, float]


@dataclass(frozen=True)
class Load:
    """Each client sends its next request as soon as its last one ends."""

    clients: int
    requests: int
    input_len: Lengths
    output_len: Lengths
    seed: int = 0

    def check(self, context: int) -> None:
        prompt, output = self.input_len[1], self.output_len[1]
        if prompt + output > context:
            raise QuantkitError(
                f"{prompt} tokens in and {output} out do not fit the context of "
                f"{context}. Lower them, or check --max-model-len and --kv-memory."
            )


@dataclass(frozen=True)
class Report:
    kernels: str
    kv_cache: str
    concurrency: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    time_to_first_token_ms: Percentiles  # with the time spent in the queue
    time_between_tokens_ms: Percentiles | None
    request_latency_ms: Percentiles
    kv_utilization: float  # of the slots in held blocks, over all steps, those with a token
    preemptions: int
    drafted_tokens: int
    accepted_tokens: int
    acceptance_rate: float


def _percentiles(seconds: list[float]) -> Percentiles:
    return {f"p{p}": 1000 * float(np.percentile(seconds, p)) for p in (50, 90, 99)}


def measure(engine: Engine, load: Load, progress: Progress = silent) -> Report:
    """The engine must be new, since its counts are reported."""
    load.check(engine.context)
    rng = random.Random(load.seed)
    sizes = [
        (rng.randint(*load.input_len), rng.randint(*load.output_len)) for _ in range(load.requests)
    ]
    unsent = sizes[::-1]
    prompt_tokens, output_tokens = map(sum, zip(*sizes, strict=True))

    def send(prompt: int, output: int) -> None:
        ids = rng.choices(range(engine.vocabulary), k=prompt)
        params = SamplingParams(max_tokens=output, temperature=0, ignore_eos=True)
        engine.add_request(engine.make_request([(ids, params)]))

    def step() -> list[Request]:
        ended = engine.step()
        for request in ended:
            request.next_output()
        return ended

    send(1, 1)  # brings the weights into memory
    step()
    counts = engine.scheduler.counts
    counts.held_slots = counts.empty_slots = counts.generated_tokens = 0
    first: list[float] = []
    between: list[float] = []
    whole: list[float] = []
    engine.on_first_token, engine.on_next_token = first.append, between.append
    started = time.perf_counter()
    while len(whole) < load.requests:
        while unsent and load.requests - len(unsent) - len(whole) < load.clients:
            send(*unsent.pop())
        whole += [time.perf_counter() - request.arrived for request in step()]
        progress("Generating", counts.generated_tokens, output_tokens)
    seconds = time.perf_counter() - started
    return Report(
        kernels=engine.worker.backend.name,
        kv_cache=engine.worker.backend.kv_type,
        concurrency=load.clients,
        requests=load.requests,
        prompt_tokens=prompt_tokens,
        output_tokens=counts.generated_tokens,
        seconds=seconds,
        requests_per_second=load.requests / seconds,
        output_tokens_per_second=counts.generated_tokens / seconds,
        total_tokens_per_second=(prompt_tokens + counts.generated_tokens) / seconds,
        time_to_first_token_ms=_percentiles(first),
        time_between_tokens_ms=_percentiles(between) if between else None,
        request_latency_ms=_percentiles(whole),
        kv_utilization=1 - counts.empty_slots / counts.held_slots,
        preemptions=counts.swapped + counts.dropped,
        drafted_tokens=counts.drafted_tokens,
        accepted_tokens=counts.accepted_tokens,
        acceptance_rate=counts.acceptance_rate,
    )
