"""The recipes of a command with a loop of its own: new values for its own options, and changes from inside."""

from collections.abc import Sequence
from dataclasses import replace

from autofit.plugin import Context, Recipe, Strategy
from autofit.programs.command_space import CommandSpace
from autofit.programs.own_options import OwnOptions
from autofit.registry import registry
from autofit.result import Candidate
from autofit.search.recipes import ACCUM, BATCH
from autofit.search.space import Space
from autofit.setup import OPTION_ROLES, Setup, differences
from autofit.trial.confirmation import refutation
from autofit.trial.run import Run

_EVALUATION_BATCH = OPTION_ROLES["eval-batch"]


class LoopSpace(CommandSpace):
    def __init__(self, context: Context, first: Run, held: frozenset[str], command: Sequence[str]) -> None:
        seen = first.observations
        self.own_options = OwnOptions(command, seen, context.job.option)
        if seen.has_batch_norm:
            reason = "a batch norm that is computed again would update its statistics twice"
            self.own_options.refute("checkpointing", reason, for_good=True)
        # Many scripts evaluate at their training's batch, or at a multiple of it.
        own = self.own_options.of("eval-batch")
        self._evaluation_follows = (
            not (own and own.value) and not seen.setup.eval_batch_size % seen.setup.batch_size
        )
        self._learnt: list[Candidate] = []
        super().__init__(self._with_options(replace(context, own=seen.setup)), first, held)

    def _with_options(self, context: Context) -> Context:
        names = tuple(name for role, name in OPTION_ROLES.items() if self.own_options.of(role))
        return replace(context, model=context.model.replace(own_options=names, has_own_loop=True))

    def learn(self, runs: Sequence[Run]) -> None:
        for run in (run for run in runs if run.candidate.ran and run.candidate not in self._learnt):
            self._learnt.append(run.candidate)
            seen, own = run.observations, self.seen
            if run.candidate.unchanged or run.setup != self.setup(run.candidate.recipe):
                continue
            if wrong := refutation(run.candidate, run.setup, own, seen):
                is_its_own = wrong.role == "accumulation" and not self.own_options.of(wrong.role)
                role = "own accumulation" if is_its_own else wrong.role
                self.own_options.refute(role, wrong.reason, for_good=wrong.changes_training)
                if wrong.changes_training:
                    self.why_not_smaller = self.why_not_larger = wrong.reason
                self.context = self._with_options(self.context)
                self._code.clear()
            elif seen.setup.batch_size != own.setup.batch_size and _EVALUATION_BATCH in seen.setup.training:
                self._evaluation_follows &= seen.setup.eval_batch_size != own.setup.eval_batch_size

    def grad_accum(self, size: int) -> int:
        is_free = not isinstance(self.context.job.effective_batch, int)
        return self.seen.setup.grad_accum if is_free else super().grad_accum(size)

    def _why_not_batch(self, size: int, grad_accum: int) -> str | None:
        own, options = self.seen.setup, self.own_options
        if size != own.batch_size and not options.of("batch"):
            found = options.refuted.get("batch", "no option for its batch size was found")
            return f"{found}; name its option with --option batch=NAME"
        if grad_accum == own.grad_accum:
            is_unasked = size > own.batch_size and self.context.job.effective_batch == "any"
            return (
                "a larger batch was not asked for"
                if is_unasked and BATCH not in self.context.job.pins
                else None
            )
        if self.why_not_smaller:
            return self.why_not_smaller
        keeps_step = size * grad_accum == own.batch_size * own.grad_accum and options.may_keep_its_step
        if not (options.of("accumulation") or keeps_step):
            found = options.refuted.get("accumulation", "no option for gradient accumulation was found")
            return f"{found}; if it has one, name that with --option accumulation=NAME"
        return None

    def batch_note(self) -> str | None:
        own = self.seen.setup
        half = max((size for size in range(1, own.batch_size) if own.batch_size % size == 0), default=0)
        if not half or (reason := self._why_not_batch(half, self.grad_accum(half))) is None:
            return None
        can_be_freed = self.own_options.of("batch") is not None
        freed = " With --effective-batch any it may change, and the training with it." if can_be_freed else ""
        return f"Its micro-batch stays, since {reason}.{freed}"

    def _why_not(self, recipe: Recipe) -> str | None:
        recipe = {**recipe, BATCH: self.own[BATCH]}
        needs = [name for option in self._changed(recipe) for name in option.needs]
        if missing := [name for name in needs if name in self.seen.missing_modules]:
            return f"{missing[0]} is not installed in the command's environment"
        before, after = (vars(Space.whole_setup(self, one)) for one in (self.own, recipe))
        for (part, *keys), value in differences(before, after).items():
            if part == "hooks" and value is None:
                return "its own code has chosen otherwise; edit that"
            if keys == [_EVALUATION_BATCH] and _EVALUATION_BATCH not in self.context.model.own_options:
                return "no option for its evaluation's batch was found; name it with --option eval-batch=NAME"
            is_option = part == "training" and keys[0] in self.context.model.own_options and value
            if not (is_option or part == "env" or (part == "hooks" and _installs(keys[0]))):
                return "that needs a transformers Trainer, and this command has a loop of its own"
        return None

    def whole_setup(self, recipe: Recipe) -> Setup:
        own, setup = self.seen.setup, super().whole_setup(recipe)
        size, has_chosen = own.eval_batch_size, self._sets_evaluation(recipe)
        if self._evaluation_follows:
            size = max(size * setup.batch_size // own.batch_size, 1)
        return setup if has_chosen else setup.merge(training={_EVALUATION_BATCH: size})

    def _sets_evaluation(self, recipe: Recipe) -> bool:
        before, after = (Space.whole_setup(self, one) for one in (self.own, recipe))
        return before.eval_batch_size != after.eval_batch_size

    def setup(self, recipe: Recipe) -> Setup:
        changes = super().setup(recipe)
        training = dict(changes.training)
        if not self._sets_evaluation(recipe) or _EVALUATION_BATCH not in self.seen.setup.training:
            training.pop(_EVALUATION_BATCH, None)
        written = self.own_options.written(training)
        return written.replace(script=self.seen.script, hooks=changes.hooks, env=changes.env)

    def blank(self, recipe: Recipe) -> Candidate:
        """Only what changes is named, since a loop's own choices are known only in part."""
        blank = super().blank(recipe)
        label = ", ".join(option.label for option in self._changed(recipe) if option.label)
        is_own_batch = (blank.recipe[BATCH], blank.recipe[ACCUM]) == self.seen.setup.batch
        return blank.replace(label=label or ("its own settings" if is_own_batch else "another micro-batch"))


def _installs(name: str) -> bool:
    return type(registry().strategies[name]).install is not Strategy.install
