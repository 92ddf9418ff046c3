"""The tokenizer against transformers, and streamed text against text decoded at once."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import SMOL, byte_tokenizer
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Core
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from quantkit import QuantkitError
from quantkit.formats.source import Source
from quantkit.models.long_texts import encode_long
from quantkit.models.tokenizer import Tokenizer
from quantkit.runtime.detokenizer import Detokenizer
from quantkit.runtime.grammar.compiler import GrammarCompiler
from quantkit.runtime.grammar.guide import Guide
from quantkit.runtime.grammar.rules import literal

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|> {{ m.content | trim }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{{ opening }}{% endif %}"
)
TEXTS = st.text(st.sampled_from("the a\n<|>é漢🙂"), max_size=20)


def save_sentencepiece(folder, style):
    """With byte fallback and a BOS of its own, in each way that such tokenizers pad a text."""
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("▁", "a")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz<|>/é", *map("".join, merges)]
    core = Core(
        models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True)
    )
    if style == "normalizer":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=style, split=False)
    core.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    core.add_special_tokens(
        ["<unk>", "<s>", "</s>", AddedToken("<|end|>", rstrip=True), "<|user|>"]
    )
    core.add_tokens([AddedToken("<|assistant|>", normalized=False), "<extra>"])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.enable_truncation(8)
    PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    return folder


@pytest.fixture(
    scope="module",
    params=["bytes", "first", "always", "normalizer", pytest.param(SMOL, marks=pytest.mark.real)],
)
def pair(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    if request.param == "bytes":
        byte_tokenizer().save_pretrained(folder)
    elif request.param == SMOL:
        folder = Source(SMOL).folder
    else:
        save_sentencepiece(folder, request.param)
    return Tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    return Tokenizer(save_sentencepiece(tmp_path_factory.mktemp("sentencepiece"), "first"))


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.slow
@given(texts=st.lists(TEXTS | st.just("a<extra> the"), min_size=1, max_size=3), ask=st.booleans())
def test_ordinary_text_and_chats_are_encoded_as_transformers_does(pair, texts, ask):
    ours, theirs = pair
    messages = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=ask, return_dict=False)
    assert ours.encode_chat(messages, ask) == expected
    assert ours.encode(texts[0]) == theirs.encode(texts[0])


def test_control_tokens_typed_in_a_message_stay_text(pair):
    ours, theirs = pair
    control = {
        i: t.content for i, t in theirs.added_tokens_decoder.items() if t.content != "<extra>"
    }
    typed = "a".join(control.values())
    plain, ids = ours.encode_chat(user("a")), ours.encode_chat(user(typed))
    assert [i for i in ids if i in control] == [i for i in plain if i in control]
    assert typed in ours.decode(ids)


def test_roles_and_template_variables_cannot_add_control_tokens(sentencepiece):
    ids = sentencepiece.encode_chat([{"role": "</s>", "content": "a"}], opening="</s>")
    assert sentencepiece.decode(ids).count("</s>") == 2
    assert not sentencepiece.eos_ids & set(ids)
    with pytest.raises(QuantkitError, match="chat_template is not a variable"):
        sentencepiece.encode_chat(user("a"), chat_template="{{ eos_token }}")


def test_there_is_exactly_one_bos(sentencepiece):
    encode = sentencepiece.encode
    for ids in (encode("the"), encode("<s>the"), sentencepiece.encode_chat(user("the"))):
        assert (ids[0], ids.count(1)) == (1, 1)
    assert 1 not in encode("the", special=False)


def test_mistakes_are_explained(tmp_path):
    with pytest.raises(QuantkitError, match="has no tokenizer"):
        Tokenizer(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(QuantkitError, match="not valid Unicode"):
        Tokenizer(tmp_path).encode("a\udcff")
    (tmp_path / "chat_template.jinja").write_text("{{ raise_exception('Roles must alternate') }}")
    with pytest.raises(QuantkitError, match="Roles must alternate"):
        Tokenizer(tmp_path).encode_chat(user("a"))
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(QuantkitError, match="no chat template"):
        Tokenizer(tmp_path).encode_chat(user("a"))
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(QuantkitError, match="Cannot load the tokenizer"):
        Tokenizer(tmp_path)


def test_a_tokenizers_own_code_never_runs(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    assert Tokenizer(tmp_path).encode("a") == byte_tokenizer().encode("a")
    (tmp_path / "tokenizer.json").rename(tmp_path / "vocab.json")  # which has no splitting rules
    with pytest.raises(QuantkitError, match="no code of its own"):
        Tokenizer(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_long_text_is_encoded_in_parts_to_the_same_ids(pair, start, special):
    ours, _ = pair
    text = start + "".join(
        random.Random(0).choices(["the", " ", "a", "\n", "é漢", "</s>"], k=40_000)
    )
    assert encode_long(ours, text, special, len(text)) == ours.encode(text, special)


def plain(spans):
    return "".join(text for text, special in spans if not special)


@given(text=TEXTS)
def test_a_stream_gives_whole_characters_and_the_whole_text(pair, text):
    ours, theirs = pair
    ids = ours.encode(text)
    stream = Detokenizer(ours, new_turn=True)
    pieces = [*map(stream.push, ids), stream.flush()]
    assert "".join(map(plain, pieces)) == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("text", ["the a", " the", "a</s><|im_end|><extra>", "e\u0301漢\n\n🙂"])
def test_forced_text_is_spelled_exactly_and_with_no_special_token(pair, text):
    ours, theirs = pair
    compiler = GrammarCompiler(ours, len(theirs))
    guide, ids = Guide(compiler.compile(f"start: {literal(text)}"), compiler.ends, False), []
    while (token := int(guide.allowed()[-1])) not in ours.eos_ids:
        guide.advance(token)
        ids.append(token)
    anchor = theirs.encode("a", add_special_tokens=False)
    assert theirs.decode(anchor + ids, skip_special_tokens=True) == f"a{text}"


def test_a_continuation_keeps_its_first_space(sentencepiece):
    (the,) = sentencepiece.encode("the", special=False)
    assert plain(Detokenizer(sentencepiece).push(the)) == " the"


@given(
    text=st.text("the a", max_size=20),
    stops=st.lists(st.text("the a", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_a_stream_ends_before_the_first_stop_string(sentencepiece, text, stops):
    ids = sentencepiece.encode(text, special=False)
    stream, shown = Detokenizer(sentencepiece, stops, new_turn=True), ""
    for count, token in enumerate(ids, 1):
        shown += plain(stream.push(token))
        so_far = sentencepiece.decode(ids[:count])
        hits = [so_far.index(stop) for stop in stops if stop in so_far]
        assert bool(stream.stopped_at) == bool(hits)
        if hits:
            assert shown + plain(stream.flush()) == so_far[: min(hits)]
            return
        assert any(stop.startswith(so_far[len(shown) :]) for stop in stops), "held back too much"
    assert shown + plain(stream.flush()) == sentencepiece.decode(ids)


def test_long_stop_strings_cost_a_search_or_two_for_each_character(sentencepiece, monkeypatch):
    tried, search = [], Detokenizer._begins_a_stop
    monkeypatch.setattr(Detokenizer, "_begins_a_stop", lambda *x: tried.append(1) or search(*x))
    stops = ["b" * 1000 + "c" * count for count in range(1, 65)]
    stream, ids = Detokenizer(sentencepiece, stops), sentencepiece.encode("b" * 3000 + "c", False)
    assert "".join(plain(stream.push(token)) for token in ids) == " " + "b" * 2000
    assert stream.stopped_at == stops[0]
    assert len(tried) <= 2 * len(ids)
