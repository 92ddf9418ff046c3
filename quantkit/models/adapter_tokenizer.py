"""The tokenizer, chat template and end tokens that trainers save beside an adapter."""

import filecmp
import logging
from dataclasses import replace
from pathlib import Path

from quantkit.errors import QuantkitError
from quantkit.models.tokenizer import Tokenizer, end_ids
from quantkit.models.tokenizer_files import load_beside

_log = logging.getLogger(__name__)
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json")


def _own_tokenizer(base: Tokenizer, folder: Path) -> Tokenizer | None:
    """None unless the folder has one that reads text otherwise than the model's."""
    own = next((folder / name for name in _VOCABULARIES if (folder / name).is_file()), None)
    if not own or ((twin := base.folder / own.name).is_file() and filecmp.cmp(own, twin, False)):
        return None
    try:
        tokenizer = Tokenizer(folder)
    except QuantkitError as error:
        _log.warning(f"The adapter runs with the model's tokenizer, and not its own. {error}")
        return None
    ours, theirs = tokenizer.description(), base.description()
    # Trainers set padding and truncation, which are never used, and add a padding token.
    steps = ("model", "normalizer", "pre_tokenizer")
    added = {i: x for i, x in tokenizer.added.items() if i != tokenizer.role_id("pad_token")}
    same = all(ours[step] == theirs[step] for step in steps) and added.items() <= base.added.items()
    return None if same and tokenizer.encode("a") == base.encode("a") else tokenizer


def adapter_tokenizer(base: Tokenizer, folder: Path, *, alone: bool) -> Tokenizer:
    """As the adapter was trained. Unless it runs `alone`, it must share the model's token ids."""
    loaded, own = base.loaded, _own_tokenizer(base, folder)
    if own and alone:
        _log.info(f"Using the tokenizer in {folder}, which differs from the model's.")
        loaded = replace(loaded, core=own.loaded.core)
    elif own:
        _log.warning(
            f"The adapter {folder} has a tokenizer that differs from the model's, and named "
            "adapters all use the model's. To use its own, load it alone and with no name."
        )
    try:
        loaded = load_beside(loaded, folder)
    except (OSError, ValueError, TypeError, LookupError, AttributeError) as error:
        raise QuantkitError(
            f"Cannot read the tokenizer's settings in {folder} ({error}). Save the adapter again."
        ) from None
    if loaded.chat_template != base.chat_template:
        _log.info(f"Using the chat template in {folder}, which differs from the model's.")
    ends = base.eos_ids | end_ids(folder, None)
    if loaded == base.loaded and ends == base.eos_ids:
        return base
    tokenizer = Tokenizer(base.folder, lambda _: loaded)
    tokenizer.eos_ids |= ends
    return tokenizer
