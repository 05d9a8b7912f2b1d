"""With no option set, data is read as it was meant, or refused with the row that is unclear."""

import gzip
import json
import os
import random

import pytest
import tiny_models
import transformers
from tiny_models import VOCABULARY, prepare

from autofit.builtin.base import trainable_of
from autofit.builtin.task_choice import choose_task
from autofit.data.files import open_table
from autofit.description import Description
from autofit.devices.cpu import Cpu
from autofit.errors import BadInput
from autofit.facts import ModelFacts
from autofit.hardware.budget import Budget
from autofit.job import Job, make_job
from autofit.models.config import load_config
from autofit.report import page, words
from autofit.result import SearchResult
from autofit.samples.sizing import sized_for
from autofit.setup import Setup, Workload
from autofit.source import folders_stamp, locate
from autofit.tasks import encoding

CLASSES, TAGS = "sequence-classification", "token-classification"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return tiny_models.save("masked-lm", tmp_path_factory.mktemp("bert"))


def workload_of(model, task, **fields):
    return Workload(**{"model": str(model), "task": task, "seq_len": 16, "loss_on": "assistant", **fields})


def samples(rows, workload):
    """As a search sizes them, and its export then reads them."""
    workload = sized_for(rows, Job(model=workload.model, seq_len=workload.seq_len), workload)[0]
    return prepare(rows, workload, load_config(workload))


def table(**columns):
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


TEXTS, VERDICTS = ["red cat", "the dog", "blue bird is good"], ["good", "bad", "good"]
WORDS, MARKS = [text.split() for text in TEXTS], [["O", "A"], ["O", "A"], ["O", "A", "O", "O"]]


def task_for(kind, rows, column=None):
    workload = Workload(model=str(tiny_models.__file__), task="", seq_len=0, text_column=column)
    return choose_task(workload, tiny_models.config(kind), None, open_table(rows))[0].name


@pytest.mark.parametrize(
    ("rows", "column", "task"),
    [
        (table(id=[1, 2, 3], text=TEXTS, label=VERDICTS), None, CLASSES),
        (table(remark=TEXTS, Sentiment=VERDICTS), None, CLASSES),
        (table(text=TEXTS, score=[0.5, 1.5, 2]), None, CLASSES),
        (table(premise=TEXTS, hypothesis=TEXTS, label=[0, 1, 2]), None, CLASSES),
        (table(title=TEXTS, body=TEXTS, label=VERDICTS), "body", CLASSES),
        (table(title=TEXTS, body=TEXTS, label=VERDICTS), "title,body", CLASSES),
        (table(body=TEXTS, stars=[1, 2, 5]), "body,stars", CLASSES),
        (table(input_ids=[[5, 6]] * 3, label=[0, 1, 0]), None, CLASSES),
        (table(tokens=WORDS, ner_tags=MARKS), None, TAGS),
        (table(text=TEXTS, labels=[" ".join(marks) for marks in MARKS]), None, TAGS),
        (table(text=TEXTS), None, "masked-lm"),
        (table(text=TEXTS, title=["a", "b", "c"], source=["web"] * 3, doc_id=[1, 2, 3]), None, "masked-lm"),
        (table(title=TEXTS, body=TEXTS), "title,body", "masked-lm"),
    ],
)
def test_an_encoders_task_follows_the_data(rows, column, task):
    assert task_for("masked-lm", rows, column) == task


@pytest.mark.parametrize(
    ("kind", "rows", "flags"),
    [
        ("masked-lm", table(text=TEXTS, stars=[1, 2, 5]), f"--task {CLASSES} --text-column text,stars"),
        ("masked-lm", table(text=TEXTS, topic=VERDICTS), f"--task {CLASSES} --text-column text,topic"),
        ("masked-lm", table(tokens=WORDS, entities=MARKS), f"--task {TAGS} --text-column tokens,entities"),
        ("masked-lm", table(text=TEXTS, target=["the cat " * 9] * 3), f"--task {CLASSES}"),
        ("causal-lm", table(text=TEXTS, label=VERDICTS), f"--task {CLASSES}"),
    ],
)
def test_an_unclear_task_is_asked_for(kind, rows, flags):
    with pytest.raises(BadInput, match=f"task is unclear.*{flags} .*--task {kind}"):
        task_for(kind, rows)


