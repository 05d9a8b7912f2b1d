"""Settle a job's task and lengths against its model and data, and gather the facts that strategies ask for."""

from dataclasses import replace
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from autofit.builtin.task_choice import choose_task
from autofit.data.columns import known_names
from autofit.description import Description
from autofit.errors import BadInput, Unsupported, first_line
from autofit.facts import ModelFacts
from autofit.inject.facts import describe_model
from autofit.job import Job
from autofit.models import loading, quantization
from autofit.models.adapter import Adapter
from autofit.models.config import config_at_depth, is_rotary, load_config, position_limit
from autofit.models.language import prompt_of
from autofit.models.layers import layers_notes, quantised_share, vision_tower
from autofit.models.pooling import Pooling
from autofit.setup import Setup, Workload
from autofit.tasks import Task, get_task

DEFAULT_SEQ_LEN = 1024
DEFAULT_TARGET_LEN = 128
# Depths to estimate at, the cheapest first. Even ones, since layers and checkpointing often alternate.
_DEPTH_PAIRS = ((2, 4), (4, 8), (6, 12))


def describe_task(job: Job, workload: Workload, data: Any) -> Description:
    config = load_config(workload)
    adapter = Adapter(workload.adapter) if workload.adapter else None
    table = None
    if data is not None:
        from autofit.data.files import open_table

        table = open_table(data, known_names(workload.text_column))
    task, notes = (get_task(job.task), []) if job.task else choose_task(workload, config, adapter, table)
    require_library(task)
    if not task.supports(config):
        raise BadInput(
            f"transformers has no {task.name} model of type {config.model_type}; choose another --task"
        )
    workload = _with_lengths(job, workload.replace(task=task.name, default_task=not job.task), task, config)
    if workload.language and not task.has_target:
        raise BadInput(f"--language is for speech and translation, and this is {task.name}; leave it out")
    if prompt := prompt_of(workload, config):
        workload = workload.replace(language=prompt.language)
    if adapter and task.new_head and (classes := adapter.classes()):
        workload = workload.replace(overrides={"num_labels": classes, **workload.overrides})
    architecture = (config.architectures or [""])[0]
    if task.new_head and config.num_labels == 1 and data is None and not task.owns(architecture, config):
        # Some configs with no head at all say 1, which would make it a regression.
        workload = workload.replace(overrides={"num_labels": 2, **workload.overrides})
    try:
        workload, said = _with_inputs(job, workload, task, config, table)
    except Unsupported as error:
        if task.name != "image-text" or job.task or job.max_pixels or data is not None:
            raise
        # Nothing asked for images.
        text_alone = describe_task(job.replace(task="causal-lm"), workload, None)
        return text_alone.replace(notes=[f"The task is causal-lm, since {error}.", *text_alone.notes])
    profile, lengths, notes = None, None, notes + said
    config = load_config(workload) if workload.images else config
    if data is not None:
        from autofit.samples.sizing import sized_for

        workload, profile, lengths, said = sized_for(data, job, workload, table)
        notes += said
    limit, _ = position_limit(config) or (None, "")
    if task.has_length and limit is not None and workload.seq_len > limit:
        notes.append(
            f"Warning: {workload.seq_len} tokens are past the {limit} positions that the model was trained for. "
            "Its rotary positions run at any length, but may need scaling to work well there."
        )
    if task.needs:
        notes.append(
            f"It is sized for {task.needs} {version(task.needs)}. Another release may take far more."
        )
    facts, said = _facts(workload, task, adapter)
    return Description(workload=workload, facts=facts, data=profile, lengths=lengths, notes=notes + said)


def require_library(task: Task) -> None:
    if task.needs and find_spec(task.needs) is None:
        raise BadInput(f"--task {task.name} needs {task.needs}; run `pip install {task.needs}`")


