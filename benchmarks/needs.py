"""What a benchmark needs of the machine. Where it is absent, the benchmark is skipped with the reason."""

import json
from pathlib import Path

from checks import Skipped

from autofit.devices.virtual import card

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def virtual_gpu() -> None:
    if reason := card.why_unavailable():
        raise Skipped(reason)


def hub_model(name: str) -> None:
    from transformers import AutoConfig

    try:
        AutoConfig.from_pretrained(name)
    except OSError as error:
        raise Skipped(f"{name} could not be fetched: {str(error).splitlines()[0]}") from error


def hub_tokenizer(model: Path) -> int:
    """Save the small model's tokenizer in this folder, for any version of transformers. Returns its size."""
    from transformers import AutoTokenizer

    hub_model(SMALL_MODEL)
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    tokenizer.save_pretrained(model)
    config = json.loads((file := model / "tokenizer_config.json").read_text())
    config.pop("extra_special_tokens", None)  # transformers 4 reads it otherwise.
    file.write_text(json.dumps(config | {"tokenizer_class": "GPT2Tokenizer"}))
    return len(tokenizer)