def test_a_decoder_trains_on_the_text_that_is_named_or_has_only_metadata():
    assert task_for("causal-lm", table(text=TEXTS, label=VERDICTS), "text") == "causal-lm"
    assert task_for("causal-lm", table(prompt=TEXTS, response=TEXTS, intent=VERDICTS)) == "causal-lm"
    assert task_for("causal-lm", table(text=TEXTS, score=[1, 2, 3])) == "causal-lm"


def test_a_task_that_nobody_chose_does_not_train_on_labelled_data(bert):
    rows, workload = table(text=TEXTS, label=VERDICTS), workload_of(bert, "masked-lm")
    assert len(trainable_of(workload).dataset(rows)) == 3
    with pytest.raises(BadInput, match=f"data for {CLASSES}.*search again"):
        trainable_of(workload.replace(default_task=True)).dataset(rows)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1, 2, -1], "row 4: the label -1 often marks a row with no label"),
        ([-999, 1, 2], "row 1: the label -999 often marks"),
        ([0, 1, 2, 999], "row 4: the label 999 is far from the others"),
        ([1, 19991231, 2], "row 2: the label 19991231 is far"),
        *[(["up", "down", word], "row 3.*missing value") for word in ("n/a", "NA", "NULL", "#REF!", "?")],
        (["up", "nan"], "row 2.*missing value"),
        (["up", "['up', 'down']"], "row 2.*several labels"),
        (["[0 1]", "[1 0]"], "row 1.*several labels"),
        (["up", "left|up"], "row 2.*joins several labels"),
        (["a; b", "b; a"], "row 2.*joins several labels"),
    ],
)
def test_a_label_that_is_no_class_is_refused_with_its_row(bert, labels, message):
    with pytest.raises(BadInput, match=message):
        samples(table(text=["cat"] * len(labels), label=labels), workload_of(bert, CLASSES))


@pytest.mark.parametrize(
    ("labels", "overrides", "numbers"),
    [
        ([-1, 0, 1], {"num_labels": 3}, [0, 1, 2]),
        (["EU", "NA"], {"num_labels": 2}, [0, 1]),
        ([-2, -1, 0, 1], {}, [0, 1, 2, 3]),
        ([0, 4], {}, [0, 4]),
        ([0, 500, 1000], {}, [0, 1, 2]),
        (["+", "-"], {}, [0, 1]),
        (["Arts, crafts", "[other]", "none"], {}, [0, 1, 2]),
    ],
)
def test_labels_that_are_meant_are_kept(bert, labels, overrides, numbers):
    rows = table(text=["cat"] * len(labels), label=labels)
    assert [
        row["labels"] for row in samples(rows, workload_of(bert, CLASSES, overrides=overrides))
    ] == numbers


