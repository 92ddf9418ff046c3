"""generation_config.json. Each key is followed, or changes no answer, or is named in a warning."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from quantkit.errors import QuantkitError
from quantkit.formats.files import read_json
from quantkit.models.spec import ModelSpec
from quantkit.phrases import name_some
from quantkit.runtime.params import FROM_CONFIG, SamplingParams, stop_strings
from quantkit.runtime.sampling.token_rules import TokenRules, Tokens

_log = logging.getLogger(__name__)
_T = TypeVar("_T")
FILE = "generation_config.json"
# Those that say how transformers runs or what it returns, and those that count only beside another.
_HARMLESS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "use_cache"),
    *("cache_implementation", "cache_config", "max_cache_len", "compile_config", "low_memory"),
    *("disable_compile", "continuous_batching_config", "prefill_chunk_size", "trust_remote_code"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "use_mtp"),
    *("return_dict_in_generate", "renormalize_logits", "remove_invalid_values", "is_assistant"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "assistant_early_exit", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "transformers_version"),
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty"),
}
# Any other key is off when it is 0, false or empty, and these are off at 1.
_OFF_AT_1 = (
    *("num_beams", "num_return_sequences", "typical_p", "guidance_scale"),
    "encoder_repetition_penalty",
)
_OLD_MAX_LENGTH = 20  # which old releases of transformers wrote into every file


@dataclass(frozen=True)
class GenerationConfig:
    defaults: SamplingParams = field(default_factory=SamplingParams)  # for what a request omits
    stop_strings: Sequence[str] = ()
    rules: TokenRules = field(default_factory=TokenRules)


class _Settings:
    """Hands out each key once. One whose value makes no sense stays behind, to be warned of."""

    def __init__(self, stated: dict[str, Any], vocabulary: int) -> None:
        self.left, self._vocabulary = stated, vocabulary

    def take(self, key: str, read: Callable[[Any], _T]) -> _T | None:
        try:
            value = read(self.left[key])
        except (KeyError, TypeError, ValueError, OverflowError, QuantkitError):
            return None
        del self.left[key]
        return value

    def ids(self, listed: Any) -> Tokens:
        if not all(type(each) is int and 0 <= each < self._vocabulary for each in listed):
            raise ValueError(listed)
        return tuple(listed)

    def banned(self, words: Any) -> list[tuple[Tokens, float]]:
        return [(self.ids(word), -math.inf) for word in words]

    def biased(self, pairs: Any) -> list[tuple[Tokens, float]]:
        biases = [(self.ids(word), float(bias)) for word, bias in pairs]
        if not all(bias < 1e30 for _, bias in biases):
            raise ValueError(pairs)
        return biases


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(value)
    return value


def _read_rules(settings: _Settings, end_ids: Collection[int]) -> TokenRules:
    take = settings.take
    words = take("bad_words_ids", settings.banned) or []
    words = [(word, ban) for word, ban in words if word[1:] or not {*word} <= {*end_ids}]
    words += [((token,), -math.inf) for token in take("suppress_tokens", settings.ids) or ()]
    biases: dict[Tokens, dict[int, float]] = {}
    for word, bias in (*(take("sequence_bias", settings.biased) or ()), *words):
        if word:
            biases.setdefault(word[:-1], {})[word[-1]] = bias
    lengths = ("min_new_tokens", "min_length", "no_repeat_ngram_size")
    new, whole, ngram = (take(key, _count) or 0 for key in lengths)
    return TokenRules(
        biases=biases,
        not_first=take("begin_suppress_tokens", settings.ids) or (),
        end_ids=end_ids,
        min_new_tokens=new,
        min_length=0 if new else whole,
        no_repeat_ngram_size=ngram,
    )


def _read_defaults(stated: dict[str, Any], path: Path) -> SamplingParams:
    settings = {name: stated.pop(key, None) for name, key in FROM_CONFIG.items()}
    if (sampled := stated.pop("do_sample", None)) is False:
        settings["temperature"] = 0.0
    elif sampled and settings["temperature"] is None:
        settings["temperature"] = 1.0
    try:
        return SamplingParams(**settings)
    except QuantkitError as error:
        raise QuantkitError(f"In {path}: {error} Mend that file.") from None


def is_idle(key: str, value: Any, context: int) -> bool:
    if key == "max_length" and isinstance(value, int):
        return value == _OLD_MAX_LENGTH or value >= context
    if key in ("forced_bos_token_id", "forced_eos_token_id"):  # 0 is a token
        return value is None
    return not value or key in _HARMLESS or key.startswith("_") or (key in _OFF_AT_1 and value == 1)


def read_generation_config(
    folders: Sequence[Path], spec: ModelSpec, end_ids: Collection[int]
) -> GenerationConfig:
    """`folders` are the model's and then any adapter's, whose keys win."""
    paths = [folder / FILE for folder in folders if (folder / FILE).exists()]
    homes = {key: (path, value) for path in paths for key, value in read_json(path).items()}
    stated = {key: value for key, (_, value) in homes.items()}
    defaults = _read_defaults(stated, paths[-1]) if paths else SamplingParams()
    if defaults.max_tokens is not None:
        stated.pop("max_length", None)
    settings = _Settings(stated, spec.vocabulary)
    stops = settings.take("stop_strings", lambda x: stop_strings(SamplingParams(stop=x))) or ()
    rules = _read_rules(settings, [token for token in end_ids if 0 <= token < spec.vocabulary])
    unused = {key: x for key, x in settings.left.items() if not is_idle(key, x, spec.context)}
    for path in paths:
        if named := [f"{key}={x!r:.40}" for key, x in unused.items() if homes[key][0] == path]:
            _log.warning(
                f"quantkit does not follow {name_some(named, 12)} in {path}, so answers may differ "
                "from those of transformers."
            )
    return GenerationConfig(defaults, stops, rules)
