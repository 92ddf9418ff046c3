"""How soon `generate` and `serve` give a first token, and the server's memory under load.

Run it twice, so that the model's files are in the page cache.
"""

import subprocess
import sys
import time

import psutil
from arguments import script_parser
from client import CASES, Case, Client, serve_command, started

from quantkit.models.model import Model


def first_token_seconds(name: str, *options: str) -> float:
    words = [
        sys.executable,
        "-m",
        "quantkit",
        "generate",
        name,
        "The capital of France is",
        *options,
    ]
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not (process.stdout and process.stdout.read(1)):
            sys.exit(f"`quantkit generate {name}` wrote nothing.")
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def main() -> None:
    parser = script_parser(__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    for options in (), ("--chat",):
        best = min(first_token_seconds(name, "--device", "cpu", *options) for _ in range(3))
        print(f"From `{' '.join(['generate', *options])}` to a first token: {best:.1f} s")
    model, start = Model(name), time.perf_counter()
    with started(serve_command(name, "--device", "cpu")) as (process, port):
        client, server = Client(port, model.spec.vocabulary), psutil.Process(process.pid)
        client.complete(Case(1, 4, 1))
        print(f"From `serve` to a first token: {time.perf_counter() - start:.1f} s")
        print(f"Checkpoint: {model.files.size / 1e6:,.0f} MB")
        print(f"Resident once started: {server.memory_info().rss / 1e6:,.0f} MB", flush=True)
        for case in CASES.values():
            client.rate(case)
        print(f"Resident after the four cases: {server.memory_info().rss / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
