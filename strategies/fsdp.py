"""FSDP2: weights, gradients and optimizer state are split over the devices, and each layer is gathered as it runs."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When


class Fsdp(Strategy):
    key = "fsdp"
    order = 49

    def options(self, context: Context) -> list[Option]:
        budget, reason = context.budget, context.model.refusals.get(self.name)
        if not context.model.has_layers:
            reason = "it needs a transformers model with repeated layers, and no builder of your own"
        elif context.model.task == "embedding":
            reason = "an embedding loss calls the model where FSDP has not gathered it"
        elif context.model.quantization_config.get("load_in_8bit"):
            reason = "FSDP cannot split 8-bit weights"
        elif budget.system != "linux":
            reason = "FSDP needs Linux"
        alone = "one device has nothing to split over" if budget.world_size == 1 else None
        in_ram = None if budget.on_gpu else "on a CPU the weights are in RAM already"
        when = When.MEMORY_BINDS if budget.on_gpu else When.ON_REQUEST
        # As ZeRO-3 and its offload, which move the same bytes.
        shares = dict.fromkeys(("weights", "gradients", "optimizer"), 1 / budget.ranks.data_parallel)
        gathered = {"weights": 0.1, "gradients": 0, "optimizer": 0}
        shard = partial(Option, label="FSDP", leaves=shares, slowdown=1.15)
        offload = partial(shard, label="FSDP in RAM", leaves=gathered, slowdown=3, moves_to_ram=True)
        return [
            Option("off"),
            shard("shard", when, unavailable=reason or alone),
            offload("offload", When.LAST_RESORT, unavailable=reason or in_ram),
        ]

    def probe(self, model: Any, inputs: Mapping[str, Any]) -> str | None:
        """A command may have older libraries than autofit has."""
        from transformers import __version__

        is_new = tuple(map(int, __version__.split(".")[:2])) >= (5, 17)
        return None if is_new else f"it needs transformers 5.17 or later, and this is {__version__}"

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return None if setup.fsdp is None else "offload" if setup.fsdp.get("cpu_offload") else "shard"

    def when(self, option: Option, recipe: Recipe) -> When:
        # ZeRO-3 offloads the other methods, and keeps 16-bit weights where FSDP keeps fp32 ones.
        return When.ON_REQUEST if option.value == "offload" and recipe["method"] != "qlora" else option.when

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value != "off" and recipe["optimizer"] != "adamw":
            return "only plain AdamW steps on FSDP's shards"
        if value != "off" and recipe["method"] == "prompt":
            return "PEFT reads a prompt's embeddings where FSDP has not gathered them"
        return None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value == "off":
            return setup
        config = {
            "version": 2,
            "reshard_after_forward": True,
            "cpu_offload": value == "offload",
            "cpu_ram_efficient_loading": True,
            # Trainer ignores this key. With it, autofit's own Trainer reads and saves shard by shard.
            "shard_while_loading": not context.job.stock,
        }
        # Otherwise each card holds the whole model's gradients while it accumulates.
        accelerator = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}
        if "quantization_config" in setup.model and not context.model.quantization_config:
            # Stored under the type of the arithmetic, 4-bit weights are gathered with no cast.
            storage = {"bnb_4bit_quant_storage": setup.model.get("dtype", "float32")}
            setup = setup.merge(model={"quantization_config": storage})
        return setup.merge(training={"fsdp": True, "fsdp_config": config, "accelerator_config": accelerator})
