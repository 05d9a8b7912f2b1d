import subprocess
import sys

import pytest
import tiny_models
import torch
import transformers

from autofit.errors import BadInput
from autofit.setup import Workload
from autofit.tasks import TASKS, get_task, infer_task


def collate(name, rows, seq_len=4, target_len=2, **overrides):
    workload = Workload(model="unused", task=name, seq_len=seq_len, target_len=target_len)
    batch = TASKS[name].collate(rows, tiny_models.config(name, **overrides), workload)
    return {key: value.tolist() for key, value in batch.items()}


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("causal-lm", {"input_ids": (2, 12), "labels": (2, 12)}),
        ("masked-lm", {"input_ids": (2, 12), "attention_mask": (2, 12), "labels": (2, 12)}),
        ("sequence-classification", {"input_ids": (2, 12), "attention_mask": (2, 12), "labels": (2,)}),
        ("token-classification", {"input_ids": (2, 12), "attention_mask": (2, 12), "labels": (2, 12)}),
        ("seq2seq", {"input_ids": (2, 12), "attention_mask": (2, 12), "labels": (2, 5)}),
        ("image-classification", {"pixel_values": (2, 3, 32, 32), "labels": (2,)}),
        ("speech-seq2seq", {"input_features": (2, 16, 100), "labels": (2, 5)}),
    ],
)
def test_consecutive_samples_make_the_worst_batch(name, shapes):
    task, config = TASKS[name], tiny_models.config(name)
    workload = Workload(model="unused", task=name, seq_len=12, target_len=5)
    batch, again = (
        task.collate([task.sample(config, workload, index) for index in (1, 2)], config, workload)
        for _ in range(2)
    )
    assert {key: tuple(value.shape) for key, value in batch.items()} == shapes
    assert all(torch.equal(batch[key], again[key]) for key in batch)
    if "attention_mask" in batch:
        assert batch["attention_mask"].sum(dim=1).tolist() == [11, 12]
        assert torch.equal(batch["input_ids"] != 0, batch["attention_mask"].bool())
    model = getattr(transformers, task.auto_class).from_config(config)
    assert model(**batch).loss.isfinite()
    config.architectures = [type(model).__name__]
    assert infer_task(config) is task


def test_importing_loads_no_heavy_library():
    code = (
        "import sys, autofit.tasks, autofit.samples.dataset;"
        "assert not {'torch', 'transformers', 'datasets'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_task_names():
    assert get_task("Causal_LM").name == "causal-lm"
    with pytest.raises(BadInput, match=r"question-answering.*causal-lm.*autofit\.find\(build"):
        get_task("question-answering")


@pytest.mark.parametrize(
    ("model_type", "architecture", "name"),
    [
        ("bert", "BertModel", "masked-lm"),
        ("bert", "BertForPreTraining", "masked-lm"),
        ("bert", "BertLMHeadModel", "causal-lm"),
        ("bart", "BartForConditionalGeneration", "seq2seq"),
        ("bart", None, "seq2seq"),
        ("t5", "T5WithLMHeadModel", "seq2seq"),
        ("llama", "LLaMAForCausalLM", "causal-lm"),
        ("gpt2", None, "causal-lm"),
        ("vit", "ViTModel", "image-classification"),
        ("whisper", None, "speech-seq2seq"),
    ],
)
def test_inferred_task(model_type, architecture, name):
    config = transformers.AutoConfig.for_model(model_type, architectures=architecture and [architecture])
    assert infer_task(config).name == name


@pytest.mark.parametrize(
    ("model_type", "architecture"), [("bert", "BertForQuestionAnswering"), ("wav2vec2", "Wav2Vec2ForCTC")]
)
def test_other_architectures_are_refused_by_name(model_type, architecture):
    with pytest.raises(BadInput, match=f"{architecture}.*--task"):
        infer_task(transformers.AutoConfig.for_model(model_type, architectures=[architecture]))


def test_causal_rows_lose_their_padding_and_keep_their_labels():
    rows = [
        {"input_ids": torch.tensor([[9, 5, 6]]), "attention_mask": [0, 1, 1], "labels": [9, -100, 6]},
        {"input_ids": [5, 6, 7, 8, 9], "id": "ignored"},
    ]
    assert collate("causal-lm", rows) == {
        "input_ids": [[5, 6, 0, 0], [5, 6, 7, 8]],
        "labels": [[-100, 6, -100, -100], [5, 6, 7, 8]],
    }


def test_sources_and_targets_have_their_own_limits():
    rows = [{"input_ids": [5, 6, 7, 8, 9], "labels": [5]}, {"input_ids": [5], "labels": [6, 7, 8]}]
    assert collate("seq2seq", rows) == {
        "input_ids": [[5, 6, 7, 8], [5, 0, 0, 0]],
        "attention_mask": [[1, 1, 1, 1], [1, 0, 0, 0]],
        "labels": [[5, -100], [6, 7]],
    }


def test_class_labels():
    name = "sequence-classification"
    assert collate(name, [{"input_ids": [5], "label": 0.5}], num_labels=1)["labels"] == [0.5]
    assert collate(name, [{"input_ids": [5], "labels": [0, 1]}])["labels"] == [[0.0, 1.0]]
    with pytest.raises(BadInput, match="num_labels=3"):
        collate(name, [{"input_ids": [5], "label": 2}])
    with pytest.raises(BadInput, match="needs `labels`"):
        collate(name, [{"input_ids": [5]}])


def test_a_cut_keeps_the_token_that_bart_classifies_from():
    workload = Workload(model="unused", task="sequence-classification", seq_len=3)
    rows = [{"input_ids": [0, 5, 6, 2], "label": 0}, {"input_ids": [0, 2], "label": 1}]
    batch = TASKS[workload.task].collate(rows, transformers.BartConfig(), workload)
    assert batch["input_ids"].tolist() == [[0, 5, 2], [0, 2, 1]]


def test_images_larger_than_the_fit_are_refused():
    with pytest.raises(BadInput, match="image_size=48"):
        collate("image-classification", [{"pixel_values": torch.zeros(3, 48, 48), "label": 0}])
