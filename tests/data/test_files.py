import gzip
import json
import tracemalloc

import datasets
import pytest

from autofit.data import text_files
from autofit.data.files import open_table
from autofit.errors import BadInput

ROWS = [{"text": "café, noir", "label": "NA"}, {"text": "007", "label": "b"}]
CSV = 'text,label\n"café, noir",NA\n007,b\n'
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def read(path, content=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row for _, row in open_table(path, {"text", "label"}).records()]


SAVED = {
    "clean.csv": CSV,
    "UPPER.CSV": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "utf16-unmarked.csv": CSV.encode("utf-16-le"),
    "windows.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "semicolons.csv": "text;label\ncafé, noir;NA\n;\n\n007;b\n",
    "hint.csv": "sep=|\ntext|label\ncafé, noir|NA\n007|b",
    "title.csv": "My export,\n\n" + CSV,
    "spaces.csv": ' text , label,\n "café, noir", NA,\n007, b,\n',
    "tabs.tsv": "text\tlabel\ncafé, noir\tNA\n007\tb\n",
    "lines.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "lines.json": LINES,
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({"text": {"0": "café, noir", "1": "007"}, "label": {"0": "NA", "1": "b"}}),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    assert read(tmp_path / name, SAVED[name]) == ROWS


def test_commas_and_quotes_that_are_text(tmp_path):
    assert read(tmp_path / "a.csv", "text\none, two\n") == [{"text": "one, two"}]
    assert read(tmp_path / "a.tsv", 'text\tlabel\n"No" he said\t1\n') == [
        {"text": '"No" he said', "label": "1"}
    ]
    assert read(tmp_path / "a.txt", "one, two\r\n \r\nNA") == [{"text": "one, two"}, {"text": "NA"}]


BROKEN = {
    "wide.csv": ("text,label\na,b\none, two,b\n", "line 3 has 3 cells.*double quotes"),
    "quote.csv": ('text,label\na,b\n"open,b\nc,d\n', "line 3: a quoted cell"),
    "twice.csv": ("text,text\na,b\n", "two columns are named text"),
    "empty.csv": ("", "no header"),
    "russian.csv": ("text\nжизнь\n".encode("cp1251"), "line 2 is not UTF-8"),
    "python.jsonl": ('{"text": "a"}\n{\'text\': 1}\n', "line 2.*not valid JSON"),
    "numbers.jsonl": ('{"text": "a"}\n7\n', "line 2: 7 is not a sample"),
    "short.json": ('[{"text": "a"},\n{"text": "b"}', "cut short"),
    "short.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "cannot be read"),
    "fake.parquet": ("text", "cannot be read"),
    "book.xlsx": ("PK", "no known extension"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_broken_files_name_the_cause(tmp_path, name):
    content, message = BROKEN[name]
    with pytest.raises(BadInput, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("name", ["train.jsonl", "data/train.CSV", "./corpus", "/no/such/folder"])
def test_a_missing_path_is_not_looked_up_on_the_hub(name):
    with pytest.raises(BadInput, match="does not exist"):
        open_table(name)


def test_hub_ids_take_a_subset_and_give_the_train_split(monkeypatch):
    splits = datasets.DatasetDict(test=datasets.Dataset.from_list([]), train=datasets.Dataset.from_list(ROWS))
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("someone/glue", "sst2"): splits}[name])
    assert [row for _, row in open_table("someone/glue:sst2").records()] == ROWS


def test_parquet_saved_datasets_and_shards(tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk(tmp_path / "saved")
    for name in ("train-0", "train-1", "test-0"):
        dataset.to_parquet(tmp_path / "shards" / f"{name}.parquet")
    assert read(tmp_path / "saved") == ROWS
    assert read(tmp_path / "shards") == ROWS * 2


def test_a_large_json_array_is_streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_CHUNK", 4099)
    path = tmp_path / "large.json"
    path.write_text(json.dumps([{"text": "é word " * 50, "n": n, "ok": True} for n in range(5000)]))
    tracemalloc.start()
    total = sum(row["n"] for _, row in open_table(path).records())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == sum(range(5000))
    assert peak < path.stat().st_size / 10
