"""What a framework's file of settings is to autofit, and the simplest kind: a script around Trainer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.configs import model, read, trainer
from autofit.configs.data_source import DataSource
from autofit.configs.values import Settings, patterns
from autofit.hardware.cards import Card
from autofit.setup import Setup

EXPANDABLE_SEGMENTS = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# PEFT's keys, each with the name that most frameworks give it.
LORA_NAMES = {
    "r": "lora_r",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
}


@dataclass(frozen=True)
class Environment:
    """What a framework's defaults depend on, besides its file."""

    world_size: int = 1
    # None on a CPU.
    card: Card | None = None
    # The type that the checkpoint was saved in.
    stored_dtype: str = "float32"
    # The PEFT config of the adapter that training goes on from.
    adapter: dict[str, Any] | None = None
    # The modules of the image encoder, where the job has images.
    vision_tower: tuple[str, ...] = ()


class Framework:
    """A script that parses TrainingArguments and a few keys of its own. Subclasses spell these their own way.

    A recipe is fitted for a framework by writing it in that framework's keys and reading those again. So what
    `write` leaves out is not searched, and the figure is that of the file.
    """

    # Its name for --emit, and in a sentence. A script has neither.
    name = title = ""
    model_keys: tuple[str, ...] = (
        "model_name_or_path",
        "model_name",
        "model_id",
        "base_model",
        "name_or_path",
    )
    # `max_length` is last because some scripts mean generation by it.
    length_keys: tuple[str, ...] = (
        "max_seq_length", "max_seq_len", "cutoff_len", "block_size", "max_source_length", "model_max_length",
        "max_length",
    )  # fmt: skip
    default_length: int | None = None
    # Keys for the most pixels of an image. A file that has one trains a vision-language model on images.
    pixel_keys: tuple[str, ...] = ()
    # Keys that override the model's config, as --set does.
    override_keys: tuple[str, ...] = ()
    harmless = patterns(
        """dataset* data_path train_path *_file tokenizer_name* config_name max_train_samples max_eval_samples *_column
        pad_to_max_length train_batch_size validation_split_percentage streaming low_cpu_mem_usage"""
    )
    # The command on one card, where DeepSpeed needs a launcher all the same.
    alone_with_deepspeed = "{}"
    # Other names for a key of `write`, and the keys that are cleared when one of its keys changes.
    other_names = trainer.OTHER_NAMES | {"torch_dtype": "dtype", "lora_rank": "lora_r"}
    other_names |= {"use_lora": "use_peft", "lora_enable": "use_peft"}
    replaces: dict[str, tuple[str, ...]] = {"attn_implementation": model.FLASH_KEYS, "optim": ("adafactor",)}
    # The key that names a saved adapter to go on from, where there is one.
    adapter_key: str | None = None
    # The files beside a new config that say where its data is.
    data_files: tuple[str, ...] = ()

    @property
    def file_name(self) -> str:
        """That of the config which --emit writes."""
        return f"{self.name}.yaml"

    def recognises(self, values: Mapping[str, Any]) -> bool:
        return True

    def commands(self, values: Mapping[str, Any]) -> tuple[str, str]:
        """What trains with the file that follows it: alone, and after `accelerate launch`."""
        return "python YOUR_SCRIPT.py", "YOUR_SCRIPT.py"

    def arguments(self, settings: Settings, environment: Environment) -> dict[str, Any]:
        """The TrainingArguments that the keys give, and those whose default is not Trainer's."""
        return trainer.take_arguments(settings)

    def other_arguments(self, keys: Mapping[str, Any]) -> dict[str, Any]:
        """The schedule, the seed, the folder and the like, as TrainingArguments."""
        return trainer.other_arguments(keys)

    def complete(self, setup: Setup, settings: Settings, environment: Environment) -> Setup:
        """Add how the model is loaded and adapted to a Setup that has its TrainingArguments and DeepSpeed config."""
        dtype = (setup.deepspeed is not None and setup.mixed_dtype) or "float32"
        loading = model.take_loading(settings, environment.stored_dtype, dtype)
        is_wanted = settings.take(read.flag, "use_peft", "use_lora", "lora_enable")
        return setup.replace(model=loading, peft=model.take_adapter(settings, is_wanted))

    def write(self, setup: Setup) -> dict[str, Any]:
        """The keys that a search may change, less `deepspeed`. A new file leaves out those that are None."""
        quantization = setup.model.get("quantization_config", {})
        return {
            "dtype": setup.model.get("dtype"),
            "attn_implementation": setup.model.get("attn_implementation"),
            **{key: quantization.get(key) for key in ("load_in_4bit", "load_in_8bit", "bnb_4bit_quant_type")},
            "bnb_4bit_compute_dtype": quantization.get("bnb_4bit_compute_dtype"),
            "use_bnb_nested_quant": quantization.get("bnb_4bit_use_double_quant"),
            "use_peft": setup.peft is not None,
            **lora_keys(setup, LORA_NAMES),
            **trainer.searched_keys(setup),
            "gradient_checkpointing": setup.checkpointing is not None,
            "gradient_checkpointing_kwargs": setup.checkpointing or None,
        }

    def schedule_keys(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """The keys of a new file that carry over the schedule, the seed and the folder of these TrainingArguments."""
        names = (*trainer.HYPERPARAMETERS, "lr_scheduler_type", "lr_scheduler_kwargs", "seed", "output_dir")
        return {name: arguments[name] for name in names if name in arguments}

    def data_keys(self, source: DataSource | None, folder: Path) -> dict[str, Any]:
        """The keys of a new file in that folder that name its data. With no data they name NO_DATA."""
        raise NotImplementedError

    def data_texts(self, source: DataSource) -> dict[str, str]:
        """The text of each of `data_files`."""
        return {}


def lora_keys(setup: Setup, names: Mapping[str, str]) -> dict[str, Any]:
    """The adapter's settings under a framework's names for them."""
    return {name: setup.peft.get(key) for key, name in names.items()} if setup.peft else {}
