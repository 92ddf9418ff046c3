"""Print the figures of docs/structured.md: whether answers fit their schemas, and how fast.

`valid` answers varied schemas at temperature 1, and judges each answer that ends with `jsonschema`.
`speed` times greedy answers to a typical schema, each in turn with a free answer of the same
length to the same prompt. One client is timed from its first token, and several from the start.
`stall` times the gaps between one answer's tokens while another thread compiles large schemas.
"""

import gc
import json
import statistics
import sys
import threading
import time
from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import jsonschema
from arguments import script_parser

from quantkit import LLM, SamplingParams

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from schemas import random_schema

# What an extraction with pydantic sends.
TYPICAL = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "occupation": {"type": "string"},
        "city": {"type": "string"},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 4},
        "marital_status": {"enum": ["single", "married", "unknown"]},
        "summary": {"type": "string"},
    },
    "additionalProperties": False,
}
TYPICAL["required"] = [*TYPICAL["properties"]]
PEOPLE = [
    "Maria Keller, 34, is a married architect in Vienna who sails and paints.",
    "Tom Okafor teaches chemistry in Leeds. He is 51 and single, and keeps bees.",
    "At 27, Yuki Mori is a nurse in Osaka. She likes climbing, chess and baking.",
    "Raul Diaz, a retired pilot of 68, lives in Lima with his wife and plays the guitar.",
]


def ask(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def valid(llm: LLM, count: int) -> None:
    schemas = [random_schema(seed) for seed in range(count)]
    params = [
        SamplingParams(structured_outputs={"json": each}, temperature=1, seed=seed, max_tokens=250)
        for seed, each in enumerate(schemas)
    ]
    answers = llm.chat([ask("Make up a short example in JSON.")] * count, params)
    outcomes = Counter[str]()
    for schema, answer in zip(schemas, answers, strict=True):
        if answer.finish_reason == "length":
            outcomes["cut short"] += 1
            continue
        try:
            jsonschema.validate(json.loads(answer.text), schema)
            outcomes["valid"] += 1
        except (ValueError, jsonschema.ValidationError) as error:
            outcomes["INVALID"] += 1
            print(f"{answer.text!r} for {json.dumps(schema)}: {str(error).splitlines()[0]}")
    print(json.dumps(outcomes))


def speed(llm: LLM, rounds: int) -> None:
    chats = [ask(f"Describe this person in JSON. {person}") for person in PEOPLE]
    fitted = SamplingParams(structured_outputs={"json": TYPICAL}, temperature=0, max_tokens=200)
    lengths = [len(each.token_ids) for each in llm.chat(chats, fitted)]
    free = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in lengths]

    def alone(params: list[SamplingParams]) -> float:
        streams = (llm.stream(*pair) for pair in zip(chats, params, strict=True))
        times = [[time.perf_counter() for _ in stream] for stream in streams]
        return sum(len(each) - 1 for each in times) / sum(each[-1] - each[0] for each in times)

    def together(params: list[SamplingParams]) -> float:
        started = time.perf_counter()
        answers = llm.chat(chats * 4, params * 4)
        return sum(len(each.token_ids) for each in answers) / (time.perf_counter() - started)

    for clients, rate in (1, alone), (4 * len(chats), together):
        pairs = [(rate(free), rate([fitted] * len(chats))) for _ in range(rounds)]
        plain, constrained = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(second / first for first, second in pairs)
        print(
            f"{clients:2} at once: {plain:.0f} tokens/s free, {constrained:.0f} not: {ratio:.2f}x"
        )


def stall(llm: LLM) -> None:
    params, done = SamplingParams(temperature=0, max_tokens=300, ignore_eos=True), threading.Event()
    large = {"properties": {f"field {i}": {"type": "string"} for i in range(2000)}}
    seconds = []

    def compile_again() -> None:
        while not done.is_set():
            started = time.perf_counter()
            # A stream is compiled at once, and runs only if it is read.
            llm.stream("Hi", replace(params, structured_outputs={"json": large}))
            seconds.append(time.perf_counter() - started)

    def gaps() -> str:
        times = [time.perf_counter() for _ in llm.stream("Once upon a time", params)]
        between = [1000 * (after - before) for before, after in pairwise(times)]
        return f"median {statistics.median(between):.1f} ms, longest {max(between):.1f} ms"

    # As the server does before it listens, index the vocabulary and freeze the heap.
    llm.stream("Hi", SamplingParams(structured_outputs={"json_object": True}))
    gc.freeze()
    print(f"Between tokens, alone: {gaps()}")
    (thread := threading.Thread(target=compile_again)).start()
    beside = gaps()
    done.set()
    thread.join()
    print(f"Beside compiles of {statistics.median(seconds):.2f} s each: {beside}")


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("case", choices=("valid", "speed", "stall"))
    parser.add_argument("--schemas", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int)
    args = parser.parse_args()
    with LLM(args.model, speculate="off", threads=args.threads) as llm:
        if args.case == "valid":
            valid(llm, args.schemas)
        elif args.case == "speed":
            speed(llm, args.rounds)
        else:
            stall(llm)


if __name__ == "__main__":
    main()
