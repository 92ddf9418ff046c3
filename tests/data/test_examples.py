import json
import math
import shutil

import pytest
from tiny import TEMPLATE

from quantkit import QuantkitError
from quantkit.data.examples import read_examples
from quantkit.models.tokenizer import Tokenizer


def chat(*turns):
    roles = ("user", "assistant")
    return [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def learnt_text(folder, data, seq_len=200):
    tokenizer = Tokenizer(folder)
    examples = read_examples(data, tokenizer, most=9, seq_len=seq_len, seed=0)
    return [tokenizer.decode([e.tokens[place] for place in e.targets]) for e in examples]


def with_template(source, folder, template):
    path = shutil.copytree(source, folder) / "chat_template.jinja"
    path.write_text(template) if template else path.unlink()
    return folder


def test_only_replies_and_their_end_tokens_count(tiny, tmp_path):
    turns = [{"role": "system", "content": "Be brief"}, *chat("a?", "b", "c?", "d", "unanswered")]
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": turns}])
    assert learnt_text(tiny(), data) == ["b<|im_end|>d<|im_end|>"]
    plain = with_template(tiny(), tmp_path / "plain", None)
    assert learnt_text(plain, data) == ["b<|im_end|>", "d<|im_end|>"]


def test_a_template_that_rewrites_earlier_replies_gives_an_example_for_each(tiny, tmp_path):
    forgetful = TEMPLATE.replace(
        "m.content", "m.content if loop.last else m.content.split('|')[-1]"
    )
    folder = with_template(tiny(), tmp_path / "model", forgetful)
    data = write_rows(tmp_path / "chat.jsonl", [{"messages": chat("a?", "hm|b", "c?", "ah|d")}])
    assert learnt_text(folder, data) == ["hm|b<|im_end|>", "ah|d<|im_end|>"]


def test_all_of_a_text_counts_however_long(tiny, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"text": "abcdefgh"}])
    assert learnt_text(tiny(), data, seq_len=5) == ["bcde", "gh<|im_end|>"]


def test_chats_that_teach_nothing_are_counted_or_refused(tiny, tmp_path, caplog):
    late, long = ({"messages": turns} for turns in (chat("a" * 90, "b"), chat("a", "b" * 90)))
    data = write_rows(tmp_path / "chats.jsonl", [late, long, {"messages": chat("a")}])
    assert len(learnt_text(tiny(), data, seq_len=50)) == 1
    assert "Left out 2 of 3 rows" in caplog.text
    assert "1 of 1 chats are cut" in caplog.text
    with pytest.raises(QuantkitError, match=r"nothing to learn from.*Raise --seq-len"):
        learnt_text(tiny(), write_rows(tmp_path / "late.jsonl", [late]), seq_len=50)


@pytest.mark.parametrize("gap", ["", " ", None, math.nan])
def test_a_row_with_an_empty_side_is_left_out(tiny, tmp_path, caplog, gap):
    pairs = [("a?", "b"), (gap, "c"), ("d?", gap)]
    rows = [{"prompt": asked, "completion": reply} for asked, reply in pairs]
    rows += [{"messages": chat(*pair)} for pair in pairs]
    assert learnt_text(tiny(), write_rows(tmp_path / "a.jsonl", rows)) == ["b<|im_end|>"] * 2
    assert "Left out 4 of 6 rows" in caplog.text


def test_a_call_of_a_tool_is_not_an_empty_reply(tiny, tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    turns = [*chat("a?"), call, {"role": "tool", "content": "7"}, chat("", "b")[1]]
    [learnt] = learnt_text(tiny(), write_rows(tmp_path / "a.jsonl", [{"messages": turns}]))
    assert learnt.endswith("b<|im_end|>")


def test_it_says_what_is_learnt_and_names_a_role_that_is_not(tiny, tmp_path, caplog):
    caplog.set_level("INFO", "quantkit")
    misspelt = [*chat("a?", "b", "c?"), {"role": "asistant", "content": "d"}]
    rows = [{"messages": misspelt}, {"text": "one"}, {"text": "two"}]
    learnt_text(tiny(), write_rows(tmp_path / "a.jsonl", rows))
    assert "Learning the assistant's replies and plain text from" in caplog.text
    assert "the role 'asistant', which are not learnt" in caplog.text
