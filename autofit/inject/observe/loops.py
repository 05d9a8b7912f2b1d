"""Follow a training loop that is no Trainer's, by what every loop does: backward passes, and weights that change.

A micro-step begins with the forward pass of a new batch. A step has ended once the weights have changed and anything
else begins. After a few steps rest.py takes the script on to its end, through epochs that are cut short.
"""

import atexit
import os
import sys
import weakref
from contextlib import ExitStack
from importlib import import_module
from types import FrameType
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autofit.errors import first_line
from autofit.hooks.startup import when_imported, wrap_when_imported
from autofit.hooks.upstream import wrap
from autofit.inject.batching.own_code import OURS, callers
from autofit.inject.events import Note, Observations
from autofit.inject.observe.batches import ENDLESS, Batches, WorstBatches
from autofit.inject.observe.graphs import factor_of, weights_of
from autofit.inject.observe.loop_facts import LoopFacts, Shapes, shapes_of
from autofit.inject.observe.observer import EVALUATION_BATCHES, FEWEST_TIMED, STEADY_STEP, Observer
from autofit.inject.observe.rest import Rest
from autofit.inject.observe.settings import SettingsFinder
from autofit.inject.plan import Plan
from autofit.inject.sandbox.seal import Seal
from autofit.nested import plain_tensors

# More than any accumulation that people use.
MOST_BACKWARD_PASSES = 4096
# The steps for which a trial waits for an optimizer that has not stepped, as a WGAN's generator does every fifth time.
MOST_WAITED = 12
# The micro-steps that may follow once it has seen enough: batches that were read ahead, or a CUDA graph's warm-up.
MOST_FURTHER = 32


def install(plan: Plan, settings: SettingsFinder, seal: Seal, started: float) -> None:
    observer, batches = Observer(plan), WorstBatches(plan)
    rest = Rest(observer, seal, started)
    loop = Loop(rest, batches, LoopFacts(observer, settings))
    observer.keep_peaks()
    wrap("sys:exit", rest.note_exit)
    atexit.register(loop.at_exit)

    def follow_trainers(_: object) -> None:
        import_module("autofit.inject.observe.trainers").install(rest, batches, loop.hooks.close)

    when_imported("transformers.trainer", follow_trainers)


def _line(frame: FrameType) -> object:
    """The line outside torch that has led here."""
    for caller in callers(frame, set()):
        if caller.f_globals.get("__name__", "").partition(".")[0] not in ("torch", OURS):
            return caller.f_code, caller.f_lasti
    return None


class _Step:
    """What has happened since the last one ended."""

    def __init__(self) -> None:
        self.micro_steps = self.passes = 0
        # Whether a micro-step began with no new batch from the loader, as where the script cuts each into parts.
        self.shares_batches = False
        self.shapes: Shapes = ()
        self.loader_rows = 0
        self.loss_weight: float | None = 0
        # Whether its weights have changed, or a GradScaler has skipped that.
        self.is_applied = self.is_skipped = False

    @property
    def has_ended(self) -> bool:
        return self.is_applied or self.is_skipped


