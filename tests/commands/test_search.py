"""The choice of runs, against a made-up command whose memory follows a formula that the search does not know."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

import autofit
from autofit.api.results import Result
from autofit.devices.meter import Peak
from autofit.errors import BadInput
from autofit.facts import ModelFacts
from autofit.hardware.machine import probe
from autofit.job import make_job
from autofit.programs.command import command_workload
from autofit.report.changes import diff
from autofit.search.command import CommandSearch
from autofit.search.progress import Progress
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
    workload = command_workload(["python", "train.py"])

    def __init__(self, batch=16, state_gb=8, sample_gb=2, checkpointing=False, **seen):
        training = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 16 // batch}
        self.own = Setup(
            model={"dtype": "float32"},
            training={**training, "bf16": True, "gradient_checkpointing": checkpointing},
        )
        self.state_gb, self.sample_gb, self.seen = (
            state_gb,
            sample_gb,
            {"missing_modules": ["deepspeed"], **seen},
        )

    def trial(self, trial):
        changes = trial.setup
        setup = self.own.merge(training=changes.training, env=changes.env)
        checkpoints = setup.checkpointing is not None
        sizes = {
            "weights": self.state_gb / 4,
            "optimizer": self.state_gb * 3 / 4,
            "activations": setup.batch_size * self.sample_gb * (0.15 if checkpoints else 1),
        }
        blocks = [int(size * GIB) for size in sizes.values()]
        work = Counter({Work("matmul", 2, setup.batch_size * 10**9 * (4 if checkpoints else 3), (1,)): 1000})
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

    def whole_run(self, trial):
        run = self.trial(trial)
        return replace(run, candidate=run.candidate.replace(whole_run=True))


def search(command, **options):
    return CommandSearch(
        make_job("", {"gpu": "4090", "device": "virtual", **options}),
        probe(),
        command.workload,
        command,
        Progress(),
    )


def test_the_largest_batch_that_fits_is_found_in_two_runs(tmp_path):
    result = search(Command()).find()
    assert [trial.outcome for trial in result.trials] == ["gpu_oom", "fits"]
    assert result.setup.training == {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}
    assert "+     per_device_train_batch_size=4," in diff(result)
    assert "autofit run" in (Result(result).export(tmp_path) / "report.html").read_text()


def test_checkpointing_is_turned_on_where_one_sample_is_too_much():
    result = search(Command(sample_gb=16)).find()
    assert (result.best.recipe["checkpointing"], result.best.recipe["batch_size"]) == ("full", 4)
    assert len(result.trials) <= 4


def test_checkpointing_is_turned_off_where_there_is_room():
    result = search(Command(batch=8, sample_gb=0.5, checkpointing=True)).find()
    assert result.setup.training["gradient_checkpointing"] is False
    assert result.best.samples_per_s > 1.2 * result.trials[0].samples_per_s


def test_a_command_that_is_at_its_best_is_run_once_and_not_changed(tmp_path):
    result = search(Command(sample_gb=0.5)).find()
    assert (len(result.trials), result.setup) == (1, Setup())
    assert autofit.load(Result(result).export(tmp_path)).setup == Setup()


def test_in_batch_negatives_keep_their_batch():
    result = search(Command(keeps_batch="its samples are compared")).find()
    assert (result.best.recipe["batch_size"], result.best.recipe["checkpointing"]) == (16, "full")
    assert "Its micro-batch stays, since its samples are compared." in " ".join(result.notes)
    with pytest.raises(BadInput, match=r"its samples are compared; .* --effective-batch any"):
        search(Command(keeps_batch="its samples are compared"), batch_size=4).estimate()


def test_a_batch_stays_whose_first_change_was_refused():
    class OwnLoader(Command):
        def also_seen(self, changes):
            if "per_device_train_batch_size" not in changes.training:
                return {}
            return {"keeps_batch": "of its loader", "unjudged": "of its loader"}

    result = search(OwnLoader()).find()
    assert [trial.outcome for trial in result.trials] == ["gpu_oom", "unsupported", "fits"]
    assert (result.best.recipe["batch_size"], result.best.recipe["checkpointing"]) == (16, "full")


def test_a_micro_batch_that_the_script_cannot_say_is_not_shown_as_an_edit():
    lines = diff(search(Command(needs_run="Trainer would weigh it wrongly")).find())
    assert not any("per_device_train_batch_size" in line for line in lines)
    assert "Micro-batches of 4, 4 to a step, which only `autofit run` can apply" in lines[0]


def test_a_batch_norm_is_not_checkpointed():
    assert search(Command(keeps_batch="of its batch norm", has_batch_norm=True)).find().best is None


def test_what_changes_the_training_is_advised_and_not_done():
    result = search(Command(state_gb=32, sample_gb=0.1)).find()
    assert (result.best, len(result.trials)) == (None, 1)
    assert {"--optimizer adamw-8bit", "--method lora"} <= {line.partition(":")[0] for line in result.advice}
    assert "Nothing fits" in repr(Result(result))


def test_a_pin_that_the_environment_lacks_is_refused():
    with pytest.raises(BadInput, match="deepspeed is not installed in the command's environment"):
        search(Command(), zero=2).estimate()


def test_a_line_of_the_advice_can_be_run():
    first = search(Command()).estimate()
    effect = next(effect for effect in first.effects if effect.flags == "--batch-size 1")
    second = search(Command(), batch_size=1).estimate()
    assert second.allocated_bytes == pytest.approx(first.allocated_bytes + effect.memory_bytes, rel=0.001)
    assert (second.fits, second.recipe["grad_accum"]) == (True, 16)


def test_a_commands_own_fsdp1_is_named_and_takes_its_buffers():
    command = Command(batch=1)
    command.own = command.own.merge(training={"fsdp": True, "fsdp_config": {"version": 1}})
    result, plain = (search(one, gpus=2).estimate() for one in (command, Command(batch=1)))
    assert "FSDP" in result.label
    assert result.context_bytes > plain.context_bytes + 0.6 * GIB


def test_a_callback_that_takes_more_memory_after_the_trial_is_named():
    from autofit.inject.observe.trainers import _what_comes_later

    def quantising(steps):
        return SimpleNamespace(cfg=SimpleNamespace(fake_quant_after_n_steps=steps))

    assert "optimizer's state grows" in _what_comes_later(type("LISACallback", (), {})())
    assert "fake_quant_after_n_steps" in _what_comes_later(quantising(1000))
    assert _what_comes_later(quantising(None)) is None
