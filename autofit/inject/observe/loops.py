"""Follow a training loop that is no Trainer's, by torch's own hooks.

After a few steps its DataLoader ends the epoch, so that the script goes on to its evaluation and its save.
"""

import atexit
import os
import sys
from contextlib import ExitStack
from importlib import import_module
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autofit.hooks.startup import when_imported, wrap_when_imported
from autofit.hooks.upstream import wrap
from autofit.inject.events import Note, Observations
from autofit.inject.facts import describe_weights, tf32_as_it_is
from autofit.inject.observe.batches import WorstBatches
from autofit.inject.observe.observer import EVALUATION_BATCHES, FEWEST_TIMED, STEADY_STEP, Observer
from autofit.inject.plan import Plan
from autofit.nested import plain_tensors
from autofit.setup import BATCH_ARGUMENTS, Setup

# More than any accumulation that people use.
MOST_BACKWARD_PASSES = 4096


def install(plan: Plan) -> None:
    observer, batches = Observer(plan), WorstBatches(plan)
    loop = Loop(observer, batches)
    atexit.register(loop.at_exit)

    def follow_trainers(_: object) -> None:
        import_module("autofit.inject.observe.trainers").install(observer, batches, loop.hooks.close)

    when_imported("transformers.trainer", follow_trainers)


