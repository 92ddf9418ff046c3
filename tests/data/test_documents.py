import bz2
import csv
import gzip
import io
import json
import lzma
import re
import subprocess
import sys

import pyarrow
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from quantkit import QuantkitError
from quantkit.data import documents, tables, textfile
from quantkit.data.documents import read_documents
from quantkit.data.textfile import TextFile

TEXTS = ["The café opened, at last, in 1998.", 'She said "no"; he left.\nNobody followed.', "NA"]
ROWS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
CHAT = [{"role": "user", "content": "Why?\n\nBecause"}, {"role": "assistant", "content": "42"}]


def read(path, column=None, **options):
    found = read_documents(path, column, **options)
    return ["".join(each) if isinstance(each, TextFile) else each for each in found]


def save(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def as_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, delimiter=",", names=None):
    out = io.StringIO()
    writer = csv.writer(out, delimiter=delimiter, lineterminator="\n")
    writer.writerows([names or list(rows[0]), *(row.values() for row in rows)])
    return out.getvalue()


SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
}


@pytest.mark.parametrize("encode", SAVED_AS.values(), ids=SAVED_AS)
def test_encodings_and_line_ends_change_nothing(tmp_path, encode):
    assert read(save(tmp_path, "a.txt", encode(TEXTS[0] + "\nEnd\n"))) == [TEXTS[0] + "\nEnd\n"]
    assert read(save(tmp_path, "a.jsonl", encode(as_lines(ROWS)))) == TEXTS
    assert read(save(tmp_path, "a.csv", encode(as_csv(ROWS)))) == TEXTS


@pytest.mark.parametrize("encoding", ["cp1252", "utf_16_le", "utf_32_be"])
def test_an_encoding_with_no_mark_is_named_in_a_warning(tmp_path, caplog, encoding):
    text = "São João não está à venda. Où est-il? Déjà vu, très élégant."
    assert read(save(tmp_path, "a.txt", text.encode(encoding))) == [text]
    [message] = caplog.messages
    assert f"is read as {encoding}" in message


@pytest.mark.parametrize(("text", "encoding"), [("Привет, мир", "cp1251"), ("今日は。", "cp932")])
def test_another_code_page_is_never_misread_in_silence(tmp_path, caplog, text, encoding):
    try:
        read(save(tmp_path, "a.txt", text.encode(encoding)))
    except QuantkitError as error:
        assert "Save it as UTF-8" in str(error)  # noqa: PT017
    else:
        assert "save it as UTF-8" in caplog.text


