"""One search for each card and each number of it, with the job's hours and cost."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from autofit.api import calls
from autofit.api.call import Call
from autofit.configs.read import number
from autofit.errors import AutofitError, BadInput, NothingFits, Unsupported
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.job import Job, assignments, make_job, names_of
from autofit.plugin import Recipe
from autofit.process.deadline import OutOfTime
from autofit.result import CardRow, Comparison, SearchResult
from autofit.search.choice import next_dry_runs
from autofit.search.history import History
from autofit.search.program import Program, Progress, ResolvedJob
from autofit.trace.timing import is_fitted

MOST_ROWS = 100
TAKES = ["cards", "counts", "price", "config"]


def compare(call: Call, progress: Progress) -> Comparison:
    jobs = _jobs(call)
    prices = _prices(call.apart.get("price", {}), {str(job.gpu) for job in jobs})
    if call.own_code is not None:  # Only a run on a card tells what a command does there.
        return _compared(
            jobs, prices, lambda job: calls.opened(replace(call, job=job), progress, searches=True), progress
        )
    with calls.opened(replace(call, job=jobs[0]), progress, searches=True) as program:
        if not call.job.longest:
            _dry_run_the_leaders(program, jobs, progress)
        return _compared(jobs, prices, lambda _: nullcontext(program), progress)


def _dry_run_the_leaders(program: Program, jobs: list[Job], progress: Progress) -> None:
    """Side by side, where each card's search would leave all cores but one idle. That search reports what fails."""
    progress.status("Estimating recipes")
    cases: list[tuple[ResolvedJob, Recipe]] = []
    for job in jobs:
        with suppress(AutofitError, OutOfTime):
            if not program.why_no_verdict(resolved := program.settle(job)):
                leaders = next_dry_runs(resolved.estimator.estimates([]), History(resolved, []))
                cases += [(resolved, recipe) for recipe in leaders]
    with suppress(AutofitError, OutOfTime):
        for resolved, _ in cases[:1]:
            resolved.estimator.prepare(cases)


def _jobs(call: Call) -> list[Job]:
    if call.apart["cards"] is None:
        raise BadInput("name the cards to compare, as in --gpu t4,4090,A100-80GB")
    if call.job.vram_bytes or call.job.vram_share:
        raise BadInput("each card has its own memory; leave out --vram, and keep room with --headroom")
    cards = dict.fromkeys(find_card(name).name for name in _listed(call.apart["cards"], "--gpu"))
    counts = [make_job("", {"gpus": count}).gpus for count in _listed(call.apart["counts"], "--gpus")]
    if call.own_code is not None and counts != [1]:
        raise BadInput("a command decides its number of ranks; leave out --gpus, and start it with torchrun")
    if len(cards) * len(counts) > MOST_ROWS:
        raise BadInput(f"a comparison takes up to {MOST_ROWS} rows, and this has {len(cards) * len(counts)}")
    return [call.job.replace(gpu=card, gpus=count, winner_only=True) for card in cards for count in counts]


def _listed(given: Any, flag: str) -> tuple[str, ...]:
    """From a comma list, from a flag that is repeated, or from both."""
    return names_of(",".join(names_of(given, flag)), flag)


def _prices(given: Any, cards: set[str]) -> dict[str, float]:
    prices = {}
    if not isinstance(given, Mapping):  # A comma starts another card, unless it is that of a number.
        texts = given if isinstance(given, list | tuple) else [given]
        given = [pair for text in texts for pair in re.split(",(?=[^,]*=)", str(text))]
    for name, text in assignments(given, "--price").items():
        if (card := find_card(name).name) not in cards:
            raise BadInput(f"--price {name} is for the {card}, which --gpu does not name")
        try:
            prices[card] = number(text)
        except ValueError:
            raise BadInput(
                f"--price {name}={text} is no price; write it like {name}=0.40, with no currency"
            ) from None
    return prices


def _compared(
    jobs: list[Job],
    prices: Mapping[str, float],
    program_for: Callable[[Job], AbstractContextManager[Program]],
    progress: Progress,
) -> Comparison:
    rows, results, errors = [], [], []
    for job in jobs:
        progress.status(f"Searching {job.gpu if job.gpus == 1 else f'{job.gpus} × {job.gpu}'}")
        try:
            with program_for(job) as program:
                results.append(result := _searched(program, job, progress))
            rows.append(_row(result, prices.get(str(job.gpu))))
        except (
            BadInput,
            Unsupported,
        ) as error:  # Other cards may still do, as where only this one lacks bf16.
            errors.append(error)
            rows.append(CardRow(gpu=str(job.gpu), gpus=job.gpus, outcome="unsupported", reason=str(error)))
    if not results:
        raise errors[0]
    first = results[0]
    return Comparison(
        budget=Budget(ram_bytes=jobs[0].ram_bytes, nodes=jobs[0].nodes, headroom=jobs[0].headroom),
        **{
            name: getattr(first, name)
            for name in ("workload", "parameters", "data", "samples_in_all", "versions")
        },
        notes=[note for note in first.notes if all(note in result.notes for result in results)],
        rows=rows,
    )


def _searched(program: Program, job: Job, progress: Progress) -> SearchResult:
    target, runner = program.target(job, wants_trials=True)
    result = calls.search(calls.to_search(program, job, target, progress), runner, progress, explains=False)
    if runner is not None:
        runner.close()
    if result.stopped == "interrupted":
        raise KeyboardInterrupt
    if result.stopped:
        raise NothingFits(
            f"--timeout ran out at {target.budget.describe()}; the same command goes on from there"
        )
    return result


def _row(result: SearchResult, price: float | None) -> CardRow:
    budget, best = result.budget, result.best
    assert budget.card is not None
    shown, hours = best or next(iter(result.candidates), None), result.hours
    return CardRow(
        gpu=budget.card.name,
        gpus=budget.gpus,
        outcome=shown.outcome if shown else "gpu_oom",
        reason=None if best or not shown else f"the nearest miss ({shown.label}) {shown.reason}",
        best=best,
        seq_len=result.workload.seq_len or None,
        samples_per_s=best.speed if best else None,
        hours=hours,
        price=price,
        cost=None if hours is None or price is None else hours * price * budget.world_size,
        speed_is_fitted=is_fitted(budget.card),
    )
