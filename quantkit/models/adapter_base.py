"""Telling whether an adapter was trained on this model, whoever made it."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache

from quantkit.errors import QuantkitError
from quantkit.formats.foreign import ADAPTER_CONFIG
from quantkit.formats.source import HUB_NAME
from quantkit.models.identity import ancestor
from quantkit.models.model import Model
from quantkit.models.provenance import Provenance

_log = logging.getLogger(__name__)
_CACHED = re.compile(r"models--.+?--([^/]+)/snapshots/")
_QUANTIZED_COPY = re.compile(r"(-(unsloth|bnb|[48]bit|gptq|awq|int[48]|fp8|bf16|fp16|hf))+$")


def _short_name(name: str) -> str:
    """Without its owner or folder, and the endings that republished copies get."""
    cached = _CACHED.search(name)
    last = cached[1] if cached else re.split(r"[/\\]", name.rstrip("/\\"))[-1]
    return _QUANTIZED_COPY.sub("", last.casefold())


def _at_hand(name: str) -> Model | None:
    """The model of that name, if its weights are on this machine."""
    try:
        folder = Path(name).expanduser()
        if not folder.is_dir():
            cached = try_to_load_from_cache(name, "config.json")
            if not isinstance(cached, str):
                return None
            folder = Path(cached).parent
        model = Model(folder)
        return model if model.files.entries else None
    except (QuantkitError, OSError, RuntimeError, ValueError):  # the name can be anything
        return None


def trained_on(model: Model, ours: Provenance, theirs: Provenance, name: str) -> Provenance:
    """The provenance of the weights that an adapter learnt beside, if they are of this model.

    `theirs` is the adapter's own record, and `name` is the base that its config names.
    """
    original = ours.source[0] if ours.source else model.source.name
    another = f"The adapter {theirs.folder} was trained on {name}, another model than {original}."
    sample: Any = theirs.metadata.get("embedding_sample")
    if sample is None and name and (base := _at_hand(name)):
        theirs, sample = Provenance.read(base.source.folder), ancestor(base)["embedding_sample"]
    if sample is not None and (own := ancestor(model)["embedding_sample"]) is not None:
        pair = torch.tensor(sample), torch.tensor(own)
        if not torch.allclose(*pair, rtol=2**-7, atol=1e-7):  # one may have been cast to bf16
            raise QuantkitError(f"{another} Run it on that model, or on a checkpoint of it.")
        return theirs
    if _short_name(name) == _short_name(original):
        return theirs
    if _short_name(name) == _short_name(model.source.name):
        return ours
    if HUB_NAME.fullmatch(name):
        raise QuantkitError(
            f"{another} Run it on that one. If they are one model under two names, set "
            f"base_model_name_or_path to {original} in its {ADAPTER_CONFIG}."
        )
    _log.warning(
        f"The adapter's base_model_name_or_path is {name!r}, which is not here to compare. "
        f"Its shapes fit, so it is taken to be for {original}."
    )
    return theirs
