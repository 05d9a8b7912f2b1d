"""A row of published measurements as a program, a Setup and a budget, with its loop and library versions."""

import copy
import hashlib
import json
import pickle
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import published_fsdp
import torch
from loops import plain_loop, trainer_loop
from published_libraries import Version, repeated_keys, transformers_4
from scores import Row

from autofit.builtin.assembly import Assembly
from autofit.builtin.task import TrainableTask
from autofit.devices.base import Device
from autofit.devices.fake import distributed
from autofit.devices.fake.device import Fake
from autofit.errors import BadInput, Unsupported
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card, typical_card
from autofit.hardware.link import parse_link
from autofit.models import loading
from autofit.predict.dry_run import traced
from autofit.process import launch
from autofit.setup import Setup, Workload
from autofit.tasks import get_task
from autofit.trace.base import Trace

DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
OPTIMIZERS = {"adam_8bit": "adamw_bnb_8bit", "adamw_hf": "adamw_torch", "none": "adamw_torch"}
OPTIMIZERS |= {"deepspeed_fused_adam": "adamw_torch", "deepspeed_cpu_adam": "adamw_torch"}
LIGER_KERNELS = ("fused_linear_cross_entropy", "cross_entropy", "rms_norm", "rope", "swiglu", "geglu")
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
    "sharding": "none",
    "extra": {},
}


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
    link, capped_bytes = row.get("interconnect", ""), row.get("memory_fraction", 1) * card.memory_bytes
    named = link if "GB/s" in link else "pcie"
    return Budget(
        card=card,
        gpu=card.name,
        link=parse_link(named, card) if link else None,
        vram_bytes=min(card.memory_bytes, int(capped_bytes) + card.context_bytes),
        headroom=0,
        gpus=row["gpu_count"],
        system=(row["versions"].get("os") or "linux").split()[0].lower(),
    )