class Loop:
    def __init__(self, observer: Observer, batches: WorstBatches) -> None:
        self.observer, self.batches, self.plan = observer, batches, observer.plan
        self.phase, self.passes = "load", 0
        self.hooks = ExitStack()
        self._seen: set[str] = set()
        self._shapes: set[tuple[Any, ...]] = set()
        self._rows = 1
        self._first_optimizer: int | None = None
        self._weights: list[Any] = []
        # With offload the optimizer's weights are on the CPU, and some scripts move their loss there. One must do.
        self._devices: set[str] = set()
        self._has_stepped = self._is_on = False
        self._in_backward = self._in_step = self._in_engine = False
        self._forward_hook: Any = None
        self._pid = os.getpid()
        batches.applies, batches.goes_on = lambda: self._is_on, self._goes_on
        wrap("torch.optim:Optimizer.__init__", self._made_optimizer, self.hooks)
        wrap("torch.autograd:backward", self._backward, self.hooks)
        self.hooks.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        self.hooks.callback(register_optimizer_step_post_hook(self._after_step).remove)
        self.hooks.callback(self._switch_off)
        wrap("torch:save", self._save)
        wrap_when_imported("safetensors.torch:save_file", self._save)
        wrap_when_imported("deepspeed.runtime.engine:DeepSpeedEngine.step", self._engine_step)

    def _made_optimizer(self, initialise: Any, *args: Any, **kwargs: Any) -> None:
        """Until there is one, a DataLoader or a model is only preparing data."""
        initialise(*args, **kwargs)
        if not self._is_on:
            self._is_on, self._pid = True, os.getpid()
            self._await_forward()

    def _switch_off(self) -> None:
        self._is_on = False
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    def _mark(self, phase: str) -> None:
        self.phase = phase
        self.observer.mark(phase, 0, self.passes if phase == "forward" else max(self.passes - 1, 0))

    def _await_forward(self) -> None:
        """The hook is on every module, so it stays only until the outermost one is called."""
        if self._forward_hook is None and self._is_on:
            self._forward_hook = register_module_forward_pre_hook(self._forward)

    def _forward(self, module: Any, args: Any) -> None:
        if torch.compiler.is_compiling() or self._in_backward or os.getpid() != self._pid:
            return
        if not torch.is_grad_enabled():
            is_between_steps = self.phase != "evaluation" and not self.passes
            if is_between_steps and any(weight.requires_grad for weight in module.parameters()):
                self._mark("evaluation")
                self._saw("evaluation")
            return
        if self._has_stepped or self.phase == "save":
            self._has_stepped = False
            if self._is_over():
                self._end()
        self._switch_off()
        self._is_on = True
        self._note_inputs(module, args or sys._getframe(1).f_locals.get("kwargs"))
        observer = self.observer
        # A script may end after a few steps, so the recording does not wait for all that could be timed.
        plain_steps = 1 + FEWEST_TIMED if observer.computes else STEADY_STEP
        if observer.applied >= plain_steps and observer.recorder is None and not observer.has_trace:
            observer.check_weights(self._weights, must_change=False)
            observer.trace_next_step()
        self._mark("forward")

    def _is_over(self) -> bool:
        return self.observer.has_trace and self.observer.has_enough_steps()

    def _note_inputs(self, module: Any, inputs: Any) -> None:
        shapes = tuple(tuple(tensor.shape) for tensor in plain_tensors(inputs))
        if self.observer.model is None or self.observer.model is module:
            self.observer.model = module
            self._shapes.add(shapes)
            self._rows = self.batches.rows or next((shape[0] for shape in shapes if shape), 1)

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward:  # Reentrant checkpointing calls it again.
            return backward(*args, **kwargs)
        self.passes += 1
        self._devices.update(loss.device.type for loss in plain_tensors(args[:1]))
        if self.passes > MOST_BACKWARD_PASSES:
            self.plan.stop(Observations(never_steps=True))
        self._mark("backward")
        self._in_backward = True
        try:
            return backward(*args, **kwargs)
        finally:
            self._in_backward = False
            if self._in_step:  # The step was given a closure, as Lightning does.
                self._mark("optimizer")
            self._await_forward()

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if not self._weights:
            self._weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            self._devices.update(weight.device.type for weight in self._weights)
            self.observer.remember_weights(self._weights)
        if not (self._in_engine or self._in_backward):
            self._in_step = True
            if self.phase == "backward":
                self._mark("optimizer")

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        self._in_step = False
        if not (self._in_engine or self._in_backward):
            self._stepped(optimizer)

    def _stepped(self, optimizer: Any) -> None:
        """With several optimizers, a step runs from one of the first optimizer's to its next."""
        self._first_optimizer = self._first_optimizer or id(optimizer)
        if id(optimizer) != self._first_optimizer or not self.passes:
            return
        self.observer.check_devices(self._devices)
        arguments = dict(zip(BATCH_ARGUMENTS, (self._rows, self.passes), strict=True)) | tf32_as_it_is()
        self.plan.report(Observations(setup=Setup(training=arguments), world_size=self.plan.processes))
        if self.observer.model is not None and not self.observer.applied:
            self.plan.report(Observations(model=describe_weights(self.observer.model)))
        if self.batches.rows is None and len(self._shapes) > 1:
            reason = "its batches differ in size and come from no DataLoader, so the largest is not known"
            self.plan.report(Observations(unjudged=f"{reason}; pad them to one size for this estimate"))
        self.observer.stepped()
        self.passes, self._has_stepped = 0, True

    def _engine_step(self, step: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed calls its optimizer several times in a step, or not at all."""
        if not (self._is_on and engine.is_gradient_accumulation_boundary()):
            return step(engine, *args, **kwargs)
        self._mark("optimizer")
        self._in_engine = True
        result = step(engine, *args, **kwargs)
        self._in_engine = False
        self.plan.report(Observations(zero_stage=int(engine.zero_optimization_stage())))
        self._stepped(engine)
        return result

    def _goes_on(self, given: int) -> bool:
        if self.phase == "evaluation":
            return given < EVALUATION_BATCHES
        # A loader may be read a batch or two ahead, before its first forward pass shows what it is for.
        return not (self._is_over() and self.phase == "optimizer" and given >= EVALUATION_BATCHES)

    def _save(self, save: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        path = args[0] if args else kwargs.get("f", kwargs.get("filename"))
        if not (self._is_on and self._has_stepped) or os.getpid() != self._pid or path is None:
            return save(value, *args, **kwargs)
        self._mark("save")
        result = save(value, *args, **kwargs)
        self._saw("save")
        return result

    def _saw(self, phase: str) -> None:
        if self.observer.applied and phase not in self._seen:
            self._seen.add(phase)
            if phase == "save":
                sys.addaudithook(self._before_reaching_out)

    def _before_reaching_out(self, event: str, args: Any) -> None:
        """What a script starts or connects to after saving is likely to upload the weights."""
        connects = event == "socket.connect" and isinstance(args[1], tuple)
        reaches_out = connects or event in ("subprocess.Popen", "os.system")
        if reaches_out and self.observer.has_trace and os.getpid() == self._pid:
            self._end()

    def at_exit(self) -> None:
        if (error := getattr(sys, "last_value", None)) is not None:
            self.observer.read_after_error()
            self.plan.report_error(error)
        elif self._is_on and os.getpid() == self._pid and self.observer.applied > 1:
            self.observer.check_weights(self._weights, must_change=False)
            self._end()

    def _end(self) -> None:
        self.observer.read()
        if missing := [name for name in ("evaluation", "save") if name not in self._seen]:
            text = f"The trial reached no {' and no '.join(missing)}; if the script has one later, that is not counted."
            self.plan.report(Note(text))
        self.plan.end()
