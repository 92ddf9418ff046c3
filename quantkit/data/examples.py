"""The user's data as examples to learn from. In a chat, only the assistant's tokens count."""

import heapq
import logging
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from quantkit.data.columns import Conversation, Row, tools_of
from quantkit.data.documents import read_documents
from quantkit.data.samples import Passage, cut_passages
from quantkit.data.tokens import common_start, encode_body, plain_chat, window_prefix
from quantkit.errors import QuantkitError
from quantkit.models.tokenizer import Tokenizer
from quantkit.phrases import name_some

_log = logging.getLogger(__name__)
_PASSAGE_CHARACTERS = 1 << 15
_ROLES = {"system", "developer", "user", "assistant", "tool", "function"}


@dataclass(frozen=True)
class Example:
    tokens: tuple[int, ...]
    targets: tuple[int, ...]  # the places of the tokens that are to be predicted

    def cut(self, length: int) -> "Example":
        targets = tuple(place for place in self.targets if 0 < place < length)
        return Example(self.tokens[: max(targets, default=0) + 1], targets)


def _end(tokenizer: Tokenizer) -> list[int]:
    """Where a model has several end tokens, the lowest is the one that ends a document."""
    return sorted(tokenizer.eos_ids)[:1]


def _reply(
    tokenizer: Tokenizer, chat: Conversation, tools: list[Row] | None
) -> tuple[list[int], int]:
    """The tokens up to the end of the last message, and how many of them are its prompt."""
    if tokenizer.has_chat_template:
        prompt = tokenizer.encode_chat(chat[:-1], fixed_date=True, tools=tools)
        whole = tokenizer.encode_chat(
            chat, add_generation_prompt=False, fixed_date=True, tools=tools
        )
    else:
        prompt = tokenizer.encode(plain_chat([*chat[:-1], chat[-1] | {"content": ""}]))
        whole = tokenizer.encode(plain_chat(chat)) + _end(tokenizer)
    start = len(common_start(prompt, whole))
    # What a template writes after the end token is never the model's to predict.
    ends = (at + 1 for at in range(start, len(whole)) if whole[at] in tokenizer.eos_ids)
    return whole[: next(ends, len(whole))], start


def _check_turns(chat: Conversation) -> None:
    """An empty turn would teach the model to answer nothing, or to ignore what is asked."""
    for turn in chat:
        empty = not (turn["content"].strip() or turn.get("tool_calls") or turn.get("function_call"))
        if empty and turn["role"] in ("user", "assistant"):
            raise QuantkitError(f"A message by the {turn['role']} is empty. Fill it in.")
    if not any(turn["role"] == "assistant" for turn in chat[1:]):
        roles = ", ".join(dict.fromkeys(turn["role"] for turn in chat))
        raise QuantkitError(
            f"Only the assistant's replies are learnt, and a chat has none. Its roles: {roles}."
        )


def _chat_examples(tokenizer: Tokenizer, chat: Conversation) -> list[Example]:
    """One example, unless the template rewrites earlier replies, as those that drop thinking do."""
    _check_turns(chat)
    examples: list[Example] = []
    for turn in range(1, len(chat)):
        if chat[turn]["role"] != "assistant":
            continue
        ids, start = _reply(tokenizer, chat[: turn + 1], tools_of(chat))
        tokens, targets = tuple(ids), tuple(range(start, len(ids)))
        if examples and tokens[: len(examples[-1].tokens)] == examples[-1].tokens:
            targets = examples.pop().targets + targets
        examples.append(Example(tokens, targets))
    return examples


def _text_examples(tokenizer: Tokenizer, passage: Passage, seq_len: int) -> Iterator[Example]:
    prefix = window_prefix(tokenizer)
    ids, room = encode_body(tokenizer, passage.content, prefix), seq_len - len(prefix)
    whole_row = passage.in_row and passage.first and len(passage.content) < _PASSAGE_CHARACTERS
    if whole_row and not tokenizer.eos_ids.intersection(ids[-2:]):
        ids += _end(tokenizer)
    for start in range(0, len(ids), room):
        tokens = (*prefix, *ids[start : start + room])
        yield Example(tokens, tuple(range(1, len(tokens))))


def read_examples(
    data: str | Path,
    tokenizer: Tokenizer,
    *,
    most: int,
    seq_len: int,
    seed: int,
    column: str | None = None,
) -> list[Example]:
    """In an order drawn by `seed`. Long text goes on in further examples; long chats are cut."""
    rng = random.Random(f"examples {seed}")
    passages = cut_passages(read_documents(data, column), _PASSAGE_CHARACTERS)
    examples: list[Example] = []
    roles: set[str] = set()
    faults, shortened, rows, chats = [], 0, 0, 0
    for passage in heapq.nsmallest(most, passages, key=lambda _: rng.random()):
        if len(examples) >= most:
            break
        rows += 1
        if isinstance(passage.content, str):
            examples += (e for e in _text_examples(tokenizer, passage, seq_len) if e.targets)
            continue
        try:
            whole = _chat_examples(tokenizer, passage.content)
        except QuantkitError as error:
            faults.append(str(error))
            continue
        kept = [cut for example in whole if (cut := example.cut(seq_len)).targets]
        if not kept:
            faults.append(f"A reply starts after the first {seq_len:,} tokens. Raise --seq-len.")
            continue
        examples += kept
        roles |= {turn["role"] for turn in passage.content}
        chats += 1
        shortened += any(len(example.tokens) > seq_len for example in whole)
    if not examples:
        cause = faults[0] if faults else "Give longer text."
        raise QuantkitError(f"{data} has nothing to learn from. {cause}")
    kinds = {"the assistant's replies": chats, "plain text": rows - chats - len(faults)}
    learnt = " and ".join(kind for kind, count in kinds.items() if count)
    _log.info(f"Learning {learnt} from {data}.")
    if others := sorted(roles - _ROLES):
        _log.warning(
            f"{data} has messages with the role {name_some(list(map(repr, others)))}, which are "
            "not learnt. If they are replies, give them the role 'assistant'."
        )
    if faults:
        _log.warning(f"Left out {len(faults):,} of {rows:,} rows of {data}. {faults[0]}")
    if shortened:
        _log.warning(
            f"{shortened:,} of {chats:,} chats are cut at {seq_len:,} tokens, so they do not teach "
            "how a reply ends. Raise --seq-len."
        )
    return examples[:most]
