"""End a trial that trains on another device than the budget's, whose memory would then go unmeasured."""

from __future__ import annotations

from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from autofit.hooks.upstream import wrap
from autofit.inject.events import Observations
from autofit.inject.plan import Plan
from autofit.nested import plain_tensors


def install(plan: Plan) -> None:
    # With offload the optimizer's weights are on the CPU, and some scripts move their loss there. One of them must do.
    devices: set[str] = set()

    def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        devices.update(loss.device.type for loss in plain_tensors(tensors))
        return original(tensors, *args, **kwargs)

    def stepped(optimizer: Any, *_: Any) -> None:
        devices.update(weight.device.type for group in optimizer.param_groups for weight in group["params"])
        if reason := why_unmeasured(plan.device, devices):
            plan.stop(Observations(unjudged=reason))

    register_optimizer_step_post_hook(stepped)
    wrap("torch.autograd:backward", backward)


def why_unmeasured(planned: str, devices: set[str]) -> str | None:
    if not devices or ("cpu" if planned == "cpu" else "cuda") in devices:
        return None
    if devices == {"cpu"}:
        return "it trains on the CPU, so no VRAM was measured; have it train on cuda, or size it with --device cpu"
    others = ", ".join(sorted(devices - {"cpu"}))
    return f"it trains on {others}, whose memory autofit cannot measure; have it train on cuda or on the CPU"
