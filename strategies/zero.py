"""DeepSpeed ZeRO: optimizer state (stage 1), gradients (2) and weights (3) are split over the devices."""

from typing import Any

from autofit.plugin import Context, Option, Recipe, Setup, Strategy, Value, When

# DeepSpeed's default bucket of 5e8 elements takes 1 GB of VRAM however small the model is.
# A bucket is a few of the model's square matrices instead, within these bounds.
BUCKET_BOUNDS = (10_000, 50_000_000)


class Zero(Strategy):
    key = "zero"
    order = 50

    def options(self, context: Context) -> list[Option]:
        budget = context.budget
        if budget.world_size > 1:
            when = {2: When.MEMORY_BINDS, 3: When.MEMORY_BINDS, 1: When.LAST_RESORT}
        elif budget.on_gpu:
            when = {2: When.MEMORY_BINDS, 3: When.LAST_RESORT, 1: When.ON_REQUEST}
        else:  # One CPU has nothing to split over and nowhere to offload to.
            when = dict.fromkeys((2, 3, 1), When.ON_REQUEST)
        own = None if context.model.from_transformers else "only transformers can load a model partitioned"
        if context.model.quantization_config:
            own = "ZeRO-3 cannot partition a quantised checkpoint"
        elif context.job.stock and context.model.model_type == "whisper":
            own = "with --stock, from_pretrained fails on Whisper's partitioned weights"
        # The engine trains 16-bit weights, and its fp32 copy of them is half as large as Adam's state beside it.
        # Stage 3 moves 1.5 times the bytes of plain training (Rajbhandari et al. 2020); the slowdowns are assumed.
        share = 1 / budget.ranks.data_parallel
        shares = [("optimizer", 1.5 * share), ("gradients", share), ("weights", share)]
        return [Option(0)] + [
            Option(
                stage,
                when[stage],
                "needs DeepSpeed",
                cost=1,
                needs=("deepspeed",),
                unavailable=own if stage == 3 else None,
                label=f"ZeRO-{stage}",
                leaves=dict(shares[:stage]),
                slowdown=1.05**stage,
            )
            for stage in when
        ]

    def when(self, option: Option, recipe: Recipe) -> When:
        if option.value in (1, 2) and recipe["method"] != "full":
            return When.ON_REQUEST  # These stages split only what trains.
        return option.when

    def conflict(self, value: Value, recipe: Recipe) -> str | None:
        if value == 0:
            return None
        if recipe.get("fsdp", "off") != "off":
            return "FSDP and ZeRO both split the model; choose one"
        if value == 3 and recipe["method"] == "qlora":
            return "ZeRO-3 cannot partition 4-bit weights; --fsdp shard can"
        if recipe["precision"] == "pure-bf16":
            return "ZeRO always keeps an fp32 copy of the weights"
        if recipe["optimizer"] != "adamw":
            return "ZeRO flattens the weights, which only plain AdamW is indifferent to"
        if value == 3 and recipe["method"] in ("head", "prompt"):
            return f"ZeRO-3 cannot partition the weights of --method {recipe['method']}"
        return None

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        return int(setup.zero.get("stage", 0))

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value == 0:
            return setup
        hidden = context.model.hidden_size or int(context.model.largest_tensor**0.5)
        bucket = min(max(8 * hidden * hidden, BUCKET_BOUNDS[0]), BUCKET_BOUNDS[1])
        zero: dict[str, Any] = {
            "stage": value,
            "contiguous_gradients": True,
            "overlap_comm": False,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": bucket,
        }
        if value == 3:
            zero |= {
                "stage3_prefetch_bucket_size": bucket,
                "stage3_param_persistence_threshold": 10 * hidden,
                "stage3_max_live_parameters": 4 * bucket,
                "stage3_max_reuse_distance": 4 * bucket,
                # Without this, save_model writes no weights that load.
                "stage3_gather_16bit_weights_on_model_save": True,
            }
        config = {
            "train_batch_size": "auto",
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "fp16": {"enabled": setup.mixed_dtype == "float16"},
            "bf16": {"enabled": setup.mixed_dtype == "bfloat16"},
            "zero_optimization": zero,
        }
        if setup.mixed_dtype:
            # The engine trains 16-bit weights and keeps the fp32 copy itself.
            hooks = {name: hook for name, hook in setup.hooks.items() if name != "precision"}
            setup = setup.replace(hooks=hooks).merge(model={"dtype": setup.mixed_dtype})
        if context.card is None:
            setup = setup.merge(env={"DS_ACCELERATOR": "cpu"})
        elif not context.card.has_tensor_cores and setup.mixed_dtype:
            setup = setup.merge(env={"DS_ALLOW_DEPRECATED_FP16": "1"})
        return setup.merge(deepspeed=config)
