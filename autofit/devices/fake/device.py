"""The device of a dry run. It makes this process one rank of the budget's machine, for as long as it is open."""

import gc
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Self
from unittest import mock

import torch

from autofit.devices import stand_ins
from autofit.devices.base import Device
from autofit.devices.fake import distributed, fsdp, periodic, trainer, triton_kernels
from autofit.devices.fake.alike_layers import AlikeLayers
from autofit.devices.fake.cuda_rules import cuda_rules
from autofit.devices.fake.recorder import FakeRecorder
from autofit.hardware.budget import Budget
from autofit.setup import Setup
from autofit.trace.base import Place, Trace


class Fake(Device):
    collectives = "fake"
    computes = loads_checkpoints = False

    def __init__(
        self, budget: Budget, rank: int = 0, *, skips_layers: bool = False, hides_views: bool = True
    ) -> None:
        """With `skips_layers`, most of the model's alike layers are not run; `whole_trace` has them too.

        Without `hides_views`, views reach dispatch modes too, which is slower.
        """
        self._skips_layers, self._hides_views = skips_layers, hides_views
        self.alike: AlikeLayers | None = None
        super().__init__(budget, budget.vram_limit_bytes)
        self.rank, self.recorder = rank, FakeRecorder(budget.card)
        self.name, self.trace = str(self.recorder.device), self.recorder.trace
        # Whose choice of attention kernels is followed.
        self.torch_version = tuple(int(part) for part in torch.__version__.split(".")[:2])
        self.stack = ExitStack()
        # Only DeepSpeed and FSDP have state that is not told by the phase in which it is made.
        self._label: Callable[[], None] = lambda: None

    def __enter__(self) -> Self:
        # With the collector off, a tensor in a reference cycle stays: the worst case, and repeatable.
        if gc.isenabled():
            gc.disable()
            self.stack.callback(gc.enable)
        self.stack.enter_context(mock.patch.dict(os.environ))
        return self

    def __exit__(self, *error: Any) -> Any:
        return self.stack.__exit__(*error)

    def enter(self, setup: Setup) -> Setup:
        trainer.refuse_the_unseen(setup)
        self._setup, budget, stack = setup, self.budget, self.stack
        if budget.card:
            stack.enter_context(cuda_rules(budget.card, self.torch_version, budget.system))
        trainer.patch(self.recorder, stack)
        if budget.world_size > 1 or setup.deepspeed is not None or setup.fsdp is not None:
            distributed.join(self.recorder, self.rank, budget.world_size, stack)
        if setup.deepspeed is not None:
            from autofit.devices.fake import zero

            zero.patch(self.recorder, stack)
        if setup.fsdp is not None:
            fsdp.patch(self.recorder, stack)
            setup = fsdp.without_broadcast(setup)
        if setup.training.get("use_liger_kernel"):
            triton_kernels.patch_liger(self.recorder, stack)
        if budget.card and "paged" in setup.training.get("optim", ""):
            trainer.page_to_ram(self.recorder, stack)
        stack.enter_context(self.recorder.recording(self._hides_views))
        return stand_ins.without_flash_attn(stand_ins.without_nvme(setup))

    def available_bytes(self) -> int:
        if self.cap_bytes is None:
            return 2**62
        context_bytes = self.budget.context_bytes(self._setup) or 0
        card = self.budget.card
        most_bytes = card.memory_bytes if card and self._setup.stock else self.cap_bytes
        return most_bytes - context_bytes - self.trace.live_bytes(Place.DEVICE)

    def loaded(self, model: Any) -> None:
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        self.recorder.vocabulary = getattr(head, "out_features", None)
        if self._setup.zero.get("stage") == 3:
            # A weight that tying has replaced is in a cycle of ZeRO's, which Trainer collects as it starts.
            gc.collect()
        if not self.recorder.on_cuda:
            return
        fsdp.loaded(self.recorder, model, self._setup)
        sizes = [weight.nbytes for weight in model.parameters()]
        if self._setup.framework.get("loads_in_ram"):
            self.recorder.touch(sizes, Place.HOST, "loading")
        elif hasattr(model, "from_pretrained"):
            # from_pretrained converts up to four tensors at a time in RAM, on their way from the file.
            self.recorder.touch(sorted(sizes)[-4:], Place.HOST, "loading")

    def watch(self, model: Any, optimizer: Any) -> None:
        if self.recorder.on_cuda:
            triton_kernels.patch_trl(self.stack)
        label = self.recorder.label
        label([*model.parameters(), *model.buffers()], "weights")
        # Stages 1 and 2 cut the gradients at places that have nothing to do with the layers.
        if self._skips_layers and (self._setup.deepspeed is None or self._setup.zero.get("stage") == 3):
            is_zero = self._setup.deepspeed is not None
            reach = max(model.zero_max_live_parameters(), model.zero_max_reuse_distance()) if is_zero else 0
            # In the backward pass FSDP fetches two layers ahead, and before the first come the embeddings.
            first = 0 if self._setup.fsdp is None else 1
            self.alike = AlikeLayers.of(model, self.recorder, reach, first)
        if self._setup.fsdp is not None:  # A hook on a weight would change how FSDP offloads its gradient.
            self._label = partial(fsdp.label, self.recorder, model)
            return
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.register_post_accumulate_grad_hook(lambda weight: label(weight.grad, "gradients"))
        if self._setup.deepspeed is not None:
            from autofit.devices.fake import zero

            self._label = partial(zero.label, self.recorder, model)
            self.stack.callback(zero.finish, self.recorder, model, self._setup)
            self._label()

    def mark(self, phase: str, step: int, micro_step: int) -> None:
        if "optimizer" in (phase, self.recorder.span.phase):
            self._label()
        if phase == "optimizer" and self.alike and self._setup.deepspeed is None:
            self.alike.give_gradients()
        self.recorder.begin(phase, step, micro_step)

    def whole_trace(self) -> Trace:
        """Raises NotPeriodic where layers were skipped and those that ran were not alike after all."""
        if self.alike is None:
            return self.trace
        return periodic.repeat(self.trace, self.alike.boundaries, self.alike.copies)
