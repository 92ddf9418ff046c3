"""From the user's options to a driver or a worker, whether torchrun or the driver started it."""

import json
import logging
import os
from dataclasses import asdict
from typing import Any, NoReturn

import torch

from quantkit.distributed.channel import ControlChannel
from quantkit.distributed.launch import Place
from quantkit.distributed.worker_group import RankError, WorkerGroup
from quantkit.errors import QuantkitError
from quantkit.kernels.select import choose_build, choose_kv_type, choose_threads, serving_device
from quantkit.models.identity import fingerprint
from quantkit.runtime.engine import Engine
from quantkit.runtime.parallel.engine import DistributedEngine, PipelineEngine
from quantkit.runtime.parallel.executor import DriverWorker, Executor
from quantkit.runtime.parallel.layout import Layout, Slices
from quantkit.runtime.parallel.stage import Stage
from quantkit.runtime.parallel.worker_loop import defer_signals_to_driver, worker_loop
from quantkit.runtime.speculation.loading import Loader
from quantkit.runtime.startup import EngineConfig

_log = logging.getLogger(__name__)


def _plain(option: Any) -> str | int:
    """JSON knows no paths, and none of NumPy's integers."""
    return str(os.fspath(option)) if isinstance(option, os.PathLike) else int(option)


class _Rank:
    """This rank's settings, validated before any other rank is started or waited for."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, model = config, config.model
        self.layout = layout = Layout(int(config.tp), int(config.pp), bool(config.sp))
        place = Place.among(layout.size)
        for rank in range(layout.size):  # any rank's bad cut is refused by all
            Slices(model.spec, layout, rank, model.scheme)
        self.first_device = serving_device(config.device)
        self.device = place.device(self.first_device)
        self.threads = place.threads(choose_threads(config.threads))
        self.kv_cache = choose_kv_type(model, config.kv_cache)
        build = choose_build(self.device)
        self._terms = {  # on which all ranks must agree
            "their kernels": build if build in ("reference", "triton") else "C++",  # rows' padding
            "--tp, --pp or --sp": layout,
            "--device": self.device.type,
            "--kv-cache": self.kv_cache,
            "--max-model-len": model.spec.context,
            "the model or its adapter": (model.files.size, fingerprint(model)),
        }

    def connect(self, workers: WorkerGroup) -> tuple[Stage, ControlChannel]:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        # A pipeline's first stage must get its next command while the last is still busy.
        channel = workers.connect(self._terms, depth=2 * self.layout.pp + 2)
        model, groups = self.config.model, self.config.groups
        stage = Stage(workers, self.layout, model, self.device, self.threads, self.kv_cache, groups)
        return stage, channel

    def arguments(self) -> list[str]:
        """Python's arguments for a worker on this host, with the same options."""
        config = self.config
        options = asdict(config) | {
            "revision": config.model.source.revision,
            "device": str(self.first_device),
            "speculate": "off",
            "kv_memory": None,
        }
        return ["-m", "quantkit.runtime.parallel", json.dumps(options, default=_plain)]


def _checked(config: EngineConfig) -> _Rank:
    """Under torchrun, a rank that finds a mistake still joins, to end those that wait for it."""
    try:
        return _Rank(config)
    except QuantkitError as error:
        if place := Place.given():
            _log.error("%s", error)  # at once, as the others may never come
            WorkerGroup(place.size).leave(error)
        raise


def start_driver(config: EngineConfig, loader: Loader | None) -> Engine:
    rank = _checked(config)
    workers = WorkerGroup(rank.layout.size, rank.arguments())
    try:
        worker = DriverWorker(Executor(workers, *rank.connect(workers)))
        engine_type = PipelineEngine if config.pp > 1 else DistributedEngine
        return config.assemble(engine_type, worker, loader, rank.threads)
    except BaseException as error:
        cause = RankError(workers.failure) if workers.failure else workers.explain(error)
        workers.leave(cause)
        if cause is error:
            raise
        raise cause from None


def run_worker(config: EngineConfig) -> NoReturn:
    rank = _checked(config)
    torch.set_num_threads(rank.threads)
    workers = WorkerGroup(rank.layout.size)
    workers.on_end = lambda: workers.exit(0)
    defer_signals_to_driver(workers)
    with workers:
        worker_loop(*rank.connect(workers))