def setup_of(row: Row) -> Setup:
    extra, dtype = row["extra"], DTYPES[row["weights_dtype"]]
    # The cache of keys and values is on unless checkpointing or today's Trainer turns it off.
    is_todays_trainer = row["loop"] == "trainer" and (transformers_version(row) or (5, 0)) >= (5, 0)
    setup = Setup(
        model={"dtype": dtype, "attn_implementation": row.get("attention")},
        training={
            "per_device_train_batch_size": row["batch_size"],
            "gradient_accumulation_steps": row["grad_accum"],
            "optim": OPTIMIZERS.get(row["optimizer"], row["optimizer"]),
            "fp16": row["autocast"] == "fp16",
            "bf16": row["autocast"] == "bf16",
            "tf32": extra.get("tf32", False),
            "max_grad_norm": extra.get("max_grad_norm", 1.0 if row["loop"] == "trainer" else 0),
            "use_cache": extra.get("use_cache", not (row["checkpointing"] or is_todays_trainer)),
            "gradient_checkpointing": row["checkpointing"],
            "gradient_checkpointing_kwargs": {"use_reentrant": extra.get("use_reentrant", False)},
        },
    )
    if every := extra.get("checkpoint_every"):
        setup = setup.merge(training={"gradient_checkpointing_kwargs": {"every_n_layers": every}})
    if row.get("fsdp"):
        setup = setup.merge(training=published_fsdp.training_arguments(row))
    if row.get("liger") or extra.get("other_kernels"):
        setup = setup.merge(training={"use_liger_kernel": True, "liger_kernel_config": _liger_config(row)})
    if row.get("compile") and row["loop"] == "trainer":
        setup = setup.merge(training={"torch_compile": True})
    if row["quantization"] != "none":
        kind, _, double = row["quantization"].partition("_")
        if kind not in ("nf4", "fp4"):
            raise BadInput(f"quantization {row['quantization']!r} is not one that autofit trains with")
        quantization = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_compute_dtype": dtype}
        quantization |= {"bnb_4bit_quant_storage": dtype} if row.get("fsdp") else {}
        setup = setup.merge(
            model={"quantization_config": {**quantization, "bnb_4bit_use_double_quant": bool(double)}}
        )
    if lora := row.get("lora"):
        peft = {"r": lora["r"], "target_modules": lora.get("targets")}
        setup = setup.merge(peft={"peft_type": "LORA", "lora_dropout": lora.get("dropout") or 0.0, **peft})
    if extra.get("loss") == "chunked":
        setup = setup.merge(hooks={"chunked_loss": "chunked"})
    if extra.get("allocator") == "expandable":
        setup = setup.merge(env={"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    if row.get("method") == "head":
        setup = setup.merge(hooks={"head": "head"})
    return setup.merge(deepspeed=_deepspeed_config(row)) if row["zero_stage"] else setup


def _liger_config(row: Row) -> dict[str, bool]:
    """Liger's kernels stand for a project's own copies. Of a fused LoRA, only its fused gate is among them."""
    used = {"swiglu" if name == "fused_lora" else name for name in row["extra"].get("other_kernels", ())}
    used |= {name for name, is_on in row.get("liger", {}).items() if is_on}
    if unknown := sorted(used - set(LIGER_KERNELS)):
        raise Unsupported(f"unscored: the benchmark cannot express its {unknown[0]}")
    return {name: name in used for name in LIGER_KERNELS}


def as_a_dry_run_sees_it(row: Row) -> Row:
    """Not compiled, and with FSDP2 for FSDP1. Where that is a change, only its speed is used."""
    changes = {"compile": None} if row.get("compile") else {}
    if row.get("sharding") == "fsdp1":
        changes |= {"sharding": "fsdp2", "fsdp": row["fsdp"] | {"stands_for": "fsdp1"}}
    return row | changes


def _deepspeed_config(row: Row) -> dict[str, Any]:
    offloaded = {f"offload_{part}": {"device": "cpu"} for part in row["offload"].split("+") if part != "none"}
    zero = row["extra"].get("zero_optimization") or {"stage": row["zero_stage"], **offloaded}
    config: dict[str, Any] = {
        "zero_optimization": {key: int(size) if type(size) is float else size for key, size in zero.items()},
        **{name: {"enabled": name in (row["weights_dtype"], row["autocast"])} for name in ("fp16", "bf16")},
        "train_micro_batch_size_per_gpu": row["batch_size"],
        "gradient_clipping": row["extra"].get("max_grad_norm", 1.0 if row["loop"] == "trainer" else 0),
        "communication_data_type": row["extra"].get("communication_data_type"),
        "zero_force_ds_cpu_optimizer": False,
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


class PublishedRun(TrainableTask):
    """The product's program for the row's task, loaded and fed as the row describes."""

    def __init__(self, row: Row, models: Path) -> None:
        self.row = row = filled(row | {"measured": None})
        self.setup, self.budget = setup_of(row), budget_of(row)
        super().__init__(workload_of(row, models))
        self.transformers_version = transformers_version(row) or (5, 0)

    def load(self, setup: Setup, device: Device) -> Any:
        """Only a load with a device map warms the allocator up, and a plain loop needs one only to quantise."""
        is_mapped = self.row["quantization"] != "none" or self.row["loop"] == "trainer"
        if self.row["zero_stage"] == 3 or (is_mapped and self.transformers_version >= (4, 50)):
            model = super().load(setup, device)
        else:
            model = loading.skeleton(self.workload, setup, copy.deepcopy(self.config))
            # A run that says how it loads under FSDP never has the whole model on a card.
            in_ram = "load" in self.row.get("fsdp", {}) and self.row["quantization"] == "none"
            loading.materialise(model, torch.device("cpu" if in_ram else device.name))
        if upcast := self.row["extra"].get("kbit_upcast"):
            for name, parameter in model.named_parameters():
                if parameter.is_floating_point() and (upcast is True or "norm" in name):
                    parameter.data = parameter.data.float()
            if upcast is True and (version(self.row, "peft") or (0, 20)) >= (0, 20):
                # prepare_model_for_kbit_training does so.
                torch.cuda.empty_cache()
        return model

    def worst_batch(self, size: int) -> Any:
        """These runs fed full-length samples, with no padding."""
        return {
            name: value for name, value in super().worst_batch(size).items() if "attention_mask" not in name
        }

    def train(self, device: Device) -> None:
        run = Assembly(self, self.setup, device)
        _ = run.entered
        if self.row["sharding"] == "ddp" and not torch.distributed.is_initialized():  # Even on one card.
            if isinstance(device, Fake):
                distributed.join(device.recorder, 0, 1, device.stack)
            launch.join_group(device.collectives, even_alone=True)
        with ExitStack() as stack:
            if self.transformers_version < (5, 0):
                stack.enter_context(transformers_4(self.transformers_version))
            # Before Ampere, `sdpa` is read as the memory-efficient kernel, which needs equal head counts.
            if self.transformers_version < (4, 54) or self.budget.card.capability < (8, 0):
                stack.enter_context(repeated_keys())
            (trainer_loop if self.row["loop"] == "trainer" else plain_loop)(run, self.row)

    def trace(self, cache: Path | None, rank: int = 0) -> Trace:
        """The dry run, kept in `cache` under the row's settings. Empty that folder when the code changes."""
        file = (
            cache
            and cache / hashlib.sha256(json.dumps([self.row, rank], sort_keys=True).encode()).hexdigest()
        )
        if file and file.exists():
            return pickle.loads(file.read_bytes())
        trace = traced(self._train_fake, self.budget, rank)
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(trace))
        return trace

    def _train_fake(self, device: Fake) -> None:
        device.torch_version = version(self.row, "torch") or device.torch_version
        self.train(device)