def _with_inputs(
    job: Job, workload: Workload, task: Task, config: Any, table: Any
) -> tuple[Workload, list[str]]:
    """Settle what a sample has beside its text, and say what is done with it."""
    if job.max_pixels and task.name != "image-text":
        raise BadInput(
            f"--max-pixels is for image-text, and this is {task.name}; leave it out, or give --task"
        )
    if task.name not in ("image-text", "embedding"):
        others = [kind for kind in ("vision", "audio") if getattr(config, f"{kind}_config", None)]
        if others and task.peft_task in ("CAUSAL_LM", "SEQ_2_SEQ_LM"):
            return workload, [f"Sized for text alone: the model's {' and '.join(others)} input is not used."]
        return workload, []
    if task.name == "embedding":
        return workload, [Pooling(workload, config).note]
    from autofit.samples.image_sizing import sized_for_images
    from autofit.samples.reading import Reading

    # A copy, since reading adds to the table's notes and the data is read again for its lengths.
    reading = table and Reading(replace(table, notes=[]), workload, config)
    workload, note = sized_for_images(workload, config, job.max_pixels, reading)
    return workload, [note]


def _with_lengths(job: Job, workload: Workload, task: Task, config: Any) -> Workload:
    if job.target_len and not task.has_target:
        raise BadInput(f"--target-len is for seq2seq tasks, and this is {task.name}")
    limit, key = position_limit(config) or (None, "")
    for flag, length in (("--seq-len", task.has_length and job.seq_len), ("--target-len", job.target_len)):
        if limit is not None and length and length > limit and not is_rotary(config):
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
    default_input = task.has_length and not job.seq_len and seq_len != limit
    return workload.replace(
        seq_len=seq_len,
        target_len=target_len if task.has_target else None,
        default_lengths=default_input or (task.has_target and not job.target_len),
    )


def _facts(workload: Workload, task: Task, adapter: Adapter | None) -> tuple[ModelFacts, list[str]]:
    config = load_config(workload)
    try:
        plain = quantization.without(load_config(workload))
        model = loading.skeleton(workload, Setup(), plain)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{workload.model} needs its own code; pass --trust-remote-code to let that run"
            ) from None
        raise BadInput(f"{workload.model} does not build from its config: {first_line(error)}") from None
    facts = describe_model(model)
    numbers = [value for value in vars(config.get_text_config()).values() if type(value) is int and value > 0]
    if images := workload.images:
        positions = workload.seq_len + images.count * (images.tokens + images.tags)
        numbers += [images.tokens, images.values, positions]
    layers, notes = facts.layers, layers_notes(model, config)
    positions_limit, _ = position_limit(config) or (None, "")
    facts = facts.replace(
        positions=None if is_rotary(config) else positions_limit,
        trained_positions=positions_limit,
        coarse_depths=_coarse_depths(workload, plain, layers, facts.parameters) if layers else (),
        dimensions=tuple(
            sorted({*facts.dimensions, *(number for number in numbers if number not in (0, layers))})
        ),
        peft_task=task.peft_task,
        new_head=task.new_head,
        has_length=task.has_length,
        task=task.name,
        vision_tower=vision_tower(model, sees_images=bool(images and images.count)),
        learning_rates=dict(task.learning_rates),
        quantised_with=quantization.method(config),
        quantization_config=quantization.bitsandbytes_settings(config, Setup()),
        quantisable=quantised_share(model),
        adapter=adapter and adapter.config,
    )
    if adapter is not None:
        adapter.check_fits(model, workload)
        notes.append(f"Training goes on from the adapter {adapter.name}, with its own rank and targets.")
    return facts, notes


def _coarse_depths(workload: Workload, config: Any, layers: int, parameters: int) -> tuple[int, ...]:
    """The first pair of depths from which the number of weights extrapolates, as a sign that layers repeat."""
    for low, high in _DEPTH_PAIRS:
        if low + high >= layers:
            break
        try:
            near, far = (
                loading.skeleton(workload, Setup(), config_at_depth(config, layers, depth)).num_parameters()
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
