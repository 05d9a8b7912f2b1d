"""Keep a trial from the Hub, from trackers and from the keyboard, and let it do without kernels that are not here."""

import os
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from autofit.hooks.startup import when_imported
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
_HUB_WRITES = (
    "create_",
    "upload_",
    "preupload_",
    "delete_",
    "update_",
    "move_",
    "duplicate_",
    "super_squash",
)


def install(plan: Plan) -> None:
    local = plan.folder / "trackers"
    os.environ.update(_SILENT, TRACKIO_DIR=str(local), MLFLOW_TRACKING_URI=f"sqlite:///{local}.db")
    when_imported("huggingface_hub.hf_api", _write_nothing_to_the_hub)
    when_imported("wandb", partial(_wrap_if_there, "init", _disabled))
    when_imported("mlflow", partial(_wrap_if_there, "set_tracking_uri", lambda *_, **__: None))
    when_imported("ray", partial(_wrap_if_there, "init", partial(_starts_ray, plan)))
    when_imported("transformers.modeling_utils", partial(_survive_without_hub_kernels, plan))
    if plan.device == "virtual":
        when_imported(
            "transformers.modeling_utils", lambda _: wrap_loading(partial(_without_flash_attn, plan))
        )
        # Axolotl would refuse its config before the stand-in has its turn.
        when_imported(
            "axolotl.monkeypatch.attention.fa2_hub_kernel",
            partial(_wrap_if_there, "is_fa2_hub_kernel_available", lambda _: True),
        )
    replace("builtins:input", partial(_asked, plan))
    when_imported("getpass", lambda _: replace("getpass:getpass", partial(_asked, plan)))


def _wrap_if_there(name: str, wrapper: Any, module: Any) -> None:
    """A folder of a tracker's logs imports under the tracker's name too."""
    if hasattr(module, name):
        wrap(f"{module.__name__}:{name}", wrapper)


def _disabled(start: Any, *args: Any, **kwargs: Any) -> Any:
    return start(*args, **{**kwargs, "mode": "disabled"})


class _Answer(str):
    """Stands for whatever the Hub would have answered: a repository's address, a commit or a future."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: Any, **__: Any) -> Any:
        return self


def _write_nothing_to_the_hub(module: Any) -> None:
    for name in filter(lambda name: name.startswith(_HUB_WRITES), dir(module.HfApi)):
        for owner in (module.HfApi, module):
            if hasattr(owner, name):
                setattr(owner, name, lambda *_, **__: _Answer("autofit/trial"))


def _asked(plan: Plan, prompt: object = "", *_: Any, **__: Any) -> None:
    plan.stop(Observations(asks=str(prompt)))


def _starts_ray(plan: Plan, *_: Any, **__: Any) -> None:
    """Its servers listen beyond loopback, and a cluster's workers would train outside the trial."""
    plan.refuse("it starts Ray, whose workers autofit cannot follow; turn Ray off for this estimate")


def _without_flash_attn(plan: Plan, load: Any, *args: Any, **kwargs: Any) -> Any:
    """What is installed here does not limit an estimate for a card elsewhere."""
    asked = str(
        kwargs.get("attn_implementation") or getattr(kwargs.get("config"), "_attn_implementation", "")
    )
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
