"""The evaluation's batch size. Its logits can take more memory than training does."""

from autofit.plugin import Candidate, Context, Option, Recipe, Setup, Strategy, Value, When

_FIELD = "per_device_eval_batch_size"


class EvalBatch(Strategy):
    key = "eval_batch_size"
    order = 21

    def options(self, context: Context) -> list[Option]:
        return [
            Option("same"),
            Option(1, When.ON_REQUEST, "evaluation is slower", cost=1, label="evaluation batch 1"),
            # The size in the user's own settings, or else Trainer's.
            Option("unset", When.ON_REQUEST),
        ]

    def recognise(self, setup: Setup, recipe: Recipe, context: Context) -> Value | None:
        size = setup.eval_batch_size
        return None if size == setup.batch_size else 1 if size == 1 else "unset"

    def remedy(self, value: Value, candidate: Candidate) -> Value | None:
        return 1 if value != 1 and candidate.peak_phase == "evaluation" and not candidate.fits else None

    def apply(self, value: Value, recipe: Recipe, setup: Setup, context: Context) -> Setup:
        if value == "unset":
            return setup
        return setup.merge(training={_FIELD: setup.batch_size if value == "same" else value})
