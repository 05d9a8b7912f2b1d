import functools
import json

import datasets
import numpy as np
import pytest
import tiny_models
import transformers
from tiny_models import VOCABULARY, prepare

from autofit.builtin.base import trainable_of
from autofit.description import DataProfile
from autofit.errors import BadInput
from autofit.models.processor import load_processor
from autofit.samples.profile import Measurement
from autofit.setup import Workload
from autofit.tasks import TASKS

CLASSIFY = "sequence-classification"
TURNS = [{"role": "user", "content": "cat"}, {"role": "assistant", "content": "good"}]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = functools.cache(lambda task: tiny_models.save(task, tmp_path_factory.mktemp(task)))

    def make(task, column=None, **overrides):
        workload = Workload(model=str(folder(task)), task=task, seq_len=12, target_len=4, text_column=column)
        return workload, tiny_models.config(task, **overrides)

    return make


def profile(data, workload, config):
    return (
        Measurement(data, workload, config)
        .profile(workload)[0]
        .replace(percentiles=(), tokens=0, target_tokens=0, example=())
    )


def ids(text):
    return [VOCABULARY[word] for word in text.split()]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("causal-lm", {"samples": 85, "longest": 16, "split": 21, "column": "text"}),
        ("masked-lm", {"samples": 85, "longest": 17, "split": 21, "column": "text"}),
        (CLASSIFY, {"longest": 17, "cut": 21, "column": "text", "labels": 2, "label_names": ("bad", "good")}),
        (
            "token-classification",
            {"longest": 17, "cut": 21, "column": "tokens", "labels": 2, "label_names": ("ANIMAL", "O")},
        ),
        ("seq2seq", {"longest": 16, "longest_target": 3, "cut": 21, "column": "source"}),
        (
            "image-classification",
            {"longest": 0, "column": "image", "labels": 2, "label_names": ("bad", "good")},
        ),
        ("speech-seq2seq", {"longest": 0, "longest_target": 3, "column": "audio"}),
    ],
)
def test_each_task_trains_from_a_file(job, tmp_path, capsys, name, expected):
    (workload, config), task = job(name), TASKS[name]
    path = tiny_models.write_data(name, tmp_path)
    capsys.readouterr()
    expected = DataProfile(**{"samples": 64, **expected})
    assert profile(path, workload, config) == expected
    dataset = prepare(path, workload, config)
    assert capsys.readouterr().out == ""
    assert prepare(dataset, workload, config) is dataset
    assert profile(dataset, workload, config).samples == expected.samples
    trainer = transformers.Trainer(
        getattr(transformers, task.auto_class).from_pretrained(workload.model),
        transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no", report_to=[]),
        data_collator=lambda rows: task.collate(rows, config, workload),
        train_dataset=dataset,
    )
    assert 0 < trainer.train().training_loss < 10


@pytest.mark.parametrize(
    ("row", "column", "text"),
    [
        ({"id": 1, " Text ": "red cat"}, None, "red cat"),
        ({"id": "a1", "poem": "red cat"}, None, "red cat"),
        ({"a": "red", "b": {"c": "cat"}}, "B.c, a", "cat red"),
        ({"instruction": "the", "input": "", "output": "cat"}, None, "the cat"),
        ({"messages": TURNS}, None, "user : cat assistant : good"),
        ({"messages": json.dumps(TURNS)}, None, "user : cat assistant : good"),
        ({"conversations": [{"from": "human", "value": "cat"}]}, None, "user : cat"),
    ],
)
def test_text_and_chat_columns(job, row, column, text):
    assert prepare([row], *job("causal-lm", column))[0] == {"input_ids": ids(f"{text} [EOS]")}


def test_a_chat_template_writes_its_own_special_tokens(job, tmp_path):
    workload, config = job("causal-lm")
    tokenizer = load_processor(workload)
    tokenizer.chat_template = "{% for turn in messages %}[BOS] {{ turn.content }} {% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    dataset = prepare([{"messages": TURNS}], workload.replace(model=str(tmp_path)), config)
    assert dataset[0]["input_ids"] == ids("[BOS] cat [BOS] good")


