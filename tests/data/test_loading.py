import json
from pathlib import Path

import datasets
import pytest

from replay_trainer import load_rows
from tests.data.helpers import rows_by_source

ROWS = [{"text": "één, twee", "source": "a"}, {"text": 'say "hi";\nbye', "source": "b"}]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
SAME = {
    "plain.jsonl": "\n".join(LINES),
    "windows.JSONL": "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n",
    "capitals.jsonl": "\n".join(LINES).replace('"text"', '"Text"').replace('"source"', '"SOURCE "'),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": "\n".join(LINES),
    "plain.csv": 'text,source\n"één, twee",a\n"say ""hi"";\nbye",b\n',
    "sheet.csv": '\ufeffReplay data, 2026;\r\n;\r\nText;Source;\r\néén, twee;a;\r\n;;\r\n"say ""hi"";\nbye";b ;\r\n',
    "typed.csv": '```csv\nsource, text\na, "één, twee"\nb, "say ""hi"";\nbye"\n```\n',
    "tabs.tsv": 'source\ttext\na\téén, twee\nb\t"say ""hi"";\nbye"\n',
}


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_gives_the_same_rows(name):
    Path(name).write_bytes(SAME[name].encode())
    assert rows_by_source(name) == {row["source"]: [{"text": row["text"]}] for row in ROWS}


def test_parquet_folders_and_datasets_give_the_same_rows():
    table = datasets.Dataset.from_list(ROWS)
    table.rename_column("text", "Text").to_parquet("rows.parquet")
    datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk("saved")
    table.to_json("folder/train.jsonl")
    for data in (
        "rows.parquet",
        Path("saved"),
        "folder",
        table,
        table.class_encode_column("source"),
        table.select([1, 0]),
    ):
        assert rows_by_source(data) == rows_by_source(ROWS)
    assert list(load_rows("saved", "test")) == ROWS[:1]
    for only_train in ("rows.parquet", "folder"):
        with pytest.raises(ValueError, match="'test'"):
            load_rows(only_train, "test")


def test_keys_name_the_parts_and_files_in_a_list_name_their_own():
    Path("news.txt").write_text("one\n\ntwo\n")
    assert rows_by_source({"all": ROWS}) == {"all": ROWS}
    assert rows_by_source(["news.txt"]) == {"news": [{"text": "one"}, {"text": "two"}]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"\n', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n"b"\n', "line 2: each row must be a JSON object"),
        ("a.jsonl", b'{"text": "a", "source": "x"}\n{"text": "b"}', "line 2: the row has no 'source'"),
        ("a.jsonl", b'{"text": "a", "source": "Math"}\n{"text": "b", "source": "math"}', "both 'Math' and 'math'"),
        ("a.jsonl", b'{"text": "a", "Text": "b"}', "'text' appears twice"),
        ("a.jsonl", '{"text": "é"}'.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", b"\n", "is empty"),
        ("a.json", b'[{"text": "a"},', "cut short"),
        ("a.csv", b"text\nhello\nhello, world\n", "line 3: more cells"),
        ("a.csv", b'text\n"open\nnever closed\n', "line 2: unexpected end"),
        ("a.csv", b"body,reply\na,b\n", "no header row"),
        ("a.csv", b"prompt,choices\na,\"['x']\"\n", "line 2: the 'choices' cell must hold JSON"),
        ("a.xlsx", b"", "Save it as one of"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        rows_by_source(name)


def test_a_source_column_of_addresses_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"300 values.*pass it in a dict"):
        rows_by_source([{"text": "a", "source": f"page {number}"} for number in range(300)])


def test_a_missing_hub_dataset_is_named():
    with pytest.raises(FileNotFoundError, match="nobody/nothing"):
        rows_by_source("nobody/nothing")
