"""The op table on builds that cannot be loaded here: other CPUs', and ones with sanitizers."""

import ctypes
import platform
import shutil
import struct
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from op_table import CPU_CASES, check_case, compile_for_cpu, run_program

from quantkit.kernels.cpu import abi, library

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
ARM = {"neon": ["-march=armv8.2-a+dotprod"], "i8mm": ["-march=armv8.2-a+dotprod+i8mm"]}
X86 = {"avx512": [*AVX512, "-mavx512vnni"], "avxvnni": [*AVX2, "-mavxvnni"], "avx512bw": AVX512}
NATIVE = X86 | ARM | {"avx2": AVX2, "portable": []}
SANITIZERS = ["address,undefined", "thread"]
ALLOCATE, RELEASE, WRITE, READ, RUN, SAMPLE, PACK = range(7)


def recipe(build):
    """The compiler's command, and what runs its output."""
    here = library.available()
    if build in SANITIZERS:  # threads are the same in every build, and this one compiles soonest
        base = "portable" if build == "thread" else here[0]
        flags = [*NATIVE[base], f"-fsanitize={build}", "-fno-sanitize-recover=all"]
        # Older ThreadSanitizers cannot live with the random addresses of newer kernels.
        fixed = ["setarch", "-R"] if build == "thread" and shutil.which("setarch") else []
        return ["c++", f'-DQK_ISA="isa/{base}.h"', *flags], fixed
    if build in here or platform.machine() != "x86_64" or "avx2" not in here:
        pytest.skip(f"{build} is emulated only on x86 CPUs that have AVX2 and lack it")
    isa = f'-DQK_ISA="isa/{build}.h"'
    if build in X86:
        return ["c++", isa, *AVX2, "-include", HERE / "remote/x86.h"], []
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs the packages g++-aarch64-linux-gnu and qemu-user")
    return ["aarch64-linux-gnu-g++", isa, *ARM[build], "-static"], ["qemu-aarch64", "-cpu", "max"]


class Runner:
    """Stands in for the library. Every region gets a block of its own size, for ASan to guard."""

    def __init__(self, process, native):
        self.process, self.native, self.blocks = process, native, []

    def ask(self, *words, send=b"", expect=0):
        self.process.stdin.write(struct.pack("8q", *words, *[0] * (8 - len(words))) + send)
        self.process.stdin.flush()
        reply = self.process.stdout.read(expect)
        assert len(reply) == expect, "the runner died: see its stderr"
        return reply

    def copy(self, content):
        (address,) = struct.unpack("q", self.ask(ALLOCATE, len(content), expect=8))
        self.ask(WRITE, address, len(content), send=content)
        self.blocks.append(address)
        return address

    def release(self):
        while self.blocks:
            self.ask(RELEASE, self.blocks.pop())

    def build(self, case):
        program = compile_for_cpu(case, library.load("portable"))
        regions = [*program._kept, *program._scratch.values(), program._cache._pool]
        spans = [(x.data_ptr(), x.nbytes) for x in regions if isinstance(x, torch.Tensor)]
        copies = [self.copy(ctypes.string_at(*span)) for span in spans]

        def moved(address):
            pairs = zip(spans, copies, strict=True)
            return address and next(
                to + address - at for (at, n), to in pairs if 0 <= address - at < n
            )

        def sent(ops):
            for op in ops:
                for rows in (op.x, op.y, op.out, op.inner, op.results, op.values, op.gates):
                    rows.data = moved(rows.data)
                for field in ("weights", "bias", "scales", "rotary", "sinks", "places"):
                    setattr(op, field, moved(getattr(op, field)))
                if op.layers:  # two for each expert
                    op.layers = sent((abi.Op * (2 * op.experts)).from_address(op.layers))
            return self.copy(bytes(ops))

        layout = program._cache.layout
        layout.pool = moved(layout.pool)
        ops, cache = sent(program._ops), self.copy(bytes(layout))

        def run(_ops, count, rows, _cache, words, chunks, threads):
            x, out = program.inputs[0], program.output
            content = ctypes.string_at(x.data_ptr(), 4 * rows * x.stride(0))
            self.ask(WRITE, moved(x.data_ptr()), len(content), send=content)
            ints, length = ctypes.cast(words, ctypes.POINTER(ctypes.c_int32)), 0
            for _ in range(chunks):
                length += 1  # its adapter
                start = ints[length]
                for _ in range(1 + layout.tables):  # its tokens, then each table
                    length += 2 + ints[length + 1]
                if state := layout.state_blocks:  # its source, then its saves
                    length += state if start else 0
                    length += 1 + ints[length] * (1 + state)
            words = self.copy(ctypes.string_at(words, 4 * length))
            status = self.ask(RUN, ops, count, rows, cache, words, chunks, threads, expect=8)
            size = 4 * rows * out.stride(0)
            ctypes.memmove(
                out.data_ptr(), self.ask(READ, moved(out.data_ptr()), size, expect=size), size
            )
            return any(status)

        program._run = run
        return partial(run_program, program)


