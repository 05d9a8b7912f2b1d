"""The planner's guesses against a coarse dry run of every recipe, and against no guesses at all.

Then the rows of a comparison, whose searches leave out what cannot win, against whole searches.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import large_models
from checks import Check, at_least, at_most, conclude, parser_for

import autofit
from autofit.api import calls
from autofit.api.call import Call
from autofit.plugin import When
from autofit.search import ranking
from autofit.search.planner import Planner
from autofit.search.program import Progress

# Full fine-tuning has the most options, and on these cards it needs several of them.
JOBS = {
    "gpt2-large": {"vram": "11GB", "ram": "24GB", "precision": "fp32"},
    "gpt2-large, T4": {"gpu": "t4", "ram": "24GB", "precision": "fp16"},
    "8B, eight A100s": {"gpu": "A100-40GB", "gpus": 8, "seq_len": 4096, "precision": "bf16"},
}
CARDS = ["t4", "l4", "4090", "a6000", "A100-80GB", "H100"]


def fastest(planner: Planner) -> float:
    """The winner's speed. A recipe that needs code has to be clearly faster to be that."""
    fits = [one for one in planner.estimates() if one.fits]
    return ranking.best(fits, planner.budget).speed if fits else 0


def main() -> Iterator[Check]:
    only = parser_for(__doc__).parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        small, _, medium, _, _ = (large_models.save(name, Path(folder)) for name in large_models.CONFIGS)
        for name in filter(only.search, JOBS):
            call = Call.of(medium if "8B" in name else small, {"method": "full", **JOBS[name]}, takes=())
            with calls.opened(call, Progress(), searches=True) as program:
                resolved = program.settle(call.job)
                guessing, plain, whole = (Planner(resolved, program.predictor) for _ in range(3))
                guessing.refine()
                with mock.patch.object(Planner, "_best_guesses", return_value=[]):
                    plain.refine()
                whole.estimate(
                    [one for one, when in resolved.space.grid("full") if when <= When.MEMORY_BINDS]
                )
            print(f"{name}: without guesses the best has {fastest(plain) / fastest(whole):.1%} of the speed")
            yield at_least(
                f"{name}: speed over the whole grid's", fastest(guessing) / fastest(whole), 0.97, ".1%"
            )
            yield at_most(
                f"{name}: share of the grid", len(guessing.known()) / len(whole.known()), 0.6, ".0%"
            )
        for model, count in ((small, 1), (medium, 1), (medium, 4)) if only.search("compare") else ():
            rows = autofit.compare(model, gpu=CARDS, gpus=[count], predict=True).rows
            winners = [autofit.find(model, gpu=card, gpus=count, predict=True).best for card in CARDS]
            others = sum(row.best.recipe != best.recipe for row, best in zip(rows, winners, strict=True))
            yield at_most(
                f"compare, {count} × {model.name}: rows that are not the search's winner", others, 0, "d"
            )


if __name__ == "__main__":
    conclude(main())