class Loop:
    def __init__(self, rest: Rest, batches: WorstBatches, facts: LoopFacts) -> None:
        self.rest, self.observer, self.plan = rest, rest.observer, rest.plan
        self.batches, self.facts = batches, facts
        self.phase, self.step, self.hooks = "load", _Step(), ExitStack()
        self._seen: set[str] = set()
        self._shapes: set[Shapes] = set()
        # The lines at which a micro-step begins, and the count of batches as the last began.
        self._lines: set[object] = set()
        self._batches_at_start = 0
        self._called: Any = None
        self._in_train_mode: weakref.WeakSet[Any] = weakref.WeakSet()
        # Where training's last batch came from, and the data whose epoch was cut short.
        self._training: Batches | None = None
        self._cut: object = None
        self._first_optimizer: int | None = None
        self._idle: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped_weights: set[int] = set()
        self._state: object = None
        # With offload the optimizer's weights are on the CPU, and some scripts move their loss there. One must do.
        self._devices: set[str] = set()
        # The step from which no new weights, optimizer or batch have come; and the micro-steps since it had enough.
        self._settled_at = self._further = 0
        self._is_on = self._has_optimizer = self._is_scaled = self._has_passed = self._steps_each_pass = False
        self._in_backward = self._in_step = self._in_engine = self._is_new_stage = self._shares_batches = (
            False
        )
        # While a CUDA graph is captured, what it holds. Each graph keeps that for its replays.
        self._captured: set[str] | None = None
        self._graphs: dict[int, set[str]] = {}
        self._forward_hook: Any = None
        self._pid = os.getpid()
        batches.applies, batches.goes_on = lambda: self._is_on, self._goes_on
        wrappers: dict[str, Any] = {
            "torch.optim:Optimizer.__init__": self._made_optimizer,
            "torch.autograd:backward": self._backward,
            "torch.amp:GradScaler.scale": self._scale,
            "torch.amp:GradScaler.update": self._update_scale,
            "torch.cuda:CUDAGraph.capture_begin": self._begin_capture,
            "torch.cuda:CUDAGraph.capture_end": self._end_capture,
            "torch.cuda:CUDAGraph.replay": self._replay,
        }
        for path, wrapper in wrappers.items():
            wrap(path, wrapper, self.hooks)
        self.hooks.callback(register_optimizer_step_pre_hook(self._before_step).remove)
        self.hooks.callback(register_optimizer_step_post_hook(self._after_step).remove)
        self.hooks.callback(self._switch_off)
        wrap("torch:save", self._save)
        wrap_when_imported("safetensors.torch:save_file", self._save)
        wrap_when_imported("deepspeed.runtime.engine:DeepSpeedEngine.step", self._engine_step)

    # What begins training.

    def _made_optimizer(self, initialise: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        """Until there is one, or a backward pass, a DataLoader or a model is only preparing data."""
        initialise(optimizer, *args, **kwargs)
        self._has_optimizer = self._is_new_stage = True
        self._idle.add(optimizer)
        self._switch_on()

    def _switch_on(self) -> None:
        if not self._is_on:
            self._is_on, self._pid = True, os.getpid()
            self._await_forward()

    def _switch_off(self) -> None:
        self._is_on = False
        self._stop_waiting()

    def _await_forward(self) -> None:
        """The hook is on every module, so it stays only until one that trains is called."""
        if self._forward_hook is None and self._is_on:
            self._forward_hook = register_module_forward_pre_hook(self._forward)

    def _stop_waiting(self) -> None:
        if self._forward_hook is not None:
            self._forward_hook.remove()
            self._forward_hook = None

    # Forward passes.

    def _forward(self, module: Any, args: Any) -> None:
        if torch.compiler.is_compiling() or self._in_backward or self._captured is not None:
            return
        if os.getpid() != self._pid or next(module.parameters(), None) is None:
            return
        inputs = args, sys._getframe(1).f_locals.get("kwargs")
        if self.facts.is_watching:
            self.facts.also_watch(inputs)
        elif self._evaluates(module):
            self._evaluate(inputs)
        elif torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters()):
            if self._called is None:
                self._called, self._lines = module, set()
                self._in_train_mode.update(module.modules() if module.training else ())
            self._begin(_line(sys._getframe(1)), inputs)
            if not self.facts.is_watching:
                self._stop_waiting()

    def _evaluates(self, module: Any) -> bool:
        """A frozen model that encodes the training's batch does not, and an average of the weights may."""
        self._look_at_weights()
        last, training = self.batches.last, self._training
        has_other_data = bool(last and training and last.loader.dataset is not training.loader.dataset)
        if self.step.passes and not self.step.has_ended and not has_other_data:
            return False
        if torch.is_grad_enabled():
            return module in self._in_train_mode and not self._called.training
        return has_other_data or any(weight.requires_grad for weight in module.parameters())

    def _evaluate(self, inputs: Any) -> None:
        is_first = self.phase != "evaluation"
        if is_first:
            self._leave_training("evaluation")
        last = self.batches.last if self.batches.count > self._batches_at_start else None
        if is_first and not self._called_is_training() and last is None:
            self.facts.saw_evaluation(self.facts.rows(shapes_of(inputs), 0))
            self._saw("evaluation")
        if last is not None and last.given != last.last_evaluated:
            last.evaluated, last.last_evaluated = last.evaluated + 1, last.given
            self.rest.evaluation_batch(last.evaluated, last.length)
            if last is not self._training:
                self.facts.saw_evaluation(self.facts.rows(shapes_of(inputs), self.batches.rows))
                self._saw("evaluation")

    def _called_is_training(self) -> bool:
        return self._called is not None and bool(self._called.training)

    def _leave_training(self, phase: str) -> None:
        if self.step.has_ended:
            self._end_step()
        self.observer.drop_recording()
        if self.observer.applied:
            self.rest.seal.close()
        if self._is_over():
            self._goes_to_rest()
        if not self.step.passes:
            self.step = _Step()
        self.phase = phase
        self.observer.mark(phase)

    def _begin(self, line: object, inputs: Any) -> None:
        """A further pass over the same batch, as a GAN has, comes from another line."""
        step, observer = self.step, self.observer
        is_new = self.batches.count > self._batches_at_start or line in self._lines or not self._lines
        self.phase = "forward"
        if step.micro_steps and not (self._has_passed and is_new):
            observer.go_on("forward", step.micro_steps - 1)
            return
        if step.has_ended:
            self._end_step()
        self.step.shares_batches |= self.batches.count == self._batches_at_start
        step, self._has_passed, self._batches_at_start = self.step, False, self.batches.count
        self._lines.add(line)
        starts_epoch = self._training is not None and self._training is not self.batches.last
        self._training = self.batches.last
        if self._is_over():
            self._go_further()
        if not step.micro_steps:
            self.rest.step(starts_epoch=starts_epoch)
        records = not step.micro_steps and self._is_due()
        if records:
            observer.check_weights(self.facts.weights, must_change=False)
            observer.trace_next_step()
        if not step.micro_steps:
            step.shapes, step.loader_rows = shapes_of(inputs), self.batches.rows
        if not self.batches.is_worst:
            self._settled_at = observer.applied + 1
        if shapes := shapes_of(inputs):
            self._shapes.add(shapes)
        observer.mark("forward", 0, step.micro_steps)
        step.micro_steps += 1
        if records and inputs is not None:
            self.facts.begin_watch(inputs)

    def _is_due(self) -> bool:
        """A script may end after a few steps, so the recording does not wait for all that could be timed."""
        observer = self.observer
        idle = [group["params"] for optimizer in self._idle for group in optimizer.param_groups]
        waits = any(id(weight) not in self._stepped_weights for weights in idle for weight in weights[:1])
        if observer.recorder or observer.has_trace or (waits and observer.applied < MOST_WAITED):
            return False
        plain_steps = 1 + FEWEST_TIMED if observer.computes else STEADY_STEP
        return observer.applied >= max(plain_steps, self._settled_at + STEADY_STEP)

    def _is_over(self) -> bool:
        is_recorded = self.observer.has_trace or (self.observer.recorder is not None and self.step.has_ended)
        return is_recorded and self.observer.has_enough_steps()

    def _go_further(self) -> None:
        """Where it cannot be sealed off, training goes on only to the end of its epoch, or to a graph's capture."""
        if self._goes_to_rest():
            if self._is_new_stage:
                self._is_new_stage = False
                self.rest.new_stage(sys._getframe(1))
            return
        self._further += 1
        is_cut = self._training is not None and "next epoch" not in self._seen
        warms_up = torch.cuda.is_initialized() and torch.cuda.current_stream() != torch.cuda.default_stream()
        if self._further > MOST_FURTHER or not (is_cut or warms_up):
            self._end()

    def _goes_to_rest(self) -> bool:
        rest = self.rest
        if not rest.has_begun and self.observer.has_trace:
            rest.knows_batches, rest.micro_steps = self._training is not None, self.facts.micro_steps
            if self._training is not None and (length := self._training.length) < ENDLESS:
                rest.steps_per_epoch = max(length // (1 if self._shares_batches else rest.micro_steps), 1)
            rest.epochs, self._is_new_stage = self.facts.epochs, False
            if rest.begin(sys._getframe(1)) and self.plan.whole:
                self.batches.gives_worst = False
        return rest.has_begun

    def _goes_on(self, batches: Batches) -> bool:
        if self.plan.whole:
            return True
        if not self.rest.wants_batches(batches.evaluated):
            return False
        if batches.loader.dataset is self._cut and not batches.given:
            self._seen.add("next epoch")
        is_between_steps = self.step.has_ended or not self.step.passes
        if batches is self._training and not batches.evaluated and is_between_steps and self._is_over():
            if self.rest.wants_steps if self.rest.has_begun else self.rest.seal.close():
                return True
            self._cut, self.rest.has_cut = batches.loader.dataset, True
            return False
        return True

    # Backward passes and steps.

    def _backward(self, backward: Any, *args: Any, **kwargs: Any) -> Any:
        if self._captured is not None:
            self._captured.add("backward")
        if self._in_backward or self._captured is not None:  # Reentrant checkpointing calls it again.
            return backward(*args, **kwargs)
        losses = args[0] if args else kwargs["tensors"]
        self._switch_on()
        self._begin_pass(losses, _line(sys._getframe(1)))
        self._in_backward = True
        try:
            return backward(*args, **kwargs)
        finally:
            self._in_backward = False
            self._end_pass()

    def _begin_pass(self, losses: Any, line: object) -> None:
        if not self._has_optimizer and self._state not in (None, self._weights_state()):
            # It clears its gradients after the forward pass, and changes its weights past their version counters.
            self._steps_each_pass = self.step.is_applied = True
        if self._called is None or self.phase in ("evaluation", "save") or self._is_unseen():
            self._begin(line, None)
        step = self.step
        self.facts.judge(losses)
        if not self.observer.has_trace and (step.micro_steps == 1 or self.observer.applied < STEADY_STEP):
            if self.facts.saw_weights(weights_of(losses), self._called):
                self._settled_at = self.observer.applied
            self.observer.remember_weights(self.facts.weights)
        factor = factor_of(losses, self._is_scaled)
        step.loss_weight = None if factor is None or step.loss_weight is None else step.loss_weight + factor
        step.passes += 1
        self._devices.update(loss.device.type for loss in plain_tensors(losses))
        if step.passes > MOST_BACKWARD_PASSES:
            self.plan.stop(Observations(never_steps=True))
        if self.batches.last is not None:
            self.batches.last.evaluated = 0
        self._mark("backward")

    def _is_unseen(self) -> bool:
        """Whether a micro-step has begun with no module called where a hook could see it."""
        return not self.step.micro_steps or (self.step.has_ended and self._steps_each_pass)

    def _end_pass(self) -> None:
        self._has_passed = True
        self.facts.end_watch()
        if self._in_step:  # The step was given a closure, as Lightning does.
            self._mark("optimizer")
        self.step.is_applied |= self._steps_each_pass
        self._state = None if self._steps_each_pass else self._weights_state()
        if self.step.has_ended and not self._in_step:
            self._rest()
        self._await_forward()

    def _mark(self, phase: str) -> None:
        self.phase = phase
        self.observer.go_on(phase, max(self.step.micro_steps - 1, 0))

    def _weights_state(self) -> object:
        """Without an optimizer, a step shows in the weights' version counters, or in gradients that were cleared."""
        weights = [] if self._has_optimizer else self.facts.weights
        return [(one._version, None if one.grad is None else one.grad._version) for one in weights]

    def _look_at_weights(self) -> None:
        if not self._has_optimizer and self._state not in (None, self._weights_state()):
            self.step.is_applied, self._state = True, None

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if self._captured is not None:
            self._captured.add("step")
        if self._in_engine or self._captured is not None:
            return
        if optimizer in self._idle:
            self._idle.discard(optimizer)
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            self._stepped_weights.update(map(id, weights))
            self._devices.update(weight.device.type for weight in weights)
            self._settled_at = self.observer.applied
        self._first_optimizer = self._first_optimizer or id(optimizer)
        self._in_step = not self._in_backward
        if self._in_backward and id(optimizer) == self._first_optimizer:
            self.plan.report(Observations(keeps_batch="its optimizer steps inside the backward pass"))
        if self.phase in ("backward", "optimizer") and not self.facts.is_watching:
            self._mark("optimizer")

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        """With several optimizers, only the first one's steps count."""
        self._in_step = False
        if self._in_engine or self._captured is not None:
            return
        is_first = id(optimizer) == self._first_optimizer
        self.facts.saw_optimizer(optimizer, is_first)
        if is_first and self.step.is_applied and self.phase == "optimizer":
            self._lines.clear()  # It steps again, so the next forward pass begins a micro-step wherever it is.
        self.step.is_applied |= is_first and self.step.passes > 0
        if self._in_backward:
            self._mark("backward")
        elif self.step.has_ended:
            self._rest()

    def _rest(self) -> None:
        """Where the whole forward pass is compiled, no hook sees it begin."""
        self.observer.pause()
        if self._called is None and self._has_passed and (self.rest.has_begun or not self._is_over()):
            self._lines.add(None)
            self._begin(None, None)

    def _scale(self, scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_scaled = scaler.is_enabled()
        return scale(scaler, *args, **kwargs)

    def _update_scale(self, update: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that overflows is skipped, and has not allocated the optimizer's state."""
        self.step.is_skipped = self.step.passes > 0 and self._captured is None
        return update(*args, **kwargs)

    def _engine_step(self, step: Any, engine: Any, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed calls its optimizer several times in a step, or not at all."""
        if not (self._is_on and engine.is_gradient_accumulation_boundary()):
            return step(engine, *args, **kwargs)
        self._mark("optimizer")
        self._in_engine = True
        result = step(engine, *args, **kwargs)
        self._in_engine, self.step.is_applied = False, True
        self._idle.clear()
        self.plan.report(Observations(zero_stage=int(engine.zero_optimization_stage())))
        self._rest()
        return result

    def _end_step(self) -> None:
        step, observer, self.step = self.step, self.observer, _Step()
        observer.check_devices(self._devices)
        if step.is_applied and not observer.has_trace:
            rows, first = step.loader_rows, step.shapes[0][0] if step.shapes else 0
            if step.shares_batches and 0 < first < rows and not first * step.micro_steps % rows:
                rows, self._shares_batches = first, True
            self.facts.saw_step(self.facts.rows(step.shapes, rows), step.micro_steps, step.loss_weight)
        if self._training is None and len(self._shapes) > 1:
            self.plan.report(Observations(has_uneven_batches=True))
        if observer.recorder is not None:
            self.facts.saw_recording(observer.recorder)
        observer.stepped(is_applied=step.is_applied)

    # CUDA graphs. Nothing may wait for the card while one is captured, and its replays run no Python.

    def _begin_capture(self, begin: Any, graph: Any, *args: Any, **kwargs: Any) -> None:
        if self.phase == "optimizer" and self.step.has_ended:
            self._end_step()
        if self._is_on and self.observer.recorder is None:
            self.observer.enter("training")  # A graph's pool counts, also after the recorded step.
        self._captured = self._graphs[id(graph)] = set()
        begin(graph, *args, **kwargs)

    def _end_capture(self, end: Any, graph: Any) -> None:
        end(graph)
        self._captured = None

    def _replay(self, replay: Any, graph: Any) -> None:
        holds = self._graphs.get(id(graph), set())
        if "backward" in holds and not self._in_backward:
            if not self.observer.has_trace:  # A recording of it would be empty.
                self.observer.drop_recording()
                self.observer.has_trace = True
            self._begin(graph, None)
            self.step.passes += 1
            self.step.is_applied, self._has_passed, self.phase = "step" in holds, True, "backward"
        replay(graph)

    # What follows training.

    def _save(self, save: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        path = args[0] if args else kwargs.get("f", kwargs.get("filename"))
        self._look_at_weights()
        is_between_steps = self.step.has_ended or (self.observer.applied and not self.step.passes)
        if not (self._is_on and is_between_steps) or os.getpid() != self._pid or path is None:
            return save(value, *args, **kwargs)
        self._leave_training("save")
        result = save(value, *args, **kwargs)
        self._saw("save")
        return result

    def _saw(self, phase: str) -> None:
        if self.observer.applied and phase not in self._seen:
            self._seen.add(phase)
            if phase == "save" and not self.rest.seal.is_on:
                sys.addaudithook(self._before_reaching_out)

    def _before_reaching_out(self, event: str, args: Any) -> None:
        """What a script starts or connects to after saving is likely to upload the weights."""
        connects = event == "socket.connect" and isinstance(args[1], tuple)
        reaches_out = connects or event in ("subprocess.Popen", "os.system")
        if reaches_out and self.observer.has_trace and os.getpid() == self._pid:
            self._end()

    def _comes_of_the_cut(self, error: BaseException) -> bool:
        """A script may count on every sample of its evaluation, or take its batches with `next`."""
        if isinstance(error, MemoryError) or "memory" in str(error).lower() or not self._is_over():
            return False
        last = self.batches.last
        has_cut_evaluation = (
            self.phase == "evaluation" and last is not None and last.evaluated >= EVALUATION_BATCHES
        )
        return has_cut_evaluation or (isinstance(error, StopIteration) and self._cut is not None)

    def at_exit(self) -> None:
        if os.getpid() != self._pid:
            return
        error = self.rest.error
        if self.rest.has_begun:
            if error is None and self._is_on and self.step.has_ended:
                self._end_step()
            self.rest.at_exit()
        if error is not None and self._comes_of_the_cut(error):
            failure = first_line(error)
            self.plan.report(
                Note(f"It failed after its epoch was cut short ({failure}), so the rest is not counted.")
            )
        elif error is not None:
            self.observer.read_after_error()
            self.plan.report_error(error)
            return
        if self._is_on:
            self._look_at_weights()
            if self.step.has_ended:
                self._end_step()
            if self.observer.applied > 1:
                self.observer.drop_recording()
                self.observer.check_weights(self.facts.weights, must_change=False)
                if error is None and not self.rest.has_cut:
                    self.rest.end(ran_to_end=True)
                self._end()

    def _end(self) -> None:
        self.observer.read()
        self.rest.report()
        if missing := [name for name in ("evaluation", "save") if name not in self._seen]:
            text = f"The trial reached no {' and no '.join(missing)}; if the script has one later, that is not counted."
            self.plan.report(Note(text))
        self.plan.end()
