"""Load the model that a Setup describes. The dry run shares everything but the reading of weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
import transformers

from autofit.errors import AutofitError, BadInput
from autofit.programs.module import WithLoss, build_own
from autofit.programs.tasks import get_task
from autofit.registry import registry
from autofit.setup import Setup, Workload


def load_model(workload: Workload, setup: Setup, config: Any, device: str) -> Any:
    if workload.own is not None:
        return adapt(place_own(workload, setup, torch.device(device)), workload, setup)
    partitioned = setup.zero.get("stage") == 3
    quantization = setup.model.get("quantization_config")
    if partitioned and torch.distributed.is_initialized():
        import deepspeed

        # On a CPU accelerate leaves this out, and loading would take each rank for the only one.
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
    if workload.has_weights:
        keywords = {**setup.model, "ignore_mismatched_sizes": bool(workload.overrides)}
        if quantization:
            keywords["quantization_config"] = transformers.BitsAndBytesConfig(**quantization)
        if not partitioned and (device != "cpu" or quantization):
            keywords["device_map"] = {"": device}  # Straight onto the card, with no whole copy in RAM.
        with _initialising_only_new_modules() if partitioned else nullcontext():
            model = auto_class(workload).from_pretrained(
                workload.model, config=config, trust_remote_code=workload.trust_remote_code, **keywords
            )
    elif partitioned:
        model = from_config(workload, setup, config)
    else:
        model = skeleton(workload, setup, config)
        materialise(model, torch.device(device))
        model.initialize_weights()
    return adapt(model, workload, setup)


def _initialising_only_new_modules() -> AbstractContextManager[Any]:
    """from_pretrained initialises loaded modules too, and Whisper's code for that fails on empty shards."""
    initialise = transformers.PreTrainedModel.initialize_weights

    def skipping(model: Any) -> None:
        for module in model.modules():
            loaded = [getattr(weight, "_is_hf_initialized", False) for weight in module.parameters()]
            if loaded and all(loaded) and next(module.buffers(), None) is None:
                module._is_hf_initialized = True
        initialise(model)

    return mock.patch.object(transformers.PreTrainedModel, "initialize_weights", skipping)


def auto_class(workload: Workload) -> Any:
    return getattr(transformers, get_task(workload.task).auto_class)


def from_config(workload: Workload, setup: Setup, config: Any) -> Any:
    keywords = {key: value for key, value in setup.model.items() if key != "quantization_config"}
    keywords["dtype"] = getattr(torch, keywords.get("dtype", "float32"))
    return auto_class(workload).from_config(config, trust_remote_code=workload.trust_remote_code, **keywords)


def skeleton(workload: Workload, setup: Setup, config: Any) -> Any:
    """The model on the meta device, with the layers and types that from_pretrained would give it."""
    with torch.device("meta"):
        model = from_config(workload, setup, config)
    kept = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if setup.model.get("dtype") == "float16":
        kept |= set(getattr(model, "_keep_in_fp32_modules", None) or ())
    for name, parameter in model.named_parameters() if kept else ():
        if any(f".{part}." in f".{name}." for part in kept):
            parameter.data = parameter.data.float()
    if quantization := setup.model.get("quantization_config"):
        from transformers.quantizers import AutoHfQuantizer

        settings = transformers.BitsAndBytesConfig(**quantization)
        model.hf_quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
        model.hf_quantizer.preprocess_model(model, device_map={"": "cpu"})
        model.hf_quantizer.postprocess_model(model)
    return model


def materialise(model: Any, device: torch.device) -> None:
    """Give a skeleton's tensors memory on the device, quantising one layer at a time as loading does."""
    made: dict[int, tuple[Any, torch.nn.Parameter]] = {}  # Tied weights stay tied.
    dtype = model.config.dtype
    for module, name, old in list(_parameters(model)):
        if id(old) not in made:
            if hasattr(old, "bnb_quantized"):
                values = torch.empty(old.shape, dtype=dtype, device=device).normal_(std=0.02)
                new = type(old)(values, requires_grad=False, **vars(old)).to(device)
                module._is_hf_initialized = new._is_hf_initialized = True
                del values
            else:
                values = torch.zeros(
                    old.shape, dtype=dtype if _is_quantised(module) else old.dtype, device=device
                )
                new = torch.nn.Parameter(values, requires_grad=old.requires_grad)
            made[id(old)] = old, new
        module._parameters[name] = made[id(old)][1]
    for module in model.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None:
                module._buffers[name] = torch.zeros(buffer.shape, dtype=buffer.dtype, device=device)


def _is_quantised(module: Any) -> bool:
    return hasattr(getattr(module, "weight", None), "bnb_quantized")


def _parameters(model: Any) -> Iterator[tuple[Any, str, Any]]:
    """In the order of their names, as from_pretrained loads them. It decides where the holes are."""
    for _, module in sorted(model.named_modules(), key=lambda named: _natural_order(named[0])):
        for name, parameter in sorted(module._parameters.items()):
            if parameter is not None:
                yield module, name, parameter


def _natural_order(path: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in path.split(".")]


def place_own(workload: Workload, setup: Setup, device: torch.device) -> Any:
    assert workload.own is not None
    dtype = setup.model.get("dtype", "float32")
    return build_own(workload.own).to(device, None if dtype == "float32" else getattr(torch, dtype))


def adapt(model: Any, workload: Workload, setup: Setup) -> Any:
    """Add the adapters and the strategies' hooks to a loaded model."""
    if setup.peft is not None:
        import peft

        config = peft.get_peft_config(dict(setup.peft))
        if _has_transposed_layers(model):
            config.fan_in_fan_out = True  # PEFT would set it too, with a warning.
        try:
            model = peft.get_peft_model(model, config)
        except ValueError as error:
            if "arget module" not in str(error):
                raise
            names = sorted(
                {name.rpartition(".")[2] for name, module in model.named_modules() if _is_linear(module)}
            )
            raise BadInput(
                f"--lora-targets {setup.peft['target_modules']} names no linear layer; there are {', '.join(names)}"
            ) from None
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # On such CPUs bitsandbytes repacks its weights at the first evaluation, and cannot train them after.
            module.support_avx512bf16_for_cpu = False
    strategies = registry().strategies
    for name, value in setup.hooks.items():
        if name not in strategies:
            raise AutofitError(
                f"this recipe uses the strategy {name!r}; install the package that provides it"
            )
        strategies[name].prepare(value, model)
    return model if workload.own is None else WithLoss(model, workload.own.loss_fn)


def _has_transposed_layers(model: Any) -> bool:
    return any(isinstance(module, transformers.Conv1D) for module in model.modules())


def _is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear | transformers.Conv1D)