def test_totals_under_a_table_are_no_samples(bert, tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text('text,score\nAverage,0.5\ncat,1.5\nSubtotal,2\ndog,2.5\nTOTAL:,"4,5"\nAverage,1.5\n')
    found = samples(path, workload_of(bert, CLASSES))
    assert [row["labels"] for row in found] == [0.5, 1.5, 2.5]
    assert f"Rows of totals are left out (3 rows, the first at {path}, line 4)." in found.notes


def turns(*pairs):
    return {"messages": [{"role": role, "content": text} for role, text in pairs]}


@pytest.mark.parametrize(
    "empty",
    [{"prompt": "", "completion": "bad"}, {"completion": "bad"}, turns(("user", " "), ("assistant", "bad"))],
)
def test_a_row_with_an_empty_prompt_is_left_out(tiny_gpt2, empty):
    found = samples([{"prompt": "cat", "completion": "good"}, empty], workload_of(tiny_gpt2, "causal-lm"))
    assert len(found) == 1 and "Rows with an empty prompt are left out (the dataset, row 2)." in found.notes


def test_a_role_must_be_known_to_autofit_or_to_the_template(tiny_gpt2, tmp_path):
    rows = [turns(("usr", "cat"), ("assistant", "good"))]
    with pytest.raises(BadInput, match="row 1: the role 'usr' is none of"):
        samples(rows, workload_of(tiny_gpt2, "causal-lm"))
    tiny_models.save("causal-lm", tmp_path)
    template = "{% for m in messages %}{{ 'red' if m['role'] == 'usr' }} {{ m.content }} {% endfor %}"
    (tmp_path / "chat_template.jinja").write_text(template)
    assert samples(rows, workload_of(tmp_path, "causal-lm"))[0]["input_ids"][0] == VOCABULARY["red"]


@pytest.mark.parametrize("count", [13, 14, 15, 16, 17, 32, 33, 3000])
@pytest.mark.parametrize("task", ["causal-lm", "masked-lm"])
def test_long_text_is_split_and_none_is_lost(tiny_gpt2, bert, monkeypatch, task, count):
    monkeypatch.setattr(encoding, "BATCH_CHARS", 100)
    text = random.Random(count).choices(tiny_models.ANIMALS, k=count)
    workload, rows = workload_of(bert if task == "masked-lm" else tiny_gpt2, task), [{"text": " ".join(text)}]
    found = prepare(rows, workload, load_config(workload))
    pieces, expected = [row["input_ids"] for row in found._file], [VOCABULARY[word] for word in text]
    assert all(2 <= len(ids) <= 16 for ids in pieces)
    assert len(pieces) == sized_for(rows, Job(model="", seq_len=16), workload)[1].samples
    if task == "masked-lm":
        assert {(ids[0], ids[-1]) for ids in pieces} == {(VOCABULARY["[BOS]"], VOCABULARY["[EOS]"])}
        assert [token for ids in pieces for token in ids[1:-1]] == expected
    else:
        assert [token for ids in pieces for token in ids] == [*expected, VOCABULARY["[EOS]"]]


def test_only_the_terminal_shows_a_sample(bert, tmp_path):
    (tmp_path / "a.csv").write_text("green fish\ntext,label\nblack bird,0\nblack bird,1\n")
    workload, data, _, notes = sized_for(tmp_path / "a.csv", Job(model=""), workload_of(bert, CLASSES))
    sent = Description(workload=workload, facts=ModelFacts(), data=data).model_dump(mode="json")
    data = Description.model_validate(sent).data
    result = SearchResult(
        budget=Budget(), workload=workload, data=data, notes=notes, best=None, candidates=[]
    )
    assert "black bird" in words.data_words(result, None)
    for text in (json.dumps(result.to_dict()), page.report_page(result), page.notebook_table(result)):
        assert "above the header" in text and "black bird" not in text and "green fish" not in text


@pytest.fixture
def whisper(tmp_path):
    """A multilingual one with two languages, whose words are single letters."""
    marks = ["endoftext", "startoftranscript", "en", "zh", "translate", "transcribe", "notimestamps"]
    vocabulary = {token: at for at, token in enumerate([*"abc", *(f"<|{mark}|>" for mark in marks)])}
    tiny_models.save("speech-seq2seq", tmp_path, decoder_start_token_id=4, eos_token_id=3)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).unlink()
    transformers.WhisperTokenizer(vocabulary, []).save_pretrained(tmp_path)
    transformers.GenerationConfig(
        decoder_start_token_id=4,
        eos_token_id=3,
        is_multilingual=True,
        lang_to_id={"<|en|>": 5, "<|zh|>": 6},
        task_to_id={"translate": 7, "transcribe": 8},
        no_timestamps_token_id=9,
    ).save_pretrained(tmp_path)
    return tmp_path


