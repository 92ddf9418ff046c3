"""Use a wheel as a user would: outside the checkout, and with no compiler on the PATH.

By default it builds the wheel, and installs it in a new environment. That has only the declared
dependencies, so a missing one fails here. This script itself needs only the standard library.
"""

import argparse
import json
import os
import platform
import re
import socket
import subprocess
import sysconfig
import tempfile
import time
import venv
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

CHECKOUT = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
X86, ARM = {"avx512", "avxvnni", "avx512bw", "avx2"}, {"i8mm", "neon"}
BUILDS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}  # each besides "portable"
# Prints where the package lies. The GPU kernels and the tasks may each lack their extra.
IMPORT_ALL = """
import importlib, pathlib, quantkit
root = pathlib.Path(quantkit.__file__).parent
for file in sorted(root.rglob("*.py")):
    parts = file.relative_to(root.parent).with_suffix("").parts
    if "__main__" in parts:
        continue
    try:
        module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
    except ModuleNotFoundError as error:
        if {"triton": "gpu", "lm_eval": "tasks"}.get(error.name) not in parts:
            raise
    else:
        assert pathlib.Path(module.__file__) == file, module
print(root)
"""
LIST_BUILDS = "from quantkit.kernels.cpu import library; print(*library.available())"
urlopen = build_opener(ProxyHandler({})).open


def run(*command: str | Path, **variables: str) -> str:
    words = [*map("=".join, variables.items()), *command]
    print("+", *(str(word).strip().partition("\n")[0] for word in words), flush=True)
    env = os.environ | variables
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout


def require(holds: object, fault: str) -> None:
    if not holds:
        raise SystemExit(f"The wheel is faulty: {fault}")


def install(wheel: Path | None, torch_index: str | None) -> Path:
    """Gives the new environment's folder of programs."""
    venv.create("env", with_pip=True, symlinks=True)
    pip = "env/bin/python", "-m", "pip", "--quiet"
    if wheel is None:  # in the Makefile's build folder, so the kernels are compiled once for both
        run(*pip, "wheel", "--no-deps", "--config-settings", "build-dir=build", CHECKOUT)
        (wheel,) = Path().glob("*.whl")
    pinned = *pip, "install", "--no-compile", "--constraint", CHECKOUT / "constraints.txt"
    if torch_index:
        run(*pinned, "--no-deps", "--index-url", torch_index, "torch")
    run(*pinned, wheel)
    return Path("env/bin").resolve()


def inspect(package: Path) -> None:
    """CMake leaves out what its compiler cannot build, and a wheel can lose what symlinks hold."""
    sources = {
        Path(folder, name).relative_to(CHECKOUT / "quantkit")
        for folder, _, names in os.walk(CHECKOUT / "quantkit", followlinks=True)
        for name in names
        if name.endswith((".py", ".yaml", ".html", ".typed"))
    }
    missing = sorted(str(file) for file in sources if not (package / file).is_file())
    require(not missing, f"it lacks {missing}.")
    libraries = {x.stem.removeprefix("kernels-"): x for x in package.glob("lib/kernels-*.so")}
    wanted = {"portable", *BUILDS.get(platform.machine(), ())}
    require(set(libraries) == wanted, f"its kernels are {sorted(libraries)}, not {sorted(wanted)}.")
    for build, library in libraries.items():  # a second OpenMP in a process clashes with torch's
        require(not re.search(rb"lib[gi]?omp", library.read_bytes()), f"{build} links OpenMP.")


def generate(model: str, builds: list[str]) -> None:
    question = "London is the capital of England. The capital of France is"
    for build in builds:
        command = "quantkit", "generate", model, question, "--max-tokens", "4", "--temperature", "0"
        answer = run(*command, QUANTKIT_KERNELS=build)
        require("Paris" in answer, f"on the {build} kernels it answers {answer!r}.")


@contextmanager
def serving(model: str, log: Path) -> Iterator[str]:
    """Gives the server's address once it is up."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 900
    command = "quantkit", "serve", model, "--port", str(port)
    print("+", *command, flush=True)
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as server:
        try:
            while True:
                require(server.poll() is None and time.monotonic() < deadline, "no server started.")
                try:
                    urlopen(f"{url}/health", timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.5)
            yield url
        finally:
            server.terminate()
            print(log.read_text(), end="")
    require(server.returncode == 0, f"SIGTERM gave the server the status {server.returncode}.")


def serve(model: str, build: str) -> None:
    question = {"role": "user", "content": "What is the capital of France?"}
    body = json.dumps({"messages": [question], "max_tokens": 16, "temperature": 0}).encode()
    with serving(model, log := Path("server.log")) as url:
        request = Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
        with urlopen(request, timeout=900) as reply:
            answer = json.load(reply)["choices"][0]["message"]["content"]
        with urlopen(url, timeout=60) as reply:
            page = reply.read()
    print(answer)
    require("Paris" in answer, "its answer is wrong.")
    source = CHECKOUT / "runtime/server/chat.html"
    require(page == source.read_bytes(), "it does not serve the chat page.")
    chosen = re.search(r"Kernels: C\+\+ (\w+)", log.read_text())
    require(chosen and chosen[1] == build, f"the server did not take the {build} kernels.")


def check(model: str) -> None:
    gate = "quantkit", "check", model, "--baseline", "baseline.json"
    Path("text.txt").write_bytes((CHECKOUT / "LICENSE").read_bytes())
    run(*gate, "--data", "text.txt", "--seq-len", "128", "--windows", "2", "--update")
    require(json.loads(run(*gate, "--json"))["status"] == "held", "its own baseline did not hold.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--wheel", type=lambda x: Path(x).resolve(), help="install this one")
    which.add_argument("--installed", action="store_true", help="use the one that this Python has")
    parser.add_argument("--torch-index", metavar="URL", help="where to get torch, if not PyPI")
    args = parser.parse_args()
    for name in ("PYTHONPATH", "QUANTKIT_KERNELS", "QUANTKIT_API_KEY"):
        os.environ.pop(name, None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a GPU would stand in for the C++ kernels
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        own = Path(sysconfig.get_path("scripts"))
        programs = own if args.installed else install(args.wheel, args.torch_index)
        os.environ["PATH"] = str(programs)
        package = Path(run("python", "-c", IMPORT_ALL).strip()).resolve()
        require(package.is_relative_to(programs.parent.resolve()), f"{package} was imported.")
        inspect(package)
        builds = run("python", "-c", LIST_BUILDS).split()  # fastest first
        require(builds, "its kernels do not load.")
        print(run("quantkit", "quantize", MODEL, "--recipe", "rtn", "--out", "small"), end="")
        generate("small", builds)
        serve("small", builds[0])
        check("small")
    print("The wheel quantizes, generates, serves and checks, on its own kernels.")


if __name__ == "__main__":
    main()
