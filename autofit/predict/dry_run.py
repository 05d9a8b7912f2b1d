"""A training run on fake tensors: load, two optimizer steps, evaluation and saving, as Trainer does them."""

import copy
import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from autofit.backends.fake.cuda_rules import cuda_rules
from autofit.backends.fake.engines import Engine, TorchEngine
from autofit.backends.fake.flash import with_stand_in
from autofit.backends.fake.recorder import Recorder
from autofit.backends.fake.shapes import each
from autofit.backends.fake.trace import Place, Trace
from autofit.hardware.budget import Budget
from autofit.predict import overheads
from autofit.programs import loading
from autofit.programs.batches import WorstCase
from autofit.programs.tasks import get_task
from autofit.setup import Setup, Workload
from autofit.sizes import GIB


class DryRun:
    """Each method is one thing that Trainer does, so that another loop can differ in just that."""

    # The first step allocates the optimizer's state. The second stands for all later ones.
    steps = 2

    def __init__(
        self, workload: Workload, setup: Setup, budget: Budget, config: Any, *, brief: bool = False
    ) -> None:
        """A brief one does not accumulate in its first step, which changes fragmentation and nothing else."""
        self.workload, self.setup, self.budget, self.brief = workload, with_stand_in(setup), budget, brief
        self.config = copy.deepcopy(config)
        self.recorder = Recorder(budget.card is not None, overheads.blas_workspace_bytes(budget))
        self.torch_version = tuple(int(part) for part in torch.__version__.split(".")[:2])

    def run(self) -> Trace:
        with self.stage() as stack:
            engine = self.engine(stack)
            model = engine.start(self.load(engine))
            self.recorder.label([*model.parameters(), *model.buffers()], "weights")
            for step in range(self.steps):
                self.step(model, engine, step)
            self.finish(model, engine)
        self.recorder.trace.fixed_ram = overheads.fixed_ram(self.setup, self.budget)
        return self.recorder.trace

    @contextmanager
    def stage(self) -> Iterator[ExitStack]:
        # With the collector off, a tensor in a reference cycle stays: the worst case, and repeatable.
        gc.disable()
        try:
            with ExitStack() as stack:
                if self.budget.card is not None:
                    major, minor = self.torch_version
                    stack.enter_context(
                        cuda_rules(self.budget.card.capability, (major, minor), self.budget.system)
                    )
                    # It pins only if it finds the accelerator that torch was built for.
                    stack.enter_context(
                        mock.patch("transformers.modeling_utils.save_on_cpu", _save_pinned, create=True)
                    )
                stack.enter_context(self.recorder.recording())
                yield stack
        finally:
            gc.enable()

    def engine(self, stack: ExitStack) -> Engine:
        if self.setup.deepspeed is None:
            return TorchEngine(self.recorder, self.setup, self.budget)
        from autofit.backends.fake.zero import ZeroEngine

        return ZeroEngine(self.recorder, self.setup, self.budget, stack)

    def load(self, engine: Engine) -> Any:
        model = self.build()
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        self.recorder.vocabulary = getattr(head, "out_features", None)
        model = loading.adapt(model, self.workload, self.setup)
        if (keywords := self.setup.checkpointing) is not None:
            extra = {name: keywords.pop(name) for name in ("every_n_layers", "offload") if name in keywords}
            enable = (
                getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            )
            enable(keywords or None, **extra)
        if self.config is not None:
            self.config.use_cache = bool(self.setup.training.get("use_cache"))
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(
                    lambda p: self.recorder.label([p.grad], "gradients")
                )
        return model.train()

    def build(self) -> Any:
        workload, setup, device = self.workload, self.setup, self.recorder.device
        if workload.own is not None:
            return loading.place_own(workload, setup, device)
        if setup.zero.get("stage") == 3:
            return loading.from_config(workload, setup, self.config)
        with self.recorder.paused():
            model = self.skeleton()
        sizes = [_stored_bytes(tensor) for tensor in (*model.parameters(), *model.buffers())]
        self.warm_up_allocator(int(sum(sizes)))
        loading.materialise(model, device)
        # from_pretrained converts up to four tensors at a time in RAM, on their way from the file.
        self.recorder.touch(sorted(map(int, sizes))[-4:] if self.budget.card else [], Place.HOST, "loading")
        return model

    def skeleton(self) -> Any:
        return loading.skeleton(self.workload, self.setup, self.config)

    def warm_up_allocator(self, model_bytes: int) -> None:
        """from_pretrained takes one block of the model's size, and frees it for the weights to land in."""
        if self.budget.card is not None:
            most_bytes = self.budget.card.memory_bytes - int(1.2 * GIB)
            self.recorder.touch([min(model_bytes, most_bytes)], Place.DEVICE, "weights")

    def batch(self, size: int) -> Any:
        inputs = WorstCase(self.workload, self.config)(range(size))
        return each(inputs, torch.Tensor, lambda tensor: tensor.to(self.recorder.device, copy=True))

    def step(self, model: Any, engine: Engine, step: int) -> None:
        setup, recorder = self.setup, self.recorder
        traced = 1 if self.brief and step == 0 else min(setup.grad_accum, 2)
        recorder.begin("forward", step)
        # Trainer fetches all of a step's micro-batches before it starts.
        first = len(recorder.trace.sizes)
        inputs = self.batch(setup.batch_size)
        place = Place.DEVICE if recorder.on_cuda else Place.HOST
        made = zip(recorder.trace.sizes[first:], recorder.trace.places[first:], strict=True)
        waiting_bytes = (setup.grad_accum - 1) * max(
            (size for size, where in made if where == place), default=0
        )
        waiting = recorder.reserve(max(waiting_bytes, 1), place, "inputs")
        for micro_step in range(traced):
            if micro_step:
                recorder.begin("forward", step, micro_step)
            loss = self.forward(engine.wrapped, inputs)
            recorder.begin("backward", step, micro_step)
            engine.backward(loss, last=micro_step == traced - 1)
            del loss
        recorder.begin("optimizer", step, traced - 1)
        self.update(engine)
        del inputs
        recorder.release(waiting)

    def forward(self, model: Any, inputs: Any) -> Any:
        smoothing = self.setup.training.get("label_smoothing_factor")
        if not smoothing:
            return self.outputs(model, inputs)["loss"]
        from transformers.trainer_pt_utils import LabelSmoother

        outputs = self.outputs(model, {name: value for name, value in inputs.items() if name != "labels"})
        shifts = get_task(self.workload.task).peft_task == "CAUSAL_LM"
        return LabelSmoother(smoothing)(outputs, inputs["labels"], shift_labels=shifts)

    def outputs(self, model: Any, inputs: Any) -> Any:
        if self.setup.mixed_dtype is None:
            return model(**inputs)
        dtype = getattr(torch, self.setup.mixed_dtype)
        if self.setup.deepspeed is not None:  # There is no autocast, so Trainer converts the inputs.
            return model(**each(inputs, torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t))
        from accelerate.utils import convert_to_fp32

        with torch.autocast("cpu", dtype):
            outputs = model(**inputs)
        return convert_to_fp32(outputs)

    def update(self, engine: Engine) -> None:
        engine.step()

    def finish(self, model: Any, engine: Engine) -> None:
        self.recorder.begin("evaluation", self.steps)
        model.eval()
        with torch.no_grad():
            size = self.setup.training.get("per_device_eval_batch_size", self.setup.batch_size)
            self.forward(engine.wrapped, self.batch(size))
        self.recorder.begin("save", self.steps)
        engine.save()


def _save_pinned(pin_memory: bool, **_: Any) -> Any:
    return torch.autograd.graph.save_on_cpu(pin_memory, device_type="cpu")


def _stored_bytes(tensor: torch.Tensor) -> float:
    return tensor.numel() * (0.5 if hasattr(tensor, "bnb_quantized") else tensor.element_size())
