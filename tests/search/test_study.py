import errno
from unittest import mock

import pytest

from autofit.hardware.budget import Budget
from autofit.job import Job
from autofit.plugin import Context
from autofit.result import Candidate
from autofit.search.space import Space
from autofit.search.study import Study

SPACE = Space(Context(Job(model="m", effective_batch=32), Budget()))
RECIPE = dict(SPACE.plain())


@pytest.fixture(autouse=True)
def empty(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOFIT_CACHE", str(tmp_path))


def study(ram_bytes=1000, key="key"):
    return Study(key, SPACE, Budget(ram_bytes=ram_bytes, headroom=0))


def record(study, size, **fields):
    def trial(recipe, _):
        return Candidate(recipe=recipe, evidence="measured", samples_per_s=size, **fields)

    return study.run([{**RECIPE, "batch_size": size}], 0, trial)


def sizes(study):
    return [candidate.recipe["batch_size"] for candidate in study.finished()]


def test_finished_trials_are_reused_while_they_hold():
    first = study()
    record(first, 1, ram_bytes=900)
    record(first, 2, outcome="host_oom", ram_bytes=1001)
    record(first, 4, outcome="crashed")
    record(first, 8, outcome="timeout")
    record(first, 16, outcome="host_oom", ram_bytes=500)  # Killed below its budget.
    assert sizes(study()) == [1, 2]
    assert sizes(study(ram_bytes=2000)) == [1]
    assert sizes(study(ram_bytes=800)) == [2]
    assert sizes(study(key="another job")) == []


def test_two_searches_share_a_study():
    first, second = study(), study()
    for size in (1, 2, 4, 8, 16, 32):
        record(first if size % 3 == 1 else second, size, ram_bytes=1)
    assert sizes(study()) == [1, 2, 4, 8, 16, 32]


def test_a_damaged_trial_is_left_out(tmp_path):
    for size in (1, 2):
        record(study(), size, ram_bytes=1)
    first = min((tmp_path / "studies" / "key").iterdir())
    first.write_text(first.read_text().replace('"ram_bytes": 1', '"ram_bytes": 2'))
    assert sizes(study()) == [2]


def test_a_study_goes_on_when_the_disk_fills(monkeypatch):
    ongoing = study()
    record(ongoing, 1, ram_bytes=1)
    monkeypatch.setattr("autofit.cache.write_whole", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space")))
    assert record(ongoing, 2, ram_bytes=1).fits
    assert (sizes(ongoing), sizes(study())) == ([1, 2], [1])


def test_the_pruner_stops_only_a_clearly_slower_trial():
    verdicts = []
    for speed in (50, 90):
        study().run(
            [RECIPE],
            100,
            lambda recipe, is_hopeless, speed=speed: (
                verdicts.append(is_hopeless(speed)) or Candidate(recipe=recipe)
            ),
        )
    assert verdicts == [True, False]


@pytest.mark.parametrize("faster", ["full", "lora"])
def test_the_sampler_chooses_between_the_leaders_by_what_the_trials_showed(faster):
    def trial(recipe, _):
        return Candidate(
            recipe=recipe, evidence="measured", samples_per_s=10 if recipe["method"] == faster else 1
        )

    slower, refined = {"full": "lora", "lora": "full"}[faster], study(key=None)
    for method in (faster, slower, slower, slower):
        refined.run([{**RECIPE, "method": method}], 0, trial)
    shortlist = [{**RECIPE, "method": method, "batch_size": 2} for method in (slower, faster)]
    assert refined.run(shortlist, 0, trial).recipe["method"] == faster
