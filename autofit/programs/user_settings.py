"""The user's own settings, from `--config` or `args=`, as the start of an estimate or of a search."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autofit.configs import trainer, writing
from autofit.configs.files import ConfigFile, Files
from autofit.configs.framework import Environment, Framework
from autofit.configs.model import DTYPES
from autofit.configs.settings import UserConfig, processes, read
from autofit.configs.values import UNKNOWN
from autofit.errors import BadInput
from autofit.hardware.cards import find_card
from autofit.job import Job, assignments
from autofit.phrases import shell_word
from autofit.plugin import Context, Recipe, When
from autofit.programs import same_training
from autofit.programs.file_space import FileSpace
from autofit.registry import registry
from autofit.result import Candidate
from autofit.search.program import ResolvedJob
from autofit.search.recipes import ACCUM, BATCH, METHOD, RATE, counts_labels, recipe_of, without_logits
from autofit.search.space import Space, UserSettings
from autofit.setup import Setup, Value

# The task that the frameworks' files describe, and that of a file which sizes images.
FRAMEWORK_TASK, IMAGE_TASK = "causal-lm", "image-text"
MOST_NAMED = 8


def with_own_options(files: Files, options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that the settings stand for, such as the model and the length. Flags win."""
    ranks, machines = processes(files)
    stated: dict[str, Any] = {"nodes": machines, "gpus": ranks and max(ranks // (machines or 1), 1)}
    counts = [str((stated | dict(options)).get(name) or 1) for name in ("gpus", "nodes")]
    gpus, nodes = (max(int(count), 1) if count.isdecimal() else 1 for count in counts)
    config = read(files, Environment(gpus * nodes, find_card("A100")))
    stated |= {"seq_len": config.seq_len, "target_len": config.target_len}
    stated |= {name: _beside(files, getattr(config, name)) for name in ("model", "adapter")}
    if config.overrides:
        options = {**options, "set": config.overrides | assignments(options.get("set", {}), "--set")}
    if config.on_cpu and not options.keys() & {"gpu", "vram"}:
        stated["device"] = "cpu"
    if config.is_uncut and "seq_len" not in options:
        files.unsupported["max_length"] = (
            "it is empty, so the longest sample decides; pass its length as --seq-len"
        )
    return {name: value for name, value in stated.items() if value is not None} | dict(options)


def _beside(files: Files, name: str | None) -> str | None:
    """A path that is not in the working directory may be beside the file that names it."""
    if name is None or Path(name).exists():
        return name
    places = (document.path.parent / name for document in files.flat if document.path)
    return next((str(place) for place in places if place.exists()), name)


@dataclass(frozen=True)
class OwnSettings:
    """Makes the UserSettings for any budget, since a framework's defaults depend on it."""

    files: Files | None
    # The model's config.json.
    model_config: Mapping[str, Any]
    searches: bool
    # The framework whose new file is fitted, in place of the user's own.
    emit: Framework | None = None
    held: frozenset[str] = frozenset()

    def environment(self, context: Context) -> Environment:
        stored = DTYPES.get(
            str(self.model_config.get("dtype") or self.model_config.get("torch_dtype")), "float32"
        )
        facts, budget = context.model, context.budget
        tower = facts.vision_tower if facts.task == IMAGE_TASK else ()
        return Environment(budget.world_size, budget.card, stored, facts.adapter, tuple(tower))

    def config(self, context: Context) -> UserConfig | None:
        if self.files is None:
            return None
        config = read(self.files, self.environment(context))
        kept = same_training.kept_predictions(self.files, config, context)
        return config.replace(setup=config.setup.replace(kept_predictions=kept))

    @property
    def framework(self) -> Framework:
        return self.emit or (self.files.framework if self.files else Framework())

    @property
    def has_file(self) -> bool:
        """Whether the answer is a file of TrainingArguments, and so has to keep to what that can say."""
        return bool(self.framework.name or (self.files and self.files.flat and self.files.flat[0].path))

    def space(self, context: Context) -> Space:
        if context.job.stock and context.model.task == "embedding":
            raise BadInput("no stock Trainer has the loss of the task embedding; leave out --stock")
        if self.files is None and self.emit is None:
            return Space(context)
        context = replace(context, has_settings=True)
        config, name = self.config(context), f"{self.framework.title or 'Trainer'}'s config"
        if config is None:
            return FileSpace(context, UserSettings(None), self._through_file(context, config), name)
        assert self.files is not None
        context = replace(context, own=config.setup)
        kept = {key: value for key, value in config.setup.training.items() if key in trainer.HYPERPARAMETERS}
        # Flags may ask of a script's settings what its file has no key for. A framework has only its file.
        through = (
            self._through_file(context, config)
            if self.has_file and (self.searches or self.framework.name)
            else None
        )
        setup = self._adjusted(config.setup, context)
        if through is None and not _is_offered(
            recipe_of(setup, context), context, context.job.pins.keys() - self.held
        ):
            # No strategy can undo such a choice, so what comes of a flag is read again.
            through = Setup.replace
        smooths = "label_smoothing_factor" if setup.training.get("label_smoothing_factor") else None
        reads_logits = self.files.metrics_key or smooths
        given = UserSettings(setup, self.files.other_arguments | kept, self.held, reads_logits)
        return FileSpace(context, given, through, name) if through else Space(context, given)

    def _adjusted(self, setup: Setup, context: Context) -> Setup:
        if (total := context.job.effective_batch) is not None:
            steps = 1 if total == "any" else context.budget.ranks.grad_accum(total, setup.batch_size)
            setup = setup.merge(training={"gradient_accumulation_steps": steps})
        if not self.searches:
            return setup
        # Frozen weights that were saved in the type of the arithmetic lose nothing by being loaded in it.
        if self.framework.name and setup.peft and setup.mixed_dtype == self.environment(context).stored_dtype:
            setup = setup.merge(model={"dtype": setup.mixed_dtype})
        return setup.merge(training={"per_device_eval_batch_size": setup.batch_size})

    def _through_file(self, context: Context, config: UserConfig | None) -> Callable[[Setup], Setup | None]:
        environment, answers = self.environment(context), dict[str, Setup | None]()

        def through(setup: Setup) -> Setup | None:
            if self.emit is not None:
                values = writing.new_values(self.emit, setup, context.job.model, context.seq_len)
                name, files, edits = json.dumps(values), None, {}
            else:
                assert self.files is not None and config is not None
                files = self.files
                edits = writing.edits(files, config, setup, {}, environment.world_size)
                name = repr(list(edits.values()))
            if name not in answers:
                try:
                    written = read(
                        files or Files([ConfigFile("--emit", values)], self.emit), environment, edits
                    )
                    is_refused = written.unsupported.keys() - (config.unsupported if config else {}).keys()
                    training = (files.other_arguments if files else {}) | written.setup.training
                    again = written.setup.replace(training=training, kept_predictions=setup.kept_predictions)
                    answers[name] = None if is_refused else again
                except BadInput:
                    answers[name] = None
            return answers[name]

        return through


def _options(context: Context) -> dict[tuple[str, Value], Any]:
    strategies = registry().strategies.values()
    return {
        (strategy.key, option.value): option
        for strategy in strategies
        for option in strategy.options(context)
    }


def _is_offered(recipe: Mapping[str, Value], context: Context, keys: Any) -> bool:
    options = _options(context)
    return all((key, value) in options for key, value in recipe.items() if key in keys and key != BATCH)


def settled(
    settings: OwnSettings, job: Job, resolve: Callable[[Job], ResolvedJob]
) -> tuple[OwnSettings, Job]:
    """With the choices pinned that stay the user's. `resolve` looks at the model without these settings."""
    resolved = resolve(job.replace(pins={}, effective_batch=None))
    context = resolved.space.context
    config = settings.config(context)
    if config and settings.framework.name and not job.task and context.model.vision_tower:
        if config.max_pixels:
            return settled(
                settings,
                job.replace(task=IMAGE_TASK, max_pixels=job.max_pixels or config.max_pixels),
                resolve,
            )
        if context.model.task == IMAGE_TASK:
            return settled(settings, job.replace(task=FRAMEWORK_TASK), resolve)
    if config is None or settings.files is None:
        return settings, job
    setup, own = config.setup, recipe_of(config.setup, context)
    job = _uncut(job, resolved) if settings.files.flat else job
    held = _held(settings.files, setup, context) if settings.searches else {BATCH}
    if settings.searches and config.states_batch and job.effective_batch is None:
        job = job.replace(
            effective_batch=context.budget.ranks.effective_batch(setup.batch_size, setup.grad_accum)
        )
        if same_training.why_batch_stays(settings.files, setup, context):
            held.add(BATCH)
    held -= job.pins.keys()
    return replace(settings, held=frozenset(held)), job.pinned(
        **{key: own[key] for key in own if key in held}
    )


def _uncut(job: Job, resolved: ResolvedJob) -> Job:
    """Settings that give no length cut nothing, and their collator keeps the padding of data that came encoded."""
    data, positions = resolved.description.data, resolved.description.facts.positions
    if data is None:
        return job
    lengths = {"seq_len": max(data.longest, data.longest_stored), "target_len": data.longest_target or 0}
    for name, longest in lengths.items():
        length = min(longest, positions or longest)
        if getattr(job, name) is None and length > (getattr(resolved.workload, name) or 0):
            job = job.replace(**{name: length})
    return job


def _held(files: Files, setup: Setup, context: Context) -> set[str]:
    """What no strategy offers stays. So does all that changes the training, as far as the settings describe it."""
    options, own, held = _options(context), recipe_of(setup, context), set()
    # The configs of DeepSpeed and accelerate say nothing by leaving a choice plain.
    is_described = bool(files.adapters or files.flat)
    for strategy in registry().strategies.values():
        key, plain = strategy.key, next(value for key, value in options if key == strategy.key)
        option = options.get((key, own[key]))
        if option is None:
            held |= {key} - {BATCH}
        elif strategy.changes_training and option.unavailable:
            held |= {key} - {METHOD} if is_described else set()
        elif strategy.changes_training and (is_described or option.value != plain):
            held.add(key)
    # An object cannot show whether its Trainer reads the logits, as compute_metrics and predict() do.
    if files.is_object and not files.other_arguments.get("prediction_loss_only"):
        held |= {key for key, option in without_logits(setup, context) if option.when < When.ON_REQUEST}
    return held


def explained(settings: OwnSettings, resolved: ResolvedJob, recipe: Recipe | None) -> list[str]:
    """What the user has to know about this recipe's changes to their own settings. It is None if nothing fits."""
    space, config = resolved.space, settings.config(resolved.space.context)
    if config is None or settings.files is None:
        return []
    if recipe is None:
        why = same_training.why_batch_stays(settings.files, config.setup, space.context)
        return (
            [f"Your micro-batch stays, since {why}; --batch-size frees it."] if BATCH in settings.held else []
        )
    setup, notes = space.setup(recipe), []
    before, rate = config.setup.training.get(RATE), setup.training.get(RATE)
    if before and rate != before:
        notes.append(
            f"The method is {recipe[METHOD]}, where your settings stand for {space.own[METHOD]}, "
            f"so the learning rate is {rate:g} in place of your {before:g}."
        )
    if settings.searches and (
        note := same_training.batch_note(settings.files, config.setup, setup, space.context)
    ):
        notes.append(note)
    return notes


def own_setup(settings: OwnSettings, context: Context) -> Setup | None:
    """The settings as the user gave them, where they say how a step is made."""
    config = settings.config(context)
    if config is None or not config.states_batch:
        return None
    return config.setup.replace(counts_labels=counts_labels(config.setup, context))


def why_no_verdict(
    settings: OwnSettings, resolved: ResolvedJob, candidate: Candidate | None = None
) -> str | None:
    """Before anything has run, the settings that cannot be. After it, also those that could turn the outcome."""
    config = settings.config(resolved.space.context)
    reasons = dict(config.unsupported if config else {})
    if _is_other_task(settings, config, resolved):
        reasons[resolved.workload.task] = (
            f"a config of {settings.framework.title} is read only for a causal language model"
        )
    if candidate is not None and candidate.outcome == "unsupported":
        return _with_command(
            str(candidate.reason).partition("; add --device")[0].rstrip("."), settings, resolved.job
        )
    if settings.files:
        reasons |= same_training.unbounded_predictions(settings.files, resolved, candidate)
    if config and config.savings and candidate is not None and _may_fit_with_less(candidate, resolved):
        reasons[config.savings[0]] = (
            f"autofit cannot run it from a file, and without it the recipe {candidate.reason}"
        )
    keys = {why: [key for key in reasons if reasons[key] == why] for why in reasons.values()}
    text = "; ".join(
        f"{', '.join(named[:MOST_NAMED])}{'…' if len(named) > MOST_NAMED else ''}: {why}"
        for why, named in keys.items()
    )
    return _with_command(text, settings, resolved.job) if reasons else None


def _is_other_task(settings: OwnSettings, config: UserConfig | None, resolved: ResolvedJob) -> bool:
    tasks = (FRAMEWORK_TASK, IMAGE_TASK) if config and config.max_pixels else (FRAMEWORK_TASK,)
    return bool(settings.framework.name) and resolved.workload.task not in tasks


def has_figures(settings: OwnSettings, resolved: ResolvedJob) -> bool:
    config = settings.config(resolved.space.context)
    reasons = config.unsupported.values() if config else ()
    is_other_task = _is_other_task(settings, config, resolved)
    return bool(reasons) and all(why.startswith(UNKNOWN) for why in reasons) and not is_other_task


def _may_fit_with_less(candidate: Candidate, resolved: ResolvedJob) -> bool:
    """Whether it would fit with no activations and no logits."""
    loading = candidate.phases.get("load")
    least = max(candidate.state_bytes or 0, (loading and loading.allocated_bytes) or 0) + (
        candidate.context_bytes or 0
    )
    limit = resolved.budget.vram_limit_bytes if resolved.budget.on_gpu else resolved.budget.ram_limit_bytes
    short_of = "gpu_oom" if resolved.budget.on_gpu else "host_oom"
    return candidate.outcome == short_of and least <= (limit or 0)


def _with_command(reason: str, settings: OwnSettings, job: Job) -> str:
    command = writing.command(settings.files) if settings.files else "COMMAND"
    return f"{reason}. This runs the training itself, and can judge it: `{checking_command(job, command)}`"


def checking_command(job: Job, command: str) -> str:
    sizes = {"vram": job.vram_bytes, "ram": job.ram_bytes}
    flags = {"gpu": job.gpu and shell_word(job.gpu)} | {
        name: size and f"{size / 2**30:g}GB" for name, size in sizes.items()
    }
    flags |= {name: str(count) for name, count in (("gpus", job.gpus), ("nodes", job.nodes)) if count > 1}
    return " ".join(
        ["autofit estimate", *(f"--{name} {value}" for name, value in flags.items() if value), "--", command]
    )


def unaccounted(settings: OwnSettings, context: Context) -> list[str]:
    config = settings.config(context)
    if config is None or settings.files is None:
        return []
    assumed = config.assumed | same_training.assumed_predictions(settings.files, config, context)
    savings = dict.fromkeys(config.savings, "it can only save memory, so the figures are upper bounds")
    return [f"{key}: {why}" for key, why in (assumed | savings).items()]


def as_they_stand(resolved: ResolvedJob, reason: str) -> Candidate:
    """The user's own recipe, with no verdict."""
    given = resolved.space.given
    grad_accum = given.setup.grad_accum if given and given.setup else 1
    return Candidate(
        recipe={BATCH: 1, **resolved.space.own, ACCUM: grad_accum}, outcome="unsupported", reason=reason
    )
