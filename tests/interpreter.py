"""What Triton's interpreter lacks: speed, bfloat16, and the PTX that our kernels have inline."""

import re
import warnings
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def hasten(monkeypatch):
    """Patch the language once a launch, not at each call in a kernel, and widen FP8 by a table.

    Checks for integer overflow take 40% of the time, and outside debug mode their result is unused.
    """
    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(fn):
        language = "tl" in fn.__globals__
        if language not in done:
            done[language] = patch(fn)
        return done[language]

    def fresh_launch(*args, **kwargs):
        done.clear()
        # A GPU does not warn of NaN in padding either.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return launch(*args, **kwargs)

    def convert_float(data, source, to, rounding):
        if (source, to) == (tl.float8e4nv, tl.float16):
            return widened[data]
        return convert(data, source, to, rounding)

    def numpy_type(dtype):
        return np.dtype(np.uint64) if dtype.scalar.is_ptr() else scalar_type(dtype.scalar)

    builder, scalar_type = interpreter.interpreter_builder, cache(interpreter._get_np_dtype)
    monkeypatch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
    monkeypatch.setattr(interpreter, "_get_np_dtype", numpy_type)
    convert = interpreter._convert_float
    widened = convert(np.arange(256, dtype=np.uint8), tl.float8e4nv, tl.float16, None)
    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", fresh_launch)


def _floats(bits, dtype):
    return torch.from_numpy(np.array(bits).view(np.int16)).view(dtype).double().numpy()


def _bits(values, dtype):
    return torch.from_numpy(np.array(values)).to(dtype).view(torch.int16).numpy().view(np.uint16)


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle(_floats(x.data, torch.bfloat16).astype(np.float32), tl.float32)


def _narrowed(x):
    return TensorHandle(_bits(x.data, torch.bfloat16), tl.bfloat16)


def _run_ptx(text, operands):
    """Instructions on pairs of 16 bits, as the PTX manual defines them."""
    shape = operands[0].shape
    registers = {
        f"${i}": np.array(x).view(np.uint16).reshape(-1, 2) for i, x in enumerate(operands, 1)
    }

    def read(name):
        if name in registers:
            return registers[name]
        return np.array([int(name, 16)], np.uint32).view(np.uint16)

    for op, names in re.findall(r"(?<=; )([\w.]+) ([^;]+);", text):
        into, *sources = names.split(", ")
        if op == "mov.b32":
            registers[into] = read(sources[0])
        elif op == "lop3.b32":
            a, b, c = map(read, sources[:3])
            terms = [
                (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
                for i in range(8)
                if int(sources[3], 16) >> i & 1
            ]
            registers[into] = np.bitwise_or.reduce(terms)
        else:
            name, kind = op.rsplit(".", 1)
            dtype = {"f16x2": torch.float16, "bf16x2": torch.bfloat16}[kind]
            compute = {"sub": np.subtract, "mul": np.multiply, "fma.rn": lambda a, b, c: a * b + c}
            registers[into] = _bits(
                compute[name](*(_floats(read(x), dtype) for x in sources)), dtype
            )
    return registers["$0"].reshape(shape)


def complete(monkeypatch):
    """Let it run the kernels exactly as they are configured for a GPU."""
    cast, binary, dot = (
        getattr(InterpreterBuilder, name) for name in ("cast_impl", "binary_op", "create_dot")
    )

    def cast_impl(self, x, to):
        if to.scalar == tl.bfloat16:
            return _narrowed(cast(self, _widened(x), tl.float32))
        return cast(self, _widened(x), to)

    def binary_op(self, x, y, op):
        result = binary(self, _widened(x), _widened(y), op)
        return _narrowed(result) if x.dtype.scalar == tl.bfloat16 else result

    def create_dot(self, x, y, *rest):
        return dot(self, _widened(x), _widened(y), *rest)

    def create_inline_asm(self, text, constraints, operands, types, is_pure, pack):
        dtype, bits = types[0].scalar, _run_ptx(text, [x.data for x in operands])
        result = TensorHandle(bits.view(np.float16) if dtype == tl.float16 else bits, dtype)
        return SimpleNamespace(get_result=lambda _: result)

    for method in cast_impl, binary_op, create_dot, create_inline_asm:
        monkeypatch.setattr(InterpreterBuilder, method.__name__, method)
