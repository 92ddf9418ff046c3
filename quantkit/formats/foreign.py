"""Naming what a folder or a repository holds, when it is not a model that quantkit reads."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from quantkit.phrases import name_some

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
DRAFT_CONFIG = "draft.json"
_MOST_FILES = 5000  # that are looked at, since the folder may be anything
_ORIGINAL = "Give the Hugging Face model that it was made from."
_CONVERT = "Load it with a transformers that reads it, and write it with `save_pretrained`."


class _Layout(NamedTuple):
    patterns: str  # of its files' names, with spaces between
    what: str
    fix: str = _ORIGINAL


# The first that fits is named. Repositories often have several, so the nearest to ours lead.
_LAYOUTS = [
    _Layout(
        "*.incomplete *.part *.aria2 *.crdownload",
        "a download that did not finish",
        "Download it again.",
    ),
    _Layout(
        "model-*-of-*.safetensors model.safetensors-*-of-*.safetensors",
        f"shards with no {INDEX}",
        "Copy that file too.",
    ),
    _Layout(
        "model.*.safetensors",
        "a variant of the weights",
        f"Take the variant's name out of the files' names, to make {WEIGHTS} or {INDEX}.",
    ),
    _Layout(
        "pytorch_model*.bin",
        "pickled weights, which quantkit never reads, since a pickle can run code",
        _CONVERT,
    ),
    _Layout(
        "consolidated*.safetensors",
        "a model in Mistral's own layout",
        "Give its release for transformers, or convert it with convert_mistral_weights_to_hf.py.",
    ),
    _Layout(
        "consolidated*.pth",
        "a model in Meta's or Mistral's original layout",
        "Give its release for transformers.",
    ),
    _Layout(
        "*.gguf",
        "GGUF",
        "Only `eval`, `check` and `inspect` take that, as the path of one file. For the rest, give "
        "the Hugging Face model that it was made from.",
    ),
    _Layout(
        "model_index.json diffusion_pytorch_model*",
        "a diffusers model",
        "quantkit takes only language models.",
    ),
    _Layout("*.onnx genai_config.json", "an ONNX model"),
    _Layout("openvino_model.*", "an OpenVINO model"),
    _Layout("weights*.npz weights*.safetensors", "an MLX model"),
    _Layout("output*.safetensors", "an EXL2 model"),
    _Layout("measurement.json", "the measurements of an EXL2 model"),
    _Layout("rank0.safetensors *.engine", "a TensorRT-LLM model"),
    _Layout("mlc-chat-config.json params_shard_*.bin", "an MLC model"),
    _Layout("vocabulary.json vocabulary.txt shared_vocabulary.*", "a CTranslate2 model"),
    _Layout("*.mlmodel *.mlpackage *.mlmodelc", "a Core ML model"),
    _Layout("*.tflite *.litertlm *.task", "a LiteRT model"),
    _Layout("*.pte", "an ExecuTorch model"),
    _Layout("*.nemo", "a NeMo model"),
    _Layout("*.llamafile", "a llamafile"),
    _Layout("ggml*.bin *.ggml*", "a model in GGML, the format before GGUF"),
    _Layout("tf_model*.h5 *.keras *.weights.h5", "TensorFlow or Keras weights", _CONVERT),
    _Layout("flax_model*.msgpack", "Flax weights", _CONVERT),
    _Layout(
        "*.distcp *_model_states.pt model_world_size_*.pt",
        "a trainer's sharded state",
        "Merge it with that trainer's tool, and write it with `save_pretrained`.",
    ),
    _Layout(
        "*.safetensors",
        "safetensors under other names",
        f"If they are transformers' weights, name them {WEIGHTS}, or list them in {INDEX}.",
    ),
    _Layout(
        "*.pt *.pth *.ckpt *.bin",
        "weights that may be pickled, which quantkit never reads, since a pickle can run code",
        _CONVERT,
    ),
]
_NOT_WEIGHTS = ("training_args.*", "optimizer.*", "scheduler.*", "rng_state*", "scaler.*")


def list_files(folder: Path) -> list[str]:
    """Down to where a cache of the Hub keeps a model."""
    found = (path for depth in ("*", "*/*", "*/*/config.json") for path in folder.glob(depth))
    return sorted(path.relative_to(folder).as_posix() for path in islice(found, _MOST_FILES))


def _matching(files: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [x for x in files if any(fnmatchcase(x.rpartition("/")[2], each) for each in patterns)]


def _other_layout(name: str, files: Sequence[str]) -> str | None:
    others = {*_matching(files, _NOT_WEIGHTS)}
    for among in [x for x in files if "/" not in x], files:
        for layout in _LAYOUTS:
            if found := [x for x in _matching(among, layout.patterns.split()) if x not in others]:
                if "config.json" in files:
                    has = f"{name} has {name_some(found)}, but no {WEIGHTS}"
                    return f"{has}: it holds {layout.what}. {layout.fix}"
                return f"{name} holds {layout.what} ({name_some(found)}). {layout.fix}"
    return None


def not_a_model(name: str, files: Sequence[str]) -> str | None:
    """What these files are, which lack config.json or the weights. None if nothing tells."""
    if ADAPTER_CONFIG in files:
        return f"{name} is an adapter. Give the model that it is for, with --adapter {name}."
    if DRAFT_CONFIG in files:
        return f"{name} holds draft heads. Give their model, with --speculate {name}."
    if WEIGHTS in files or INDEX in files:
        return None
    inner = [x.rpartition("/")[0] for x in _matching(files, [WEIGHTS, INDEX])]
    if "config.json" not in files and not _matching(files, ["*.onnx", "*.gguf"]):
        inner += [x.rpartition("/")[0] for x in _matching(files, ["config.json"])]
    if inner and "model_index.json" not in files:
        return (
            f"{name} holds no model itself, but has one in {name_some(sorted({*inner}))}. Give the "
            "path of that folder, which from the Hub you must download first."
        )
    return _other_layout(name, files)


def not_an_adapter(folder: Path) -> str:
    files = list_files(folder) if folder.is_dir() else []
    fix = (
        "Give --adapter a folder written by peft's `save_pretrained` or by "
        "`quantkit finetune --method qlora`."
    )
    if "adapter_model.bin" in files and ADAPTER_CONFIG in files:
        return (
            f"{folder} has no {ADAPTER_WEIGHTS}. quantkit reads only safetensors, since a pickle "
            "(.bin) can run code. Save the adapter again with peft's `save_pretrained`."
        )
    if _matching(files, ["adapters.safetensors", "adapters.npz"]):
        return f"{folder} holds an MLX adapter. {fix}"
    if ADAPTER_CONFIG in files:
        return f"{folder} has no {ADAPTER_WEIGHTS}, and only safetensors by peft are read. {fix}"
    if inner := [x.rpartition("/")[0] for x in _matching(files, [ADAPTER_CONFIG])]:
        return f"{folder} holds no adapter itself, but has one in {name_some(inner)}. Give that."
    if folder.suffix == ".gguf" or _matching(files, ["*.gguf"]):
        return f"{folder} is in GGUF, for llama.cpp. {fix}"
    whole = ", as that is a whole model" if "config.json" in files else ""
    return f"There is no {folder / ADAPTER_CONFIG}{whole}. {fix}"


def not_a_folder(path: Path) -> str:
    """For a file that was given as a model."""
    if path.suffix == ".gguf":
        return (
            f"{path} is a GGUF file, which only eval, check and inspect read. Run it with "
            "llama.cpp, or give the Hugging Face model that it was made from."
        )
    if path.suffix not in (".safetensors", ".bin", ".json") and (
        other := _other_layout(f"The file {path}", [path.name])
    ):
        return other
    return f"{path} is a file. Give the folder that holds config.json."


def unstated_method(config: Mapping[str, Any]) -> str | None:
    """The `quant_method` of the tools that write none, by the settings that they do write."""
    stated = config.get("quantization_config") or {}
    if isinstance(config.get("quantization"), dict) and "bits" in config["quantization"]:
        return "mlx"
    if "load_in_8bit" in stated or "load_in_4bit" in stated:
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in stated else None


# By a tensor that only they store for a quantized layer.
_MAKERS = {
    "biases": "MLX",
    "weight.absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "q_weight": "EXL2",
    "trellis": "EXL3",
    "W_q": "HQQ",
    "codebooks": "AQLM",
    "weight._data": "Quanto",
    "_weight_qdata": "torchao",
    "qweight": "GPTQ or AWQ",
    "weight_packed": "compressed-tensors",
    "weight_scale_2": "ModelOpt's NVFP4",
    "weight_scale_inv": "FP8 by block",
}


def maker(names: Iterable[str]) -> str | None:
    """Whose layout these tensors are in, if one of them tells."""
    endings = tuple(f".{key}" for key in _MAKERS)
    told = next((name for name in names if name.endswith(endings)), "")
    return next((f"{x} ({told})" for key, x in _MAKERS.items() if told.endswith(f".{key}")), None)
