"""Accounting for every stored tensor: it is used, or changes nothing, or is refused or named."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from quantkit.errors import QuantkitError
from quantkit.formats.coding import PLAIN
from quantkit.formats.foreign import maker
from quantkit.formats.source import Source
from quantkit.formats.tensors import TensorFiles
from quantkit.phrases import by_kind, name_some

# Buffers that old models stored, and that loaders derive from the config.
DERIVED = re.compile(
    r"(^|\.)((attn|attention)\.(masked_)?bias|\w*inv_freq|(cos|sin)_cached|causal_mask"
    r"|position_ids)$"
)
# What is published with a language model, and has no part in its next token after a text.
_OTHER_PART = re.compile(
    r"(^|\.)(\w*(vision|visual|audio|image|video|speech|projector|mtp|nextn)\w*|vit|talker)\."
)
_DRAFTING_LAYER = re.compile(r"(.*\.\d+\.)(eh_proj|enorm|hnorm|shared_head)\.")
_DRAFTING_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules")
# The tensors that formats give a quantized module, without which its weight means something else.
_CODE = re.compile(
    r"weight[_.]\w.*|q(weight|zeros)|(g_idx|scales|biases|SCB|pre_quant_scale|input_zero_point)"
)
_NEUTRAL_AT_0 = ("bias", "g_idx", "_zero_point")
_NUMBER = re.compile(r"\.(\d+)(?=\.)")


def _in_layout(names: Iterable[str]) -> str:
    found = maker(names)
    return f" Its tensors are those of {found}." if found else ""


def check_dtypes(source: Source, wanted: Mapping[str, Sequence[str]]) -> None:
    """`wanted` gives the dtypes that some of the stored tensors may have."""
    files = source.files
    for name, allowed in wanted.items():
        if (dtype := files.entries[name].dtype) not in allowed:
            module = name.rpartition(".")[0]
            beside = [each for each in files.entries if each.startswith(f"{module}.")]
            expected = "plain floats" if allowed == PLAIN else " or ".join(allowed)
            raise QuantkitError(
                f"{name} in {source.name} is stored as {dtype}, but config.json calls for "
                f"{expected}.{_in_layout(beside)} Use the config, and any quantization settings, "
                "that were saved with these weights."
            )


def note_odd_floats(source: Source, alike: Iterable[Collection[str]]) -> None:
    """Nothing else tells float16 from bfloat16, and one taken for the other gives nonsense."""
    files = source.files
    for names in alike:
        sizes = Counter[str]()
        for name in names:
            sizes[files.entries[name].dtype] += math.prod(files.entries[name].shape)
        usual = max(sizes, key=sizes.__getitem__)
        odd = [name for name in names if files.entries[name].dtype in {"F16", "BF16"} - {usual}]
        if odd:
            source.warn(
                f"It stores {name_some(by_kind(odd))} as {files.entries[odd[0]].dtype}, and most "
                f"such tensors as {usual}. Check that this is meant."
            )


def _is_neutral(name: str, files: TensorFiles) -> bool:
    """Such as the biases that AutoGPTQ gave every layer, and the zero points of symmetric ones."""
    packed = name.endswith("_zero_point") and files.entries[name].dtype == "I32"
    if packed or not name.endswith(_NEUTRAL_AT_0):
        return False
    values: Tensor = files.read(name).to(torch.float32)
    return not values.any() or (name.endswith("g_idx") and bool((values == -1).all()))


def _surplus(used: Iterable[str], unused: Iterable[str]) -> dict[str, str]:
    """For each tensor that is numbered beyond the end of one of the model's lists, its module."""
    lasts: dict[str, int] = {}
    for name in used:
        for at in _NUMBER.finditer(name):
            lasts[name[: at.start()]] = max(int(at[1][:18]), lasts.get(name[: at.start()], 0))
    return {
        name: name[: at.end()]
        for name in unused
        for at in _NUMBER.finditer(name)
        if int(at[1][:18]) > lasts.get(name[: at.start()], math.inf)
    }


def _counts_drafting_layers(source: Source) -> bool:
    configs = source.config, source.config.get("text_config") or {}
    return any(config.get(key) for config in configs for key in _DRAFTING_COUNTS)


def check_unused(
    source: Source, used: Collection[str], unused: Sequence[str], *, knows_layers: bool
) -> None:
    """Refuse the `unused` tensors that show the config to be wrong, and warn of the doubtful.

    Only a family `knows_layers` well enough to say that a further one can have no other use.
    """
    files = source.files
    drafting = tuple({at[1] for name in unused if (at := _DRAFTING_LAYER.match(name))})
    others = {x for x in unused if x.startswith(drafting) or _OTHER_PART.search(x)}
    rest = [x for x in unused if not (x in others or DERIVED.search(x) or _is_neutral(x, files))]
    modules = {name.rpartition(".")[0] for name in used}

    def is_code(name: str) -> bool:
        cuts = (at for at in re.finditer(r"\.", name) if name[: at.start()] in modules)
        return any(_CODE.fullmatch(name, at.end()) for at in cuts)

    if codes := list(filter(is_code, rest)):
        raise QuantkitError(
            f"{source.name} stores {name_some(by_kind(codes))}, which config.json does not account "
            f"for, so the weights would be read wrongly.{_in_layout(codes)} Use the config, and "
            "any quantization settings, that were saved with these weights."
        )
    surplus = _surplus(used, rest)
    # If the config has layers that draft tokens and none was found, the surplus may be those.
    found = drafting or any("mtp" in name for name in others)
    if surplus and knows_layers and (found or not _counts_drafting_layers(source)):
        raise QuantkitError(
            f"{source.name} stores {name_some([*dict.fromkeys(surplus.values())])}, beyond those "
            "that its config.json counts. Use the config saved with these weights, or take the "
            "tensors that you want left out from the files too."
        )
    if rest:
        source.warn(
            f"Its files also hold {name_some(rest)}, which this model does not use. If "
            "the weights were trained with that, the answers are wrong: check config.json."
        )
