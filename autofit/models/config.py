"""A workload's transformers config, with the user's overrides."""

import copy
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autofit.configs.documents import read_document
from autofit.data.limits import TOO_DEEP, nests_too_deeply
from autofit.errors import BadInput, first_line
from autofit.hub import snapshot
from autofit.models.pretrained import fit_layer_lists, pretrained_of
from autofit.setup import Workload

# Llama 3.1 405B has 126 layers, and DeepNet, the deepest transformer published, has 1,000.
MAX_LAYERS = 1000
# As in n_layer, num_hidden_layers, encoder_layers, n_blocks and Swin's depths.
_LAYER_COUNT = re.compile(r"(\w+_)?(n_layer|num_layer|layers|blocks|depths?)")
_POSITION_KEYS = ("max_target_positions", "max_position_embeddings", "max_seq_len")
# These count positions from the padding index + 1.
_OFFSET_POSITIONS = re.compile("(xlm-)?roberta|xlm-roberta-xl|camembert|data2vec-text|longformer|mpnet")


def check_limits(values: Mapping[str, Any], where: str) -> None:
    """Refuse a config, or overrides, that would take minutes to build. It imports no heavy library."""
    if nests_too_deeply(values):
        raise BadInput(f"{where}: {TOO_DEEP}")
    for key, value in values.items():
        if isinstance(value, Mapping) and key != "label2id":
            check_limits(value, where)
        elif _LAYER_COUNT.fullmatch(str(key)):
            counts = value if isinstance(value, list) else [value]
            if any(isinstance(count, int | float) and count > MAX_LAYERS for count in counts):
                problem = f"{key}={value} is above the limit of {MAX_LAYERS:,} layers"
                raise BadInput(f"{where}: {problem}; lower it")


def load_config(workload: Workload) -> Any:
    check_limits(workload.overrides, "--set")
    loaded = workload.builder and workload.builder.config
    return pretrained_of(workload).adjusted(copy.deepcopy(loaded) if loaded else _read(workload))


def _read(workload: Workload) -> Any:
    from huggingface_hub import try_to_load_from_cache
    from transformers import CONFIG_MAPPING, AutoConfig

    path = Path(workload.model)
    file = path / "config.json" if path.is_dir() else path
    try:
        if not path.exists():  # The config that the job was settled on, with no trip to the Hub.
            cached = try_to_load_from_cache(workload.model, "config.json", revision=workload.revision)
            file = Path(str(cached))
        if file.is_file():
            # Read as people save it; transformers alone refuses a byte-order mark.
            values = read_document(file, "model config")
            check_limits(values, str(file))
            remote = workload.trust_remote_code and "auto_map" in values
            if values["model_type"] in CONFIG_MAPPING and not remote:
                kind = CONFIG_MAPPING[values["model_type"]]
                # transformers saves an infinite number, as in every Mamba-2 config, as {"__float__": ...}.
                return kind.from_dict(kind._decode_special_floats(values), name_or_path=workload.model)
        source = workload.model if path.exists() else snapshot(workload.model, workload.revision)
        return AutoConfig.from_pretrained(
            source, revision=workload.revision, trust_remote_code=workload.trust_remote_code
        )
    except BadInput:
        raise
    except Exception as error:
        message = f"transformers cannot read the config of {workload.model}: {first_line(error)}"
        if "trust_remote_code" in str(error):
            message = f"{workload.model} needs its own code; pass --trust-remote-code to let that run"
        raise BadInput(message) from None


def config_at_depth(config: Any, layers: int, depth: int) -> Any:
    """The config with fewer layers. Raises where transformers holds that it contradicts itself."""
    config = copy.deepcopy(config)
    text = config if config.is_encoder_decoder else config.get_text_config()
    for key in ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"):
        if getattr(text, key, None) == layers:
            setattr(text, key, depth)
    fit_layer_lists(text, layers)
    text.validate()  # Building the model does not ask this, and saving it does.
    vision = getattr(config, "vision_config", None)
    if isinstance(getattr(vision, "depth", None), int) and vision is not None:
        # Such a tower attends to each window apart, which is slow to trace. It shrinks along a straight line.
        vision.depth = max(vision.depth - 2 * vision.depth // layers * (layers - depth) // 2, 1)
    return config


def is_rotary(config: Any) -> bool:
    """Whether positions are computed, and not looked up in a table, so that any length runs."""
    text = config.get_text_config()
    has_angles = any(getattr(text, key, None) for key in ("rope_parameters", "rope_theta"))
    return has_angles or getattr(text, "position_embedding_type", None) == "rotary"


def position_limit(config: Any) -> tuple[int, str] | None:
    """The most tokens that the model takes, and the config key that says so."""
    text = config.get_text_config()
    for key in _POSITION_KEYS:
        positions = getattr(text, key, None)
        if isinstance(positions, int) and positions > 0:
            if _OFFSET_POSITIONS.fullmatch(config.model_type):
                positions -= text.pad_token_id + 1
            return positions, text.attribute_map.get(key, key)
    return None
