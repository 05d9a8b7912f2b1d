"""Keep a trial from the Hub, from trackers and from the keyboard, and let it do without kernels that are not here."""

import os
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from autofit.hooks.startup import when_imported, wrap_when_imported
from autofit.hooks.upstream import replace, wrap
from autofit.inject.apply import wrap_loading
from autofit.inject.events import Note, Observations
from autofit.inject.plan import Plan

# Each tracker's own switch.
_SILENT = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
_HUB_WRITES = ("create", "upload", "preupload", "delete", "update", "move", "duplicate", "super")
# Its servers listen beyond loopback, and a cluster's workers would train outside the trial.
_RAY = "it starts Ray, whose workers autofit cannot follow; turn Ray off for this estimate"
_VLLM = "it starts vLLM, which a virtual GPU cannot run; run this on the card"
_MODELS = "transformers.modeling_utils"


def install(plan: Plan) -> None:
    local = plan.folder / "trackers"
    os.environ.update(_SILENT, TRACKIO_DIR=str(local), MLFLOW_TRACKING_URI=f"sqlite:///{local}.db")
    when_imported("huggingface_hub.hf_api", _write_nothing_to_the_hub)
    _wrap_if_there("wandb", "init", lambda init, *args, **rest: init(*args, **rest | {"mode": "disabled"}))
    _wrap_if_there("mlflow", "set_tracking_uri", lambda *_, **__: None)
    _wrap_if_there("ray", "init", lambda *_, **__: plan.refuse(_RAY))
    when_imported(_MODELS, partial(_survive_without_hub_kernels, plan))
    if plan.device == "virtual":
        wrap_when_imported("vllm.entrypoints.llm:LLM.__init__", lambda *_, **__: plan.refuse(_VLLM))
        when_imported(_MODELS, lambda _: wrap_loading(partial(_without_flash_attn, plan)))
        # Axolotl would refuse its config before the stand-in has its turn.
        axolotl = "axolotl.monkeypatch.attention.fa2_hub_kernel"
        _wrap_if_there(axolotl, "is_fa2_hub_kernel_available", lambda _: True)
    replace("builtins:input", partial(_asked, plan))
    when_imported("getpass", lambda _: replace("getpass:getpass", partial(_asked, plan)))


def _wrap_if_there(module: str, name: str, wrapper: Any) -> None:
    """A folder of a tracker's logs imports under the tracker's name too."""
    when_imported(module, lambda found: wrap(f"{module}:{name}", wrapper) if hasattr(found, name) else None)


class _Answer(str):
    """Stands for whatever the Hub would have answered: a repository's address, a commit or a future."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self


def _write_nothing_to_the_hub(module: Any) -> None:
    for name in filter(lambda name: name.partition("_")[0] in _HUB_WRITES, dir(module.HfApi)):
        for owner in (module.HfApi, module):
            if hasattr(owner, name):
                setattr(owner, name, lambda *_, **__: _Answer("autofit/trial"))


def _asked(plan: Plan, prompt: object = "", *_: Any, **__: Any) -> None:
    plan.stop(Observations(asks=str(prompt)))


def _without_flash_attn(plan: Plan, load: Any, *args: Any, **kwargs: Any) -> Any:
    """What is installed here does not limit an estimate for a card elsewhere."""
    in_config = getattr(kwargs.get("config"), "_attn_implementation", "")
    asked = str(kwargs.get("attn_implementation") or in_config)
    if "flash" in asked and ("/" in asked or not find_spec("flash_attn")):
        with suppress(ImportError):  # transformers is too old to take another kernel.
            kwargs["attn_implementation"] = import_module("autofit.devices.stand_ins").flash_attention()
            plan.report(Observations(attention=asked))
            plan.report(Note(f"torch's own FlashAttention kernel stood in for {asked}."))
    return load(*args, **kwargs)


def _survive_without_hub_kernels(plan: Plan, module: Any) -> None:
    def set_use_kernels(original: Any, model: Any, use_kernels: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(model, use_kernels, *args, **kwargs)
        except Exception:
            if not use_kernels:
                raise
        original(model, False, *args, **kwargs)  # It undoes those that were swapped in already.
        os.environ["USE_HUB_KERNELS"] = "0"
        return plan.report(Observations(lacks_hub_kernels=True))

    if hasattr(module.PreTrainedModel, "set_use_kernels"):
        wrap(f"{module.__name__}:PreTrainedModel.set_use_kernels", set_use_kernels)
