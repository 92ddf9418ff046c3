"""How soon `quantkit serve` gives a first token, and its memory before and after speed.py's cases.

Run it twice, so that the model's files are in the page cache.
"""

import time

import psutil
from arguments import script_parser
from client import CASES, Case, Client, serve_command, started

from quantkit.models.model import Model


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    model, start = Model(name), time.perf_counter()
    with started(serve_command(name, "--device", "cpu")) as (process, port):
        client, server = Client(port, model.spec.vocabulary), psutil.Process(process.pid)
        client.complete(Case(1, 4, 1))
        print(f"From the command to a first token: {time.perf_counter() - start:.1f} s")
        print(f"Checkpoint: {model.files.size / 1e6:,.0f} MB")
        print(f"Resident once started: {server.memory_info().rss / 1e6:,.0f} MB", flush=True)
        for case in CASES.values():
            client.rate(case)
        print(f"Resident after the four cases: {server.memory_info().rss / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
