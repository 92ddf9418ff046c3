"""Build the wheel, install it in a new environment, and use it from outside the checkout.

That environment has only the declared dependencies, so a missing one fails here. This script itself
needs only the standard library.
"""

import json
import os
import socket
import subprocess
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from urllib.request import Request, urlopen

CHECKOUT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTKIT, PYTHON = "env/bin/quantkit", "env/bin/python"
# Prints where each module and each recipe lies. The GPU kernels need Triton, which is optional.
LIST_FILES = """
import importlib, pathlib, quantkit
root = pathlib.Path(quantkit.__file__).parent
for file in sorted(root.rglob("*.py")):
    parts = file.relative_to(root.parent).with_suffix("").parts
    if "gpu" not in parts and "__main__" not in parts:
        print(importlib.import_module(".".join(parts).removesuffix(".__init__")).__file__)
print(*root.glob("recipes/*"), sep="\\n")
"""


def run(*command: str | Path) -> str:
    print("+", *(str(word).strip().partition("\n")[0] for word in command), flush=True)
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def require(holds: object, fault: str) -> None:
    if not holds:
        raise SystemExit(f"The wheel is faulty: {fault}")


def installed(files: list[Path]) -> bool:
    return bool(files) and all(Path("env").resolve() in file.resolve().parents for file in files)


def install() -> None:
    venv.create("env", with_pip=True, symlinks=True)
    pip = PYTHON, "-m", "pip", "--quiet"
    run(*pip, "wheel", "--no-deps", CHECKOUT)
    (wheel,) = Path().glob("*.whl")
    run(*pip, "install", "--no-compile", "--constraint", CHECKOUT / "constraints.txt", wheel)

    files = [Path(line) for line in run(PYTHON, "-c", LIST_FILES).splitlines()]
    require(installed(files), "some of its modules or recipes lie outside the environment.")
    missing = {file.name for file in CHECKOUT.glob("recipes/*")} - {file.name for file in files}
    require(not missing, f"it lacks the recipes {missing}.")


@contextmanager
def serving(model: str) -> Iterator[tuple[str, int]]:
    """Gives the server's address, once it is up, and its process id."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 900
    print("+", QUANTKIT, "serve", model, flush=True)
    with subprocess.Popen([QUANTKIT, "serve", model, "--port", str(port)]) as server:
        try:
            while True:
                require(server.poll() is None and time.monotonic() < deadline, "no server started.")
                try:
                    urlopen(f"{url}/health", timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.5)
            yield url, server.pid
        finally:
            server.terminate()


def serve(model: str) -> None:
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"messages": [question], "max_tokens": 16, "temperature": 0}).encode()
    with serving(model) as (url, process):
        request = Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        with urlopen(request, timeout=900) as reply:
            answer = json.load(reply)["choices"][0]["message"]["content"]
        with urlopen(url, timeout=60) as reply:
            page = reply.read()
        mapped = Path(f"/proc/{process}/maps").read_text().splitlines()
    print(answer)
    require("Paris" in answer, "its answer is wrong.")
    source = CHECKOUT / "runtime/server/chat.html"
    require(page == source.read_bytes(), "it does not serve the chat page.")
    kernels = [Path(line.split(maxsplit=5)[5]) for line in mapped if "/lib/kernels-" in line]
    require(installed(kernels), "the server did not load C++ kernels from the environment.")


def check(model: str) -> None:
    gate = QUANTKIT, "check", model, "--baseline", "baseline.json"
    Path("text.txt").write_bytes((CHECKOUT / "LICENSE").read_bytes())
    run(*gate, "--data", "text.txt", "--seq-len", "128", "--windows", "2", "--update")
    require(json.loads(run(*gate, "--json"))["status"] == "held", "its own baseline did not hold.")


def main() -> None:
    for name in ("PYTHONPATH", "QUANTKIT_KERNELS", "QUANTKIT_API_KEY"):
        os.environ.pop(name, None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a GPU would stand in for the C++ kernels
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        install()
        print(run(QUANTKIT, "quantize", MODEL, "--recipe", "rtn", "--out", "small"), end="")
        serve("small")
        check("small")
    print("The wheel quantizes, serves and checks with its own recipes, kernels and page.")


if __name__ == "__main__":
    main()
