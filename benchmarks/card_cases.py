"""The jobs that are measured on a real card: small seeded ones for memory, and models of real sizes for speed too."""

from collections.abc import Iterator
from typing import Any

import fixed_cases
from cases import Case, draw, draw_offloaded
from large_models import CONFIGS

_LARGE = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
_MODELS = CONFIGS | {
    "bert-large": {"model_type": "bert", **_LARGE},
    "vit-large": {"model_type": "vit", **_LARGE},
    "resnet-50": {"model_type": "resnet"},
    "t5-base": {"model_type": "t5", "d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
    | {"decoder_start_token_id": 0},
    "experts": CONFIGS["Qwen3-30B-A3B"] | {"num_hidden_layers": 4},
}
_PLAIN = {"method": "full", "precision": "bf16", "checkpointing": "off", "optimizer": "adamw"}
_PLAIN |= {"loss": "standard", "zero": 0, "offload": "none"}
_LORA, _IMAGES = {"method": "lora"}, {"task": "image-classification"}
_TIMED: list[tuple[str, int | None, int, dict[str, Any]]] = [
    ("gpt2-large", 1024, 8, {}),
    ("gpt2-large", 1024, 1, {}),
    ("gpt2-large", 1024, 4, {"precision": "fp32", "pin": {"tf32": "off"}}),
    ("gpt2-large", 1024, 4, {"precision": "fp32", "pin": {"tf32": "on"}}),
    ("gpt2-large", 1024, 4, {"attention": "eager"}),
    ("gpt2-large", 1024, 8, {"offload": "optimizer", "pin": {"pin_memory": "off"}}),
    ("gpt2-large", 1024, 8, {"offload": "optimizer", "pin": {"pin_memory": "on"}}),
    ("gpt2-large", 1024, 8, {"offload": "optimizer", "zero": 2, "pin": {"pin_memory": "on"}}),
    ("Llama-3.2-1B", 2048, 4, {}),
    ("Llama-3.2-1B", 2048, 4, {"loss": "chunked"}),
    ("Llama-3.2-1B", 2048, 4, {"checkpointing": "full", "optimizer": "adamw-8bit"}),
    ("Llama-3.2-1B", 2048, 4, {"checkpointing": "offload"}),
    ("Llama-3.2-1B", 256, 1, _LORA),
    ("Llama-3.2-1B", 2048, 4, _LORA),
    ("Llama-3.2-1B", 16384, 1, _LORA | {"loss": "chunked"}),
    ("Llama-3.1-8B", 2048, 1, _LORA),
    ("Llama-3.1-8B", 2048, 4, _LORA | {"checkpointing": "full"}),
    ("Llama-3.1-8B", 2048, 2, {"method": "qlora", "checkpointing": "full"}),
    ("experts", 2048, 2, {"precision": "pure-bf16"}),
    ("bert-large", 512, 32, {"task": "masked-lm"}),
    ("bert-large", 128, 8, {"task": "sequence-classification"}),
    ("t5-base", 512, 16, {"task": "seq2seq"}),
    ("vit-large", None, 64, _IMAGES),
    ("resnet-50", None, 128, _IMAGES),
]


def timed() -> Iterator[Case]:
    for number, (model, length, size, options) in enumerate(_TIMED):
        shape = {"seq_len": length, "batch_size": size, "effective_batch": 4 * size}
        yield Case(f"timed-{number}-{model}", _MODELS[model], _PLAIN | shape | options)


def small() -> Iterator[Case]:
    """Those of `against_virtual.py` that are for one rank."""
    for case in (*fixed_cases.CASES, *draw(200), *draw_offloaded(42)):
        is_nvme = case.options.get("pin", {}).get("offload") == "nvme"
        if case.options.get("gpus", 1) == 1 and not is_nvme:
            yield case._replace(options={key: value for key, value in case.options.items() if key != "gpu"})
