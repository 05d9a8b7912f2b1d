"""The planner's shortcuts against the long way."""

import model_configs
import pytest
from jobs import resolved_job

from autofit.plugin import When
from autofit.search import ranking
from autofit.search.planner import Planner

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return model_configs.write("deep", tmp_path_factory.mktemp("models"))


def fastest(planner, lossy_cost):
    fits = [one for one in planner.estimates() if one.fits and one.lossy_cost <= lossy_cost]
    return ranking.best(fits, planner.budget).speed if fits else 0


@pytest.mark.parametrize("vram", ["2.6GB", "3.2GB", "5GB"])
def test_guessing_finds_the_best_of_each_kind(deep, vram):
    resolved = resolved_job(deep, gpu="3090", vram=vram, method="full", precision="bf16", seq_len=2048)
    guessing, exhaustive = (Planner(resolved, resolved.program.predictor) for _ in range(2))
    guessing.refine()
    grid = [recipe for recipe, when in resolved.space.grid("full") if when <= When.MEMORY_BINDS]
    exhaustive.estimate(grid)
    assert fastest(exhaustive, 10) > 0
    for lossy_cost in (0, 10):
        assert fastest(guessing, lossy_cost) >= 0.97 * fastest(exhaustive, lossy_cost)
    assert len(guessing.known()) < len(grid) * 0.7


def test_nothing_that_saves_memory_is_estimated_where_memory_is_plenty(deep):
    estimates = resolved_job(deep, gpu="A100-80GB", method="full", seq_len=128).estimator.estimates([])
    assert {(one.recipe["checkpointing"], one.recipe["zero"]) for one in estimates} == {("off", 0)}
