"""Compressed files, globs, tables, splits and options."""

import bz2
import gzip
import json
import lzma
import tracemalloc
from pathlib import Path

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from replay_trainer import load_rows
from replay_trainer.data import arrow, reading
from replay_trainer.data.loading import load_parts
from replay_trainer.evaluate.slices import load_slices
from tests.data.helpers import rows_by_source

TEXTS = [{"text": f"Row {number}."} for number in range(4)]


def write(name, rows):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.mark.parametrize(("name", "module"), [("a.csv.gz", gzip), ("a.CSV.BZ2", bz2), ("a.csv.xz", lzma)])
def test_a_compressed_file_is_the_file_inside_it(name, module):
    packed = module.compress("\ufefftext\r\nRow 0.\r\n".encode())
    Path(name).write_bytes(packed)
    assert rows_by_source([name]) == {"a": TEXTS[:1]}
    Path(name).write_bytes(packed[:-12])
    with pytest.raises(ValueError, match="cannot be unpacked"):
        rows_by_source(name)


def test_a_glob_is_one_source_whose_errors_name_their_file():
    write("set/part-1.jsonl", TEXTS[:2])
    write("set/part-2.jsonl", [])
    write("set/part-3.jsonl", TEXTS[2:])
    (part,) = load_parts(["set/**/part-*.jsonl"], "replay_dataset", "source", "replay")
    assert (part.name, list(part.rows)) == ("part", TEXTS)
    assert [part.where(index) for index in (1, 2)] == ["set/part-1.jsonl, line 2", "set/part-3.jsonl, line 1"]
    for number, row in enumerate(TEXTS):
        datasets.Dataset.from_list([row]).to_parquet(f"set/{number}.parquet")
    assert load_rows("set/*.parquet").to_list() == TEXTS == load_rows(write("odd[1].jsonl", TEXTS)).to_list()
    datasets.Dataset.from_list([{"text": 1}]).to_parquet("set/9.parquet")
    with pytest.raises(ValueError, match=r"set/9\.parquet have other types"):
        rows_by_source("set/*.parquet")
    with pytest.raises(ValueError, match="one kind of file"):
        rows_by_source("set/*")
    with pytest.raises(FileNotFoundError, match=r"set/none-\*"):
        rows_by_source("set/none-*")


def test_a_held_out_split_is_never_replayed():
    train, test = datasets.Dataset.from_list(TEXTS[:2]), datasets.Dataset.from_list(TEXTS[2:])
    with pytest.warns(UserWarning, match="'test_sft', 'holdout'"):
        assert rows_by_source(datasets.DatasetDict(train_sft=train, test_sft=test, holdout=test)) == {
            "train_sft": TEXTS[:2]
        }
    both = datasets.DatasetDict(train=train, test=test)
    assert rows_by_source({"web": both}) == {"web": TEXTS[:2]}
    assert load_slices({"web": both})[0].data.rows == TEXTS[2:]
    assert list(rows_by_source(datasets.DatasetDict(latest=train, devices=test))) == ["latest", "devices"]
    write("only/test.jsonl", TEXTS)
    for data in (datasets.DatasetDict(test=test), "only"):
        with pytest.raises(ValueError, match=r"splits \['test'\]"):
            rows_by_source(data)
    assert rows_by_source("only:split=test") == {"replay": TEXTS}


def test_a_dataset_takes_a_config_a_split_and_streaming():
    write("repo/a.jsonl", TEXTS[:1])
    write("repo/b.jsonl", TEXTS[1:3])
    write("repo/c.jsonl", TEXTS[3:])
    files = {"one": [("train", "a")], "two": [("train", "b"), ("extra", "c")]}
    configs = [
        {"config_name": name, "data_files": [{"split": s, "path": f"{p}.jsonl"} for s, p in own]}
        for name, own in files.items()
    ]
    Path("repo/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert rows_by_source(["repo:config=one", "repo:config=two,split=train[1:]"]) == {
        "repo/one": TEXTS[:1],
        "repo/two": TEXTS[2:3],
    }
    assert rows_by_source("repo:config=two,split=extra,streaming=true") == {"replay": TEXTS[3:]}
    stream = load_rows("repo", "extra", config="two", streaming=True)
    assert isinstance(stream, datasets.IterableDataset) and list(stream) == TEXTS[3:]
    refused = {"repo": "config=C", "repo:splits=a": "should look like", "repo/a.jsonl:config=one": "is for a Hub id"}
    for name, message in (refused | {"repo:revision=v1": "no revisions"}).items():
        with pytest.raises(ValueError, match=message):
            rows_by_source(name)