@pytest.fixture(scope="module", params=[*X86, *ARM, *SANITIZERS])
def runner(request, tmp_path_factory):
    compiler, emulator = recipe(request.param)
    binary = tmp_path_factory.mktemp("runner") / "runner"
    flags = ["-std=c++17", "-O1", "-w", "-ffp-contract=off", "-pthread"]
    flags += ["-DINLINE=inline", "-DUNROLL=", "-fno-inline"] * (request.param not in ARM)
    sources = ["-I", HERE.parents[1] / "kernels/cpu", HERE / "remote/runner.cpp"]
    subprocess.run([*compiler, *flags, *sources, "-o", binary], check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*emulator, binary], **pipes) as process:
        yield Runner(process, native=request.param not in (*ARM, "thread"))
    assert process.returncode == 0


@pytest.mark.parametrize("name", CPU_CASES)
def test_op_matches_the_reference(runner, name):
    # Under qemu or ThreadSanitizer, attention a row at a time takes minutes.
    check_case(name, runner.build, each_row=runner.native or "attention" not in name)
    runner.release()


@pytest.mark.parametrize("size", [1, 7, 300, 5003])
def test_a_token_is_drawn_from_the_nucleus(runner, size):
    logits = np.random.default_rng(size).normal(0, 2, size).astype(np.float32)
    logits -= logits.max()
    weights = np.exp(logits.astype(np.float64))
    heavier = np.array([weights[weights > weight].sum() for weight in weights])
    ends = np.where(heavier < 0.9 * weights.sum(), weights, 0).cumsum()
    row, out = runner.copy(logits.tobytes()), runner.copy(logits.tobytes())
    (token,) = struct.unpack("q", runner.ask(SAMPLE, row, size, out, expect=8))
    assert token == ends.searchsorted(0.6 * ends[-1])
    runner.release()


@pytest.mark.parametrize("bits", [3, 4, 6, 8])
def test_a_panel_is_packed_lane_by_lane(runner, bits):
    codes = np.random.default_rng(0).integers(-(1 << bits - 1), 1 << bits - 1, (15, 2, 32), np.int8)
    expected = np.zeros((2, bits + 1, 16, 4), np.uint8)  # groups, lines, lanes, bytes
    fields = codes.view(np.uint8) + (0 if bits == 8 else 1 << bits - 1)
    quads = fields.reshape(15, 2, 8, 4).transpose(1, 0, 3, 2)[..., None]
    stream = np.unpackbits(quads, -1, bits, "little").reshape(2, 15, 4, -1)
    lines = np.packbits(stream, -1, "little").transpose(0, 3, 1, 2)
    expected[:, :-1, :15], expected[:, -1] = lines, 7
    rows = np.array([*(runner.copy(row.tobytes()) for row in codes), 0])
    last, out = runner.copy(expected[:, -1].tobytes()), runner.copy(bytes(expected.size))
    runner.ask(PACK, runner.copy(rows.tobytes()), 1, 2, 32, abi.Type[f"int{bits}"], last, out)
    assert runner.ask(READ, out, expected.size, expect=expected.size) == expected.tobytes()
    runner.release()