@pytest.mark.parametrize(
    ("labels", "overrides", "numbers", "count"),
    [
        (["good", "bad", "NA"], {"num_labels": 3}, [2, 1, 0], 3),
        (["good", "bad"], {"label2id": {"good": 0, "bad": 1}, "id2label": {0: "good", 1: "bad"}}, [0, 1], 2),
        (["1", 0, "1.0"], {}, [1, 0, 1], 2),
        ([10, 2], {}, [1, 0], 2),
        ([-1, 1], {}, [0, 1], 2),
        (["caf\u00e9", "cafe\u0301", "bar"], {}, [1, 1, 0], 2),
        (["TRUE", False], {}, [1, 0], 2),
        ([1, "0.5"], {"num_labels": 1}, [1.0, 0.5], 1),
    ],
)
def test_labels_become_numbers(job, labels, overrides, numbers, count):
    rows = [{"text": "cat", "label": label} for label in labels]
    assert [row["labels"] for row in prepare(rows, *job(CLASSIFY, **overrides))] == numbers
    assert profile(rows, *job(CLASSIFY, **overrides)).labels == count


def test_extra_classes_are_reported_by_profile_and_refused_by_prepare(job):
    rows = [{"text": "cat", "label": label} for label in "abc"]
    assert profile(rows, *job(CLASSIFY)).labels == 3
    with pytest.raises(BadInput, match="--set num_labels=3"):
        prepare(rows, *job(CLASSIFY))


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        ("causal-lm", [{"a": "cat", "b": "dog"}], "'a', 'b'.*--text-column"),
        ("causal-lm", [{"text": "cat"}, {"txt": "dog"}], "row 2 has no text"),
        ("causal-lm", [{"text": " "}], "no samples"),
        ("causal-lm", [{"messages": TURNS}, {"messages": [{"role": "user"}]}], "row 2.*not a chat turn"),
        (CLASSIFY, [{"text": "cat", "label": 1}, {"text": "dog", "label": ""}], "row 2: the label is empty"),
        (CLASSIFY, [{"red cat": "the dog", "1": "0"}], "first line may be a sample"),
        (CLASSIFY, [{"text": "cat", "label": "3,5"}], "'3,5' is unclear"),
        (CLASSIFY, [{"text": "a", "label": "Good"}, {"text": "b", "label": "good"}], "also written 'Good'"),
        (CLASSIFY, [{"text": "cat", "label": 0.5}], "num_labels=1"),
        ("token-classification", [{"tokens": ["a", "b"], "tags": [0]}], "row 1: there are 2 words but 1"),
        ("seq2seq", [{"translation": {"en": "cat", "de": "dog"}}], "--text-column SOURCE,TARGET"),
        ("image-classification", [{"image": "gone.png", "label": 0}], "row 1: the file 'gone.png'"),
        ("speech-seq2seq", [{"audio": b"noise", "text": "cat"}], "row 1.*cannot be read"),
        ("speech-seq2seq", [{"audio": np.zeros(48_000), "text": "cat"}], "lasts 3.0 s"),
    ],
)
def test_unclear_data_is_refused_with_its_place(job, task, rows, message):
    with pytest.raises(BadInput, match=message):
        prepare(rows, *job(task))


def test_whole_numbers_are_scores_only_where_one_output_is_meant(job):
    workload, config = job(CLASSIFY, num_labels=1)
    rows = [{"text": "cat", "label": 0}, {"text": "dog", "label": 1}]
    assert profile(rows, workload, config).labels == 2
    assert profile(rows, workload.replace(overrides={"num_labels": 1}), config).labels == 1


def test_rows_with_an_empty_input_are_skipped_and_counted(job):
    found = profile([{"text": "cat", "label": 0}, {"text": None, "label": 1}], *job(CLASSIFY))
    assert (found.samples, found.skipped) == (1, 1)


