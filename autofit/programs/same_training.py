"""What a search has to leave alone, or to count, so that the user's own settings give the training that they gave."""

from autofit.configs.files import Files
from autofit.configs.settings import UserConfig
from autofit.job import Job
from autofit.plugin import Context
from autofit.result import Candidate, load_ratio
from autofit.search.program import ResolvedJob
from autofit.search.recipes import BATCH, counts_labels
from autofit.setup import Setup

# The samples that a classifier is taken to be evaluated on, where nothing tells: ImageNet's validation set.
USUAL_EVALUATION = 50_000
_ONE_PREDICTION = ("sequence-classification", "image-classification")
_LESS = "set batch_eval_metrics, which keeps one batch of them"


def why_batch_stays(files: Files, setup: Setup, context: Context) -> str | None:
    """Why another micro-batch would change the training in a way that the user cannot undo."""
    if files.other_arguments.get("dataloader_drop_last"):
        return "dataloader_drop_last would drop other samples"
    if files.framework.name and not counts_labels(setup, context):
        return "this model's gradient depends on it"
    return context.model.keeps_batch


def at_own_batch(resolved: ResolvedJob, config: UserConfig | None) -> Job | None:
    """The job held to the user's micro-batch, where another is only worth having if that one does not fit."""
    space, job = resolved.space, resolved.job
    if (
        config is None
        or not config.states_batch
        or BATCH in job.pins
        or counts_labels(config.setup, space.context)
    ):
        return None
    size = config.setup.batch_size
    is_own = job.effective_batch == resolved.budget.ranks.effective_batch(size, config.setup.grad_accum)
    return job.pinned(**{BATCH: size}) if is_own and size in space.allowed[BATCH] else None


def batch_note(files: Files, own: Setup, fitted: Setup, context: Context) -> str | None:
    """What a script with a copy of its file has to do about a changed batch."""
    if (fitted.batch_size, fitted.grad_accum) == (own.batch_size, own.grad_accum) or counts_labels(
        own, context
    ):
        return None
    if files.framework.name or not files.flat or files.is_object:
        return None
    note = (
        f"The batch is {fitted.batch_size}×{fitted.grad_accum}, where yours is {own.batch_size}×{own.grad_accum}, and "
        "this model's gradient depends on that. To keep yours, your script must take its model from "
        "`autofit.load(DIR).best.load_model()`"
    )
    if own.grad_accum > 1:
        return f"{note}."
    return f"{note}, or set `model.accepts_loss_kwargs = False` before it makes the Trainer."


def kept_predictions(files: Files, config: UserConfig, context: Context) -> int:
    """An evaluation set is taken to be no larger than the data."""
    samples = context.data.samples if context.data else 0
    if not _may_pile_up(files):
        return 0
    if context.model.task not in _ONE_PREDICTION:
        return samples if files.metrics_key else 0
    if files.metrics_key:
        return samples or USUAL_EVALUATION
    return min(samples, USUAL_EVALUATION) if config.evaluates else 0


def _may_pile_up(files: Files) -> bool:
    others = files.other_arguments
    is_script = files.is_object or not files.framework.name
    return is_script and not (others.get("prediction_loss_only") or others.get("batch_eval_metrics"))


def unbounded_predictions(files: Files, resolved: ResolvedJob, candidate: Candidate | None) -> dict[str, str]:
    """The setting that leaves no verdict, with why: logits for every token pile up over samples that nobody counted."""
    key, data = files.metrics_key, resolved.description.data
    if key is None or not _may_pile_up(files) or resolved.workload.task in _ONE_PREDICTION:
        return {}
    why = "it keeps the logits of every token that is evaluated"
    if data is None:
        return {key: f"{why}; pass --data, which bounds them, or {_LESS}"}
    if candidate is None or not candidate.ran_out or "training" not in candidate.phases:
        return {}
    training = candidate.phases["training"]
    if training.vram_bytes is not None:  # What is reserved includes the cache that evaluation left.
        training = training.replace(
            vram_bytes=(training.allocated_bytes or 0) + (candidate.context_bytes or 0)
        )
    if load_ratio(training, resolved.budget) > 1:
        return {}
    return {key: f"{why}, and those of the data's {data.samples:,} samples do not fit; {_LESS}"}


def assumed_predictions(files: Files, config: UserConfig, context: Context) -> dict[str, str]:
    """What the figures take for granted about evaluation, where only the user's script can tell."""
    if samples := kept_predictions(files, config, context):
        return {"evaluation": f"its predictions are counted for at most {samples:,} samples"}
    if config.evaluates and _may_pile_up(files):
        return {"eval_strategy": "no setting names a metric, so evaluation is taken to keep only the loss"}
    return {}
