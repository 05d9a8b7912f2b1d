"""A row of published measurements as the inputs of a dry run: its setup, its loop and its loss."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from autofit.budget import Budget
from autofit.dryrun.engines import Engine, TorchEngine
from autofit.dryrun.rehearsal import Rehearsal
from autofit.hardware.cards import find_card
from autofit.setup import Setup, Workload
from autofit.workload.model_config import load_config

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
OPTIMIZERS = {"adam_8bit": "adamw_bnb_8bit", "adamw_hf": "adamw_torch", "none": "adamw_torch"}
# For rows that do not name their card.
UNNAMED_CARD = "V100 32GB"


def version(row: dict[str, Any], library: str) -> tuple[int, ...] | None:
    written = (row.get("versions") or {}).get(library)
    return tuple(int(part) for part in written.split("+")[0].split(".")[:2]) if written else None


def budget_of(row: dict[str, Any]) -> Budget:
    card = find_card(row.get("gpu") or UNNAMED_CARD)
    card = card.but(memory_bytes=row.get("gpu_bytes") or card.memory_bytes)
    return Budget(
        card=card, gpu=card.name, vram_bytes=card.memory_bytes, headroom=0, gpus=row.get("gpu_count") or 1
    )


def setup_of(row: dict[str, Any]) -> Setup:
    extra, dtype = row.get("extra") or {}, DTYPES[row["weights_dtype"]]
    setup = Setup(
        model={"dtype": dtype, "attn_implementation": row["attention"]},
        training={
            "per_device_train_batch_size": row["batch_size"],
            "gradient_accumulation_steps": row["grad_accum"],
            "optim": OPTIMIZERS.get(row["optimizer"], row["optimizer"]),
            "fp16": row["autocast"] == "fp16",
            "bf16": row["autocast"] == "bf16",
            "tf32": extra.get("tf32", False),
            "max_grad_norm": 1.0 if row["loop"] == "trainer" else 0,
            "gradient_checkpointing": row["checkpointing"],
            "gradient_checkpointing_kwargs": {"use_reentrant": extra.get("use_reentrant", False)},
        },
    )
    if row["quantization"] != "none":
        kind, _, double = row["quantization"].partition("_")
        quantization = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_compute_dtype": dtype}
        setup = setup.merge(
            model={"quantization_config": {**quantization, "bnb_4bit_use_double_quant": bool(double)}}
        )
    if lora := row.get("lora"):
        peft = {"r": lora["r"], "target_modules": lora["targets"], "lora_dropout": lora["dropout"]}
        setup = setup.merge(peft={"peft_type": "LORA", **peft})
    if row["method"] == "head":
        setup = setup.merge(hooks={"head": "head"})
    if row["zero_stage"]:
        offloaded = {
            f"offload_{part}": {"device": "cpu"} for part in row["offload"].split("+") if part != "none"
        }
        zero = extra.get("zero_optimization") or {"stage": row["zero_stage"], **offloaded}
        config = {
            "zero_optimization": {
                key: int(value) if type(value) is float else value for key, value in zero.items()
            },
            "fp16": {"enabled": dtype == "float16"},
            "bf16": {"enabled": dtype == "bfloat16"},
        }
        if row["optimizer"].startswith("deepspeed"):
            config["optimizer"] = {"type": "AdamW", "params": {}}
        setup = setup.merge(deepspeed=config)
    return setup


class PublishedRun(Rehearsal):
    """The product's rehearsal, in the loop that the row describes."""

    def __init__(self, row: dict[str, Any], models: Path) -> None:
        self.row, self.extra = row, row.get("extra") or {}
        pooled = row["task"] == "pooled_encoder"
        workload = Workload(
            model=str(models / row["model_config"]),
            task="sequence-classification" if pooled else row["task"].replace("_", "-"),
            seq_len=row["seq_len"],
            overrides={"num_labels": self.extra["num_labels"]} if "num_labels" in self.extra else {},
        )
        super().__init__(workload, setup_of(row), budget_of(row), load_config(workload))
        self.torch_version = version(row, "torch") or self.torch_version
        self.held: Any = None

    def skeleton(self) -> Any:
        model = super().skeleton()
        if self.row["task"] == "pooled_encoder":
            return PooledEncoder.around(model)
        return model

    def build(self) -> Any:
        model = super().build()
        upcast = self.extra.get("kbit_upcast")
        for name, parameter in model.named_parameters():
            if upcast and parameter.is_floating_point() and (upcast is True or "norm" in name):
                parameter.data = parameter.data.float()
        return model

    def engine(self, stack: ExitStack) -> Engine:
        return super().engine(stack)

    def batch(self, size: int) -> Any:
        """These runs fed full-length samples, with no padding."""
        inputs = super().batch(size)
        inputs.pop("attention_mask", None)
        if "loss" in self.extra:
            self.labels = inputs.pop("labels")
        return inputs

    def forward(self, model: Any, inputs: Any) -> Any:
        outputs = self.outputs(model, inputs)
        if self.row.get("outputs_live") in ("through_backward", "into_next_forward"):
            self.held = outputs
        if self.extra.get("loss") == "logits.sum()":
            return outputs.logits.sum()
        if "loss" in self.extra:
            return torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), self.labels.flatten())
        return outputs["loss"]

    def update(self, engine: Engine) -> None:
        if self.row["optimizer"] == "none":
            engine.wrapped.zero_grad()
        else:
            engine.step()
        if self.row.get("outputs_live") != "into_next_forward":
            self.held = None

    def finish(self, model: Any, engine: Engine) -> None:
        """None of them evaluated or saved while measuring."""


class PooledEncoder:
    @staticmethod
    def around(model: Any) -> Any:
        return model
