"""Every part of a row is used, refused, or counted in a warning."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from styles import HERMES, STYLES, THINK, chatml, subject, tool

from quantkit import QuantkitError
from quantkit.data.documents import read_documents
from quantkit.data.examples import read_examples
from quantkit.data.samples import draw_samples
from quantkit.evaluation.windows import cut_windows
from quantkit.runtime.chat.prompt import ChatOptions


def user(text, **more):
    return {"role": "user", "content": text, **more}


def reply(text, **more):
    return {"role": "assistant", "content": text, **more}


def save(folder, *rows):
    (folder / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "a.jsonl"


def learnt(template, path, seq_len=2000):
    tokenizer = subject(template).tokenizer
    examples = read_examples(path, tokenizer, most=9, seq_len=seq_len, seed=0)
    return [tokenizer.decode([e.tokens[at] for at in e.targets]) for e in examples]


def sampled(template, path):
    tokenizer = subject(template).tokenizer
    return tokenizer.decode(draw_samples(path, tokenizer, samples=1, seq_len=2000, seed=0).rows[0])


CHAT = [
    {"role": "system", "content": "Be brief"},
    user("Hi"),
    reply("Yes"),
    user("Why?"),
    reply("So"),
]
CALL = {"name": "f", "arguments": {"city": "Oslo"}}
RULE = {"system": "Be brief"}
WHOLE = {
    "history": RULE | {"history": [["Hi", "Yes"]], "instruction": "Why?", "output": "So"},
    "history as text": RULE | {"history": '[["Hi", "Yes"]]', "query": "Why?", "response": "So"},
    "prompt beside chosen": {"prompt": CHAT[:-1], "chosen": CHAT[-1:]},
    "chosen as text": {"prompt": CHAT[:-1], "chosen": "So"},
    "prompt again in chosen": {"prompt": "Hi", "chosen": CHAT},
    "chosen beside conversations": {
        "conversations": CHAT[:-1],
        "chosen": {"from": "gpt", "value": "So"},
    },
    "response beside messages": {"messages": CHAT[:-1], "response": "So", "prompt_id": "a b"},
    "parts with a value": {
        "messages": [m | {"content": [{"type": "text", "value": m["content"]}]} for m in CHAT]
    },
}


@pytest.mark.parametrize("row", WHOLE.values(), ids=WHOLE)
def test_columns_add_up_to_one_conversation(tmp_path, caplog, row):
    assert list(read_documents(save(tmp_path, row, row))) == [CHAT, CHAT]
    assert not caplog.text


IMAGE = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Who?"}]
UNREAD = {
    "'rejected'": {"prompt": "Hi", "chosen": "Yes", "rejected": "No"},
    "'response'": {"messages": CHAT, "response": "Another"},
    "'label'": {"messages": CHAT, "label": False},
    "'tools'": {"messages": CHAT, "tools": "a short list"},
    "'history'": {"prompt": "Hi", "output": "Yes", "history": "long ago"},
    "'value' in tool_call parts": {"messages": [user([{"type": "tool_call", "value": "f"}, "Hi"])]},
    "'system'": {"messages": CHAT, "system": "Be long"},
    "'title'": {"text": "Words", "title": "On words", "stars": 5, "lang": "en"},
    "'train'": {"text": "Words", "train": False},
    "'text (repeated)'": {"Text": "Other words", "text": "Words"},
    "'image_url' in image_url parts": {"messages": [user(IMAGE), reply("Ann")]},
}


@pytest.mark.parametrize("name", UNREAD)
def test_what_is_not_read_is_counted(tmp_path, caplog, name):
    assert len(list(read_documents(save(tmp_path, *[UNREAD[name]] * 3)))) == 3
    [message] = caplog.messages
    assert f"{name} (3 rows). " in message
    assert message.count("rows)") == 1


@pytest.mark.parametrize(
    "answer", ['{"role": "user", "age": 3}', [1, 2], [{"to": "Rome"}]], ids=str
)
def test_an_answer_that_only_looks_like_messages_is_kept(tmp_path, answer):
    [chat, _] = read_documents(save(tmp_path, *[{"prompt": "Hi", "output": answer}] * 2))
    assert chat == [user("Hi"), reply(answer if isinstance(answer, str) else json.dumps(answer))]


def test_token_ids_are_not_taken_for_text(tmp_path):
    with pytest.raises(QuantkitError, match="holds no text"):
        list(read_documents(save(tmp_path, *[{"input_ids": [1, 2, 3]}] * 2)))


def test_a_name_that_a_file_repeats_is_counted(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("text,text\nthe first,the second\n")
    (tmp_path / "b.jsonl").write_text('{"text": "the first", "text": "the second"}')
    assert list(read_documents(tmp_path)) == ["the second"] * 2
    assert caplog.text.count("(repeated)") == 2


NAMES = "messages prompt chosen rejected response history system tools text input context title x"
MARK = "Secret words"
CELLS = [MARK, [MARK], {"a": MARK}, [[MARK, "b"]], [user(MARK)], [reply(MARK)], [user("a", x=MARK)]]
CELLS += [[{"type": "x", "x": MARK}], [user([{"type": "text", "text": "a", "x": MARK}])]]


@settings(
    derandomize=True, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.sampled_from([*WHOLE.values(), {"text": "Words"}]),
    st.sampled_from(NAMES.split()),
    st.sampled_from(CELLS),
)
def test_no_cell_is_lost_in_silence(tmp_path, caplog, row, name, cell):
    caplog.clear()
    try:
        text = sampled("granite", save(tmp_path, row, row | {name: cell}, row))
        text += str([*read_documents(tmp_path / "a.jsonl")])
    except QuantkitError:
        return
    assert MARK in text or caplog.messages


def test_reasoning_may_be_a_part(tmp_path, caplog):
    parts = [{"type": "reasoning", "value": "Hm"}, {"type": "text", "value": "Yes"}]
    path = save(tmp_path, {"messages": [user("Hi"), reply(parts)]})
    assert learnt("qwen3", path) == ["<think>\nHm\n</think>\n\nYes<|im_end|>"]
    assert not caplog.text


NO = [
    {"weight": 0},
    {"loss_weight": 0.0},
    {"train": False},
    {"Training": "false"},
    {"loss_mask": 0},
]


@pytest.mark.parametrize("flag", [*NO, {"masked": True}], ids=str)
def test_a_flagged_reply_is_context_and_is_not_learnt(tmp_path, caplog, flag):
    path = save(
        tmp_path,
        {"messages": [user("a", **flag), reply("Bad", **flag), user("b"), reply("Good", weight=1)]},
    )
    assert learnt("granite", path) == ["Good<|im_end|>"]
    assert "Bad" in sampled("granite", path)
    assert not caplog.text


def test_a_flag_that_cannot_be_followed_is_named(tmp_path, caplog):
    for flag, message in ((0.5, "weight is 0.5"), ([1, 0], "weight is"), (0, "flagged")):
        with pytest.raises(QuantkitError, match=message):
            learnt("granite", save(tmp_path, {"messages": [user("a"), reply("b", weight=flag)]}))
    learnt("granite", save(tmp_path, {"messages": [user("a", train=True), reply("b")]}))
    assert "the role 'user', which are not learnt" in caplog.text


FORGETS_RULE = chatml().replace(
    "in messages", "in messages if m.role != 'system' or messages[-1].role == 'user'"
)
LOST = {
    "the reasoning of assistant messages": ("granite", [user("a"), reply("b", reasoning="Hm")]),
    "the text of system messages": (FORGETS_RULE, CHAT),
    "the 'citations' of assistant messages": ("granite", [user("a"), reply("b", citations=["c"])]),
    "the 'rating' of assistant messages": ("granite", [user("a"), reply("b", rating=1)]),
    "the text of user messages": (
        chatml().replace("{% else %}{{ m.content", "{% else %}{{ m.content[:50]"),
        [user("a" * 60), reply("b")],
    ),
}


@pytest.mark.parametrize("part", LOST)
def test_every_command_counts_what_the_template_leaves_out(tmp_path, caplog, part):
    template, messages = LOST[part]
    path = save(tmp_path, {"messages": messages})
    learnt(template, path)
    sampled(template, path)
    with cut_windows(read_documents(path), subject(template).tokenizer, seq_len=99):
        assert caplog.text.count(f"{part} (1 chat)") == 3


CUTS = chatml(prompt="<think>\n").replace(
    "{{ m.content }}", "{{ m.content.split('</think>')[-1] }}", 1
)


def test_reasoning_is_learnt_though_the_template_cuts_it_from_every_reply(tmp_path, caplog):
    turns = [
        user("a"),
        reply("<think>\nHm</think>b"),
        user("c"),
        reply("<think>\nAh<|im_end|></think>d"),
    ]
    path = save(tmp_path, {"messages": turns})
    assert learnt(CUTS, path) == ["Hm</think>b<|im_end|>", "Ah<|im_end|></think>d<|im_end|>"]
    assert not caplog.text
    assert "Hm" not in sampled(CUTS, path)
    assert "the reasoning of assistant messages" in caplog.text


def test_an_example_that_serving_would_not_start_so_is_counted(tmp_path, caplog):
    learnt(CUTS, save(tmp_path, {"messages": [user("a"), reply("b")]}))
    assert "the prompt that serving would send" in caplog.text


@pytest.mark.parametrize("style", STYLES)
def test_an_example_with_tools_starts_with_the_prompt_that_is_served(tmp_path, caplog, style):
    tools, model = [tool("f", {"city": {"type": "string"}})], subject(style)
    call = reply("", tool_calls=[{"id": "abcdefghi", "type": "function", "function": CALL}])
    turns = [user("Hi"), call, {"role": "tool", "content": "Rain", "name": "f"}, reply("Wet")]
    path = save(tmp_path, {"messages": turns, "tools": tools})
    example = read_examples(path, model.tokenizer, most=9, seq_len=9999, seed=0)[-1]
    served = model.chat.encode(turns[:-1], ChatOptions(tools=tools)).ids
    assert list(example.tokens[: len(served)]) == served
    assert "leaves out" not in caplog.text


def test_a_long_chat_is_tokenized_in_parts_to_the_same_tokens(tmp_path, monkeypatch):
    from quantkit.models import chat

    tokenizer, sizes = subject(chatml(HERMES, THINK)).tokenizer, []
    turns = [user("Some words, é.\n" * 100), reply("And more. " * 40)] * 60
    text = "".join(f"<|im_start|>{t['role']}\n{t['content']}<|im_end|>\n" for t in turns)
    real = chat.encode_text
    monkeypatch.setattr(
        chat, "encode_text", lambda *a, **k: sizes.append(len(a[1])) or real(*a, **k)
    )
    assert tokenizer.encode_chat(turns, False) == tokenizer.encode(text, special=False)
    assert max(sizes) < len(text) / 4


def test_a_few_windows_of_large_data_tokenize_little_of_it(tmp_path, monkeypatch):
    from quantkit.evaluation import windows

    tokenizer = subject("granite").tokenizer
    path = save(tmp_path, *({"text": f"Row {i} has words. " * 20} for i in range(2000)))

    def cut(whole):
        with cut_windows(
            read_documents(path), tokenizer, seq_len=64, count=3, whole=whole
        ) as found:
            return list(found)

    assert cut(False) == cut(True)
    monkeypatch.setattr(windows, "_ALWAYS_WHOLE", 1000)
    real, sizes = tokenizer.encode, []
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, *a, **k: sizes.append(len(text)) or real(text, *a, **k)
    )
    found = cut(False)
    assert [len(window.tokens) for window in found] == [64] * 3
    rows = [int(tokenizer.decode(w.tokens).split("Row ")[1].split()[0]) for w in found]
    assert rows == pytest.approx([0, 667, 1333], abs=30)
    assert sum(sizes) < 9000
