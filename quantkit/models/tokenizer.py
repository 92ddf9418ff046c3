"""Text to token ids and back. transformers only renders the chat template."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from quantkit.errors import QuantkitError
from quantkit.formats.files import read_json, refuse_impostor
from quantkit.models.chat import encode_text
from quantkit.models.chat_template import ChatTemplate, Tools
from quantkit.models.messages import Message
from quantkit.models.tokenizer_conversion import BYTE_LETTERS
from quantkit.models.tokenizer_files import Loaded, load_from_files, mistral_file
from quantkit.phrases import first_line

_log = logging.getLogger(__name__)
_SPELLED = {letter: byte for byte, letter in BYTE_LETTERS.items()}


def end_ids(folder: Path, own: int | None) -> frozenset[int]:
    """Models list their end tokens in up to three files, which often disagree."""
    listed: list[Any] = [own]
    for path in (folder / "generation_config.json", folder / "config.json"):
        config = read_json(path, optional=True)
        for part in (config, config.get("text_config") or {}):
            ids = part.get("eos_token_id")
            listed += (stated := ids if isinstance(ids, list) else [ids])
            if ids is not None and not all(isinstance(token, int) for token in stated):
                _log.warning(
                    f"The eos_token_id {ids!r:.60} in {path} is not followed in full. "
                    "Write each id as a whole number."
                )
    return frozenset(token for token in listed if isinstance(token, int))


class Tokenizer:
    """Never truncates or pads, whatever its files say. Threads may share one."""

    def __init__(
        self, folder: str | Path, load: Callable[[Path], Loaded] = load_from_files
    ) -> None:
        self.folder = folder = Path(folder)
        try:
            loaded = load(folder)
        except QuantkitError:
            raise
        except Exception as error:  # the tokenizers library raises bare Exceptions
            for path in sorted(folder.glob("tokenizer*")):
                refuse_impostor(path)
            reason = first_line(error)
            raise QuantkitError(
                f"Cannot load the tokenizer in {folder} ({reason}). It needs a sound "
                "tokenizer.json and tokenizer_config.json, and no code of its own. Copy or "
                "download the model again."
            ) from None
        self.loaded, self._core, self._roles = loaded, loaded.core, loaded.roles
        self._core.no_truncation()
        self._core.no_padding()
        self.bos_id = self.role_id("bos_token")
        self.eos_ids = end_ids(folder, self.role_id("eos_token"))
        self.chat_template = loaded.chat_template
        self.has_chat_template = bool(self.chat_template)
        self.response_template = loaded.response_template
        added = self._core.get_added_tokens_decoder()
        self.added: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self._pieces: dict[int, bytes] = {}
        self._anchor = self.encode("a", special=False)
        self._anchor_text = self.decode(self._anchor)
        # SentencePiece puts a space before a text, and takes it off again when decoding.
        spelled = b"".join(map(self.piece, self._anchor))
        self.pads_start = spelled != self._anchor_text.encode()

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
        tools: Tools | None = None,
        **template_kwargs: Any,
    ) -> list[int]:
        """As the chat template has it. Control tokens typed inside a message stay text."""
        return self.template.encode(
            messages,
            template_kwargs,
            add_generation_prompt=add_generation_prompt,
            fixed_date=fixed_date,
            tools=tools,
        )

    @cached_property
    def template(self) -> ChatTemplate:
        self.require_chat_template()
        return ChatTemplate(self._core, self.chat_template, self._roles)

    def require_chat_template(self) -> None:
        if self.has_chat_template:
            return
        if path := mistral_file(self.folder):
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
            piece = self._pieces[token] = self._spell(token)
        return piece

    def pieces(self, count: int) -> list[bytes]:
        """The `piece` of each of the first so many ids."""
        return [self._spell(token) for token in range(count)]

    def names(self) -> dict[int, str]:
        """The tokens that spell text, by id."""
        return {i: name for name, i in self._core.get_vocab().items() if i not in self.special_ids}

    def _spell(self, token: int) -> bytes:
        name = self._core.id_to_token(token) or ""  # embedding tables are often padded
        text = self.decode([*self._anchor, token]).removeprefix(self._anchor_text)
        if "\ufffd" in text:
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", name):
                return bytes.fromhex(name[3:5])
            if all(letter in _SPELLED for letter in name):
                return bytes(_SPELLED[letter] for letter in name)
        return text.encode()