def test_a_hub_ids_options_reach_datasets(monkeypatch):
    calls = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or datasets.Dataset.from_list(TEXTS)
    )
    rows_by_source("me/rows:revision=refs/pr/1,config=en,split=train[:2%]")
    assert calls == [(("me/rows",), {"revision": "refs/pr/1", "name": "en", "split": "train[:2%]"})]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.tsv",
            'prompt\tcompletion\n"Hi," I said\t"Go\n12"\t"x"\n',
            [{"prompt": '"Hi," I said', "completion": '"Go'}, {"prompt": '12"', "completion": '"x"'}],
        ),
        ("a.tsv", '"text"\t"label"\n"A ""b"""\t"x"\n', [{"text": 'A "b"', "label": "x"}]),
        ("a.tsv", 'text\n"Stop," he said\nGo\n', [{"text": '"Stop," he said'}, {"text": "Go"}]),
        ("a.csv", ",text,\n0,007,a note\n", [{"text": "007", "column 3": "a note"}]),
        ("a.csv", "text,labels,history\nNA,[x] y,5\n", [{"text": "NA", "labels": "[x] y", "history": "5"}]),
        ("a.csv", "sep=;\nQuestion;Answer\n1,5;2,5\n", [{"question": "1,5", "answer": "2,5"}]),
        ("a.jsonl", '{"text": "a"}\n\ufeff{"text": "\\ud83d\\ude42"}', [{"text": "a"}, {"text": "🙂"}]),
    ],
)
def test_cells_are_read_as_they_were_typed(name, content, expected):
    Path(name).write_text(content, encoding="utf-8")
    assert load_rows(name).to_list() == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "body;kind\nHello;greeting\nWhy;question\nBye;farewell\n", r"begins with \['body', 'kind'\]"),
        ("a.csv", "utterance\nHello\nAnswer\nBye\n", r"begins with \['utterance'\]"),
        (
            "a.csv",
            "prompt,completion\n\"[{'role': 'user', 'content': 'Q'}]\",A\n",
            "line 2: the 'prompt' cell must hold JSON",
        ),
        ("a.jsonl", '{"text": "a"}\n{"text": "b", "text": "c"}', "line 2: the key 'text' appears twice"),
        ("a.json", '[{"text": "a"},\n{"text": "\\uDE42"}]', "line 2: a text has half a character"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: each row must be a JSON object"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(ValueError, match=message):
        rows_by_source(name)


def test_a_title_or_a_second_header_is_left_out_with_a_warning():
    Path("a.csv").write_text("My rows\ntext\nRow 0.\nText\nRow 1.\n")
    with pytest.warns(UserWarning) as caught:
        assert rows_by_source("a.csv") == {"replay": TEXTS[:2]}
    assert [str(one.message)[:26] for one in caught] == ["a.csv: the header is on li", "a.csv, line 4 repeats the "]


SCALARS = st.one_of(st.booleans(), st.integers(-9, 9), st.sampled_from([0.5, "1.50", "true", "null", "[1]", "é\n", ""]))
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner | st.none()),
    max_leaves=5,
)


@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(1, 40), st.sampled_from([None, 1]))
def test_any_json_comes_back_with_its_types_however_it_is_chunked(values, chunk, indent):
    rows = [{"answer": value} for value in values]
    Path("a.json").write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_CHUNK_CHARACTERS", chunk)
        assert json.dumps(list(load_rows("a.json"))) == json.dumps(rows)


def test_a_float_that_datasets_would_round_gives_a_warning():
    with pytest.warns(UserWarning, match=r"\['answer'\] need the JSON type"):
        load_rows(write("a.jsonl", [{"answer": 0.3}, {"answer": "a"}]))


@pytest.mark.parametrize("name", ["large.jsonl", "large.csv"])
def test_a_large_file_is_memory_mapped(name, monkeypatch):
    monkeypatch.setattr(arrow, "_MAX_CHARACTERS_IN_MEMORY", 100_000)
    texts = [f"{number:05}" * 1000 for number in range(4_000)]
    Path(name).write_text(
        "\n".join(["text", *texts] if "csv" in name else (json.dumps({"text": text}) for text in texts))
    )
    tracemalloc.start()
    rows = load_rows(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path(name).stat().st_size / 2 and rows.cache_files and list(rows["text"]) == texts
    Path(name).write_text(Path(name).read_text().replace("03999", "xxxxx"))  # The same size, and perhaps the same time.
    assert load_rows(name)[-1]["text"].startswith("xxxxx")
