import bz2
import gzip
import json
import lzma
import random
import tracemalloc
import zipfile

import datasets
import pandas
import pyarrow
import pytest

from autofit.data import json_files, limits
from autofit.data.files import has_validation_split, open_table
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
    "lines.jsonl.zst": pyarrow.compress(LINES.encode(), "zstd", asbytes=True),
    "table.csv.bz2": bz2.compress(CSV.encode()),
    "lines.jsonl.xz": lzma.compress(LINES.encode()),
    "arrays.json": json.dumps(ROWS[:1]) + json.dumps(ROWS[1:]),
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


def test_two_stray_quotes_do_not_swallow_the_rows_between(tmp_path):
    texts = ['"a lid', "bent", 'about 9"', "fine"]
    content = "text\tlabel\n" + "".join(f"{text}\t{at}\n" for at, text in enumerate(texts))
    assert [row["text"] for row in read(tmp_path / "a.tsv", content)] == texts
    for name, mark in (("b.tsv", "\t"), ("b.csv", ",")):
        letter = f'text{mark}label\n"Dear Jo,\nthanks"{mark}1\n'
        assert read(tmp_path / name, letter) == [{"text": "Dear Jo,\nthanks", "label": "1"}]


def test_a_header_may_be_as_wide_as_the_limit(tmp_path):
    names = [*(f"measurement_number_{at}" for at in range(9998)), "text", "label"]
    (row,) = read(tmp_path / "a.csv", ",".join(names) + "\n" + "0," * 9998 + "cat,good\n")
    assert list(row) == names and (row["text"], row["label"]) == ("cat", "good")


@pytest.mark.parametrize("plain_rows", [0, 60_000])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Příliš žluťoučký kůň úpěl ďábelské ódy"),
        ("cp1251", "Сегодня очень хорошая погода"),
        ("cp1252", "Die Größe der Tür ist schön für 5 €"),
        ("cp932", "今日はとても良い天気です"),
        ("gb18030", "今天的天气非常好我们去公园"),
        ("utf-8", "déjà vu"),
    ],
)
def test_any_encoding_is_read_and_named_however_late_it_shows(tmp_path, encoding, text, plain_rows):
    content = "a plain line\n" * plain_rows + text
    assert read(tmp_path / "a.txt", content.encode(encoding))[-1] == {"text": text}
    assert (f"read as {encoding}." in "".join(open_table(tmp_path / "a.txt").notes)) == (encoding != "utf-8")


BROKEN = {
    "wide.csv": ("text,label\na,b\none, two,b\n", "line 3 has 3 cells.*double quotes"),
    "quote.csv": ('text,label\na,b\n"open,b\nc,d\n', "line 3: a quoted cell"),
    "twice.csv": ("text,text\na,b\n", "two columns are named text"),
    "empty.csv": ("", "no header"),
    "binary.csv": (bytes(range(256)), "is not plain text"),
    "joined.txt": ("é\n".encode() * 100_000 + "é\n".encode("cp1252"), "not all in one encoding"),
    "stray.csv": ('text,label\nok,no\n"a lid,yes\nbent,no\nabout 9",yes\n', "line 3: a quote mark.*line 5"),
    "stray-last.csv": ('label,text\nyes,"a lid\nno,bent\nyes,about 9"\n', "line 2: a quote mark.*line 4"),
    "columns.csv": (",".join(f"c{at}" for at in range(10_001)) + "\n1\n", "line 1.*10,000 columns"),
    "python.jsonl": ('{"text": "a"}\n{\'text\': 1}\n', "line 2.*not valid JSON"),
    "numbers.jsonl": ('{"text": "a"}\n7\n', "line 2: 7 is not a sample"),
    "short.json": ('[{"text": "a"},\n{"text": "b"}', "cut short"),
    "short.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "cannot be read"),
    "deep.json": ('{"text": ' + "[" * 101 + "1" + "]" * 101 + "}\n{}", "limit is 100 levels"),
    "deeper.json": ("[" * 100_000, "limit is 100 levels"),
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


def peak_of(work):
    tracemalloc.start()
    result, peak = work(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return result, peak


@pytest.mark.parametrize("orient", ["records", "columns", "split", "table", "index"])
def test_every_layout_of_pandas_is_streamed(tmp_path, monkeypatch, orient):
    monkeypatch.setattr(json_files, "_CHUNK", 4099)
    path = tmp_path / "large.json"
    frame = pandas.DataFrame({"text": "é word " * 200, "n": range(2000)})
    frame.to_json(path, orient=orient)
    table = open_table(path)
    total, peak = peak_of(
        lambda: sum(row["n"] * (row["text"] == frame.text[0]) for _, row in table.records())
    )
    assert total == sum(range(2000))
    assert peak < path.stat().st_size / 10


def test_a_huge_line_comes_in_pieces_that_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("autofit.data.text_files.PIECE_CHARS", 5000)
    line, path = " ".join(['say "é"'] * 600_000), tmp_path / "book.txt"
    path.write_text(f"{line}\nafter")
    table = open_table(path)
    *pieces, last = table.records()
    assert "".join(row["text"] for _, row in pieces) == line
    assert last == (f"{path}, line 2", {"text": "after"})
    assert peak_of(lambda: sum(1 for _ in table.records()))[1] < path.stat().st_size / 10


def test_a_value_over_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SAMPLE_BYTES", 400_000)
    monkeypatch.setattr(json_files, "_CHUNK", 1000)
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": 'a "]}" \\', "more": [[1]] * 100_000}))

    def refused():
        with pytest.raises(BadInput, match="over the limit"):
            read(tmp_path / "a.jsonl")

    assert peak_of(refused)[1] < 6 * 400_000


