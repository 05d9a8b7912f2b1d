"""Real runs and dry runs of one recipe, for tests that are marked `@apart`.

Trainer, DeepSpeed and fake tensors all leave global state behind. So such a test runs in a fork of one helper
process, which has imported the libraries once.
"""

import atexit
import functools
import os
import pickle
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import pytest
import tiny_models

from autofit.builtin.base import trainable_of
from autofit.cache import key_of
from autofit.description import Description
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.job import make_job
from autofit.plugin import Context
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.result import Figures
from autofit.search.space import Space
from autofit.setup import Setup, Workload
from autofit.source import locate

CPU = Budget()
LLAMA = {"model_type": "llama", "vocab_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA |= {"hidden_size": 64, "intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 32}

_ENV = {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
_PRELOADED = [
    *("deepspeed", "bitsandbytes", "peft", "transformers.trainer", "autofit.predict.jobs", "strategy_lab"),
    *(
        "autofit.devices.fake.zero",
        "autofit.samples.dataset",
        "autofit.builtin.task",
        "autofit.builtin.preference",
        "torch.testing._internal.distributed.fake_pg",
    ),
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "bert", "t5")),
]


@functools.cache
def _server():
    if sys.platform != "linux":
        pytest.skip("forking a process that has loaded torch is sound on Linux only")
    path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    server = ForkServer(_ENV | {"PYTHONPATH": path}, _PRELOADED, Deadline())
    atexit.register(server.close)
    return server


def apart(test):
    """Run this test's body in a process of its own."""
    cloudpickle.register_pickle_by_value(sys.modules[test.__module__])

    @functools.wraps(test)
    def send(**arguments):
        failure = _server().call(
            "strategy_lab:serve", cloudpickle.dumps(functools.partial(test, **arguments))
        )
        if failure is not None:
            pytest.fail(failure, pytrace=False)

    return send


def serve(payload):
    try:
        return forked(lambda: pickle.loads(payload)())
    except ChildProcessError as error:
        return str(error)


def forked(function, *args, **kwargs):
    """The function's result, from a fork of this process."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            try:
                reply = pickle.dumps((True, function(*args, **kwargs)))
            except BaseException:
                reply = pickle.dumps((False, traceback.format_exc()))
            with os.fdopen(writing, "wb") as pipe:
                pipe.write(reply)
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        reply = pipe.read()
    status = os.waitpid(child, 0)[1]
    worked, value = pickle.loads(reply) if reply else (False, f"the process ended with status {status}")
    if not worked:
        raise ChildProcessError(value)
    return value


def card(name, **changes):
    found = find_card(name)
    return Budget(gpu=found.name, card=found, **changes)


def describe(model, seq_len):
    """`model` is a task, for its tiny model with weights, or a causal model's config as a dict."""
    folder = Path(tempfile.gettempdir(), f"autofit-lab-{key_of(model)}")
    file = folder / f"description-{seq_len}"
    if not file.exists():
        file.write_bytes(pickle.dumps(forked(_describe, model, folder, seq_len)))
    return pickle.loads(file.read_bytes())


def _describe(model, folder, seq_len) -> Description:
    from transformers import AutoConfig

    from autofit.predict.jobs import describe

    has_weights = isinstance(model, str)
    if has_weights:
        tiny_models.save(model, folder)
    else:
        AutoConfig.for_model(**model).save_pretrained(folder)
    job = make_job(folder.name, {"task": model if has_weights else "causal-lm", "seq_len": seq_len})
    job = job.replace(max_pixels=32 * 32 if model == "image-text" else None)
    workload = Workload(model=str(folder), task="", seq_len=0, has_weights=has_weights)
    return Description.model_validate(describe(job, workload, None))


def space(model=LLAMA, budget=CPU, *, seq_len=16, effective_batch=None, **pins):
    description = describe(model, seq_len)
    job = make_job("model", {"effective_batch": effective_batch, "pin": pins})
    return Space(Context(job, budget, description.facts, description.workload.seq_len))


def plan(model=LLAMA, budget=CPU, *, seq_len=16, **options):
    """Plain training, but for the pinned choices."""
    recipes = space(model, budget, seq_len=seq_len, **options)
    return Plan(describe(model, seq_len).workload, recipes.setup(recipes.plain()), budget)


def settle(model, budget=CPU, *, data=None, **options):
    """A folder's job with these flags, as a command would settle it, and the plan of its plain recipe."""
    job = make_job(str(model), {"seq_len": 16, **options})
    source = locate(job.model, adapter=job.adapter)
    given = {name: getattr(job, name) for name in ("overrides", "text_column", "loss_on")}
    workload = Workload(
        model=source.name, task="", seq_len=0, has_weights=source.has_weights, adapter=source.adapter, **given
    )
    found = trainable_of(workload).describe(job, data)
    recipes = Space(Context(job, budget, found.facts, found.workload.seq_len, found.data))
    plan = Plan(found.workload, recipes.setup(recipes.plain()), budget)
    return SimpleNamespace(
        plan=plan,
        space=recipes,
        facts=found.facts,
        data=found.data,
        lengths=found.lengths,
        notes=" ".join(found.notes),
    )


@dataclass(frozen=True)
class Plan:
    workload: Workload
    setup: Setup
    budget: Budget

    def run(self):
        from autofit.builtin.assembly import Assembly
        from autofit.devices.cpu import Cpu

        return Assembly(trainable_of(self.workload), self.setup, Cpu(self.budget))

    def trainer(self, steps=1, samples=None, **keywords):
        """A real Trainer whose every step sees the same samples, however they are split into batches."""
        from autofit.tasks import get_task

        run, task = self.run(), get_task(self.workload.task)
        count = samples or self.setup.batch_size * self.setup.grad_accum
        rows = [task.sample(run.trainable.config, self.workload, index) for index in range(count)]
        if self.workload.task == "causal-lm":  # Samples of unequal weight show a wrongly averaged loss.
            rows = [{"input_ids": row["input_ids"][: None if n == 0 else -n]} for n, row in enumerate(rows)]
        quiet = {"disable_tqdm": True, "save_strategy": "no", "processing_class": None, "logging_steps": 1}
        return run.trainer(
            train_dataset=rows,
            data_collator=lambda rows: task.collate(rows, run.trainable.config, self.workload),
            max_steps=steps,
            **{"output_dir": tempfile.mkdtemp(), **quiet, **keywords},
        )

    def trained(self, steps=1, **keywords):
        trainer = self.trainer(steps, **keywords)
        trainer.train()
        return trainer

    def first_step(self):
        """The loss, and the gradients by name, of a real first step."""
        from transformers import TrainerCallback

        gradients = {}

        class Keep(TrainerCallback):
            def on_pre_optimizer_step(self, *_, model, **__):
                gradients.update({n: p.grad.clone() for n, p in model.named_parameters() if p.requires_grad})

        return losses(self.trained(callbacks=[Keep()], max_grad_norm=0))[0], gradients

    def trace(self):
        from autofit.predict.dry_run import dry_run

        return dry_run(trainable_of(self.workload), self.setup, self.budget)

    def figures(self) -> Figures:
        from autofit.trace.replay import predict

        return predict(self.trace(), self.setup, self.budget).figures


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
