"""Real processes on gloo, forked from one that has done the slow imports."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed import distributed_c10d

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "quantkit.pipeline.run",
        "quantkit.training.finetune",
        "quantkit.runtime.parallel.start",
        "torch.distributed.pipelining",
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
    ]
)
_PATIENCE, _GRACE = 600, 120  # seconds for the first rank to end, and then for each other


def _no_pickles(*args, **options):
    raise AssertionError("a rank sent a pickle")


def _rank(rank, size, scratch, folder, function, args, options):
    counts = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
    os.environ.update({name: str(count) for name, count in counts.items()})
    os.environ["QUANTKIT_RANKS_STORE"] = str(scratch / "meeting" / "store")
    os.chdir(folder)
    distributed_c10d._object_to_tensor = _no_pickles
    torch.set_num_threads(1)
    file, name = function  # pytest's modules cannot be imported by name
    try:
        result = runpy.run_path(file)[name](rank, *args, **options)
    except Exception as error:
        result = error
    torch.save(result, scratch / f"{rank}.result")


def on_ranks(folders, function, *args, **options):
    """What `function(rank, ...)` returns or raises in each of these working folders.

    None stands for a rank whose process ended first.
    """
    with tempfile.TemporaryDirectory() as name:
        scratch, size = Path(name), len(folders)
        (scratch / "meeting").mkdir()
        function = function.__code__.co_filename, function.__name__
        ranks = [
            _CONTEXT.Process(target=_rank, args=(rank, size, scratch, at, function, args, options))
            for rank, at in enumerate(folders)
        ]
        try:
            for process in ranks:
                process.start()
            wait([process.sentinel for process in ranks], _PATIENCE)
            for process in ranks:
                process.join(_GRACE)
            hung = any(process.is_alive() for process in ranks)
        finally:
            for process in ranks:
                process.kill()
        files = [scratch / f"{rank}.result" for rank in range(size)]
        results = [
            torch.load(file, weights_only=False) if file.exists() else None for file in files
        ]
    assert not hung, results
    return results


def _run_module(words, environment):
    os.environ.clear()
    os.environ.update(environment)
    del os.environ["QUANTKIT_RANKS_PARENT"]  # its parent is the process that forked it
    distributed_c10d._object_to_tensor = _no_pickles
    if environment.get("QUANTKIT_KERNELS") == "triton":
        import interpreter

        interpreter.hasten(pytest.MonkeyPatch())
    sys.argv[:] = words[words.index("-m") + 1 :]
    runpy.run_module(sys.argv[0], run_name="__main__")


def fork_python(program, words, environment, *streams, **options):
    """Stands in for torchrun's SubprocessHandler, with which rank 0 starts the others."""
    process = _CONTEXT.Process(target=_run_module, args=(words, {**os.environ, **environment}))
    process.start()
    as_popen = SimpleNamespace(poll=lambda: process.exitcode, wait=process.join, kill=process.kill)
    return SimpleNamespace(proc=as_popen)


def hosts(folder, count):
    """Working folders that stand for hosts with no file system in common."""
    folders = [folder / f"host-{i}" for i in range(count)]
    for each in folders:
        each.mkdir()
    return folders
