"""Choosing a device, a back end and a KV cache type for a model."""

import logging
import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import cast, get_args

import torch

from quantkit.errors import NoFamilyError, QuantkitError
from quantkit.formats.source import Source
from quantkit.kernels.backend import Backend, KvScales, KvType
from quantkit.kernels.cpu import library
from quantkit.kernels.cpu.backend import CpuBackend
from quantkit.kernels.cpu.threads import default_threads
from quantkit.kernels.eager import EagerBackend
from quantkit.kernels.free_memory import free_on
from quantkit.kernels.general.backend import TransformersBackend
from quantkit.kernels.layer_groups import ONE_GROUP, LayerGroups
from quantkit.models.adapter import Adapters, open_model
from quantkit.models.general.model import GeneralModel, open_general
from quantkit.models.model import Model, open_source
from quantkit.phrases import format_bytes

_log = logging.getLogger(__name__)
_GENERAL = "transformers"  # as QUANTKIT_KERNELS, it sends any model the general way


def open_any(
    name: str | Path | Source,
    revision: str | None = None,
    context: int | None = None,
    adapter: Adapters | None = None,
) -> Model:
    """A model by its family, or failing that by the general path."""
    source, forced = open_source(name, revision), forced_build() == _GENERAL
    if adapter is not None:
        if forced:
            raise QuantkitError("--adapter needs quantkit's kernels. Unset QUANTKIT_KERNELS.")
        return open_model(source.name, source.revision, context, adapter)
    if forced:
        return GeneralModel(source, context=context, reason=f"QUANTKIT_KERNELS is {_GENERAL}")
    try:
        return Model(source, context=context)
    except NoFamilyError as refusal:
        return open_general(source, context, refusal)


def announce(model: Model) -> None:
    """Say so if a model is about to run on transformers."""
    if isinstance(model, GeneralModel):
        _log.warning(f"{model.source.name} runs on transformers, slowly, since {model.reason}.")
        # Its weights are read as requests need them, which would be late to learn of damage.
        files = model.files
        for name, _ in model.shapes():
            for stored in model.checkpoint.holders(name):
                files.read(stored)
        if model.quantization.kv_scales:
            _log.warning("Its KV cache scales are not used: transformers' cache is in float.")


def choose_kv_type(model: Model, wanted: str) -> KvType:
    if isinstance(model, GeneralModel) and wanted in ("auto", "fp8", "int8"):
        if wanted != "auto":
            raise model.refuse(f"--kv-cache {wanted}")
        return "float"
    if wanted == "auto":
        _ = model.files  # which may turn out to have none of the scales that the config states
        return "fp8" if model.quantization.kv_scales else "float"
    if wanted not in get_args(KvType):
        raise QuantkitError(f"There is no KV cache type {wanted!r}. Use auto, float, fp8 or int8.")
    return cast(KvType, wanted)


def _fp8_scales(model: Model) -> KvScales:
    """FP8 is as fine at every size from 1/64 to 448, so a scale of 1 suits most models."""
    _ = model.files
    if model.quantization.kv_scales:
        return [model.kv_scales(attention) for attention in model.spec.attentions]
    _log.warning(
        "%s has no calibrated KV scales, so the FP8 cache takes a scale of 1, and clips keys and "
        "values at 448. Quantize with --kv fp8 to calibrate it, or use --kv-cache int8, which "
        "loses less.",
        model.source.name,
    )
    return [(1.0, 1.0)] * len(model.spec.attentions)


