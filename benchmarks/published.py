"""A row of published measurements as the inputs of a dry run: its setup, loop, loss and library versions."""

import hashlib
import json
import pickle
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from published_libraries import Version, repeated_keys, transformers_4

from autofit.backends.fake.engines import Engine
from autofit.backends.fake.trace import Trace
from autofit.errors import BadInput
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card, typical_card
from autofit.predict.dry_run import DryRun
from autofit.programs.model_config import load_config
from autofit.programs.tasks import get_task
from autofit.setup import Setup, Workload

Row = dict[str, Any]

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
OPTIMIZERS = {"adam_8bit": "adamw_bnb_8bit", "adamw_hf": "adamw_torch", "none": "adamw_torch"}
TASKS = {"pooled_encoder": "sequence-classification", "seq2seq_lm": "seq2seq"}
# What a field means when it is absent or null.
DEFAULTS: Row = {
    "gpu": "V100 32GB",
    "gpu_count": 1,
    "versions": {},
    "task": "causal_lm",
    "quantization": "none",
    "weights_dtype": "fp32",
    "autocast": "none",
    "optimizer": "adamw_torch",
    "grad_accum": 1,
    "checkpointing": False,
    "zero_stage": 0,
    "offload": "none",
    "loop": "plain",
    "extra": {},
}


def read_rows(path: Path) -> list[Row]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines() if line.strip()]


def filled(row: Row) -> Row:
    row = DEFAULTS | {field: value for field, value in row.items() if value is not None}
    # `outputs = model(...)` in a plain loop holds them until the next forward pass has returned.
    return {"outputs_live": "loss_only" if row["loop"] == "trainer" else "into_next_forward"} | row


def version(row: Row, library: str) -> Version | None:
    found = re.match(r"v?(\d+)\.(\d+)", str(row["versions"].get(library)))
    return (int(found[1]), int(found[2])) if found else None


def transformers_version(row: Row) -> Version | None:
    """As stated. Else the last of 2024 where torch is as old as that, and None for the installed one."""
    is_old = (version(row, "torch") or (2, 6)) < (2, 6)
    return version(row, "transformers") or ((4, 47) if is_old else None)


def budget_of(row: Row) -> Budget:
    try:
        card = find_card(row["gpu"], row.get("gpu_bytes"))
    except BadInput:
        if "gpu_bytes" not in row:
            raise
        card = typical_card(row["gpu_bytes"])
    card = card.replace(memory_bytes=row.get("gpu_bytes", card.memory_bytes))
    return Budget(
        card=card,
        gpu=card.name,
        vram_bytes=card.memory_bytes,
        headroom=0,
        gpus=row["gpu_count"],
        system=(row["versions"].get("os") or "linux").split()[0].lower(),
    )


