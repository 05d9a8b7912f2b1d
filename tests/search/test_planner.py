"""Each shortcut against the long way."""

import model_configs
import pytest
from jobs import resolved_job

from autofit.plugin import When
from autofit.search.planner import Planner
from autofit.search.space import identity


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return model_configs.write("deep", tmp_path_factory.mktemp("models"))


@pytest.mark.parametrize(
    "pins",
    [
        {},
        {"precision": "bf16", "checkpointing": "full", "loss": "chunked", "optimizer": "adamw-8bit"},
        {"method": "qlora", "precision": "bf16", "checkpointing": "partial"},
        {"precision": "bf16", "zero": 3, "offload": "optimizer"},
    ],
    ids=lambda pins: "-".join(map(str, pins.values())) or "plain",
)
def test_a_coarse_estimate_matches_the_exact_run_at_other_batch_sizes_and_the_full_depth(deep, pins):
    resolved = resolved_job(deep, gpu="A100-80GB", seq_len=512, **pins)
    assert resolved.description.facts.coarse_depths == (2, 4)
    planner, recipe = Planner(resolved), dict(resolved.space.plain())
    planner.estimate([recipe])
    ((_, estimate),) = planner.estimates()
    for size, exact in zip(
        (1, 8), resolved.predict([{**recipe, "batch_size": size} for size in (1, 8)]), strict=True
    ):
        column = estimate[:, list(planner.sizes).index(size)]
        vram, ram = column[:-1].reshape(2, -1).max(axis=1)
        assert vram - exact.context_bytes == pytest.approx(exact.allocated_bytes, rel=0.03)
        assert ram == pytest.approx(exact.ram_bytes, rel=0.05)
        assert 32 / column[-1] == pytest.approx(exact.samples_per_s, rel=0.03)


@pytest.mark.parametrize("vram", ["2.6GB", "3.2GB", "5GB"])
def test_pruning_finds_what_estimating_everything_finds(deep, vram):
    resolved = resolved_job(deep, gpu="3090", vram=vram, method="full", precision="bf16", seq_len=2048)
    pruned, exhaustive = Planner(resolved), Planner(resolved)
    pruned.refine()
    grid = [recipe for recipe, when in resolved.space.grid("full") if when <= When.MEMORY_BINDS]
    exhaustive.estimate(grid)
    assert pruned.best().samples_per_s >= 0.97 * exhaustive.best().samples_per_s
    assert len({identity(recipe) for recipe, _ in pruned.estimates()}) < len(grid) * 0.7


def test_nothing_that_saves_memory_is_estimated_where_memory_is_plenty(deep):
    planner = Planner(resolved_job(deep, gpu="A100-80GB", method="full", seq_len=128))
    planner.refine()
    assert {(recipe["checkpointing"], recipe["zero"]) for recipe, _ in planner.estimates()} == {("off", 0)}