def choose_device(name: str) -> torch.device:
    """`name` is auto, cpu, cuda or cuda:N."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    gpus = [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if name not in gpus and f"{name}:0" not in gpus:
        cause = f"There is no device {name!r} here"
        if str(name).startswith("cuda") and not torch.version.cuda:
            cause += ", as this torch was built without CUDA"
        raise QuantkitError(f"{cause}. Use auto or {' or '.join(['cpu', *gpus])}.")
    return torch.device(f"cuda:{torch.cuda.current_device()}" if name == "cuda" else name)


def choose_threads(wanted: int | None) -> int:
    if wanted is not None and wanted < 1:
        raise QuantkitError(f"threads is {wanted}. Give 1 or more, or leave it out.")
    return wanted or default_threads()


def forced_build() -> str | None:
    return os.environ.get("QUANTKIT_KERNELS") or None


def choose_build(device: torch.device) -> str:
    """A build of the C++ kernels, "reference" or "triton"."""
    if device.type != "cpu":
        return "triton"
    choices, forced = [*library.available(), "reference"], forced_build()
    if forced == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1" or not find_spec("triton"):
            raise QuantkitError(
                "On the CPU, QUANTKIT_KERNELS=triton needs Triton's interpreter. "
                "Install the extra `gpu` and set TRITON_INTERPRET=1, or unset QUANTKIT_KERNELS."
            )
        return forced
    if forced and forced not in choices:
        raise QuantkitError(
            f"QUANTKIT_KERNELS is {forced!r}, which this machine cannot run. "
            f"Unset it, or use one of: {', '.join(choices)}."
        )
    if not forced and len(choices) == 1:
        _log.warning(
            "The C++ kernels were not built, so the slow reference back end is in use. "
            "Install a C++ compiler, then install quantkit again from its clone."
        )
    return forced or choices[0]


def ignores_batching(device: torch.device) -> bool:
    """Whether its kernels give a row the same bits in any batch, as only the C++ ones do."""
    return device.type == "cpu" and any(forced_build() in (None, x) for x in library.available())


def _obstacle(gpu: torch.device) -> str | None:
    """What keeps the GPU kernels from running."""
    if torch.version.hip or torch.cuda.get_device_capability(gpu) < (8, 0):
        name = torch.cuda.get_device_name(gpu)
        return f"The GPU kernels need an NVIDIA GPU from Ampere (sm_80) on, and {gpu} is a {name}"
    if not find_spec("triton"):
        return "The GPU kernels need the package triton, which is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler to launch GPU kernels, and there is no gcc or clang"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python.h to launch GPU kernels, which the package python3-dev has"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "TRITON_INTERPRET is set, which keeps Triton's kernels off the GPU"
    if (forced := forced_build()) not in (None, "triton"):
        return f"QUANTKIT_KERNELS is {forced!r}, which runs only on the CPU"
    return None


def serving_device(name: str) -> torch.device:
    """As `choose_device`, among the devices that have kernels."""
    device = choose_device(name)
    if device.type == "cpu" or not (obstacle := _obstacle(device)):
        return device
    if name != "auto":
        raise QuantkitError(f"{obstacle}. Change that, or use --device cpu.")
    _log.warning("%s. The model runs on the CPU.", obstacle)
    return torch.device("cpu")


def weight_budget(model: GeneralModel, place: torch.device) -> int:
    """How many bytes of weights to keep in float32: all of them, or half of what is free."""
    free = free_on(place)
    if (needed := 4 * model.spec.parameters) > free // 2:
        _log.warning(
            f"In float32 the weights take {format_bytes(needed)}, and {format_bytes(free)} is "
            "free. Some are decoded from their files at every step, which is slower still."
        )
    return free // 2


def open_backend(
    model: Model,
    device: str = "auto",
    threads: int | None = None,
    kv_cache: str = "auto",
    groups: LayerGroups = ONE_GROUP,
    budget: int | None = None,
) -> Backend:
    """Load `model` onto the fastest kernels that `device` has.

    Its chunks need a block table for each of the `groups`, so by default one plain list of blocks.
    On transformers, `budget` bounds the bytes of weights that stay in memory.
    """
    threads = choose_threads(threads)
    if isinstance(model, GeneralModel):
        place, _ = choose_device(device), choose_kv_type(model, kv_cache)
        kept = weight_budget(model, place) if budget is None else budget
        return TransformersBackend(model, place, threads, kept)
    place, kv_type = serving_device(device), choose_kv_type(model, kv_cache)
    build = choose_build(place)
    scales = _fp8_scales(model) if kv_type == "fp8" and model.spec.attentions else []
    if build == "reference":
        return EagerBackend(model, kv_type, scales, threads, groups)
    if model.permuted_layers:
        _log.info(
            "This checkpoint's g_idx permutes its groups, so those layers are widened to int8 at "
            "load, in twice the memory."
        )
    if any(x.is_k_quant for x in map(model.scheme, model.spec.site_projections) if x):
        _log.info(
            "This checkpoint has llama.cpp's K-quants, which are decoded to fp16 at load. For "
            "their size and speed, export it to GGUF."
        )
    if build == "triton":  # only this imports Triton
        from quantkit.kernels.gpu.backend import GpuBackend
        from quantkit.kernels.gpu.self_check import SelfCheck
        from quantkit.kernels.gpu.target import Target

        target: Target | None = Target.of(place)
        if target and device == "auto" and not target.interpreted:
            target = SelfCheck(model, kv_type, scales, threads).choose(target)
        if target:
            return GpuBackend(model, kv_type, scales, target, groups)
        if (build := [*library.available(), "reference"][0]) == "reference":
            return EagerBackend(model, kv_type, scales, threads, groups)
    return CpuBackend(model, kv_type, scales, build, threads, groups)
