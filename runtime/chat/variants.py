"""What models are known to write in calls, though their templates print it otherwise."""

import re
from dataclasses import replace

from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.chat.format import Calls, Head, ReplyFormat
from quantkit.runtime.chat.markers import ID, NAME, last_tag

_RECIPIENT = " to=functions."  # of a call by gpt-oss


def with_variants(form: ReplyFormat, tokenizer: Tokenizer) -> ReplyFormat:
    if not (calls := form.calls):
        return form
    read, head = form.alphabet.read, calls.heads[0]
    if form.reasoning and head.opening.endswith(_RECIPIENT) and form.text_openings:
        channel = read("<|channel|>commentary")
        kinds = (" <|constrain|>json", " json", "<|constrain|>json", "")
        ends = [read(f"{kind}<|message|>") for kind in kinds]
        channel_first = [Head(channel + _RECIPIENT, NAME + end) for end in ends]
        recipient_first = [Head(_RECIPIENT, NAME + channel + end) for end in ends[:2]]
        heads = tuple(dict.fromkeys([head, *channel_first, *recipient_first]))
        return replace(
            form,
            text_openings=(form.text_openings[0], channel + read("<|message|>")),
            text_closing=form.reasoning.closing,
            calls=replace(calls, heads=heads),
        )
    if head.opening.lstrip().startswith('{"name"'):
        typed = head.opening.replace("{", '{"type": "function", ', 1)
        openings = [head.opening, typed]
        if "<|python_tag|>" in tokenizer.added.values():
            openings += [read("<|python_tag|>") + opening.lstrip() for opening in openings]
        calls = replace(calls, heads=tuple(Head(opening, head.naming) for opening in openings))
    return replace(form, calls=in_either_order(_with_optional_id(calls)))


def _with_optional_id(calls: Calls) -> Calls:
    """Ids are the server's to give, so Mistral's models seldom write them."""
    head = calls.heads[0]
    before, found, after = head.naming.partition(ID)
    if found and last_tag(after) and before == NAME + last_tag(before):
        return replace(calls, heads=(*calls.heads, Head(head.opening, NAME + after)))
    if not (member := re.match(rf', ?"\w+": ?"{ID}"', calls.last)):
        return calls
    between = calls.between and calls.between.removeprefix(member[0])
    return replace(calls, between=between, last=calls.last[member.end() :], optional_id=member[0])


def in_either_order(calls: Calls) -> Calls:
    """A call that is one JSON object may have its arguments before its name."""
    head = calls.heads[0]
    keys = re.fullmatch(
        rf'(?s)(.*\{{\s*)("\w+": ?"{NAME}"),\s*("\w+": ?)', head.opening + head.naming
    )
    if not keys or (calls.between and not calls.stand_alone):
        return calls
    return replace(calls, name_last=Head(keys[1] + keys[3], f", {keys[2]}"))
