"""From the value of `--speculate` to a proposer."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from quantkit.errors import QuantkitError
from quantkit.formats.source import Source
from quantkit.kernels.backend import Backend
from quantkit.models.draft import holds_heads, open_heads, with_draft_vocabulary
from quantkit.models.draft_spec import METHODS
from quantkit.models.eagle3 import KIND, open_eagle3
from quantkit.models.model import Model
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.speculation.cached import DraftModel, Eagle
from quantkit.runtime.speculation.eagle3 import Eagle3
from quantkit.runtime.speculation.lookup import Lookup
from quantkit.runtime.speculation.medusa import Medusa
from quantkit.runtime.speculation.proposer import Proposer
from quantkit.runtime.speculation.recurrent import RecurrentDraftModel

_HEAD_FRACTION = 1 / 8  # a draft model's head, in weights, for each weight that a token reads
_MIN_DRAFT_VOCABULARY = 8192
# White space as vocabularies spell it, around at most one character of an alphabet or punctuation.
_BASIC = re.compile(r"[\s▁ĠĊĉ]*[\x00-\u20ff]?")


class Loader(NamedTuple):
    load: Callable[[Callable[[Model], Backend]], Proposer]  # given a way to put a model on kernels
    tapped: Model | None = None  # to serve in the model's place, if it must give more


def is_off(name: str | Path | None) -> bool:
    return name == "off" and not Path(name, "config.json").exists() and not holds_heads(Path(name))


def find_proposer(name: str | Path | None, model: Model, tokenizer: Tokenizer) -> Loader | None:
    """Whatever is wrong with it shows here, before any weights are loaded."""
    if is_off(name) or (name is None and model.is_general):
        return None
    if name is None:
        return Loader(lambda load: Lookup(timed=False))
    if name == "ngram":
        return Loader(lambda load: Lookup())
    if not isinstance(name, str | Path) or name == "":
        raise QuantkitError(f"speculate is {name!r}. Give ngram, off, a draft model or heads.")
    if holds_heads(name):
        heads = open_heads(name, model)
        tokens, first = heads.tokens.numpy(), heads.models[0]
        if heads.method == "eagle":
            return Loader(lambda load: Eagle(load(first), first.spec, tokens))
        return Loader(lambda load: Medusa([*map(load, heads.models)], first.spec, tokens))
    if name in METHODS and not Path(name).is_dir():
        raise QuantkitError(
            f"--speculate takes a folder of heads, not their method. Make one with `quantkit "
            f"train-draft {model.source.name} --method {name} -o FOLDER`."
        )
    try:
        source = Source(name)
        whole = None if KIND in source.config else Model(source, context=model.spec.context)
    except QuantkitError as error:
        raise QuantkitError(
            f"--speculate takes ngram, off, a draft model, or a folder of draft heads. {error}"
        ) from None
    if whole is None:
        tapped, head, scored = open_eagle3(source, model)
        return Loader(lambda load: Eagle3(load(head), head.spec, scored.numpy()), tapped)
    _check_tokens(whole, model, tokenizer)
    draft = with_draft_vocabulary(whole, torch.tensor(_draft_vocabulary(whole, model, tokenizer)))
    whole.files  # noqa: B018 (reading it downloads and checks them)
    described = f"the draft model {name}"
    kind = RecurrentDraftModel if draft.spec.stateful else DraftModel
    return Loader(lambda load: kind(described, load(draft), draft.spec, draft.tokens.numpy()))


def _check_tokens(draft: Model, model: Model, tokenizer: Tokenizer) -> None:
    """Tables may be padded differently, and either side may have added tokens of its own."""
    ours, theirs = tokenizer.names(), Tokenizer(draft.source.folder).names()
    if differing := [i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]]:
        i = min(differing)
        raise QuantkitError(
            f"{draft.source.name} cannot draft for {model.source.name}, as their tokenizers "
            f"differ: id {i} is {theirs[i]!r} in the draft and {ours[i]!r} in the model. Use a "
            "smaller model of the same family, or --speculate ngram."
        )


def _draft_vocabulary(draft: Model, model: Model, tokenizer: Tokenizer) -> list[int]:
    """The commonest tokens. Tokenizers number their pieces roughly by frequency.

    But special ones can be anywhere, and SentencePiece puts single characters last.
    """
    spec = draft.spec
    body = spec.active_parameters
    count = max(int(body * _HEAD_FRACTION) // spec.width, _MIN_DRAFT_VOCABULARY)
    basic = (i for i, name in tokenizer.names().items() if _BASIC.fullmatch(name))
    shared = min(spec.vocabulary, model.spec.vocabulary)
    return sorted(i for i in {*range(count), *basic, *tokenizer.eos_ids} if 0 <= i < shared)
