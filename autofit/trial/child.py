"""The process that trains. Started with the folder that holds its request; every rank runs this."""

import faulthandler
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from autofit.builtin.assembly import Assembly
from autofit.builtin.base import Trainable, trainable_of
from autofit.export.folder import read_export
from autofit.hooks.upstream import lookup
from autofit.process.payload import unpack
from autofit.setup import Setup
from autofit.trial.observer import Meter, Observer
from autofit.trial.protocol import REQUEST_FILE, Event, Request

EVALUATION_BATCHES = 3
# Reading takes the same memory for any number, and the run before has read them all.
_RESUME_SAMPLES = 2048


class DoesNotLoad(RuntimeError):
    pass


def main(folder: str) -> None:
    faulthandler.enable()
    with Path(folder, f"events-{os.environ.get('RANK', 0)}").open(
        "a", buffering=1, encoding="utf-8"
    ) as events:

        def emit(event: Event) -> None:
            events.write(event.model_dump_json(exclude_defaults=True) + "\n")

        try:
            _run(unpack(Path(folder, REQUEST_FILE).read_bytes()), emit)
        except Exception as error:
            text = traceback.format_exc()
            print(text, file=sys.stderr, flush=True)
            classes = tuple(kind.__name__ for kind in type(error).__mro__)
            emit(Event(kind="error", classes=classes, text=str(error), traceback=text))
            sys.exit(1)
        emit(Event(kind="done"))


def _run(request: Request, emit: Callable[[Event], None]) -> None:
    setup = request.setup if request.export is None else read_export(request.export).setup
    assert setup is not None
    trainable, mode, budget = trainable_of(request.workload), request.mode, request.budget
    checkpoints = sorted(Path(request.output).glob("checkpoint-*"))
    if mode == "reload":
        return _check_loads(trainable, setup, checkpoints[-1])
    if setup.zero.get("offload_optimizer", {}).get("nvme_path"):
        swap = {"offload_optimizer": {"nvme_path": str(Path(request.output, "nvme"))}}
        setup = setup.merge(deepspeed={"zero_optimization": swap})
    device = pkgutil.resolve_name(request.device)(budget, budget.vram_limit_bytes)
    if budget.nodes > 1 and device.computes:  # Each machine resumes from a scratch folder of its own.
        setup = setup.merge(training={"save_on_each_node": True})
    run, meter = (
        Assembly(trainable, setup, device),
        Meter(device, emit, "resume" if mode == "resume" else "load"),
    )
    _ = run.entered
    from autofit.builtin.worst_case import Schedule, trainer_of

    samples = None
    if request.data is not None:
        emit(Event(kind="reading"))
        samples = trainable.dataset(request.data, most=_RESUME_SAMPLES if mode == "resume" else None)
        emit(Event(kind="read"))
    # Only a real device is timed. On a virtual one saving costs nothing, so every trial includes it.
    is_timed = mode == "time" and device.computes
    observer = Observer(meter, setup.grad_accum, None if is_timed else 1 if mode == "resume" else 2)
    saves = not is_timed and mode != "resume"
    # The step after saving runs in the allocator's cache as evaluation left it.
    schedule = Schedule(
        lambda _: observer.has_enough(), saves=saves, steps_after=int(saves and budget.on_gpu)
    )
    trainer = observer.trainer = trainer_of(
        run,
        request.output,
        [observer, schedule],
        meter.mark,
        most_micro_steps=None if device.computes and not is_timed else 2,
        evaluation_batches=EVALUATION_BATCHES if device.computes else 1,
        samples=samples,
    )
    try:
        trainer.train(resume_from_checkpoint=str(checkpoints[-1]) if mode == "resume" else None)
    finally:
        with suppress(RuntimeError):  # After an error the card may no longer answer.
            meter.read()
    if trainer.args.torch_compile:
        emit(
            Event(
                kind="compiled",
                seconds=lookup("torch._dynamo.utils:calculate_time_spent")()["total_wall_time"],
            )
        )
    trainer.accelerator.wait_for_everyone()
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
    main(sys.argv[1])