def setup_of(row: Row) -> Setup:
    extra, dtype = row["extra"], DTYPES[row["weights_dtype"]]
    setup = Setup(
        model={"dtype": dtype, "attn_implementation": row.get("attention")},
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
        if kind not in ("nf4", "fp4"):
            raise BadInput(f"quantization {row['quantization']!r} is not one that autofit trains with")
        quantization = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_compute_dtype": dtype}
        setup = setup.merge(
            model={"quantization_config": {**quantization, "bnb_4bit_use_double_quant": bool(double)}}
        )
    if lora := row.get("lora"):
        peft = {"r": lora["r"], "target_modules": lora.get("targets")}
        setup = setup.merge(peft={"peft_type": "LORA", "lora_dropout": lora.get("dropout") or 0.0, **peft})
    if row.get("method") == "head":
        setup = setup.merge(hooks={"head": "head"})
    return setup.merge(deepspeed=_deepspeed_config(row)) if row["zero_stage"] else setup


def _deepspeed_config(row: Row) -> dict[str, Any]:
    offloaded = {f"offload_{part}": {"device": "cpu"} for part in row["offload"].split("+") if part != "none"}
    zero = row["extra"].get("zero_optimization") or {"stage": row["zero_stage"], **offloaded}
    config: dict[str, Any] = {
        "zero_optimization": {key: int(size) if type(size) is float else size for key, size in zero.items()},
        **{name: {"enabled": name in (row["weights_dtype"], row["autocast"])} for name in ("fp16", "bf16")},
    }
    if row["optimizer"].startswith("deepspeed"):
        config["optimizer"] = {"type": "AdamW", "params": {}}
    return config


def workload_of(row: Row, models: Path) -> Workload:
    task, extra = TASKS.get(row["task"], row["task"].replace("_", "-")), row["extra"]
    target_len = row.get("target_len") or extra.get("target_len") or row["seq_len"]
    return Workload(
        model=str(models / row["model_config"]),
        task=task,
        seq_len=row["seq_len"],
        target_len=target_len if get_task(task).has_target else None,
        overrides={"num_labels": extra["num_labels"]} if "num_labels" in extra else {},
    )


class PublishedRun(DryRun):
    """The product's dry run, in the loop that the row describes."""

    def __init__(self, row: Row, models: Path) -> None:
        self.row = row = filled(row | {"measured": None})
        workload = workload_of(row, models)
        super().__init__(workload, setup_of(row), budget_of(row), load_config(workload))
        self.torch_version = version(row, "torch") or self.torch_version
        self.transformers_version = transformers_version(row) or (5, 0)
        self.loss = row["extra"].get("loss") or (
            "mean of states" if row["task"] == "pooled_encoder" else None
        )
        self.held: Any = None

    def trace(self, cache: Path | None) -> Trace:
        """The trace, kept in `cache` under the row's settings. Empty that folder when the code changes."""
        if cache is None:
            return self.run()
        file = cache / hashlib.sha256(json.dumps(self.row, sort_keys=True).encode()).hexdigest()
        if not file.exists():
            cache.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(self.run()))
        return pickle.loads(file.read_bytes())

    @contextmanager
    def stage(self) -> Iterator[ExitStack]:
        with super().stage() as stack:
            if self.transformers_version < (5, 0):
                stack.enter_context(transformers_4(self.transformers_version))
            # Before Ampere, `sdpa` is read as the memory-efficient kernel, which needs equal head counts.
            if self.transformers_version < (4, 54) or self.budget.card.capability < (8, 0):
                stack.enter_context(repeated_keys())
            yield stack

    def warm_up_allocator(self, model_bytes: int) -> None:
        """Only a load with a device map does that, and a plain loop needs one only to quantise."""
        is_mapped = self.row["quantization"] != "none" or self.row["loop"] == "trainer"
        if is_mapped and self.transformers_version >= (4, 50):
            super().warm_up_allocator(model_bytes)

    def build(self) -> Any:
        model = super().build()
        if upcast := self.row["extra"].get("kbit_upcast"):
            for name, parameter in model.named_parameters():
                if parameter.is_floating_point() and (upcast is True or "norm" in name):
                    parameter.data = parameter.data.float()
            if upcast is True and (version(self.row, "peft") or (0, 20)) >= (0, 20):
                self.recorder.empty_cache()  # prepare_model_for_kbit_training does so.
        return model

    def load(self, engine: Engine) -> Any:
        model = super().load(engine)
        # The cache of keys and values is on unless checkpointing or today's Trainer turns it off.
        is_turned_off = self.row["loop"] == "trainer" and self.transformers_version >= (5, 0)
        self.config.use_cache = not (self.row["checkpointing"] or is_turned_off)
        return model

    def batch(self, size: int) -> Any:
        """These runs fed full-length samples, with no padding."""
        inputs = super().batch(size)
        for name in ("attention_mask", "decoder_attention_mask"):
            inputs.pop(name, None)
        if self.loss is not None:
            self.labels = inputs.pop("labels")
            if self.workload.target_len:
                inputs["decoder_input_ids"] = self.labels.clamp(min=0)
        return inputs

    def outputs(self, model: Any, inputs: Any) -> Any:
        if self.row["task"] != "pooled_encoder":
            return super().outputs(model, inputs)
        # The bare encoder, a mean over the sequence, and the last Linear of the classification model.
        model = model.get_base_model() if self.setup.peft else model
        *_, head = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
        return {"logits": head(super().outputs(model.base_model, inputs)[0].mean(1))}

    def forward(self, model: Any, inputs: Any) -> Any:
        outputs = self.outputs(model, inputs)
        if self.row["outputs_live"] != "loss_only":
            self.held = outputs
        if self.loss is None:
            return outputs["loss"]
        if self.loss == "logits.sum()":
            return outputs["logits"].sum()
        return torch.nn.functional.cross_entropy(outputs["logits"].flatten(0, -2), self.labels.flatten())

    def update(self, engine: Engine) -> None:
        if self.row["optimizer"] == "adamw_hf":  # It went through the tensors one by one.
            for group in engine.optimizer.param_groups:
                group["foreach"] = False
        if self.row["optimizer"] == "none":
            engine.wrapped.zero_grad()
        else:
            engine.step()
        if self.row["outputs_live"] != "into_next_forward":
            self.held = None

    def finish(self, model: Any, engine: Engine) -> None:
        """None of them evaluated or saved while measuring."""
