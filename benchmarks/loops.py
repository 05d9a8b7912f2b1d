"""The training loops of the published runs. They run as they are, on fake tensors and on the virtual GPU."""

import tempfile
from contextlib import nullcontext
from typing import Any

import published_fsdp
import torch
import transformers.trainer
from scores import Row
from torch.nn import functional
from transformers import Trainer

from autofit.builtin.assembly import Assembly
from autofit.builtin.worst_case import for_steps, trainer_of
from autofit.inject.sharding import layers

# The first step allocates the optimizer's state, and a second micro-step finds gradients already there.
STEPS = MICRO_STEPS = 2


def trainer_loop(run: Assembly, row: Row) -> None:
    """None of these runs evaluated or saved while it measured."""
    steps = for_steps(STEPS, saves=False)
    with tempfile.TemporaryDirectory() as output:
        trainer = trainer_of(
            run, output, [], run.device.mark, most_micro_steps=MICRO_STEPS, evaluation_batches=1, **steps
        )
        if row["optimizer"] == "adamw_hf":  # It went through the tensors one by one.
            for group in trainer.create_optimizer().param_groups:
                group["foreach"] = False
        trainer.train()


def plain_loop(run: Assembly, row: Row) -> None:
    setup, device, arguments = run.entered, run.device, run.arguments()
    model = run.model().train()
    if row["checkpointing"]:
        enable = (
            getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
        )
        keywords = dict(setup.checkpointing)
        every = {"every_n_layers": keywords.pop("every_n_layers")} if "every_n_layers" in keywords else {}
        enable(keywords, **every)
    model.config.use_cache = setup.training["use_cache"]
    if arguments.use_liger_kernel:
        transformers.trainer.apply_liger_kernel(model, arguments.liger_kernel_config)
    for layer in layers(model) if row.get("compile") else ():
        layer.compile()
    if is_sharded := "fsdp" in row:
        model = published_fsdp.wrapped(model, row, device.name)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    kind, keywords = Trainer.get_optimizer_cls_and_kwargs(arguments, model)
    micro_steps, optimizer = min(setup.grad_accum, MICRO_STEPS), kind(weights, **keywords)
    if is_zero := setup.deepspeed is not None:
        import deepspeed

        config = {**setup.deepspeed, "gradient_accumulation_steps": micro_steps}
        own = None if "optimizer" in config else optimizer
        model, *_ = deepspeed.initialize(model=model, optimizer=own, model_parameters=weights, config=config)
    elif torch.distributed.is_initialized() and not is_sharded:
        views = row["extra"].get("gradient_as_bucket_view", False)
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=views)
    device.watch(model, optimizer)
    inputs = {
        name: value.to(device.name) for name, value in run.trainable.worst_batch(setup.batch_size).items()
    }
    for step in range(STEPS):
        for micro_step in range(micro_steps):
            device.mark("forward", step, micro_step)
            model.require_backward_grad_sync = micro_step == micro_steps - 1
            if row["sharding"] == "fsdp2" and not published_fsdp.syncs_each_batch(row):
                model.set_requires_gradient_sync(micro_step == micro_steps - 1)
            loss, outputs = _forward(model, dict(inputs), row, torch.device(device.name).type)
            if row["outputs_live"] == "loss_only":
                outputs = None
            device.mark("backward", step, micro_step)
            model.backward(loss) if is_zero else loss.backward()
            if micro_step == micro_steps - 1:
                device.mark("optimizer", step, micro_step)
            if is_zero:
                model.step()
            elif micro_step == micro_steps - 1:
                if arguments.max_grad_norm:
                    torch.nn.utils.clip_grad_norm_(weights, arguments.max_grad_norm)
                if row["optimizer"] != "none":
                    optimizer.step()
                optimizer.zero_grad()
            if row["outputs_live"] == "through_backward":
                outputs = None  # noqa: F841


def _forward(model: Any, inputs: dict[str, Any], row: Row, device_type: str) -> tuple[Any, Any]:
    """The loss, and the model's outputs."""
    way = row["extra"].get("loss") or ("mean of states" if row["task"] == "pooled_encoder" else None)
    labels = inputs["labels"] if way is None else inputs.pop("labels")
    if way is not None and row["task"].startswith("seq2seq"):
        inputs["decoder_input_ids"] = labels.clamp(min=0)
    dtype = (
        {"fp16": torch.float16, "bf16": torch.bfloat16}.get(row["autocast"])
        if not row["zero_stage"]
        else None
    )
    with torch.autocast(device_type, dtype) if dtype else nullcontext():
        if (
            row["task"] == "pooled_encoder"
        ):  # The bare encoder, a mean over the sequence, and the last Linear.
            bare = model.get_base_model() if row.get("lora") else model
            *_, head = (module for module in bare.modules() if isinstance(module, torch.nn.Linear))
            outputs = {"logits": head(bare.base_model(**inputs)[0].mean(1))}
        else:
            outputs = model(**inputs, **({"labels": labels} if way == "chunked" else {}))
    if way in (None, "chunked"):
        return outputs["loss"], outputs
    if way == "logits.sum()":
        return outputs["logits"].sum(), outputs
    logits = outputs["logits"].flatten(0, -2)
    return functional.cross_entropy(
        logits.float() if ".float()" in way else logits, labels.flatten()
    ), outputs
