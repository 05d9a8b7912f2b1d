"""The process that trains. Started with the folder that holds its request; every rank runs this."""

import faulthandler
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autofit.export.folder import read_export
from autofit.process.payload import unpack
from autofit.programs.run import Run
from autofit.trial.protocol import REQUEST_FILE, Event, Request

# fp16's loss scale may have to halve many times before a step is applied.
MOST_STEPS = 48
EVALUATION_BATCHES = 3
# What is not part of the fit, and would get in a trial's way if the user's arguments set it.
_UNDISTURBED = {
    "report_to": [],
    "push_to_hub": False,
    "disable_tqdm": True,
    "eval_strategy": "no",
    "eval_on_start": False,
    "save_strategy": "no",
    "load_best_model_at_end": False,
    "logging_strategy": "steps",
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "lr_scheduler_type": "constant",
    "lr_scheduler_kwargs": None,
    "warmup_steps": 0,
    "auto_find_batch_size": False,
    "train_sampling_strategy": "random",
    "ignore_data_skip": True,
}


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
    run = Run(request.workload, setup, request.budget, request.budget.vram_limit_bytes, request.device_class)
    checkpoints = sorted(Path(request.output).glob("checkpoint-*"))
    if request.mode == "reload":
        from autofit.trial.reloading import check_loads

        return check_loads(run, checkpoints[-1])
    _ = run.device
    from autofit.programs.batches import WorstCase
    from autofit.trial.observer import Meter, Observer

    meter = Meter(run.device, emit)
    observer = Observer(meter, setup.grad_accum, {"time": None, "train": 2, "resume": 1}[request.mode])
    # Two micro-steps show all that more would: the second runs with gradients already there.
    accum = min(setup.grad_accum, 2) if request.mode == "time" else setup.grad_accum
    batch = setup.batch_size * request.budget.world_size
    data = WorstCase(request.workload, run.config, batch * accum * 2 * MOST_STEPS)
    overrides: dict[str, Any] = {
        **_UNDISTURBED,
        "gradient_accumulation_steps": accum,
        "output_dir": request.output,
    }
    overrides["max_steps"] = MOST_STEPS * (2 if request.mode == "resume" else 1)
    if setup.zero.get("offload_optimizer", {}).get("nvme_path"):
        swap = {"offload_optimizer": {"nvme_path": str(Path(request.output, "nvme"))}}
        run.setup = setup.merge(deepspeed={"zero_optimization": swap})
    trainer = observer.trainer = run.trainer(
        train_dataset=data, data_collator=data, callbacks=[observer], **overrides
    )
    if request.mode == "resume":
        meter.phase = "resume"
    trainer.train(resume_from_checkpoint=str(checkpoints[-1]) if request.mode == "resume" else None)
    if request.mode == "train":
        meter.enter("evaluation")
        size = trainer.args.per_device_eval_batch_size * request.budget.world_size
        trainer.evaluate(WorstCase(request.workload, run.config, size * EVALUATION_BATCHES))
        meter.enter("save")
        # What save_steps calls. It has no public twin that writes the optimizer's state too.
        trainer._save_checkpoint(trainer.model_wrapped, None)
    meter.read()
    return trainer.accelerator.wait_for_everyone()  # type: ignore[no-any-return]


if __name__ == "__main__":
    main(sys.argv[1])