@settings(derandomize=True)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_text_in_utf_8_is_read_as_utf_8(text):
    assert textfile.encoding_of(io.BytesIO(text.encode()), "a.txt") == "utf-8-sig"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_a_character_may_lie_across_the_end_of_the_sample(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(textfile, "_BLOCK", 256)
    for shift in range(16):
        text = "a" * shift + "The café 😀 opens today. " * 60
        assert read(save(tmp_path, "a.txt", text.encode(encoding))) == [text]


@pytest.mark.parametrize(
    "text", ["é\n" * 40, "a ½±§¶ ☃☃☃ ||| ^^^", "\x1b[1mred\x07\x08 \x01", "Ã©Ã¨"]
)
def test_odd_text_in_utf_8_is_not_taken_for_another_encoding(tmp_path, caplog, text):
    assert read(save(tmp_path, "a.txt", text)) == [text]
    assert not caplog.text


def test_a_stray_zero_byte_does_not_change_the_encoding(tmp_path, caplog):
    text = "café \0 " + "The harbour opens at six, and closes late. " * 200
    assert read(save(tmp_path, "a.txt", text)) == [text]
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "cp1252"])
def test_the_encoding_of_a_long_file_may_show_late(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(textfile, "_BLOCK", 256)
    for shift in range(8):
        text = "plain words " * 50 + "a" * shift + "The café’s crêpes cost €5. " * 40  # noqa: RUF001
        assert read(save(tmp_path, "a.txt", text.encode(encoding))) == [text]


FORMS = {
    "semicolons.csv": as_csv(ROWS, ";"),
    "tabs.CSV": as_csv(ROWS, "\t"),
    "tabs.tsv": as_csv(ROWS, "\t"),
    "excel.csv": "sep=;\n" + as_csv(ROWS, ";", [" ID", "Text "]) + ";\n\n;\n",
    "title.csv": "Our export, March\n,\n" + as_csv(ROWS),
    "repeated header.csv": as_csv(ROWS[:1]) + as_csv(ROWS[1:]),
    "other name.csv": as_csv(ROWS, ";", ["id", "review"]),
    "numbered.csv": as_csv(ROWS, ",", ["No.", "text"]),
    "by year.csv": as_csv(ROWS, ";", ["2019", "text"]),
    "speakers.csv": as_csv([{"speaker": "user", "words": text} for text in TEXTS]),
    "two headers.csv": "Details,\n" + as_csv(ROWS, ",", ["id", "review"]),
    "spaces.csv": as_csv(ROWS).replace("id,", "id, ").replace("0,", "0, ").replace("2,", "2, "),
    "one column.csv": f'text\n{TEXTS[0]}\n"She said ""no""; he left.\nNobody followed."\n\nNA',
    "blank rows.jsonl": "\n \n".join(as_lines([*ROWS, {"id": 9, "text": " "}, {}]).split("\n")),
    "capitals.jsonl": as_lines({"Text": text} for text in TEXTS),
    "strings.jsonl": as_lines(TEXTS),
    "indented.jsonl": "".join(json.dumps(row, indent=2) for row in ROWS),
    "array.jsonl": json.dumps(ROWS),
    "fenced.jsonl": f"```json\n{as_lines(ROWS)}```",
    "lines.json": as_lines(ROWS),
    "lines.jsonl.txt": as_lines(ROWS),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": "1", "data": ROWS}),
    "by column.json": json.dumps({"id": [0, 1, 2], "text": TEXTS}),
    "mail.json": json.dumps([{"from": "a@example.org", "text": text} for text in TEXTS]),
    "staff.json": json.dumps({"data": [{"role": "clerk", "text": text} for text in TEXTS]}),
    "one list.json": json.dumps({"text": TEXTS}),
    "by index.json": json.dumps({"id": dict(enumerate("abc")), "text": dict(enumerate(TEXTS))}),
    "by key.json": json.dumps(dict(zip("abc", ROWS, strict=True))),
    "split.json": json.dumps({"columns": ["text"], "data": [[text] for text in TEXTS]}),
    "packed.csv.bz2": bz2.compress(as_csv(ROWS).encode()),
    "packed.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "frames.jsonl.zst": b"".join(zstandard.compress(as_lines([row]).encode()) for row in ROWS),
    "a value like a name.csv": as_csv([{"id": 1, "type": "text", "message": t} for t in TEXTS]),
    "double spaced.csv": as_csv(ROWS, ",", ["id", "review"]).replace("\n0", "\n\n0"),
    "title with a comma.csv": "Our export, March\n" + as_csv(ROWS),
    "packed.jsonl.gz": gzip.compress(as_lines(ROWS).encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_layout_of_a_table_gives_its_texts(tmp_path, name):
    assert read(save(tmp_path, name, FORMS[name])) == TEXTS


def test_a_table_without_a_header_keeps_its_first_row(tmp_path):
    lines = ["When the rain stopped, we went out to look at the damage.", "It was, we saw, slight."]
    assert read(save(tmp_path, "a.csv", "\n".join(lines))) == lines
    assert read(save(tmp_path, "b.csv", f'1,"{lines[0]}"\n2,"{lines[1]}"\n')) == lines


@pytest.mark.parametrize(
    "rows",
    [
        ["1,The harbour opens", "2,Ships come in"],
        ["1,text,The harbour opens", "2,image,Ships come in from all the seven seas"],
        ["text,The harbour opens", "text,Ships come in"],
        ["The harbour opens", "Ships come in", "Done"],
    ],
)
def test_a_first_row_that_could_be_names_is_still_data(tmp_path, caplog, rows):
    texts = [row.split(",")[-1] for row in rows]
    assert read(save(tmp_path, "a.csv", "\n".join(rows))) == texts
    assert re.search(f"'{rows[0]}' is taken for data.*--column", caplog.text)


def test_a_question_and_an_answer_head_a_table_whatever_is_beside_them(tmp_path):
    path = save(tmp_path, "a.csv", 'No.,question,answer\n1,"Why?\n\nBecause",42\n2,Why not?,43\n')
    assert read(path)[0] == CHAT


def test_prose_that_starts_with_a_usual_name_is_no_header(tmp_path):
    lines = ["Body, mind and soul are one.", "When the rain had stopped, we went out."]
    assert read(save(tmp_path, "a.csv", "\n".join(lines))) == lines


def test_the_first_cell_may_have_hundreds_of_lines(tmp_path):
    rows = [{"id": i, "story": "It rained, and we stayed in.\n" * 300} for i in range(2)]
    assert read(save(tmp_path, "a.csv", as_csv(rows))) == [row["story"] for row in rows]


@pytest.mark.parametrize("delimiter", "\t|;")
def test_commas_in_the_text_do_not_hide_another_delimiter(tmp_path, delimiter):
    texts = ["When it stopped, we went out.", "It was, we saw, slight."]
    content = "".join(f"{i}{delimiter}{text}\n" for i, text in enumerate(texts))
    assert read(save(tmp_path, "a.csv", content)) == texts


@pytest.mark.parametrize("name", ["prompt", "review"])
def test_a_lone_column_is_not_divided_at_its_commas(tmp_path, name):
    texts = ["Dear sir, hello", "Dear madam, goodbye"]
    assert read(save(tmp_path, "a.csv", "\n".join([name, *texts]))) == texts


def test_a_header_in_doubt_is_named_unless_the_column_is_given(tmp_path, caplog):
    path = save(tmp_path, "a.csv", "kind,message\ntext,The harbour opens today\n")
    assert read(path, "message") == ["The harbour opens today"]
    assert not caplog.text
    assert read(path) == ["The harbour opens today"]
    assert re.search("'kind,message' is taken for the header.*--column", caplog.text)


@given(st.lists(st.text('ab ,;|"\t\n', min_size=1).filter(str.strip), min_size=1), st.data())
def test_any_cells_survive_any_delimiter(tmp_path_factory, texts, data):
    rows = [{"id": i, "text": text} for i, text in enumerate(texts)]
    content = as_csv(rows, data.draw(st.sampled_from(",;\t|")))
    assert read(save(tmp_path_factory.getbasetemp(), "any.csv", content)) == texts


@pytest.mark.parametrize("dump", [as_lines, json.dumps], ids=["lines", "array"])
def test_json_is_read_a_block_at_a_time(tmp_path, monkeypatch, dump):
    monkeypatch.setattr(tables, "_BLOCK", 50)
    rows = [{"text": "é\\" * (i + 1), "flags": [True, None, 1.25e-3]} for i in range(80)]
    assert read(save(tmp_path, "a.json", dump(rows))) == [row["text"] for row in rows]
    documents = read_documents(save(tmp_path, "cut.json", dump(rows)[:-20]))
    with pytest.raises(QuantkitError, match=f"line {80 if dump is as_lines else 1}: not valid"):
        list(documents)


CHATS = {
    "messages": {"id": "a", "messages": CHAT},
    "bare": CHAT,
    "parts": {
        "Messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    },
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": CHAT[0]["content"]},
            {"from": "GPT", "value": "42"},
        ]
    },
    "unusual name": {"id": 1, "log": CHAT},
    "alpaca": {"instruction": "Why?", "input": "Because", "output": "42"},
    "dolly": {"instruction": "Why?", "context": "Because", "response": 42},
    "other role": {"messages": [CHAT[0], {"role": "AI", "content": "42"}]},
    "prompt and completion": {"prompt": CHAT[:1], "completion": CHAT[1:]},
}


@pytest.mark.parametrize("row", CHATS.values(), ids=CHATS)
def test_every_form_of_chat_gives_the_same_messages(tmp_path, row):
    assert read(save(tmp_path, "a.jsonl", as_lines([row, row]))) == [CHAT, CHAT]
    assert read(save(tmp_path, "one.json", json.dumps(row))) == [CHAT]
    if isinstance(row, dict):
        assert read(save(tmp_path, "a.csv", as_csv([row]))) == [CHAT]
        parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
        assert read(tmp_path / "a.parquet") == [CHAT]


@pytest.mark.parametrize("answer", [0, False, 2.5, {"name": "Zoë", "tags": [1, None]}])
def test_an_answer_that_is_no_string_is_read_as_its_json(tmp_path, answer):
    expected = [CHAT[0], {"role": "assistant", "content": json.dumps(answer, ensure_ascii=False)}]
    rows = [{"prompt": CHAT[0]["content"], "completion": answer}]
    rows += [{"messages": [CHAT[0], {"role": "assistant", "content": answer}]}]
    assert read(save(tmp_path, "a.jsonl", as_lines(rows))) == [expected] * 2


def test_a_side_may_be_one_message(tmp_path):
    row = {"prompt": CHAT[0], "completion": CHAT[1]}
    assert read(save(tmp_path, "a.jsonl", as_lines([row, row]))) == [CHAT, CHAT]


def test_a_lone_row_is_not_taken_for_a_wrapper_around_its_tags(tmp_path):
    row = {"tags": ["a", "b"], "review": TEXTS[0]}
    assert read(save(tmp_path, "a.jsonl", as_lines([row]))) == TEXTS[:1]


def test_a_system_column_opens_the_conversation(tmp_path):
    path = save(tmp_path, "a.jsonl", as_lines([{"system": "Be brief.", "messages": CHAT}]))
    assert read(path) == [[{"role": "system", "content": "Be brief."}, *CHAT]]


def test_the_column_option_overrides_the_usual_names(tmp_path):
    path = save(tmp_path, "a.csv", "text;Notes\nfirst;second\n")
    assert read(path, "notes") == ["second"]
    assert read(save(tmp_path, "a.json", json.dumps(CHAT)), "content") == ["Why?\n\nBecause", "42"]


def test_rows_without_text_are_counted(tmp_path, caplog):
    assert read(save(tmp_path, "a.jsonl", as_lines([*ROWS, {"id": 3, "text": None}]))) == TEXTS
    assert "Left out 1 of the 4 rows" in caplog.text


def test_a_folder_is_read_in_order_without_its_clutter(tmp_path, caplog):
    (tmp_path / "b").mkdir()
    (tmp_path / ".git").mkdir()
    save(tmp_path, "a.py", "import os\n")
    parquet.write_table(pyarrow.Table.from_pylist(ROWS), tmp_path / "b" / "rows.parquet")
    for name in ("README.md", ".git/config", "state.json"):
        save(tmp_path, name, '"not data"')
    save(tmp_path, "logo.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0")
    assert read(tmp_path) == ["import os\n", *TEXTS]
    assert "logo.png is not plain text" in caplog.text


def test_a_folder_of_splits_gives_one_of_them(tmp_path):
    for name in ("train-00000.jsonl", "validation-00000.jsonl", "contest.jsonl"):
        save(tmp_path, name, as_lines([name]))
    assert read(tmp_path) == ["train-00000.jsonl"]
    assert read(tmp_path, held_out=True) == ["validation-00000.jsonl"]


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.txt", "", None, "empty or blank"),
        ("a.txt", " \n\n", None, "empty or blank"),
        ("a.jsonl", "\n\n", None, "no rows"),
        ("a.csv", "id,text\n,\n", None, "no rows"),
        ("a.csv", "", None, "no rows"),
        ("a.jsonl", as_lines([{"id": 1, "text": " "}]), None, "holds no text"),
        ("a.jsonl", as_lines(ROWS), "body", "no column 'body'.*one of: id, text"),
        ("a.jsonl", as_lines(ROWS), "id", "'id' .* holds no text"),
        ("a.txt", "words", "text", "plain text, which has no column"),
        ("a.csv", "en,fr\nyes,oui\n", None, "Cannot tell which column.*en, fr"),
        ("a.jsonl", as_lines(ROWS) + '{"text": "cut\n{"text": "b"}\n', None, "line 4: not valid"),
        ("a.csv", "id,text\n1,fine\n2,one, two\n", None, "line 3.*3 cells for 2 columns"),
        ("a.csv", 'id,text\n1,"open\n2,lost\n', None, "line 2: not valid CSV"),
        ("a.csv", 'text\n"Hello", he said\n', None, "line 2.*a line end expected"),
        ("a.txt", "é".encode() + b"a " * 2**20 + b"\xe9", None, "save it as UTF-8"),
        ("a.pdf", b"%PDF-1.4\n1 0 obj\n", None, "not plain text"),
        ("a.txt.zst", zstandard.compress(b"words" * 99)[:-3], None, "Cannot read"),
        ("a.jsonl", as_lines(ROWS) + "[" * 2000 + "]" * 2000, None, "line 4.*nest over 100 deep"),
        ("a.json", '[{"text": "a", "n": ' + "9" * 4301 + "}]", None, "over 4,300 digits"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0\x08\0", None, "not plain text"),
        ("a.parquet", b"PAR1 cut short", None, "Cannot read"),
        ("a.txt.gz", gzip.compress(b"words" * 99, mtime=0)[:-9], None, "Cannot read"),
    ],
    ids=lambda value: ascii(value)[1:30],
)
def test_a_fault_is_named(tmp_path, name, content, column, message):
    with pytest.raises(QuantkitError, match=message):
        read(save(tmp_path, name, content), column)


def test_an_empty_folder_and_a_missing_file_are_named(tmp_path):
    with pytest.raises(QuantkitError, match="No file in"):
        read(tmp_path)
    with pytest.raises(QuantkitError, match=r"no file or folder data/train\.jsonl"):
        read("data/train.jsonl")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real `datasets`, offline, with a local folder in the place of owner/set."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    folder.mkdir()
    card = ["---", "configs:"]
    for config in ("small", "large"):
        card += [f"- config_name: {config}", f"  default: {config == 'small'}", "  data_files:"]
        for split in ("train_sft", "test_sft"):
            name = f"{config}-{split}.jsonl"
            save(folder, name, as_lines([{"text": f"{config} {split}"}] * 3))
            card += [f"  - split: {split}", f"    path: {name}"]
    save(folder, "README.md", "\n".join([*card, "---"]))
    for function in ("load_dataset", "get_dataset_config_names"):

        def local(name, *arguments, real=getattr(datasets, function), **options):  # noqa: B008
            return real(str(tmp_path / name.removeprefix("owner/")), *arguments, **options)

        monkeypatch.setattr(datasets, function, local)


def test_a_data_set_is_streamed_by_config_and_split(hub, monkeypatch):
    assert read("owner/set") == ["small train_sft"] * 3
    assert read("owner/set", held_out=True)[0] == "small test_sft"
    assert read("owner/set:large")[0] == "large train_sft"
    assert read("owner/set:test_sft")[0] == "small test_sft"
    assert read("owner/set:large:test_sft")[0] == "large test_sft"
    with pytest.raises(QuantkitError, match="no config or split 'dev'; splits: train_sft, test"):
        read("owner/set:dev")
    with pytest.raises(QuantkitError, match="owner/other is not a file or folder"):
        read("owner/other")
    monkeypatch.setattr(documents, "_HUB_CHARACTERS", 20)
    assert len(read("owner/set")) == 2


@pytest.mark.parametrize("suffix", ["json", "csv", "txt", "jsonl.zst"])
def test_a_data_set_need_not_state_its_columns(hub, tmp_path, suffix):
    lines = ["First, a line.", "Then another."]
    rows = [{"text": line} for line in lines]
    forms = {"json": json.dumps(rows), "csv": as_csv(rows), "txt": "\n".join(lines)}
    (tmp_path / "plain").mkdir()
    save(
        tmp_path / "plain",
        f"train.{suffix}",
        forms.get(suffix) or zstandard.compress(as_lines(rows).encode()),
    )
    assert read("owner/plain") == lines


def test_what_is_not_read_of_a_stream_is_told_though_it_is_cut(hub, tmp_path, monkeypatch, caplog):
    (tmp_path / "wide").mkdir()
    save(
        tmp_path / "wide", "train.jsonl", as_lines([{"text": "Some text", "notes": "and more"}] * 9)
    )
    monkeypatch.setattr(documents, "_HUB_CHARACTERS", 10)
    assert len(read("owner/wide")) == 2
    assert "the column 'notes' (2 rows)" in caplog.text


def test_the_reader_imports_nothing_heavy():
    heavy = "{'torch', 'datasets', 'pyarrow'} & set(sys.modules)"
    code = f"import sys, quantkit.data.documents; sys.exit(bool({heavy}))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_parquet_under_arrows_suffix_and_a_text_column_of_parts(tmp_path):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    parquet.write_table(pyarrow.table({"text": [parts]}), tmp_path / "rows.arrow")
    assert list(read_documents(tmp_path / "rows.arrow")) == ["one\ntwo"]
