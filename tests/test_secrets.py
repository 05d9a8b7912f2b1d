"""What counts as a secret."""

import pytest

from autofit.secrets import secrets_in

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
        ("revision", RANDOM),
        ("--data", "https://files.test:8080/a@b.csv"),
    ],
)
def test_other_settings_are_none(name, value):
    assert secrets_in(name, value) == []
