"""The two SDKs on a published model, through `quantkit serve`."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

MODEL = "ibm-granite/granite-4.0-350m"
CLIENTS = Path(__file__).resolve().parents[2] / "benchmarks" / "clients.py"


@pytest.mark.real
@pytest.mark.slow
def test_each_sdk_finishes_a_tool_loop_and_returns_a_typed_object():
    serve = [sys.executable, "-m", "quantkit", "serve", MODEL, "--port", "0", "--threads", "1"]
    serve += ["--api-key", "secret", "--kv-memory", "100MB"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if "Serving" in line)
            url = re.search(r"http://127\.0\.0\.1:\d+", line)[0]
            options = [
                "--api-key",
                "secret",
                "--clients",
                "chat_completions",
                "responses",
                "messages",
            ]
            run = [sys.executable, CLIENTS, url, *options]
            result = subprocess.run(run, capture_output=True, text=True, timeout=900)
        finally:
            server.kill()
    assert "12 of 12 calls" in result.stdout, result.stdout + result.stderr