SIZED = {
    "cell.csv": lambda size: "text\n" + "a" * size,
    "cells.csv": lambda size: "text,label\n" + ",".join(['"' + "a\n" * (size // 4) + '"'] * 2),
    "string.jsonl": lambda size: "\n" + json.dumps({"text": "a" * size}),
    "letters.jsonl": lambda size: "\n" + json.dumps({"text": "字" * (size // 3)}, ensure_ascii=False),
    "list.jsonl": lambda size: "\n" + json.dumps({"tokens": ["a"] * (size // 5)}),
    "turns.json": lambda size: "\n" + json.dumps([{"role": "user", "content": "a" * 69}] * (size // 100)),
}


@pytest.mark.parametrize("name", SIZED)
def test_the_limit_on_a_sample_holds_from_both_sides(tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_SAMPLE_BYTES", 2000)
    monkeypatch.setattr(json_files, "_CHUNK", 100)
    assert len(read(tmp_path / name, SIZED[name](1950))) == 1
    with pytest.raises(BadInput, match="line 2: one sample is over the limit"):
        read(tmp_path / name, SIZED[name](2100))


@pytest.mark.parametrize("seed", range(25))
def test_random_tables_read_back_from_every_format(tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    monkeypatch.setattr(json_files, "_CHUNK", draw.randint(1, 40))
    pieces = [
        "a",
        "é",
        "字",
        "😀",
        '"',
        "\\",
        ",",
        ";",
        "\t",
        "\n",
        " ",
        "{",
        "]",
        ":",
        "null",
        "1e5",
        "\u2028",
    ]

    def word():
        return "x" + "".join(draw.choices(pieces, k=draw.randint(0, 30))) + "x"

    rows = [{"text": word(), "label": word()} for _ in range(draw.randint(1, 9))]
    frame, encoding = pandas.DataFrame(rows), draw.choice(["utf-8", "utf-8-sig", "utf-16"])
    options = {"force_ascii": draw.random() < 0.5, "indent": draw.choice([0, 2])}
    texts = {
        f"{orient}.json": frame.to_json(orient=orient, **options)
        for orient in ("records", "columns", "split", "index")
    }
    texts["a.jsonl"] = frame.to_json(orient="records", lines=True, force_ascii=options["force_ascii"])
    texts["a.csv"] = frame.to_csv(index=False, sep=draw.choice(",;\t"))
    for name, text in texts.items():
        assert (
            read(tmp_path / name, text.replace("\n", draw.choice(["\n", "\r\n"])).encode(encoding)) == rows
        ), name
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=draw.randint(1, 4))
    frame.to_feather(tmp_path / "a.arrow")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.arrow") == rows


@pytest.mark.parametrize("seed", range(5))
def test_damaged_files_are_read_or_refused_and_never_crash(tmp_path, seed):
    draw = random.Random(seed)
    pandas.DataFrame(ROWS).to_parquet(tmp_path / "a.parquet")
    refusals = []
    for name, content in {**SAVED, "a.parquet": (tmp_path / "a.parquet").read_bytes()}.items():
        damaged = bytearray(content.encode() if isinstance(content, str) else content)
        damaged[draw.randrange(len(damaged))] = draw.choice(b'"[]{},:\\\n\xff0')
        try:
            read(tmp_path / name, bytes(damaged[: draw.choice([None, len(damaged) // 2])]))
        except BadInput as error:
            refusals.append(name in str(error))
    assert refusals and all(refusals)


def test_a_line_keeps_its_indentation(tmp_path):
    assert read(tmp_path / "a.txt", "if a:\n\tb \n") == [{"text": "if a:"}, {"text": "\tb"}]
    assert read(tmp_path / "a.csv", 'text,label\n"  b\n  c",1\n')[0]["text"] == "  b\n  c"


def test_a_list_of_turns_is_one_sample(tmp_path):
    turns = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]
    assert read(tmp_path / "a.jsonl", f"{json.dumps(turns)}\n" * 2) == [{"messages": turns}] * 2
    assert read(tmp_path / "b.json", json.dumps([turns] * 2)) == [{"messages": turns}] * 2
    one = {"messages": turns, "tools": [{"name": "a"}, {"name": "b"}]}
    assert read(tmp_path / "c.json", json.dumps(one)) == [one]


def fill(folder, names):
    """Each file holds one row, which is its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) if ".json" in name else name)


@pytest.mark.parametrize(
    ("taken", "others", "left_out"),
    [
        (["news.train.txt"], ["news.test.txt"], True),
        (["data/train-0.jsonl", "data/train-1.jsonl"], ["README.md", ".git/a.txt", "Thumbs.db"], False),
        (["Train/a.jsonl"], ["Test/a.jsonl"], True),
        (["rows.jsonl"], ["metadata.json"], True),
        (["a.md", "notes/b.txt", "trainers.txt", "training_diary.txt"], [], False),
        (["a.jsonl", "b.jsonl"], ["held_test.jsonl", "run.py"], True),
    ],
)
def test_a_folder_gives_its_training_files_and_names_the_rest(tmp_path, taken, others, left_out):
    fill(tmp_path, taken + others)
    table = open_table(tmp_path)
    assert sorted(row["text"] for _, row in table.records()) == taken
    assert [name in "".join(table.notes) for name in others] == [left_out] * len(others)


def test_evaluation_takes_the_held_out_split(tmp_path):
    fill(tmp_path, ["train.jsonl", "val.jsonl", "test.jsonl"])
    assert [row for _, row in open_table(tmp_path, held_out=True).records()] == [{"text": "val.jsonl"}]


@pytest.mark.parametrize(
    ("other", "is_validation"),
    [
        ("validation.jsonl", True),
        ("dev/a.jsonl", True),
        ("eval.json", True),
        ("test.jsonl", False),
        ("eval.py", False),
        ("dev_notes.txt", False),
    ],
)
def test_a_validation_split_is_found_and_not_called_left_out(tmp_path, other, is_validation):
    fill(tmp_path, ["train.jsonl", other])
    assert has_validation_split(tmp_path) == is_validation
    assert (other in "".join(open_table(tmp_path).notes)) != is_validation


def test_other_data_with_splits_has_a_validation_split_too(tmp_path):
    rows = datasets.Dataset.from_list(ROWS)
    assert has_validation_split(datasets.DatasetDict(train=rows, validation=rows))
    assert not has_validation_split(datasets.DatasetDict(validation=rows))
    (tmp_path / "a.json").write_text(json.dumps({"train": ROWS, "dev": ROWS[:1]}))
    assert has_validation_split(tmp_path / "a.json")


def test_a_dataset_card_says_which_files_are_which(tmp_path):
    fill(tmp_path, ["a.jsonl", "b.jsonl"])
    splits = "".join(
        f"  - split: {split}\n    path: {name}\n"
        for split, name in [("train", "b.jsonl"), ("test", "a.jsonl")]
    )
    (tmp_path / "README.md").write_text(
        f"---\nconfigs:\n- config_name: default\n  data_files:\n{splits}---\n"
    )
    assert read(tmp_path) == [{"text": "b.jsonl"}]


def test_patterns_and_the_formats_that_only_datasets_reads(tmp_path):
    fill(tmp_path, ["a/1.jsonl", "b/2.jsonl", "b/3.txt"])
    assert read(tmp_path / "**" / "*.jsonl") == [{"text": "a/1.jsonl"}, {"text": "b/2.jsonl"}]
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("rows.jsonl", LINES)
    assert read(tmp_path / "all.zip") == ROWS


def test_a_column_that_only_a_late_row_has_is_found(tmp_path):
    read(tmp_path / "a.jsonl", LINES * 100 + '{"text": "a", "context": "b"}')
    assert list(open_table(tmp_path / "a.jsonl").examples) == ["text", "label", "context"]
