"""The choice of runs, against a made-up command whose memory follows a formula that the search does not know."""

import os
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

import autofit
from autofit.api.results import Result
from autofit.devices.meter import Peak
from autofit.errors import BadInput
from autofit.facts import ModelFacts
from autofit.plugin import Option, Strategy, When
from autofit.registry import registry
from autofit.report.changes import diff
from autofit.setup import Setup
from autofit.sizes import GIB
from autofit.trace.base import Place, Span, Trace, Work
from autofit.trial.figures import candidate_of
from autofit.trial.run import Observations, Run
from autofit.trial.watch import Record

FACTS = ModelFacts(
    parameters=10**9,
    layers=24,
    hidden_size=2048,
    supports_checkpointing=True,
    attention_kernels=("eager", "sdpa"),
    peft_task="CAUSAL_LM",
)


class Command:
    """It takes the place of the Runner."""

    def __init__(self, batch=16, state_gb=8, sample_gb=2, checkpointing=False, **seen):
        training = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 16 // batch}
        self.own = Setup(
            model={"dtype": "float32"},
            training={**training, "bf16": True, "gradient_checkpointing": checkpointing},
        )
        self.starts = self.uncounted = 0
        self.state_gb, self.sample_gb, self.seen = (
            state_gb,
            sample_gb,
            {"missing_modules": ["deepspeed"], **seen},
        )

    def trial(self, trial):
        changes, self.starts = trial.setup, self.starts + 1
        setup = self.own.merge(training=changes.training, env=changes.env)
        checkpoints = setup.checkpointing is not None
        sizes = {
            "weights": self.state_gb / 4,
            "optimizer": self.state_gb * 3 / 4,
            "activations": setup.batch_size * self.sample_gb * (0.15 if checkpoints else 1),
        }
        if "LEAN" in changes.env or changes.peft or "offload" in changes.hooks:
            sizes["optimizer"] = 0.1
        blocks = [int(size * GIB) for size in sizes.values()]
        kernels = 2000 if "offload" in changes.hooks else 1000
        work = Counter(
            {Work("matmul", 2, setup.batch_size * 10**9 * (4 if checkpoints else 3), (1,)): kernels}
        )
        spans = [Span("load", 0, 0, 0), Span("forward", 0, 0, 2, work), Span("optimizer", 0, 0, 4)]
        trace = Trace(blocks, [Place.DEVICE] * 3, list(sizes), events=[0, 1, 2, ~2], spans=spans)
        peak = Peak(phase="training", allocated_bytes=sum(blocks), reserved_bytes=int(1.01 * sum(blocks)))
        seen = Observations(
            trainer="Trainer", setup=setup, model=FACTS, steps=2, **self.seen | self.also_seen(changes)
        )
        return Run(
            candidate_of(trial, [Record({0: [peak]}, observations=seen, trace=trace)]), changes, seen, trace
        )

    def also_seen(self, changes):
        return {}

    def whole_run(self, trial, export):
        run = self.trial(trial)
        return replace(run, candidate=run.candidate.replace(whole_run=True))

    def scratch(self):
        return Path(tempfile.mkdtemp(dir=os.environ["AUTOFIT_CACHE"]))

    def with_weights(self, workload, *_):
        return workload

    def broken_modules(self, modules):
        return {}

    def why_unusable(self):
        return None

    close = why_unusable

    def call(self, function, **options):
        job = {"gpu": "4090", "device": "virtual", "command": [sys.executable, str(id(self))], **options}
        with (
            mock.patch("autofit.api.calls.Caller.runner", lambda *_: self),
            mock.patch("autofit.api.calls.CommandLauncher"),
        ):
            return function(**job)._document

    def find(self, **options):
        return self.call(autofit.find, **options)

    def estimate(self, **options):
        return self.call(autofit.estimate, **options)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("AUTOFIT_CACHE", str(tmp_path_factory.mktemp("cache")))


def outcomes(result):
    return [trial.outcome for trial in result.trials if not trial.whole_run]


