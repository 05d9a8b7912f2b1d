import os

import pytest
import tiny_models

os.environ.setdefault("HF_HUB_OFFLINE", "1")


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """One empty cache for the whole session, so that tests share dry runs and never touch the user's."""
    os.environ["AUTOFIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    return tiny_models.save("causal-lm", tmp_path_factory.mktemp("models") / "tiny-gpt2")
