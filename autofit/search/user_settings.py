"""The user's own settings as the starting point of an estimate (`--config`) or of a search (`args=`)."""

import dataclasses
from typing import Any

from autofit.errors import BadInput
from autofit.facts import ModelFacts
from autofit.formats.settings import UserConfig
from autofit.job import Job, as_flag
from autofit.search.space import ACCUM, BATCH, UserSettings
from autofit.setup import Setup, Value

# A DeepSpeed file fixes these together with much else, so a flag cannot change one alone.
BOUND_TO_DEEPSPEED = ("zero", "offload", "precision", "optimizer", "offload_percent", "sub_group")
# The arguments that a search decides, and those that TrainingArguments derives from the machine.
_FITTED = (
    "per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps fp16 bf16 tf32 optim "
    "fp16_full_eval bf16_full_eval gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing "
    "activation_checkpointing_kwargs deepspeed prediction_loss_only eval_accumulation_steps auto_find_batch_size "
    "use_cpu local_rank dataloader_pin_memory"
)
_ADAMW = ("adamw_torch", "adamw_torch_fused", "adamw_bnb_8bit", "adamw_8bit")


def from_config(config: UserConfig, job: Job, facts: ModelFacts) -> UserSettings:
    setup, recipe = config.setup, dict(config.recipe)
    if setup.deepspeed is not None:
        for key in BOUND_TO_DEEPSPEED:
            if key in job.pins and job.pins[key] != (str(recipe.get(key)),):
                raise BadInput(
                    f"{as_flag(key, ','.join(job.pins[key]))} contradicts the DeepSpeed config; edit the file"
                )
        recipe = {
            "precision": "fp32",
            "optimizer": "adamw",
            **recipe,
            "offload_percent": 100,
            "sub_group": "fitted",
        }
        if recipe["offload"] != "none":
            pinned = any(
                setup.zero.get(name, {}).get("pin_memory", True)
                for name in ("offload_optimizer", "offload_param")
                if name in setup.zero
            )
            recipe["pin_memory"] = "on" if pinned else "off"
    if "tf32" in setup.training:
        recipe["tf32"] = "on" if setup.training["tf32"] else "off"
    # The strategy writes checkpointing under the installed transformers' name, which has to replace this one.
    training = {
        key.replace("gradient_checkpointing", facts.checkpointing_argument): value
        for key, value in setup.training.items()
    }
    if setup.checkpointing is not None and not facts.supports_checkpointing:
        raise BadInput(f"the config turns checkpointing on, which {job.model} does not have")
    dtype = setup.mixed_dtype if setup.deepspeed is not None and setup.mixed_dtype else "float32"
    setup = setup.replace(training=training, model={"dtype": dtype, **setup.model})
    # The batch strategy would drop their accumulation, unless an effective batch is asked for.
    kept = (
        {} if job.effective_batch or ACCUM not in recipe else {"gradient_accumulation_steps": recipe[ACCUM]}
    )
    if job.effective_batch:
        recipe.pop(BATCH, None)
    return UserSettings(setup, {key: value for key, value in recipe.items() if key != ACCUM}, kept)


def as_dict(arguments: Any) -> dict[str, Any]:
    if not hasattr(arguments, "per_device_train_batch_size"):
        raise BadInput(f"args= takes a transformers.TrainingArguments, not {type(arguments).__name__}")
    return dict(arguments.to_dict())


def from_arguments(arguments: Any, job: Job) -> tuple[Job, UserSettings]:
    """Keep a TrainingArguments' effective batch, and each of its settings that is not fitted."""
    values = as_dict(arguments)
    if values.get("fsdp"):
        raise BadInput(
            "args= turns FSDP on, which autofit does not fit; leave it out, and ZeRO is searched instead"
        )
    base = next(kind for kind in type(arguments).__mro__ if kind.__name__ == "TrainingArguments")
    kept = {
        field.name: values[field.name]
        for field in dataclasses.fields(base)
        # to_dict() writes placeholders for tokens, and an export is no place for real ones.
        if field.init and field.name not in _FITTED.split() and not field.name.endswith("_token")
        if values[field.name] != field.default or field.name in ("learning_rate", "max_grad_norm")
    }
    recipe: dict[str, Value] = {}
    if values["optim"] not in _ADAMW and "optimizer" not in job.pins:
        recipe["optimizer"], kept["optim"] = values["optim"], values["optim"]
        job = job.pinned(optimizer=values["optim"])
    total = (
        values["per_device_train_batch_size"] * values["gradient_accumulation_steps"] * job.gpus * job.nodes
    )
    job = job.replace(effective_batch=job.effective_batch or total)
    if values["use_cpu"] and job.device == "auto" and not job.names_a_card:
        job = job.replace(device="cpu")
    return job, UserSettings(Setup(), recipe, kept)
