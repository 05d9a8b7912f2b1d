"""What counts as a secret."""

import shlex

import pytest

from autofit.secrets import secrets_in, with_secrets, without_secrets

HUB = "hf_" + "aB3x" * 8
RANDOM = "9f2c" * 10


@pytest.mark.parametrize(
    ("name", "value", "secret"),
    [
        ("hub_token", "abc", "abc"),
        ("--token", "abc", "abc"),
        ("HF_TOKEN", "abc", "abc"),
        ("logger.apiKey", "abc", "abc"),
        ("AWS_SECRET_ACCESS_KEY", "abc", "abc"),
        ("--db-password", 1234, "1234"),
        ("slack_token", RANDOM, RANDOM),
        ("--comet-key", RANDOM, RANDOM),
        ("", HUB, HUB),
        ("note", f"use {HUB} here", HUB),
        ("--data", "postgres://ann:p@ss@db/train", "ann:p@ss"),
        ("--data", "https://files.test/a.csv?se=1&sig=Zm9v%3D&x=1", "Zm9v%3D"),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_look(name, value, secret):
    assert secrets_in(name, value) == [secret]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eos_token", "<|reserved_special_token_12|>"),
        ("placeholder_token", "sks"),
        ("max_new_tokens", 128),
        ("tokenizer", "gpt2"),
        ("use_auth_token", True),
        ("--token", "False"),
        ("hub_token", None),
        ("text_key", "conversations_translated"),
        ("output_dir", "hf_checkpoints"),
        ("s3_key", "corpus/2024/train_split_v2.parquet"),
        ("revision", RANDOM),
        ("--data", "https://files.test:8080/a@b.csv"),
    ],
)
def test_other_settings_are_none(name, value):
    assert secrets_in(name, value) == []


@pytest.mark.parametrize(
    "line",
    [
        "python a.py --hub_token SECRET --eos_token '</s>' --max_new_tokens 5",
        "python a.py --api-key=SECRET --use_auth_token data.json",
        "env HF_TOKEN=SECRET python a.py +logger.password=SECRET",
        "bash -c 'export WANDB_API_KEY=SECRET; python a.py --token SECRET --hub_token $HF_TOKEN'",
        """python a.py --logger '{"name": "a", "api_key": "SECRET"}'""",
        """python -c 'login(token="SECRET"); login(token=os.environ["T"])'""",
    ],
)
@pytest.mark.parametrize("secret", ["pw1", HUB])
def test_a_command_is_stored_without_its_secret_and_runs_with_it(line, secret, monkeypatch):
    command = shlex.split(line.replace("SECRET", secret))
    stored = without_secrets(command)
    assert list(stored) == shlex.split(line.replace("SECRET", "<AUTOFIT_SECRET_1>"))
    assert without_secrets(stored) == stored
    monkeypatch.setenv("AUTOFIT_SECRET_1", secret)
    assert with_secrets(stored, []) == with_secrets(command, []) == command


@pytest.mark.parametrize("header", ["Authorization: Bearer {}", "Bearer {}", "Authorization: Basic {}"])
def test_a_header_is_stored_without_its_credential(header):
    stored = without_secrets(["a.py", "--header", header.format("dXNlcjE6cHc=")])
    assert stored[-1] == header.format("<AUTOFIT_SECRET_1>")


def test_a_secret_may_be_given_again_as_an_argument():
    stored = without_secrets(["a.py", "--token", "old"])
    assert with_secrets(stored, ["--token=new"]) == ["a.py", "--token", "new"]
