"""Load `quantkit serve` with many clients, a fifth of whom hang up, and watch its memory.

The server has a small KV pool, so that requests are preempted. This prints one JSON object, and
exits with 1 if a request failed or a block was not freed.
"""

import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from arguments import script_parser
from client import serve_command, started
from prometheus_client.parser import text_string_to_metric_families

IDS = range(300, 30000)  # ordinary tokens in any real vocabulary
OPENINGS = [random.Random(seed).choices(IDS, k=16) for seed in range(8)]  # for the prefix cache


def connect(port: int) -> "closing[HTTPConnection]":
    return closing(HTTPConnection("127.0.0.1", port, timeout=300))


def metric(port: int, name: str) -> float:
    with connect(port) as connection:
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    return sum(s.value for family in families for s in family.samples if s.name == name)


def one_request(port: int, number: int) -> str:
    rng = random.Random(number)
    wanted, stream = rng.randint(4, 64), rng.random() < 0.5
    body = {
        "prompt": rng.choice(OPENINGS) + rng.choices(IDS, k=rng.randint(1, 32)),
        "max_tokens": wanted,
        "ignore_eos": True,
        "priority": rng.choice((0, 0, 0, 1)),
        "stream": stream,
        "stream_options": {"include_usage": True},
    }
    try:
        with connect(port) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            if number % 5 == 0:
                if stream:
                    with connection.getresponse() as reply:
                        reply.readline()
                else:
                    time.sleep(2 * rng.random())
                return "hung up"
            reply = connection.getresponse()
            text = reply.read().decode()
    except (OSError, HTTPException) as error:
        return type(error).__name__
    if reply.status != 200:
        return f"status {reply.status}"
    last = json.loads(text.split("\n\n")[-3].removeprefix("data: ") if stream else text)
    return "answered" if last.get("usage", {}).get("completion_tokens") == wanted else "cut short"


def soak(port: int, requests: int, clients: int) -> bool:
    """Prints the report, and says whether all went well."""
    outcomes: Counter[str] = Counter()
    resident = []
    with ThreadPoolExecutor(clients) as pool:
        for outcome in pool.map(lambda number: one_request(port, number), range(requests)):
            outcomes[outcome] += 1
            if outcomes.total() % max(requests // 10, 1) == 0:
                resident.append(round(metric(port, "process_resident_memory_bytes") / 1e6))
    time.sleep(3)  # for the step in which the last client hung up
    held = metric(port, "quantkit_kv_blocks_used") + metric(port, "quantkit_swap_blocks_used")
    report = {
        "outcomes": outcomes,
        "resident_mb_after_each_tenth": resident,
        "preemptions": metric(port, "quantkit_preemptions_total"),
        "blocks_held_at_the_end": held,
    }
    print(json.dumps(report))
    return not held and outcomes.keys() <= {"answered", "hung up"}


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--kv-memory", default="64MB")
    args = parser.parse_args()
    with started(serve_command(args.model, "--kv-memory", args.kv_memory)) as (_, port):
        raise SystemExit(0 if soak(port, args.requests, args.clients) else 1)


if __name__ == "__main__":
    main()
