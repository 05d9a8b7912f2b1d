"""An export's config files, which count as they are now."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from autofit.setup import Setup

ARGUMENTS, DEEPSPEED, PEFT = "training_args.json", "ds_config.json", "peft_config.json"


def with_edits(setup: Setup, folder: Path, read: Callable[[Path], dict[str, Any]]) -> Setup:
    """DeepSpeed's config is there twice. The inline one counts if it was edited."""
    training = read(folder / ARGUMENTS)
    deepspeed = training.pop("deepspeed", None)
    if isinstance(deepspeed, str):
        deepspeed = read(folder / deepspeed)
    elif deepspeed is not None and deepspeed == setup.deepspeed:
        deepspeed = read(folder / DEEPSPEED)
    peft = read(folder / PEFT) if setup.peft or (folder / PEFT).exists() else None
    return setup.replace(training=training, deepspeed=deepspeed, peft=peft)
