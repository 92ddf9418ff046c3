"""The user's data as examples to learn from. In a chat, only the assistant's tokens count."""

import heapq
import logging
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from quantkit.data.columns import Conversation, Row
from quantkit.data.documents import read_documents
from quantkit.data.samples import Passage, cut_passages
from quantkit.data.tokens import common_start, encode_body, encode_chat, plain_chat, window_prefix
from quantkit.errors import QuantkitError
from quantkit.models.messages import Verbatim, asks_to_be_learnt, is_learnt
from quantkit.models.survival import beyond_content, name_parts, report_lost
from quantkit.models.tokenizer import Tokenizer
from quantkit.phrases import name_some

_log = logging.getLogger(__name__)
_PASSAGE_CHARACTERS = 1 << 15
_OTHER_PROMPT = "other prompt"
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
    tokenizer: Tokenizer, chat: Conversation, tools: list[Row] | None, lost: set[str]
) -> tuple[list[int], int]:
    """The tokens up to the end of the last message, and how many of them are its prompt."""
    if tokenizer.has_chat_template:
        last = len(chat) - 1
        if (last, "content") in (places := tokenizer.template.left_out(chat, tools)):
            chat = [*chat[:-1], chat[-1] | {"content": Verbatim(chat[-1]["content"])}]
            places = tokenizer.template.left_out(chat, tools)
        # What a template cuts from earlier replies, it cuts when serving too.
        context = {at for at in range(last) if chat[at]["role"] == "assistant"}
        lost |= name_parts(chat, (place for place in places if place[0] not in context))
        prompt = encode_chat(tokenizer, chat[:-1], tools, prompt=True)
        whole = encode_chat(tokenizer, chat, tools)
    else:
        lost |= beyond_content(chat, tools)
        prompt = tokenizer.encode(plain_chat([*chat[:-1], chat[-1] | {"content": ""}]))
        whole = tokenizer.encode(plain_chat(chat)) + _end(tokenizer)
    start = len(common_start(prompt, whole))
    # A token may join the prompt's end to the reply's start, but never a control token.
    same_text = tokenizer.decode(whole).startswith(tokenizer.decode(prompt))
    if not same_text or tokenizer.special_ids.intersection(prompt[start:]):
        lost.add(_OTHER_PROMPT)
    # What a template writes after the end token is never the model's to predict.
    ends = (at + 1 for at in range(start, len(whole)) if whole[at] in tokenizer.eos_ids)
    return whole[: next(ends, len(whole))], start


def _replies(chat: Conversation) -> list[int]:
    """Those to learn. An empty turn would teach the model to answer nothing, or not to listen."""
    for turn in chat:
        empty = not (turn["content"].strip() or turn.get("tool_calls") or turn.get("function_call"))
        if empty and turn["role"] in ("user", "assistant"):
            raise QuantkitError(f"A message by the {turn['role']} is empty. Fill it in.")
    replies = [at for at, turn in enumerate(chat) if at and turn["role"] == "assistant"]
    if not replies:
        roles = ", ".join(dict.fromkeys(turn["role"] for turn in chat))
        raise QuantkitError(
            f"Only the assistant's replies are learnt, and a chat has none. Its roles: {roles}."
        )
    if not (replies := [at for at in replies if is_learnt(chat[at])]):
        raise QuantkitError("Every reply of a chat is flagged as not to be learnt.")
    return replies


def _chat_examples(
    tokenizer: Tokenizer, chat: Conversation, seq_len: int, lost: set[str]
) -> list[Example]:
    """One example, unless the template rewrites earlier replies, as those that drop thinking do."""
    examples: list[Example] = []
    for turn in _replies(chat):
        ids, start = _reply(tokenizer, chat[: turn + 1], getattr(chat, "tools", None), lost)
        tokens, targets = tuple(ids), tuple(range(start, len(ids)))
        if examples and tokens[: len(examples[-1].tokens)] == examples[-1].tokens:
            targets = examples.pop().targets + targets
        examples.append(Example(tokens, targets))
        if start >= seq_len:
            break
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
    lost: Counter[str] = Counter()
    faults, shortened, rows, chats = [], 0, 0, 0
    for passage in heapq.nsmallest(most, passages, key=lambda _: rng.random()):
        if len(examples) >= most:
            break
        rows += 1
        if isinstance(passage.content, str):
            examples += (e for e in _text_examples(tokenizer, passage, seq_len) if e.targets)
            continue
        try:
            whole = _chat_examples(tokenizer, passage.content, seq_len, parts := set[str]())
        except QuantkitError as error:
            faults.append(str(error))
            continue
        kept = [cut for example in whole if (cut := example.cut(seq_len)).targets]
        if not kept:
            faults.append(f"A reply starts after the first {seq_len:,} tokens. Raise --seq-len.")
            continue
        examples += kept
        lost.update(parts)
        # These may be meant as replies: an unknown role, or a flag that asks for them.
        roles |= {
            t["role"] for t in passage.content if t["role"] not in _ROLES or asks_to_be_learnt(t)
        }
        chats += 1
        shortened += any(len(example.tokens) > seq_len for example in whole)
    if not examples:
        cause = faults[0] if faults else "Give longer text."
        raise QuantkitError(f"{data} has nothing to learn from. {cause}")
    kinds = {"the assistant's replies": chats, "plain text": rows - chats - len(faults)}
    learnt = " and ".join(kind for kind, count in kinds.items() if count)
    _log.info(f"Learning {learnt} from {data}.")
    if others := sorted(roles - {"assistant"}):
        _log.warning(
            f"{data} has messages with the role {name_some(list(map(repr, others)))}, which are "
            "not learnt. If they are replies, give them the role 'assistant'."
        )
    if differ := lost.pop(_OTHER_PROMPT, 0):
        _log.warning(
            f"{differ:,} of {chats:,} chats do not start with the prompt that serving would send, "
            "since the template writes a finished reply otherwise. It may expect reasoning."
        )
    report_lost(lost, data)
    if faults:
        _log.warning(f"Left out {len(faults):,} of {rows:,} rows of {data}. {faults[0]}")
    if shortened:
        _log.warning(
            f"{shortened:,} of {chats:,} chats are cut at {seq_len:,} tokens, so they do not teach "
            "how a reply ends. Raise --seq-len."
        )
    return examples[:most]
