"""Everything that a first run on a GPU should show, within ten minutes, the most valuable first.

    python benchmarks/check_gpu.py -o out/gpu
    python benchmarks/check_gpu.py -o out/gpu --device cpu    # a dry run, with a few of the tests

The checks of the kernels, the engine and quantizing run side by side, since most of their time is
Triton's compiler. The timings follow, one at a time. Each part is a process with a log of its own,
and summary.md is written again as each ends. The exit status is 1 unless all pass.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from arguments import script_parser

ROOT = Path(__file__).resolve().parents[1]
# Each one's files in tests/gpu, its share of the cores, and the tests that a dry run takes.
CHECKS = {
    "kernels": ("ops experts recurrent sampling", 0.56, "padding_rows_write_to_no_block"),
    "engine": ("engine self_check", 0.22, "rejected_draft"),
    "device": ("device", 0.22, "int8_cache"),
}
TIMINGS = ("decode", "linear", "attention", "quantize", "experts", "recurrent", "rows")
_CHECKS_SHARE = 0.5  # of the time, so that a check that hangs leaves some for the timings
_TIMING_SHARE = 0.2


@dataclass(frozen=True)
class Part:
    name: str
    arguments: list[str]  # for Python
    environment: dict[str, str]


def check(name: str, dry: bool) -> Part:
    files, share, few = CHECKS[name]
    arguments = ["-m", "pytest", "-v", "--tb=short", "-p", "no:cacheprovider"]
    arguments += [f"tests/gpu/test_{file}.py" for file in files.split()]
    workers = max(1, round(share * (os.cpu_count() or 1)))
    arguments += ["-k", few] if dry else ["-n", str(workers), "--dist", "worksteal"]
    return Part(name, arguments, {"OMP_NUM_THREADS": "1"})


def timing(name: str, dry: bool) -> Part:
    device = "cpu" if dry else "cuda"
    return Part(name, ["benchmarks/gpu.py", "--device", device, "--only", name], {})


class Runs:
    def __init__(self, out: Path, seconds: float, environment: dict[str, str]) -> None:
        self.out, self.seconds, self.passed = out, seconds, True
        self._environment, self._deadline = environment, time.monotonic() + seconds
        self._rows, self._lock = list[str](), threading.Lock()
        self.running: set[int] = set()

    def run(self, part: Part, share: float) -> None:
        start, log = time.monotonic(), self.out / f"{part.name}.log"
        limit = min(share * self.seconds, self._deadline - start)
        status = self._status(part, log, limit) if limit > 0 else None
        result = "passed" if status == 0 else "out of time" if status is None else "FAILED"
        lines = log.read_text(errors="replace").strip().splitlines() if limit > 0 else []
        last = "".join(lines[-1:]).strip("= ").replace("|", "/")[:120]
        with self._lock:
            self.passed &= status == 0
            seconds = time.monotonic() - start
            self._rows.append(f"| {part.name} | {result} | {seconds:.0f} | {last} |")
            table = ["| Part | Result | Seconds | Last line |", "|---|---|---|---|", *self._rows]
            (self.out / "summary.md").write_text("\n".join(table) + "\n", encoding="utf-8")
            print(self._rows[-1], flush=True)

    def _status(self, part: Part, log: Path, limit: float) -> int | None:
        with log.open("w") as file:
            process = subprocess.Popen(
                [sys.executable, "-u", *part.arguments],
                cwd=ROOT,
                env=self._environment | part.environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its workers can be ended with it
            )
        self.running.add(process.pid)
        with suppress(subprocess.TimeoutExpired):
            process.wait(limit)
        status = process.returncode
        self.end(process.pid)
        process.wait()
        return status

    def end(self, pid: int) -> None:
        self.running.discard(pid)
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def has_gpu() -> bool:
    """Asked in a process of its own, so that this one holds none of the GPU's memory."""
    question = "from quantkit.kernels.select import serving_device; serving_device('cuda')"
    answer = subprocess.run([sys.executable, "-c", question], cwd=ROOT, stderr=subprocess.PIPE)
    if answer.returncode:
        print(answer.stderr.decode(errors="replace").strip().rpartition("\n")[2], file=sys.stderr)
    return not answer.returncode


def main() -> int:
    names = (*CHECKS, *TIMINGS)
    parser = script_parser(__doc__)
    parser.add_argument("-o", "--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--minutes", type=float, default=10, help="for all of it")
    parser.add_argument("--only", nargs="+", default=names, choices=names, metavar="PART")
    options = parser.parse_args()
    dry, paths = options.device == "cpu", [str(ROOT), os.environ.get("PYTHONPATH")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} if dry else {}
    runs = Runs(options.out.resolve(), 60 * options.minutes, environment)
    if not (dry or has_gpu()):
        parser.error("The kernels cannot run on a GPU here. For a dry run, give --device cpu.")
    runs.out.mkdir(parents=True, exist_ok=True)
    checks = [check(name, dry) for name in CHECKS if name in options.only]
    pool = ThreadPoolExecutor(len(CHECKS))
    try:
        list(pool.map(lambda part: runs.run(part, _CHECKS_SHARE), checks))
        for name in (name for name in TIMINGS if name in options.only):
            runs.run(timing(name, dry), _TIMING_SHARE)
    finally:  # Ctrl-C does not reach their process groups
        for pid in [*runs.running]:
            runs.end(pid)
    print(f"The logs are in {runs.out}.")
    return int(not runs.passed)


if __name__ == "__main__":
    sys.exit(main())
