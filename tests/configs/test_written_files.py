"""What goes from a user's settings into an export, and what does not."""

import dataclasses
import json
from pathlib import Path

import pytest
import yaml
from user_files import read_files

from autofit.configs import trainer, writing
from autofit.configs.data_source import DataSource
from autofit.configs.files import FRAMEWORKS
from autofit.configs.redaction import without_secrets
from autofit.errors import BadInput

TOKEN = "hf_" + "aB3" * 11


def test_every_field_of_training_arguments_is_run_or_kept():
    from transformers import TrainingArguments

    fields = {field.name for field in dataclasses.fields(TrainingArguments) if field.init}
    read_apart = {"per_device_eval_batch_size", "use_cpu", "fsdp", "fsdp_config", "deepspeed"}
    known = {*trainer.RUN, *trainer.HYPERPARAMETERS, *trainer.OTHER_NAMES, *trainer.OTHERS, *read_apart}
    assert fields - known == {"hub_token", "local_rank"}


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        (
            f"seed: '7'\noutput_dir: 2024\nsave_strategy: no\nhub_token: x\nrun_name: {TOKEN}\ngroup_by_length: true\n",
            {
                "seed": 7,
                "output_dir": "2024",
                "save_strategy": "no",
                "train_sampling_strategy": "group_by_length",
            },
        ),
        (
            "evaluation_strategy: steps\nlogging_steps: 20\n",
            {"eval_strategy": "steps", "eval_steps": 20, "logging_steps": 20},
        ),
        (
            "sequence_len: 8\nnum_epochs: 4\nwarmup_ratio: 0.1\n",
            {"lr_scheduler_type": "cosine", "num_train_epochs": 4, "warmup_steps": 0.1},
        ),
    ],
)
def test_the_other_settings_are_kept_as_training_arguments(tmp_path, text, kept):
    assert read_files(tmp_path, text)[0].other_arguments == {"warmup_steps": 0} | kept


@pytest.mark.parametrize(
    ("text", "copy"),
    [
        ("a: 1  # stays\nhub_token: letmein\neos_token: </s>\n", "a: 1  # stays\neos_token: </s>\n"),
        ("env:\n  WANDB_API_KEY: letmein\n  B: 2\n", "env:\n  B: 2\n"),
        ("env:\n  HF_TOKEN: letmein\n", "env: {}\n"),
        (f"a: 1  # was {TOKEN}\n# password: let-me-in\n", "a: 1  # was <secret>\n# password: <secret>\n"),
        ("a: {b: 1, api_key: letmein}\n", "a:\n  b: 1\n"),
        ('{\n "a": 1,\n "hub_token": "letmein"\n}', '{\n "a": 1\n}'),
        ("""deepspeed: '{"comet": {"api_key": "let-me-in"}}'\n""", "deepspeed:\n  comet: {}\n"),
        ("hub_token: <HUB_TOKEN>\n", "hub_token: <HUB_TOKEN>\n"),
    ],
)
def test_a_copy_holds_no_secret(text, copy):
    assert without_secrets(Path("theirs"), text) == copy


def written(name, folder, text, columns, file="data.jsonl"):
    (folder / file).write_text(text)
    source = DataSource.of(folder / file, columns, name, scores_all=False)
    texts = writing.new_files(FRAMEWORKS[name], {"stage": "sft"}, "a card", source, folder / "out")
    return [yaml.safe_load(text) for text in texts.values()]


def test_trl_loads_the_data_that_its_new_file_names(tmp_path):
    from trl.scripts.utils import DatasetMixtureConfig, get_dataset

    (keys,) = written("trl", tmp_path, "id,prompt,body\n1,x,the cat\n", "body", "data.csv")
    rows = get_dataset(DatasetMixtureConfig(keys["datasets"], streaming=True))["train"]
    assert (list(rows), keys["dataset_text_field"]) == ([{"body": "the cat"}], "body")


def test_a_conversation_and_a_pair_are_spelled_in_each_frameworks_keys(tmp_path):
    chat = json.dumps({"chat": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]})
    (dataset,) = written("axolotl", tmp_path, chat, "chat")[0]["datasets"]
    assert (dataset["field_messages"], dataset["message_property_mappings"]["content"]) == ("chat", "value")
    keys, info = written("llamafactory", tmp_path, '{"question": "a", "answer": "b"}', "question,answer")
    assert (keys["stage"], keys["dataset_dir"]) == ("sft", str(tmp_path / "out"))
    assert info[keys["dataset"]] == {
        "file_name": str(tmp_path / "data.jsonl"),
        "columns": {"prompt": "question", "query": None, "response": "answer"},
    }


@pytest.mark.parametrize(
    ("file", "text", "columns"),
    [
        ("a.csv", "id;text\n1;the cat\n", "text"),
        ("a.jsonl", '{"question": "a", "answer": "b"}', "question,answer"),
    ],
)
def test_data_that_the_framework_would_misread_is_refused(tmp_path, file, text, columns):
    with pytest.raises(BadInput, match="--emit cannot give"):
        written("trl", tmp_path, text, columns, file)