def test_the_largest_batch_that_fits_is_found_in_two_runs(tmp_path):
    result = Command().find()
    assert outcomes(result) == ["gpu_oom", "fits"]
    assert result.setup.training == {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
    assert "+     per_device_train_batch_size=4," in diff(result)
    assert "autofit run" in (Result(result).export(tmp_path) / "report.html").read_text()


def test_checkpointing_is_turned_on_where_one_sample_is_too_much():
    result = Command(sample_gb=16).find()
    assert (result.best.recipe["checkpointing"], result.best.recipe["batch_size"]) == ("full", 4)
    assert len(outcomes(result)) <= 4


def test_checkpointing_is_turned_off_where_there_is_room():
    result = Command(batch=8, sample_gb=0.5, checkpointing=True).find()
    assert result.setup.training["gradient_checkpointing"] is False
    assert result.best.samples_per_s > 1.2 * result.trials[0].samples_per_s
    assert repr(Result(result)).startswith("It fits as it is. This is ")


def test_a_command_that_is_at_its_best_is_run_once_and_not_changed(tmp_path):
    result = Command(sample_gb=0.5).find()
    assert (outcomes(result), result.setup) == (["fits"], Setup())
    assert repr(Result(result)).startswith("It fits as it is, and nothing faster")
    assert autofit.load(Result(result).export(tmp_path)).setup == Setup()


def test_in_batch_negatives_keep_their_batch():
    result = Command(keeps_batch="its samples are compared").find()
    assert (result.best.recipe["batch_size"], result.best.recipe["checkpointing"]) == (16, "full")
    assert "Its micro-batch stays, since its samples are compared." in " ".join(result.notes)
    with pytest.raises(BadInput, match=r"its samples are compared; .* --effective-batch any"):
        Command(keeps_batch="its samples are compared").estimate(batch_size=4)


def test_a_batch_stays_whose_first_change_was_refused():
    class OwnLoader(Command):
        def also_seen(self, changes):
            if "per_device_train_batch_size" not in changes.training:
                return {}
            return {"keeps_batch": "of its loader", "unjudged": "of its loader"}

    result = OwnLoader().find()
    assert outcomes(result) == ["gpu_oom", "unsupported", "fits"]
    assert (result.best.recipe["batch_size"], result.best.recipe["checkpointing"]) == (16, "full")


def test_a_micro_batch_that_the_script_cannot_say_is_not_shown_as_an_edit():
    lines = diff(Command(needs_run="Trainer would weigh it wrongly").find())
    assert not any("per_device_train_batch_size" in line for line in lines)
    assert "Micro-batches of 4, 4 to a step, which only `autofit run` can apply" in lines[0]


def test_a_batch_norm_is_not_checkpointed():
    assert Command(keeps_batch="of its batch norm", has_batch_norm=True).find().best is None


def test_the_optimizer_goes_to_ram_where_the_environment_has_no_deepspeed():
    result = Command(state_gb=32, sample_gb=0.1).find()
    assert (result.best.recipe["offload"], result.setup.deepspeed) == ("optimizer", None)


def test_what_changes_the_training_is_advised_and_not_done():
    result = Command(state_gb=32, sample_gb=0.1).find(offload="none")
    assert (result.best, len(result.trials)) == (None, 1)
    assert {"--optimizer adamw-8bit", "--method lora"} <= {line.partition(":")[0] for line in result.advice}
    said = " ".join(repr(Result(result)).split())
    assert "Nothing fits" in said and "optimizer state 24.0 GB" in said and "its weights in fp32" in said


def test_a_pin_that_the_environment_lacks_is_refused():
    with pytest.raises(BadInput, match="deepspeed is not installed in the command's environment"):
        Command().estimate(zero=2)


def test_a_line_of_the_advice_can_be_run():
    first = Command().estimate()
    effect = next(effect for effect in first.effects if effect.flags == "--batch-size 1")
    second = Command().estimate(batch_size=1)
    assert second.allocated_bytes == pytest.approx(first.allocated_bytes + effect.memory_bytes, rel=0.001)
    assert (second.fits, second.recipe["grad_accum"]) == (True, 16)


def test_a_commands_own_fsdp1_is_named_and_takes_its_buffers():
    command = Command(batch=1)
    command.own = command.own.merge(training={"fsdp": True, "fsdp_config": {"version": 1}})
    result, plain = (one.estimate(gpus=2) for one in (command, Command(batch=1)))
    assert "FSDP" in result.label
    assert result.context_bytes > plain.context_bytes + 0.6 * GIB


def test_a_callback_that_takes_more_memory_after_the_trial_is_named():
    from autofit.inject.observe.trainers import _what_comes_later

    def quantising(steps):
        return SimpleNamespace(cfg=SimpleNamespace(fake_quant_after_n_steps=steps))

    assert "optimizer's state grows" in _what_comes_later(type("LISACallback", (), {})())
    assert "fake_quant_after_n_steps" in _what_comes_later(quantising(1000))
    assert _what_comes_later(quantising(None)) is None


def test_quality_is_preferred_among_the_methods_that_a_flag_allows():
    def method(state_gb, prefer):
        return (
            Command(state_gb=state_gb, sample_gb=4)
            .find(offload="none", method="full,lora", prefer=prefer)
            .best.recipe["method"]
        )

    assert [method(20, "speed"), method(20, "quality"), method(32, "quality")] == ["lora", "full", "lora"]


def test_a_search_goes_on_from_the_runs_that_still_hold(monkeypatch):
    command = Command()
    assert command.find(max_trials=1).best is None
    first = command.find()
    assert (command.starts, outcomes(first)) == (3, ["gpu_oom", "fits"])
    assert (command.find().best, command.starts) == (first.best, 3)
    monkeypatch.setenv("LEARNING_RATE", "1")
    assert (command.find().best, command.starts) == (first.best, 6)
    monkeypatch.setattr(Run, "is_current", lambda _: False)
    assert (command.find().best, command.starts) == (first.best, 9)


def test_the_study_has_the_runs_with_the_budget_as_a_constraint(tmp_path):
    result = Command().find()
    study = autofit.load(Result(result).export(tmp_path)).study
    assert [trial.params["batch_size"] for trial in study.trials] == [16, 4, 4]
    assert [trial.constraints["VRAM"] > 0 for trial in study.trials] == [True, False, False]
    assert (study.best_params["batch_size"], study.best_value) == (4, result.best.samples_per_s)


def test_a_sweep_runs_each_point():
    table = Command().call(autofit.sweep, vary={"batch_size": [2, 4, 8, 16]})
    assert [point.outcome for point in table.points] == ["fits", "fits", "gpu_oom", "gpu_oom"]
    assert table.largest == [{"name": "batch_size", "at": {}, "value": 4}]
    with pytest.raises(BadInput, match="--vary seq_len: your own code decides"):
        Command().call(autofit.sweep, vary={"seq_len": [2, 4]})


def test_a_strategy_that_cannot_be_predicted_is_run_when_memory_is_short(monkeypatch):
    class Lean(Strategy):
        key = name = "lean"

        def options(self, context):
            return [Option("off"), Option("on", When.MEMORY_BINDS)]

        def apply(self, value, recipe, setup, context):
            return setup.merge(env={"LEAN": "1"}) if value == "on" else setup

    monkeypatch.setitem(registry().strategies, "lean", Lean())
    assert Command(state_gb=32, sample_gb=0.1).find(offload="none").best.recipe["lean"] == "on"
    assert {trial.recipe["lean"] for trial in Command().find(offload="none").trials} == {"off"}


def test_a_batch_that_has_to_stay_is_told_the_largest_that_fits():
    command = Command(keeps_batch="of its batch norm", has_batch_norm=True)
    sentence = "A batch of 5 fits (predicted), but it trains differently, since of its batch norm."
    assert sentence in command.estimate().why
    assert sentence in command.find().notes
    assert Command(batch=4, keeps_batch="of its batch norm").estimate().fits


def test_a_faster_way_that_changes_what_is_learned_is_named_beside_the_winner():
    result = Command(state_gb=26, sample_gb=0.1).find()
    assert result.best.recipe["offload"] == "optimizer"
    assert any(note.startswith("With --optimizer adamw-8bit, it fits at") for note in result.notes)


def test_a_change_that_frees_next_to_nothing_is_not_offered():
    labels = [effect.label for effect in Command(state_gb=32, sample_gb=0.001).estimate().effects]
    assert "8-bit AdamW" in labels and not {"micro-batch 1", "checkpointing"} & set(labels)
