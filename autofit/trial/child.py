"""The process in which autofit's own Trainer trains. Every rank runs this."""

import faulthandler
import pkgutil
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autofit.builtin.assembly import Assembly
from autofit.builtin.base import Trainable, trainable_of
from autofit.export.folder import read_export
from autofit.inject.events import Finished, ReadsData
from autofit.inject.phases import Callback
from autofit.inject.plan import Plan
from autofit.process.payload import unpack
from autofit.setup import OWN_TASK, Setup, Workload
from autofit.trial.as_script import AsScript

# Reading takes the same memory for any number, and the run before has read them all.
_RESUME_SAMPLES = 2048


class DoesNotLoad(RuntimeError):
    pass


class _ScoreOnce(Callback):
    """train.py's evaluation by the task's measure, once a step has left all that training keeps."""

    def __init__(self, driver: Any, workload: Workload, mark: Callable[[str, int, int], None]) -> None:
        self._driver, self._workload, self._mark = driver, workload, mark

    def on_step_end(self, *_: object, **__: object) -> None:
        from autofit.builtin.evaluation import evaluate

        if self._driver.observer.applied:
            self._mark("evaluation", 0, 0)
            evaluate(self._driver.trainer, self._workload, worst_case=True)


def main(_: str = "") -> None:
    faulthandler.enable()
    plan = Plan.read()
    try:
        _run(plan)
    except Exception as error:
        traceback.print_exc()
        plan.report_error(error)
        plan.end(Finished("crashed"))
    plan.end()


def _run(plan: Plan) -> None:
    trial, device_class = unpack((plan.folder / "trial").read_bytes())
    export = None if plan.export is None else read_export(plan.export)
    setup = trial.setup if export is None else export.setup
    assert setup is not None
    trainable, budget = trainable_of(trial.workload), trial.target.budget
    if plan.mode == "reload":
        return _check_loads(trainable, setup, plan.checkpoint or plan.output)
    if setup.zero.get("offload_optimizer", {}).get("nvme_path"):
        swap = {"offload_optimizer": {"nvme_path": str(plan.output / "nvme")}}
        setup = setup.merge(deepspeed={"zero_optimization": swap})
    device = pkgutil.resolve_name(device_class)(budget, plan.limit_bytes)
    if budget.nodes > 1 and device.computes:  # Each machine resumes from a scratch folder of its own.
        setup = setup.merge(training={"save_on_each_node": True})
    assembly = Assembly(trainable, setup, device)
    # The start that resumes goes through train.py's code, so both ways of training are checked.
    if export is not None and plan.mode == "train" and trial.workload.builder is None:
        assembly = AsScript(trainable, setup, device, export, plan.folder / f"recipe-{plan.rank}")
    _ = assembly.entered  # It sets variables that the libraries read as they are imported.
    from autofit.builtin.shorter import shorten_steps
    from autofit.builtin.worst_case import trainer_of
    from autofit.inject.observe.driver import Driver
    from autofit.inject.observe.observer import EVALUATION_BATCHES, Observer

    samples, observer = None, Observer(plan)
    if trial.data is not None and plan.mode != "time":
        plan.report(ReadsData(has_ended=False))
        samples = trainable.dataset(trial.data, most=_RESUME_SAMPLES if plan.mode == "resume" else None)
        plan.report(ReadsData(has_ended=True))

    def mark(phase: str, step: int, micro_step: int) -> None:
        observer.mark(phase, step, micro_step)
        device.mark(phase, step, micro_step)

    # On a virtual card saving costs nothing, so every trial includes it, and more micro-steps show nothing.
    driver = Driver(observer, setup.grad_accum, saves=plan.mode == "train" or not device.computes)
    try:
        driver.trainer = trainer_of(
            assembly,
            str(plan.output),
            [driver],
            mark,
            most_micro_steps=None if device.computes and plan.mode != "time" else observer.micro_steps(setup),
            evaluation_batches=EVALUATION_BATCHES if device.computes else 1,
            samples=samples,
        )
        if plan.mode == "time" and device.computes and (epoch := trial.epoch):
            observer.shorter = epoch.usual_shapes()
            shorten_steps(driver.trainer, assembly, observer.next_shape)
        if plan.mode == "resume" and trial.workload.task != OWN_TASK:
            driver.trainer.add_callback(_ScoreOnce(driver, trial.workload, mark))
        driver.train(driver.trainer.train)
    finally:
        observer.read_after_error()
    return None


def _check_loads(trainable: Trainable, setup: Setup, checkpoint: Path) -> None:
    """What was saved loads again, as a user would load it."""
    from safetensors import safe_open

    saved: dict[str, list[int]] = {}
    for file in checkpoint.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:  # type: ignore[no-untyped-call, unused-ignore]
            saved |= {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    if not saved or any(0 in shape for shape in saved.values()):
        raise DoesNotLoad("the saved model has no weights, or empty ones")
    if missing := trainable.missing_weights(checkpoint, saved, setup):
        raise DoesNotLoad(f"the saved model lacks {len(missing)} weights, such as {min(missing)}")


if __name__ == "__main__":
    main()
