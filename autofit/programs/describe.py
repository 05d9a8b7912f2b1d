"""Settle a job's task and lengths against its model and data, and gather the facts that strategies ask for."""

import inspect
from dataclasses import fields
from typing import Any

from autofit.errors import BadInput, first_line
from autofit.facts import Description, ModelFacts
from autofit.job import Job
from autofit.programs import loading
from autofit.programs.model_config import config_at_depth, load_config, position_limit
from autofit.programs.tasks import Task, get_task, infer_task
from autofit.setup import Setup, Workload

DEFAULT_SEQ_LEN = 1024
DEFAULT_TARGET_LEN = 128
# Depths to estimate at, the cheapest first. Even ones, since layers and checkpointing often alternate.
_DEPTH_PAIRS = ((2, 4), (4, 8), (6, 12))


def describe_task(job: Job, workload: Workload, data: Any) -> Description:
    config = load_config(workload)
    task = get_task(job.task) if job.task else infer_task(config)
    if not task.supports(config):
        raise BadInput(
            f"transformers has no {task.name} model of type {config.model_type}; choose another --task"
        )
    workload = _with_lengths(job, workload.replace(task=task.name), task, config)
    if (
        task.new_head
        and config.num_labels == 1
        and not (task.owns(_architecture(config), config) or data is not None)
    ):
        # Some configs with no head at all say 1, which would make it a regression.
        workload = workload.replace(overrides={"num_labels": 2, **workload.overrides})
    profile, notes = None, list[str]()
    if data is not None:
        from autofit.programs.sizing import sized_for

        workload, profile, notes = sized_for(data, job, workload)
    return Description(workload=workload, facts=_facts(workload, task), data=profile, notes=notes)


def _architecture(config: Any) -> str:
    return str((config.architectures or [""])[0])


def _with_lengths(job: Job, workload: Workload, task: Task, config: Any) -> Workload:
    if job.target_len and not task.has_target:
        raise BadInput(f"--target-len is for seq2seq tasks, and this is {task.name}")
    limit, key = position_limit(config) or (None, "")
    for flag, length in (("--seq-len", task.has_length and job.seq_len), ("--target-len", job.target_len)):
        if limit is not None and length and length > limit:
            raise BadInput(
                f"{flag} {length} is above {job.model}'s {limit} positions; lower it, or pass --set {key}={length}"
            )
    if task.has_length and job.seq_len == 1:
        raise BadInput("--seq-len 1 leaves nothing to learn from; give 2 or more")
    # T5's positions are relative, so its n_positions is a usual length and no limit.
    seq_len = job.seq_len or min(
        limit or getattr(config, "n_positions", None) or DEFAULT_SEQ_LEN, DEFAULT_SEQ_LEN
    )
    target_len = job.target_len or min(limit or seq_len, seq_len, DEFAULT_TARGET_LEN)
    return workload.replace(seq_len=seq_len, target_len=target_len if task.has_target else None)


def _facts(workload: Workload, task: Task) -> ModelFacts:
    config = load_config(workload)
    try:
        model = loading.skeleton(workload, Setup(), config)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{workload.model} needs its own code; pass --trust-remote-code to let that run"
            ) from None
        raise BadInput(f"{workload.model} does not build from its config: {first_line(error)}") from None
    text = config.get_text_config()
    layers = getattr(config if config.is_encoder_decoder else text, "num_hidden_layers", None)
    flash = getattr(model, "_supports_flash_attn", False)
    numbers = [value for value in vars(text).values() if type(value) is int and value > 0]
    facts = common_facts(model)
    return facts.replace(
        hidden_size=getattr(text, "hidden_size", None),
        positions=(position_limit(config) or (None,))[0],
        layers=layers,
        coarse_depths=_coarse_depths(workload, config, layers, facts.parameters) if layers else (),
        dimensions=tuple(sorted({*facts.dimensions, *(number for number in numbers if number != layers)})),
        attention_kernels=("eager", *["sdpa"] * bool(model._supports_sdpa), *["flash"] * bool(flash)),
        peft_task=task.peft_task,
        new_head=task.new_head,
        has_length=task.has_length,
        head_modules=tuple(
            name for name, child in model.named_children() if child is not model.base_model and _count(child)
        ),
    )


def _count(model: Any) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def common_facts(model: Any) -> ModelFacts:
    from transformers import PreTrainedModel, TrainingArguments

    renamed = any(field.name == "activation_checkpointing" for field in fields(TrainingArguments))
    argument = "activation_checkpointing" if renamed else "gradient_checkpointing"
    return ModelFacts(
        parameters=_count(model),
        largest_tensor=max((parameter.numel() for parameter in model.parameters()), default=0),
        dimensions=tuple(sorted({size for parameter in model.parameters() for size in parameter.shape})),
        supports_checkpointing=bool(getattr(model, "supports_gradient_checkpointing", False)),
        checkpointing_argument=argument,
        checkpointing_keywords=tuple(
            inspect.signature(getattr(PreTrainedModel, f"{argument}_enable")).parameters
        ),
    )


def _coarse_depths(workload: Workload, config: Any, layers: int, parameters: int) -> tuple[int, ...]:
    """The first pair of depths from which the number of weights extrapolates, as a sign that layers repeat."""
    for low, high in _DEPTH_PAIRS:
        if low + high >= layers:
            break
        try:
            near, far = (
                _count(loading.skeleton(workload, Setup(), config_at_depth(config, layers, depth)))
                for depth in (low, high)
            )
        except Exception:  # The config ties other keys to the depth.
            continue
        if (
            far > near
            and abs(far + (far - near) * (layers - high) / (high - low) - parameters) <= 0.01 * parameters
        ):
            return low, high
    return ()
