"""Text to token ids and back. transformers only renders the chat template."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from quantkit.errors import QuantkitError
from quantkit.formats.files import read_json
from quantkit.models.chat import FIXED_DATE, ChatEncoder, encode_text, flatten
from quantkit.models.tokenizer_conversion import BYTE_LETTERS
from quantkit.models.tokenizer_files import Loaded, load_from_files, mistral_file
from quantkit.phrases import first_line

Message = Mapping[str, Any]
_SPELLED = {letter: byte for byte, letter in BYTE_LETTERS.items()}


def _end_ids(folder: Path, own: int | None) -> frozenset[int]:
    """Models list their end tokens in up to three files, which often disagree."""
    listed: list[Any] = [own]
    for path in (folder / "generation_config.json", folder / "config.json"):
        config = read_json(path, optional=True)
        for part in (config, config.get("text_config") or {}):
            ids = part.get("eos_token_id")
            listed += ids if isinstance(ids, list) else [ids]
    return frozenset(token for token in listed if isinstance(token, int))


class Tokenizer:
    """Never truncates or pads, whatever its files say. Threads may share one."""

    def __init__(
        self, folder: str | Path, load: Callable[[Path], Loaded] = load_from_files
    ) -> None:
        self._folder = folder = Path(folder)
        try:
            loaded = load(folder)
        except QuantkitError:
            raise
        except Exception as error:  # the tokenizers library raises bare Exceptions
            reason = first_line(error)
            raise QuantkitError(
                f"Cannot load the tokenizer in {folder} ({reason}). It needs a sound "
                "tokenizer.json and tokenizer_config.json, and no code of its own. Copy or "
                "download the model again."
            ) from None
        self._core, self._roles = loaded.core, loaded.roles
        self._core.no_truncation()
        self._core.no_padding()
        self.bos_id = self.role_id("bos_token")
        self.eos_ids = _end_ids(folder, self.role_id("eos_token"))
        self.chat_template = loaded.chat_template
        self.has_chat_template = bool(self.chat_template)
        added = self._core.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self._pieces: dict[int, bytes] = {}
        self._anchor = self.encode("a", special=False)
        # SentencePiece puts a space before a text, and takes it off again when decoding.
        spelled = b"".join(map(self.piece, self._anchor))
        self.pads_start = spelled != self.decode(self._anchor).encode()

    def role_id(self, role: str) -> int | None:
        """The id of the special token that has a role, such as "pad_token"."""
        return self._core.token_to_id(self._roles[role]) if role in self._roles else None

    def description(self) -> dict[str, Any]:
        """Every step, in the form of tokenizer.json."""
        return dict(json.loads(self._core.to_str()))

    def encode(self, text: str, special: bool = True) -> list[int]:
        """With `special`, add what the tokenizer adds to a text, but never a second BOS."""
        encoding = encode_text(self._core, text, special)
        ids: list[int] = encoding.ids
        doubled = ids[:2] == [self.bos_id] * 2 and encoding.special_tokens_mask[0]
        return ids[1:] if special and doubled else ids

    def encode_chat(
        self,
        messages: Sequence[Message],
        /,
        add_generation_prompt: bool = True,
        fixed_date: bool = False,
        **template_kwargs: Any,
    ) -> list[int]:
        """As the chat template has it. Control tokens typed inside a message stay text."""
        self.require_chat_template()
        if not messages:
            raise QuantkitError("There are no messages. Give at least one.")
        if reserved := sorted(self._reserved.intersection(template_kwargs)):
            raise QuantkitError(f"{reserved[0]} is not a variable of a chat template. Drop it.")
        chat = self._chat
        safe = [chat.protect(m, m["role"] == "assistant") for m in map(flatten, messages)]
        try:
            template = FIXED_DATE + self._renderer.get_chat_template() if fixed_date else None
            rendered = self._renderer.apply_chat_template(
                safe,
                chat_template=template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **self._roles | chat.protect(template_kwargs),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            reason = first_line(error).rstrip(".")
            raise QuantkitError(
                f"The model's chat template refused these messages: {reason}."
            ) from None
        return chat.encode(rendered)

    def require_chat_template(self) -> None:
        if self.has_chat_template:
            return
        if path := mistral_file(self._folder):
            raise QuantkitError(
                f"This model has no chat template, and Mistral's {path.name} holds none. Install "
                "mistral-common 1.13 or later, which writes one, or copy in a chat_template.jinja."
            )
        raise QuantkitError(
            "This model has no chat template, so it can only continue plain text. Give it a "
            "plain prompt, or use an instruction-tuned model."
        )

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens are spelled out."""
        text: str = self._core.decode(list(ids), skip_special_tokens=False)
        return text

    def piece(self, token: int) -> bytes:
        """What a token adds in the middle of a text, which may be part of a character."""
        piece = self._pieces.get(token)
        if piece is None:
            piece = self._pieces[token] = self._spell([token])[0]
        return piece

    def pieces(self, count: int) -> list[bytes]:
        """The `piece` of each of the first so many ids."""
        return self._spell(range(count))

    def names(self) -> dict[int, str]:
        """The tokens that spell text, by id."""
        return {i: name for name, i in self._core.get_vocab().items() if i not in self.special_ids}

    def _spell(self, tokens: Sequence[int]) -> list[bytes]:
        before = self.decode(self._anchor)
        texts = (self.decode([*self._anchor, token]).removeprefix(before) for token in tokens)
        return [self._bytes_of(*pair) for pair in zip(tokens, texts, strict=True)]

    def _bytes_of(self, token: int, text: str) -> bytes:
        name = self._core.id_to_token(token) or ""  # embedding tables are often padded
        if "\ufffd" in text:
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", name):
                return bytes.fromhex(name[3:5])
            if all(letter in _SPELLED for letter in name):
                return bytes(_SPELLED[letter] for letter in name)
        return text.encode()

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self._core, str(self.chat_template))

    @cached_property
    def _renderer(self) -> Any:
        """It only makes text, so it needs no vocabulary."""
        empty = tokenizers.Tokenizer(tokenizers.models.BPE())
        return PreTrainedTokenizerFast(tokenizer_object=empty, chat_template=self.chat_template)

    @cached_property
    def _reserved(self) -> frozenset[str]:
        """Names that would reach transformers, not the template: one replaces the template."""
        names = inspect.signature(self._renderer.apply_chat_template).parameters
        return frozenset({*names, "messages", "conversations"} - {"continue_final_message"})
