"""A transformers model by its name: its config, its class and its weights. An export's recipe.py has this code too."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from autofit.errors import BadInput
from autofit.hub import cached_folder, restore_hub_id, snapshot
from autofit.inject import apply
from autofit.models import quantization
from autofit.setup import Setup, Workload
from autofit.tasks import TASKS
from autofit.tasks.base import model_classes

# These lists may be as long as the model is deep by chance.
_NOT_PER_LAYER = re.compile("architectures|token")
# Not every config has these before they are set.
_ALWAYS_KNOWN = ("num_labels", "problem_type")
ACCESS_KEYWORDS = ("token", "cache_dir", "local_files_only")
_HEAD_SETTINGS = {"num_labels", "label2id", "id2label", "problem_type"}
# A task may add a few tensors to the model's body, as a pooler is 2 of a one-layer BERT's 23.
_MOST_NEW_SHARE = 0.2


class Pretrained(NamedTuple):
    # A Hub id, or the path of a folder or of a config file.
    name: str
    revision: str | None
    # Changes to its config.
    overrides: Mapping[str, Any]
    # The first of these that has the model loads it.
    auto_classes: Sequence[str]
    new_head: bool
    trust_remote_code: bool = False

    def adjusted(self, config: Any) -> Any:
        """The config with the overrides, and with what training needs."""
        text = config.get_text_config()
        layers = getattr(text, "num_hidden_layers", None)
        for key, value in self.overrides.items():
            _override(config, key, value)
        if "label2id" in self.overrides:
            config.id2label = {number: name for name, number in config.label2id.items()}
        fit_layer_lists(text, layers)
        if self.new_head and getattr(text, "pad_token_id", 0) is None:
            # A decoder finds the last token of each sample by its padding.
            end = getattr(text, "eos_token_id", None)
            text.pad_token_id = (end[0] if isinstance(end, list) else end) or 0
        if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
            # Labels cannot be shifted without one. T5 and its kin start from the padding token.
            config.decoder_start_token_id = getattr(config, "pad_token_id", None) or 0
        if hasattr(text, "use_cache"):
            text.use_cache = False
        return config

    def source(self, keywords: Mapping[str, Any], *, weights: bool = False) -> str:
        """What from_pretrained is given. With keywords of the user's about the Hub, it finds the files itself."""
        if keywords.keys() & ACCESS_KEYWORDS:
            return self.name
        return snapshot(self.name, self.revision, weights=weights)

    def auto_class(self, config: Any) -> Any:
        import transformers

        return getattr(transformers, model_classes(self.auto_classes, config)[0])

    def load(self, setup: Setup, config: Any, device: str, *, has_values: bool = True, **own: Any) -> Any:
        """`own` are further keywords of from_pretrained. A virtual card's weights have no values to check."""
        keywords = apply.loading_keywords(setup.model, {"ignore_mismatched_sizes": bool(self.overrides)})
        is_quantised = bool(quantization.bitsandbytes_settings(config, setup))
        if quantization.stored(config):
            config.quantization_config = quantization.for_loading(config, setup)
            keywords.pop("quantization_config", None)
        place, is_partitioned = first_place(setup, device), setup.zero.get("stage") == 3
        if not is_partitioned and (place != "cpu" or is_quantised):
            keywords["device_map"] = {"": place}  # Straight onto the card, with no whole copy in RAM.
        source = self.source(own, weights=True) if has_values else self._config_folder()
        keywords.update(config=config, revision=self.revision, trust_remote_code=self.trust_remote_code)
        with ExitStack() as stack:
            if is_partitioned:
                stack.enter_context(_initialising_only_new_modules())
            if setup.shards_while_loading:
                from autofit.inject.sharding import keeping_shards

                stack.enter_context(_initialising_only_new_modules())
                stack.enter_context(keeping_shards(setup))
            keywords |= {**own, "output_loading_info": True}
            model, report = self.auto_class(config).from_pretrained(source, **keywords)
        if has_values and not self.overrides.keys() - _HEAD_SETTINGS:
            self._refuse_other_weights(model, report)
        restore_hub_id(model, self.name, self.revision)
        return model

    def _config_folder(self) -> str:
        """A virtual card's weights are blank, so it needs no more of a Hub model than its cached config."""
        folder = cached_folder(self.name, self.revision)
        return (
            str(folder)
            if folder.is_dir() and not Path(self.name).exists()
            else snapshot(self.name, self.revision)
        )

    def _refuse_other_weights(self, model: Any, report: dict[str, Any]) -> None:
        """from_pretrained gives random values to whatever the files lack. That is meant only after `--set`."""
        prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
        body = {name for name, _ in model.named_parameters() if name.startswith(prefix)}
        random = body & {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
        if len(random) > _MOST_NEW_SHARE * len(body):
            raise BadInput(
                f"the weights in {self.name} do not match its config: {len(random)} of {len(body)} tensors would be random, "
                f"such as {min(random)}; put that model's own weights there"
            )


def pretrained_of(workload: Workload) -> Pretrained:
    task = TASKS.get(workload.task)  # There is none until the model has been described.
    classes, new_head = (task.auto_classes, task.new_head) if task else ((), False)
    return Pretrained(
        workload.model, workload.revision, workload.overrides, classes, new_head, workload.trust_remote_code
    )


def first_place(setup: Setup, device: str) -> str:
    """accelerate's own FSDP moves a layer at a time to the card. Only quantising needs the card sooner."""
    stays_in_ram = setup.fsdp is not None and not setup.shards_while_loading
    return "cpu" if stays_in_ram and "quantization_config" not in setup.model else device


def _override(config: Any, key: str, value: Any) -> None:
    if key == "dequantize" and quantization.method(config) in quantization.DEQUANTISED:
        config.quantization_config = {**quantization.stored(config), key: bool(value)}
        return
    owner = config if hasattr(config, key) or key in _ALWAYS_KNOWN else config.get_text_config()
    part, _, inner = key.partition(".")
    if inner and part in config.sub_configs:  # As in vision_config.depth.
        owner, key = getattr(config, part), inner
    if not (hasattr(owner, key) or key in _ALWAYS_KNOWN):
        raise BadInput(f"--set {key}: the config of a {config.model_type} model has no such key")
    current = getattr(owner, key, None)
    if isinstance(current, int | float) and not isinstance(value, int | float | None):
        raise BadInput(f"--set {key}={value}: it takes a value like {current}")
    try:
        setattr(owner, key, value)
    except Exception as error:
        raise BadInput(f"--set {key}={value}: {' '.join(str(error).split())[:300]}") from None


def fit_layer_lists(config: Any, layers: int | None) -> None:
    """Repeat or cut each list that has an entry for every layer, after the depth was changed from `layers`."""
    depth = getattr(config, "num_hidden_layers", None)
    for key, entries in list(vars(config).items()):
        if not (isinstance(entries, list | tuple) and entries and isinstance(depth, int)):
            continue
        is_per_layer = key == "layer_types" or (len(entries) == layers and not _NOT_PER_LAYER.search(key))
        if is_per_layer and len(entries) != depth:
            setattr(config, key, (entries * depth)[:depth])


def _initialising_only_new_modules() -> AbstractContextManager[Any]:
    """from_pretrained initialises loaded modules too, and Whisper's code for that fails on empty shards."""
    from transformers import PreTrainedModel

    initialise = PreTrainedModel.initialize_weights

    def skipping(model: Any) -> None:
        for module in model.modules():
            loaded = [getattr(weight, "_is_hf_initialized", False) for weight in module.parameters()]
            if loaded and all(loaded) and next(module.buffers(), None) is None:
                module._is_hf_initialized = True
        initialise(model)

    return mock.patch.object(PreTrainedModel, "initialize_weights", skipping)