def test_whisper_trains_on_the_prompt_that_it_generates_from(whisper, tmp_path):
    rows = [{"audio": tiny_models.write_tone(tmp_path / "a.wav", 400), "text": "ab"}]
    workload = workload_of(whisper, "speech-seq2seq", target_len=8)
    for language, message in ((None, "--language de"), ("klingon", "not one of"), ("de", "not among")):
        with pytest.raises(BadInput, match=message):
            trainable_of(workload.replace(language=language)).dataset(rows)
    program = trainable_of(workload.replace(language="chinese"))
    batch = program.collate([program.dataset(rows)[0]], None)
    assert batch["labels"].tolist() == [[6, 8, 9, 0, 1, 3]]

    saved = tmp_path / "saved"
    program.load(Setup(), Cpu(Budget())).save_pretrained(saved)
    program.processor.save_pretrained(saved)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(saved)
    assert (model.generation_config.language, model.generation_config.task) == ("zh", "transcribe")
    made = model.generate(batch["input_features"], max_new_tokens=1, return_dict_in_generate=True)
    assert made["sequences"][0, :4].tolist() == [4, 6, 8, 9]
    assert trainable_of(workload.replace(model=str(saved))).dataset(rows)[0]["labels"][:4] == [4, 6, 8, 9]


def test_a_translation_model_trains_and_generates_in_the_given_languages(tmp_path):
    tiny_models.config("seq2seq").save_pretrained(tmp_path)
    vocabulary = {token: at for at, token in enumerate(["<s>", "<pad>", "</s>", "<unk>", *"▁abcde"])}
    tokenizer = transformers.NllbTokenizer(
        vocabulary, [], extra_special_tokens=["eng_Latn", "deu_Latn", "fra_Latn"]
    )
    tokenizer.save_pretrained(tmp_path)
    german, french = tokenizer.convert_tokens_to_ids(["deu_Latn", "fra_Latn"])
    rows, workload = [{"source": "a", "target": "b"}], workload_of(tmp_path, "seq2seq", has_weights=False)
    with pytest.raises(BadInput, match=r"--language SOURCE,TARGET.*deu_Latn"):
        trainable_of(workload).dataset(rows)
    program = trainable_of(workload.replace(language="deu_latn,fra_latn"))
    sample = program.dataset(rows)[0]
    assert (sample["input_ids"][0], sample["labels"][0]) == (german, french)
    assert program.load(Setup(), Cpu(Budget())).generation_config.forced_bos_token_id == french


def test_the_stamp_of_a_model_changes_with_any_file_of_its_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "additional_chat_templates").mkdir()
    source = locate(str(tmp_path))
    stamps = [folders_stamp(source)]
    for name, text in [
        ("chat_template.jinja", "a"),
        ("chat_template.jinja", "ab"),
        ("additional_chat_templates/a", ""),
    ]:
        (tmp_path / name).write_text(text)
        stamps.append(folders_stamp(source))
    assert len(set(stamps)) == 4 and folders_stamp(source) == stamps[-1]


def test_a_file_name_that_is_not_utf8_is_read_and_reported(tiny_gpt2, tmp_path):
    path = tmp_path / os.fsdecode(b"r\xe9sum\xe9.csv.gz")
    path.write_bytes(gzip.compress(b"A title\ntext,page\nred cat,1\n"))
    workload, data, _, notes = sized_for(path, Job(model=""), workload_of(tiny_gpt2, "causal-lm"))
    result = SearchResult(
        budget=Budget(), workload=workload, data=data, notes=notes, best=None, candidates=[]
    )
    assert SearchResult.model_validate(json.loads(json.dumps(result.to_dict()))).data.path == str(path)
    assert "r\ufffdsum\ufffd.csv".encode() in page.report_page(result).encode()
    assert words.commands(result, "out")[0][1].endswith(r"r\xe9sum\xe9.csv.gz'")


def test_a_job_file_can_name_norwegian():
    assert make_job("whisper", {"language": False}).language == "no"


def test_a_table_that_a_spreadsheet_saved_as_text_is_a_table(tmp_path):
    (path := tmp_path / "sheet.txt").write_text("Text\tLabel\r\nthe cat\tgood\r\n", "utf-16", newline="")
    assert [row for _, row in open_table(path, {"text", "label"}).records()] == [
        {"Text": "the cat", "Label": "good"}
    ]
    path.write_text("text\tis a word\nlabel\tis one too\n")
    assert len(list(open_table(path, {"text", "label"}).records())) == 2