def test_pairs_and_tags(job):
    pair = prepare([{"premise": "cat", "hypothesis": "dog", "label": 1}], *job(CLASSIFY))[0]
    assert pair["input_ids"] == ids("[BOS] cat [EOS] dog [EOS]")
    tagged = prepare([{"tokens": "red:cat dog", "tags": "B O"}], *job("token-classification"))[0]
    assert tagged["labels"] == [-100, 0, -100, -100, 1, -100]


@pytest.mark.parametrize("row", [{"text": "cat"}, {"input_ids": ids("[BOS] cat [EOS] [PAD]")}])
def test_masking_always_scores_an_ordinary_token(job, row):
    assert prepare([row], *job("masked-lm"))[0]["labels"].tolist() == [-100, VOCABULARY["cat"], -100]


@pytest.mark.parametrize(
    "task", ["causal-lm", "masked-lm", "seq2seq", "image-classification", "speech-seq2seq"]
)
def test_a_config_alone_has_no_processor(tmp_path, task):
    config = tiny_models.config(task)
    config.save_pretrained(tmp_path)
    workload = Workload(model=str(tmp_path / "config.json"), task=task, seq_len=8)
    assert load_processor(workload) is None
    with pytest.raises(BadInput, match=r"has no (tokenizer|processor)"):
        prepare(tiny_models.write_data(task, tmp_path), workload, config)


def test_encoded_data_needs_no_tokenizer(tmp_path):
    workload, config = Workload(model=str(tmp_path), task=CLASSIFY, seq_len=2), tiny_models.config(CLASSIFY)
    rows = [
        {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "label": 2},
        {"input_ids": [5, 0, 0, 0], "attention_mask": [1, 0, 0, 0], "label": 0},
    ]
    path = tmp_path / "encoded.jsonl"
    path.write_text("\n".join(map(json.dumps, rows)))
    assert prepare(rows, workload, config) is rows
    assert [
        {name: value.tolist() for name, value in row.items()} for row in prepare(path, workload, config)
    ] == rows
    assert profile(path, workload, config) == DataProfile(
        samples=2, longest=3, longest_stored=4, cut=1, labels=3
    )


def test_an_image_folder_has_a_class_per_subfolder(job, tmp_path):
    for colour in ("red", "blue"):
        (tmp_path / "train" / colour).mkdir(parents=True)
        tiny_models.write_image(tmp_path / "train" / colour / "one.PNG", colour)
    dataset = prepare(tmp_path, *job("image-classification"))
    assert [(row["labels"], row["pixel_values"][:, 0, 0].tolist()) for row in dataset] == [
        (0, [-1, -1, 1]),
        (1, [1, -1, -1]),
    ]


def test_audio_reads_alike_in_every_form(job, tmp_path):
    path = tiny_models.write_tone(tmp_path / "tone.wav", 800)
    other_rate = tiny_models.write_tone(tmp_path / "other.wav", 800, rate=44_100)
    array = {"array": np.sin(np.arange(4000) * np.pi / 5) / 2, "sampling_rate": 8000}
    rows = [{"audio": audio, "text": "cat"} for audio in (path, path.read_bytes(), other_rate, array)]
    stored = datasets.Dataset.from_list([{"audio": {"path": str(path), "bytes": None}, "text": "cat"}])
    samples = [
        *prepare(rows, *job("speech-seq2seq")),
        *prepare(stored.cast_column("audio", datasets.Audio()), *job("speech-seq2seq")),
    ]
    for sample in samples:
        assert sample["input_features"][:, 20] == pytest.approx(samples[0]["input_features"][:, 20], abs=0.02)


def test_a_decoder_that_classifies_is_padded_with_its_tokenizers_token(tmp_path):
    folder = tiny_models.save("causal-lm", tmp_path / "model")
    program = trainable_of(Workload(model=str(folder), task=CLASSIFY, seq_len=12))
    samples = program.dataset([{"text": "cat", "label": "good"}, {"text": "the dog is bad", "label": "bad"}])
    shorter = program.collate([samples[0], samples[1]], None)["input_ids"][0].tolist()
    assert shorter == ids("cat [PAD] [PAD] [PAD]")
    assert program.config.pad_token_id == VOCABULARY["[PAD]"] != program.config.eos_token_id
