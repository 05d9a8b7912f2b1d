"""When nothing fits: by how much, and the smallest changes that are predicted to."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from autofit.errors import BadInput
from autofit.explain.holders import growth_words
from autofit.hardware.cards import all_cards
from autofit.hardware.resolve import resolve
from autofit.job import Job, as_flag
from autofit.plugin import Recipe
from autofit.result import Candidate, SearchResult, judge, load_ratio
from autofit.search import ranking
from autofit.search.longest import ROUGHLY, load_of, longest_by
from autofit.search.loop import Search, with_remedies
from autofit.search.program import Progress, ResolvedJob
from autofit.search.recipes import METHOD, is_same
from autofit.sizes import GIB, MIB, format_size

GPU_COUNTS = (2, 4, 8)
# Advice leaves this much room, so that the search which it starts does not hang by a thread.
MARGIN = 1.03


def advise(resolved: ResolvedJob, result: SearchResult, misses: Sequence[Candidate]) -> list[str]:
    """`misses` have their full figures, the nearest first. Each line after the first is `FLAGS: what then fits`."""
    # More memory is no cure for a run that diverged, hung or crashed.
    failed = [trial for trial in result.trials if not (trial.fits or trial.ran_out)]
    if not misses or (failed and not resolved.known):
        reasons = dict.fromkeys(f"{miss.label}: {miss.reason}" for miss in failed or result.candidates)
        return ["; ".join(list(reasons)[:3]) + "."] if reasons else []
    nearest = misses[0]
    reason = nearest.reason
    if nearest.fits:
        reason = f"failed its trial: {next(one.reason for one in result.candidates if is_same(one.recipe, nearest.recipe))}"
    lines = [f"The nearest miss ({nearest.name}) {reason}."]
    if held := _held_by_others(resolved, nearest):
        lines[0] += f" It fits once {held} is free."
    growth = growth_words(resolved.known.candidate) if resolved.known else None
    lines[0] = " ".join([lines[0], *filter(None, [growth]), *resolved.space.diagnoses(nearest)])
    adviser = _Adviser(resolved, nearest)
    if resolved.job.stock and (fit := adviser.search(resolved.job.replace(stock=False))):
        lines[0] += f" Without --stock, {fit.label} fits (predicted)."
    changes = (*adviser.unpinned(), *adviser.shorter(), *adviser.larger(misses), *adviser.more_gpus())
    return lines + [f"{flags}: then {candidate.label} fits (predicted)" for flags, candidate in changes]


def _held_by_others(resolved: ResolvedJob, nearest: Candidate) -> str | None:
    """The memory of other processes, where the budget was lowered for it and the miss would fit without that."""
    machine, gpus = resolved.program.machine, resolved.target.gpus
    if not gpus or judge(nearest, resolved.budget)[0] != "gpu_oom":
        return None
    empty = machine.replace(gpus=tuple(gpu.replace(free_bytes=gpu.total_bytes) for gpu in gpus))
    if judge(nearest, resolve(resolved.job, empty, runs_trials=True).budget)[0] != "fits":
        return None
    fullest = min(gpus, key=lambda gpu: gpu.free_bytes)
    users = ", ".join(fullest.other_users) or "other processes"
    return f"the {format_size(fullest.total_bytes - fullest.free_bytes)} of VRAM held by {users}"


class _Adviser:
    def __init__(self, resolved: ResolvedJob, nearest: Candidate) -> None:
        self.resolved, self.job, self.nearest = resolved, resolved.job, nearest
        # Where trials failed a recipe that was predicted to fit, predictions here run low by at least that.
        self.margin = MARGIN
        if nearest.fits:
            self.margin *= resolved.estimator.near_miss / (load_ratio(nearest, resolved.budget) or 1)

    def _has_room(self, resolved: ResolvedJob, candidate: Candidate) -> bool:
        return candidate.fits and ranking.load(candidate, resolved.budget) * self.margin <= 1

    def _check(self, job: Job, recipe: Recipe) -> Candidate | None:
        found = self._under(job, recipe)
        return found[1] if found and self._has_room(*found) else None

    def _under(self, job: Job, recipe: Recipe) -> tuple[ResolvedJob, Candidate] | None:
        """That recipe under another job, with whatever that job does not offer made plain."""
        with suppress(BadInput):
            resolved = self.resolved.program.resolve(job)
            offered = resolved.space.offered
            recipe = {
                key: recipe[key] if recipe[key] in values else next(iter(values))
                for key, values in offered.items()
            }
            return resolved, with_remedies(resolved, [recipe])[-1]
        return None

    def search(self, job: Job) -> Candidate | None:
        """The fit that gives up least."""
        with suppress(BadInput):
            tighter = job.replace(prefer="speed", headroom=1 - (1 - job.headroom) / self.margin)
            search = Search(self.resolved.program.resolve(tighter), None, Progress())
            search.prepare()
            search.loop()
            fits = [fit for fit in search.history.candidates if fit.fits]
            return min(fits, key=lambda fit: (fit.lossy_cost, fit.cost), default=None)
        return None

    def unpinned(self) -> Iterator[tuple[str, Candidate]]:
        pins = self.job.pins
        for freed in ([[key] for key in pins], [list(pins)] if len(pins) > 1 else []):
            fits = [
                self.search(self.job.replace(pins={key: pins[key] for key in pins if key not in keys}))
                for keys in freed
            ]
            for fit in filter(None, fits):
                if changed := [
                    as_flag(key, fit.recipe[key]) for key in pins if str(fit.recipe[key]) not in pins[key]
                ]:
                    yield " ".join(changed), fit
            if any(fits):
                return

    def shorter(self) -> Iterator[tuple[str, Candidate]]:
        def load(length: int) -> float:
            if (found := self._under(self.job.replace(seq_len=length), self.nearest.recipe)) is None:
                return math.inf
            return max(load_of(*found), ranking.load(found[1], found[0].budget) * self.margin)

        length = longest_by(load, self.resolved, self.nearest, ROUGHLY)
        if length and (fit := self._check(self.job.replace(seq_len=length), self.nearest.recipe)):
            yield f"--seq-len {length}", fit

    def larger(self, misses: Sequence[Candidate]) -> Iterator[tuple[str, Candidate]]:
        """For the nearest miss on each side, the budget that it needs."""
        for outcome in ("fits", "gpu_oom", "host_oom"):
            miss = next((candidate for candidate in misses if candidate.outcome == outcome), None)
            for flags, job in self._budgets_for(miss) if miss else ():
                if miss and (fit := self._check(job, miss.recipe)):
                    yield flags, fit
                    break

    def _budgets_for(self, miss: Candidate) -> Iterator[tuple[str, Job]]:
        budget, job, flags = self.resolved.budget, self.job, []

        def needed(used_bytes: int | None, unit: int) -> int:
            return math.ceil((used_bytes or 0) * self.margin / (1 - budget.headroom) / unit) * unit

        ram_bytes = needed(miss.ram_bytes, GIB if (miss.ram_bytes or 0) > 4 * GIB else GIB // 4)
        if budget.ram_bytes is not None and ram_bytes > budget.ram_bytes:
            job, flags = job.replace(ram_bytes=ram_bytes), [f"--ram {ram_bytes / GIB:g}GB"]
        tensors_bytes = (miss.allocated_bytes or 0) + (miss.context_bytes or 0)
        if not budget.card or (
            miss.outcome == "host_oom" and (miss.vram_bytes or 0) <= (budget.vram_limit_bytes or 0)
        ):
            yield " ".join(flags), job
            return
        unit = GIB if tensors_bytes > GIB else 256 * MIB
        least_bytes = max(needed(tensors_bytes, unit), (budget.vram_bytes or 0) // unit * unit + unit)
        for vram_bytes in (least_bytes, least_bytes + unit):
            if vram_bytes <= budget.card.memory_bytes or job.gpu is None:
                yield " ".join([f"--vram {vram_bytes / GIB:g}GB", *flags]), job.replace(vram_bytes=vram_bytes)
        cards = [
            card
            for card in all_cards()
            if card.memory_bytes >= least_bytes and card.capability >= budget.card.capability
        ]
        for card in sorted(
            {card.box_gb: card for card in reversed(cards)}.values(), key=lambda card: card.box_gb
        )[:2]:
            named = f"--gpu {card.name.replace(' ', '-')} --vram {card.box_gb}GB"
            yield " ".join([named, *flags]), job.replace(gpu=card.name, vram_bytes=card.box_gb * GIB)

    def more_gpus(self) -> Iterator[tuple[str, Candidate]]:
        budget, miss = self.resolved.budget, self.nearest
        # Every rank takes RAM, so more of them help with RAM only by making offload needless.
        if (
            not budget.on_gpu
            or not budget.vram_bytes
            or (miss.outcome == "host_oom" and "optimizer" not in miss.ram_breakdown)
        ):
            return
        # More cards split only weights and state. Those take two bytes a weight at the least, unless quantised.
        weight_bytes = 2 * self.resolved.description.facts.parameters
        if "quantization_config" in self.resolved.space.whole_setup(miss.recipe).model:
            weight_bytes //= 4
        rest_bytes = miss.breakdown.get("activations", 0) + miss.breakdown.get("logits", 0)
        for count in GPU_COUNTS:
            least_bytes = rest_bytes + weight_bytes / (count * budget.nodes)
            job = self.job.replace(gpus=count).pinned(**{METHOD: miss.recipe[METHOD]})
            if count > budget.gpus and least_bytes < budget.vram_bytes and (fit := self.search(job)):
                yield f"--gpus {count}", fit
                return
