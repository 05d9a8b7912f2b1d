"""The CUDA allocator's expandable segments, which grow in place and so leave fewer unusable gaps."""

from autofit.plugin import Candidate, Context, Option, Recipe, Setup, Strategy, Value, When


class Allocator(Strategy):
    key = "allocator"
    order = 90

    def options(self, context: Context) -> list[Option]:
        supported = context.budget.on_gpu and context.budget.system == "linux"
        reason = None if supported else "expandable segments need CUDA on Linux"
        return [
            Option("default"),
            Option("expandable", When.ON_REQUEST, unavailable=reason, label="expandable segments"),
        ]

    def remedy(self, value: Value, candidate: Candidate) -> Value | None:
        fragmented = candidate.outcome == "gpu_oom" or candidate.allocator_retries > 0
        return "expandable" if value == "default" and fragmented else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if not context.budget.on_gpu:
            return setup
        return setup.merge(env={"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{value == 'expandable'}"})
