"""What a GGUF file carries beside the model: its licence, and its defaults for sampling."""

from collections.abc import Callable
from pathlib import Path

from gguf import GGUFWriter

from quantkit.errors import QuantkitError
from quantkit.formats.licence import read_licence
from quantkit.models.model import Model
from quantkit.runtime.generation_config import read_generation_config

_MOST_FLOAT32 = 3e38


def add_licence(writer: GGUFWriter, folder: Path) -> None:
    adders = {
        "license": writer.add_license,
        "license_name": writer.add_license_name,
        "license_link": writer.add_license_link,
    }
    for key, stated in read_licence(folder).items():
        adders[key](stated if isinstance(stated, str) else ",".join(stated))


def add_sampling(writer: GGUFWriter, model: Model, note: Callable[[str], None]) -> None:
    """Those that the generation config states. llama.cpp has its own for the rest."""
    try:
        defaults = read_generation_config([model.source.folder], model.spec, ()).defaults
    except QuantkitError as error:
        note(f"The sampling defaults are left out. {error}")
        return
    if defaults.top_k is not None:
        writer.add_sampling_top_k(min(defaults.top_k, model.spec.vocabulary))
    for add, value in (
        (writer.add_sampling_temp, defaults.temperature),
        (writer.add_sampling_top_p, defaults.top_p),
        (writer.add_sampling_min_p, defaults.min_p),
        (writer.add_sampling_penalty_repeat, defaults.repetition_penalty),
    ):
        if value is not None:
            add(min(value, _MOST_FLOAT32))
