"""Print what each feature adds under many chat clients, and the KL that is paid for it.

The first row is transformers' `generate`, answering the clients in turn in its faster float type.
Each later row is `quantkit serve` with one more feature. All clients ask at once, answers are
greedy, and the rate is the tokens of the answers over the time to the last, prompts included.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from typing import Any
from urllib.request import urlopen

from arguments import script_parser
from client import serve_command, started, stream
from prometheus_client.parser import text_string_to_metric_families
from prompts import add_prompt_options, read_chats

import quantkit
from quantkit.kernels.cpu.threads import default_threads
from quantkit.models.ops import BLOCK_TOKENS

Chat = list[dict[str, str]]
WARM_UP: Chat = [{"role": "user", "content": "Hello."}]


@dataclass(frozen=True)
class Row:
    name: str
    rate: float
    pool_tokens: int = 0
    served: tuple[str, ...] = ()  # the model and its KV type, which decide the KL


def transformers_in_turn(base: str, chats: Sequence[Chat], limit: int, threads: int) -> Row:
    """Both float types answer the first client, and the faster goes on."""
    import torch
    from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

    torch.set_num_threads(threads)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(base)

    def answer(model: Any, chat: Chat, limit: int) -> tuple[int, float]:
        start = time.perf_counter()
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=limit)
        return ids.shape[1] - inputs["input_ids"].shape[1], time.perf_counter() - start

    trials = []
    for dtype in ("float32", "bfloat16"):
        model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype)
        answer(model, WARM_UP, 2)
        tokens, seconds = first = answer(model, chats[0], limit)
        print(f"transformers in {dtype}: {tokens / seconds:.2f} tokens/s", file=sys.stderr)
        trials.append((tokens / seconds, dtype, model, first))
    _, dtype, model, first = max(trials, key=lambda trial: trial[0])
    counts, times = zip(first, *(answer(model, chat, limit) for chat in chats[1:]), strict=True)
    return Row(f"transformers in {dtype}, in turn", sum(counts) / sum(times))


def ask(url: str, limit: int, chat: Chat) -> int:
    """Stream an answer, and give its count of tokens."""
    body = {"model": "model", "messages": chat, "max_tokens": limit, "temperature": 0}
    return stream(f"{url}/v1/chat/completions", body, timeout=3600)[0]


def pool_tokens(url: str) -> int:
    with urlopen(f"{url}/metrics", timeout=10) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    blocks = next(family for family in families if family.name == "quantkit_kv_blocks")
    return int(blocks.samples[0].value) * BLOCK_TOKENS


def serve(
    options: argparse.Namespace,
    name: str,
    model: str,
    chats: Sequence[Chat],
    at_once: int,
    kv_cache: str = "float",
    speculate: str | None = None,
) -> Row:
    command = serve_command(
        *(model, "--served-model-name=model", "--device=cpu", f"--threads={options.threads}"),
        *(f"--kv-memory={options.kv_memory}", f"--max-model-len={options.max_model_len}"),
        *(f"--max-requests={at_once}", f"--kv-cache={kv_cache}"),
        f"--speculate={speculate or 'off'}",
    )
    with started(command) as (_, port), ThreadPoolExecutor(len(chats)) as clients:
        url = f"http://127.0.0.1:{port}"
        ask(url, 2, WARM_UP)
        start = time.perf_counter()
        tokens = sum(clients.map(partial(ask, url, options.max_tokens), chats))
        rate = tokens / (time.perf_counter() - start)
        print(f"{name}: {rate:.1f} tokens/s", file=sys.stderr)
        return Row(name, rate, pool_tokens(url), (model, kv_cache))


def measure(options: argparse.Namespace) -> list[Row]:
    chats = read_chats(options.prompts, options.kind)
    chats = [chats[i % len(chats)] for i in range(options.clients)]
    count = min(options.in_turn or len(chats), len(chats))
    in_turn = [chats[i * len(chats) // count] for i in range(count)]
    base, model, run = options.base, options.model, partial(serve, options)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        arguments = base, in_turn, options.max_tokens, options.threads
        rows = [process.submit(transformers_in_turn, *arguments).result()]
    rows.append(run("quantkit in float, in turn", base, in_turn, 1))
    rows.append(run("+ quantized weights", model, in_turn, 1))
    # Paging cannot be switched off. Without it, each request would reserve a whole context.
    whole = max(1, rows[-1].pool_tokens // options.max_model_len)
    rows.append(run(f"+ continuous batching, {whole} whole contexts", model, chats, whole))
    rows.append(run("+ paged cache", model, chats, len(chats)))
    rows.append(run("+ FP8 KV", model, chats, len(chats), "fp8"))
    rows.append(run("+ speculation", model, chats, len(chats), "fp8", options.speculate))
    return rows


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("base", help="the float model")
    parser.add_argument("model", help="its quantized checkpoint")
    parser.add_argument("--data", required=True, help="held-out text, for the KL")
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens, for the KL")
    add_prompt_options(parser)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--in-turn", type=int, help="time this many where they take turns")
    parser.add_argument("--speculate", default="ngram")
    parser.add_argument("--kv-memory", default="1GB")
    parser.add_argument("--max-model-len", type=int, default=2048)
    parser.add_argument("--threads", type=int, default=default_threads())
    options = parser.parse_args()

    @cache
    def kl(model: str, kv_cache: str) -> str:
        result = quantkit.evaluate(
            model,
            options.data,
            base=options.base,
            seq_len=min(512, options.max_model_len),
            windows=options.windows,
            device="cpu",
            threads=options.threads,
            kv_cache=kv_cache,
        )
        return f"{result.kl:.4f}"

    kl(options.model, "fp8")  # bad data shows before the long part
    rows = measure(options)
    print("| Set-up | Tokens/s | Over the row above | Over transformers | KV pool, tokens | KL |")
    print("|---|---:|---:|---:|---:|---:|")
    print(f"| {rows[0].name} | {rows[0].rate:.1f} | | | | |")
    for above, row in pairwise(rows):
        gains = f"{row.rate / above.rate:.2f} | {row.rate / rows[0].rate:.1f}"
        cells = f"{row.rate:.1f} | {gains} | {row.pool_tokens:,} | {kl(*row.served)}"
        print(f"| {row.name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
