"""What `quantkit inspect` says of a GGUF file. Only its header is read."""

import math
from typing import TYPE_CHECKING, Any

from quantkit.errors import QuantkitError
from quantkit.phrases import format_bytes, name_some

if TYPE_CHECKING:
    from quantkit.models.gguf.file import GgufFile
    from quantkit.models.model import Model

_ELSEWHERE = "Run it with llama.cpp, or give the Hugging Face model that it was made from."


def _types(file: "GgufFile") -> dict[str, dict[str, int]]:
    """The largest first."""
    types: dict[str, dict[str, int]] = {}
    for tensor in file.tensors.values():
        sums = types.setdefault(tensor.kind.name, {"tensors": 0, "weights": 0, "bytes": 0})
        sums["tensors"] += 1
        sums["weights"] += math.prod(tensor.shape)
        sums["bytes"] += tensor.size
    return dict(sorted(types.items(), key=lambda each: -each[1]["bytes"]))


def open_file(name: str) -> "tuple[Model | None, dict[str, Any]]":
    """Its model, if the header is enough to build it, and the facts that only a file has."""
    from quantkit.models.gguf.file import GgufFile
    from quantkit.models.gguf.model import GgufModel, NeedsBaseError

    file, model, refusal = GgufFile(name), None, None
    try:
        model = GgufModel(file, None)
        model.check_tokenizer()
    except QuantkitError as error:
        refusal = error
    types, needs_base = _types(file), isinstance(refusal, NeedsBaseError)
    weights, size = (sum(each[key] for each in types.values()) for key in ("weights", "bytes"))
    tables = {key: file.tensors.get(f"{key}.weight") for key in ("token_embd", "output")}
    elsewhere = {"supported": False, "on": None, "reason": _ELSEWHERE}
    return model, {
        "gguf": {
            "architecture": file.architecture,
            "parts": len(file.parts),
            "types": types,
            "tables": {key: tensor.kind.name for key, tensor in tables.items() if tensor},
            "bits_per_weight": 8 * size / weights if weights else None,
            "unused": model.unused if model else [],
        },
        "weight_bytes": file.size,
        "evaluate": {
            "supported": needs_base or not refusal,
            "needs_base": needs_base,
            "reason": refusal and str(refusal),
        },
        "quantize": elsewhere,
        "serve": elsewhere,
    }


def in_words(facts: dict[str, Any]) -> dict[str, str | None]:
    own, answer = facts["gguf"], facts["evaluate"]
    types = (
        f"{each['tensors']} x {name}, {format_bytes(each['bytes'])}"
        for name, each in own["types"].items()
    )
    parts = f" in {own['parts']} parts" if own["parts"] > 1 else ""
    bits = f", {own['bits_per_weight']:.2f} bits a weight" if own["bits_per_weight"] else ""
    verdict = "with --base. " if answer["needs_base"] else "yes" if answer["supported"] else "no. "
    return {
        "Format": f"GGUF{parts}, architecture {own['architecture']!r:.40}",
        "Tensors": "\n".join(types) or None,
        "Tables": ", ".join(f"{name} in {kind}" for name, kind in own["tables"].items()) or None,
        "On disk": format_bytes(facts["weight_bytes"]) + bits,
        "Unused": name_some(own["unused"]) or None,
        "Evaluate": verdict + (answer["reason"] or ""),
        "Serve": f"no. {facts['serve']['reason']}",
    }
