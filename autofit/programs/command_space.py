"""The recipes that a user's own Trainer can be given, each as the changes to its settings."""

import sys
from collections.abc import Sequence
from typing import Any

from autofit.errors import BadInput
from autofit.plugin import Context, Option, Recipe, When
from autofit.result import Candidate, judge
from autofit.search.recipes import ACCUM, BATCH, distance
from autofit.search.space import Space, UserSettings
from autofit.setup import Setup, Value, differences
from autofit.sizes import GIB, format_size
from autofit.trial.run import Run

_EVALUATION_BATCH = "per_device_eval_batch_size"
_MUCH_BYTES = GIB


class CommandSpace(Space):
    def __init__(self, context: Context, first: Run, held: frozenset[str]) -> None:
        """`first` is the run of the command as it is."""
        seen = self.seen = first.observations
        # Settings whose two batches happen to be equal would be taken to keep them so. `whole_setup` undoes this.
        given = seen.setup.merge(training={_EVALUATION_BATCH: sys.maxsize})
        super().__init__(context, UserSettings(given, held=held, has_run=True))
        self._own_setup = self.whole_setup(self.own)
        # What every recipe changes, since runs have shown the need.
        self._needed = first.setup
        # Why the micro-batch cannot be smaller than the command's batch, and why it cannot be larger.
        self.why_not_smaller = self.why_not_larger = seen.keeps_batch
        if seen.has_own_loss:
            self.why_not_larger = "its loss is its own"
        elif seen.loss == "mean of labels":
            self.why_not_larger = "its loss is a mean over each batch's own labels"
        self._refused: dict[int, str] = {}

    def learn(self, runs: Sequence[Run]) -> None:
        for run in runs:
            seen, size = run.observations, int(run.candidate.recipe[BATCH])
            evaluation = run.candidate.phases.get("evaluation")
            if seen.piled_bytes and evaluation and judge(evaluation, self.context.budget)[0] == "gpu_oom":
                self._needed = self._needed.merge(training={"eval_accumulation_steps": 1})
            if seen.loss and self.seen.loss and (seen.loss == "sum") != (self.seen.loss == "sum"):
                self._refused[size] = "its loss is divided by a number that may or may not be the batch size"
            elif seen.keeps_batch and size == 1 and self.seen.loss:  # One sample is the hardest to follow.
                self._refused[size] = seen.keeps_batch
            elif seen.keeps_batch:
                self.why_not_larger = seen.keeps_batch
                if size <= self.seen.setup.batch_size or seen.compares_samples:
                    self.why_not_smaller = seen.keeps_batch

    def batches(self) -> list[tuple[int, int]]:
        every = super().batches()
        if found := [batch for batch in every if self._why_not_batch(*batch) is None]:
            return found
        raise BadInput(
            f"a micro-batch of {every[0][0]} would change this command's training: {self._why_not_batch(*every[0])}; "
            "leave out --batch-size, or free the batch with --effective-batch any"
        )

    def _why_not_batch(self, size: int, grad_accum: int) -> str | None:
        own = self.seen.setup
        # Another effective batch is given to the Trainer as one batch.
        given = own.batch_size if size * grad_accum == own.batch_size * own.grad_accum else size * grad_accum
        if size == given:
            return None
        if self.context.job.stock and self.seen.needs_run:
            return f"with --stock its own arguments have to say it, and {self.seen.needs_run}"
        if size in self._refused:
            return self._refused[size]
        if size > given and size % given:
            return f"it is no multiple of the command's batch of {given}"
        if size < given and given % size and BATCH not in self.context.job.pins:
            return f"it does not divide the command's batch of {given}"
        return self.why_not_smaller if size < given else self.why_not_larger

    def diagnoses(self, candidate: Candidate) -> list[str]:
        seen, found = self.seen, super().diagnoses(candidate)
        kept_bytes = max(seen.piled_bytes, seen.piled_ram_bytes)
        if kept_bytes > _MUCH_BYTES and (candidate.ran_out or candidate.peak_phase == "evaluation"):
            found.append(
                f"Its evaluation keeps the predictions of every batch, which take {format_size(kept_bytes)}. Give "
                "the Trainer a preprocess_logits_for_metrics that keeps only what the metric needs, such as the argmax."
            )
        if seen.outlier:
            name, size, usual = seen.outlier
            scaling_bytes = sum(candidate.breakdown.get(kind, 0) for kind in ("activations", "logits"))
            found.append(
                f"{name} decides the peak: it holds {size:,} values, and 99 in 100 hold at most {usual:,}. "
                f"Cutting all to that would save about {format_size(int(scaling_bytes * (1 - usual / size)))}."
            )
        return found

    def batch_note(self) -> str | None:
        if not self.why_not_smaller:
            return None
        freed = "With --effective-batch any it may change, and the training with it."
        return f"Its micro-batch stays, since {self.why_not_smaller}. {freed}"

    def allows(self, recipe: Recipe) -> bool:
        """The first run is the command as it is, whatever the pins say."""
        is_pinned = all(recipe[key] in self.allowed[key] for key in self.context.job.pins)
        return is_pinned and (recipe[BATCH], recipe[ACCUM]) in self.batches()

    def plain(self) -> Recipe:
        size, _ = min(self.batches(), key=lambda batch: abs(batch[0] - int(self.own[BATCH])))
        return {**super().plain(), BATCH: size}

    def grid(self, method: Value) -> list[tuple[Recipe, When]]:
        return [(recipe, when) for recipe, when in super().grid(method) if self._why_not(recipe) is None]

    def conflict(self, recipe: Recipe) -> str | None:
        return super().conflict(recipe) or self._why_not(recipe)

    def _why_not(self, recipe: Recipe) -> str | None:
        own, seen, recipe = self.seen.setup, self.seen, {**recipe, BATCH: self.own[BATCH]}
        whole, changes = self.whole_setup(recipe), self.setup(recipe)
        needs = [name for option in self._changed(recipe) for name in option.needs]
        if missing := [name for name in needs if name in seen.missing_modules]:
            return f"{missing[0]} is not installed in the command's environment"
        is_sharded = own.deepspeed is not None or own.fsdp is not None
        if is_sharded and (whole.deepspeed, whole.fsdp) != (self._own_setup.deepspeed, self._own_setup.fsdp):
            return "the command has a sharding config of its own; edit that"
        if own.peft and (changes.peft or whole.peft is None):
            return "the command adds its own adapters; edit that"
        if own.model.get("quantization_config") and not whole.model.get("quantization_config"):
            return "the command quantises the model itself; edit that"
        if (changes.deepspeed or changes.fsdp is not None) and "Adam" not in (seen.optimizer or "Adam"):
            return (
                f"sharding cuts up the weights, which would change what the command's {seen.optimizer} does"
            )
        if changes.checkpointing is not None and seen.has_batch_norm:
            return "a batch norm that is computed again would update its statistics twice"
        if seen.vllm_bytes is not None and "PYTORCH_CUDA_ALLOC_CONF" in changes.env:
            return "vLLM sets the allocator up for itself"
        if not changes.returns_logits and seen.reads_logits:
            return "the command computes a loss or a metric of its own from the logits"
        return None

    def whole_setup(self, recipe: Recipe) -> Setup:
        setup, own = super().whole_setup(recipe), self.seen.setup
        training: dict[str, Any] = {"gradient_accumulation_steps": self.grad_accum(int(recipe[BATCH]))}
        # Where samples are compared, the evaluation's loss depends on its batch. GRPO's holds whole groups.
        whole_groups = (
            self.context.budget.ranks.effective_batch(setup.eval_batch_size) % self.seen.evaluation_multiple
            == 0
        )
        if self.seen.compares_samples or not whole_groups or setup.eval_batch_size > own.eval_batch_size:
            training[_EVALUATION_BATCH] = own.eval_batch_size
        return setup.merge(training=training)

    def setup(self, recipe: Recipe) -> Setup:
        """Only what differs from the command's own settings."""
        own, new = self.seen.setup, self.whole_setup(recipe)
        parts: dict[str, Any] = {}
        for (part, *keys), value in differences(vars(self._own_setup), vars(new)).items():
            if value is not None:
                parts[part] = {**parts.get(part, {}), keys[0]: getattr(new, part)[keys[0]]} if keys else value
        training = {
            "per_device_train_batch_size": new.batch_size,
            "gradient_accumulation_steps": new.grad_accum,
        }
        if steps := own.training.get("steps_per_generation"):
            training["steps_per_generation"] = max(steps * own.batch_size // new.batch_size, 1)
        training = {key: value for key, value in training.items() if value != own.training.get(key)}
        return Setup(**parts).merge(training=training | self._needed.training, env=self._needed.env)

    def blank(self, recipe: Recipe) -> Candidate:
        blank, own = super().blank(recipe), self.seen.setup
        moved = "predictions in RAM" if "eval_accumulation_steps" in self._needed.training else ""
        return blank.replace(
            label=", ".join(filter(None, [blank.label, moved])) or "its own settings",
            gives_up=[option.gives_up for option in self._changed(recipe) if option.gives_up],
            unchanged=self.cost(recipe) == 0
            and blank.recipe[ACCUM] == own.grad_accum
            and not self._needed.training,
        )

    def cost(self, recipe: Recipe) -> int:
        """Of equally fast recipes, the one that changes least wins."""
        changes = distance(self.own, recipe) + int(recipe[BATCH] != self.own[BATCH])
        return changes + sum(option.cost for option in self._changed(recipe))

    def _changed(self, recipe: Recipe) -> list[Option]:
        return [
            self.offered[key][recipe[key]].option
            for key in self.own
            if key != BATCH and recipe[key] != self.own[key]
        ]
