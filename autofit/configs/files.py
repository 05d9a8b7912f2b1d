"""A user's files of settings, or their TrainingArguments, sorted by kind and with the paths between them followed."""

import copy
import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autofit.configs import accelerate, model, trainer
from autofit.configs.axolotl import Axolotl
from autofit.configs.deepspeed import is_deepspeed
from autofit.configs.documents import read_with_text
from autofit.configs.framework import Framework
from autofit.configs.llamafactory import LlamaFactory
from autofit.configs.read import mapping
from autofit.configs.trl import OLDER_KEYS, Trl
from autofit.configs.values import by_key_name, checked, is_on, key_name
from autofit.errors import BadInput

FRAMEWORKS = {framework.name: framework for framework in (LlamaFactory(), Axolotl(), Trl())}
# Headings under which scripts group flat keys.
_GROUPS = (
    "training_args", "training_arguments", "training", "trainer", "args", "model_args", "model", "data_args",
    "data", "model_init_kwargs",
)  # fmt: skip

Keys = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class ConfigFile:
    # Its name in messages. An object has no path and no text.
    source: str
    values: dict[str, Any]
    path: Path | None = None
    text: str = ""

    @classmethod
    def read(cls, path: Path, what: str = "--config") -> "ConfigFile":
        values, text = read_with_text(path, what)
        return cls(str(path), values, path.expanduser(), text)


def sections(values: Mapping[str, Any], keys: Keys = ()) -> Iterator[tuple[Keys, dict[str, Any]]]:
    """The flat keys at the top and under each heading, with the way to them."""
    groups = [key for key, value in values.items() if key_name(key) in _GROUPS and isinstance(value, Mapping)]
    yield keys, {key: value for key, value in values.items() if key not in groups}
    for key in groups:
        yield from sections(values[key], (*keys, key))


class Files:
    def __init__(self, documents: Sequence[ConfigFile], framework: Framework | None = None) -> None:
        self.flat: list[ConfigFile] = []
        self.adapters: list[ConfigFile] = []
        self.launcher: ConfigFile | None = None
        # The DeepSpeed config with the keys that lead to it in its document, and the place that names its file.
        self.deepspeed: tuple[ConfigFile, Keys] | None = None
        self.deepspeed_named_at: tuple[ConfigFile, Keys] | None = None
        # Settings that no key shows, with why there is no verdict on them.
        self.unsupported: dict[str, str] = {}
        for document in documents:
            self._sort(document)
        for keys, document in self.places("deepspeed"):
            self._follow(document, keys)
        if self.launcher and "deepspeed_config_file" in (self.launcher.values.get("deepspeed_config") or {}):
            self._follow(self.launcher, ("deepspeed_config", "deepspeed_config_file"))
        self.keys: dict[str, Any] = {}
        for document in self.flat:
            for _, section in sections(document.values):
                self.keys |= by_key_name(section, document.source)
        recognised = (known for known in FRAMEWORKS.values() if known.recognises(self.keys))
        self.framework = framework or next(recognised, Framework())
        if isinstance(self.framework, Trl) and self.keys.keys() & OLDER_KEYS:
            self.framework = Trl(is_older=True)
        # The TrainingArguments that no search changes, and that an export keeps.
        self.other_arguments = self.framework.other_arguments(self.keys) if self.flat else {}

    @property
    def is_object(self) -> bool:
        return bool(self.flat) and self.flat[0].path is None

    @property
    def metrics_key(self) -> str | None:
        """The setting which shows that the user's script gathers predictions. A framework's own command does not."""
        is_script = self.is_object or not self.framework.name
        keeps_logits = is_script and not is_on(self.keys.get("predict_with_generate"))
        return trainer.metrics_key(self.other_arguments) if keeps_logits else None

    @classmethod
    def at(cls, paths: Sequence[Path]) -> "Files":
        return cls([ConfigFile.read(path) for path in dict.fromkeys(paths)])

    @classmethod
    def of(cls, arguments: Any) -> "Files":
        if not (dataclasses.is_dataclass(arguments) and hasattr(arguments, "per_device_train_batch_size")):
            raise BadInput(f"args= takes a transformers.TrainingArguments, not {type(arguments).__name__}")
        copied: Any = copy.copy(arguments)  # to_dict() rewrites the dicts that it holds.
        for name, value in vars(arguments).items():
            if isinstance(value, dict):
                setattr(copied, name, copy.deepcopy(value))
        document = ConfigFile(type(copied).__name__, copied.to_dict())
        of_trl = [kind.__name__ for kind in type(copied).__mro__ if kind.__module__.startswith("trl.")]
        version = tuple(map(int, sys.modules["trl"].__version__.split(".")[:2])) if of_trl else ()
        files = cls([document], Trl(is_older=version < (1, 20)) if of_trl else Framework())
        if of_trl and of_trl[0] != "SFTConfig":
            files.unsupported[of_trl[0]] = "its trainer holds other models and batches than plain fine-tuning"
        usual = {field.name: field.default for field in dataclasses.fields(copied)}
        # Whether memory is pinned follows from the machine that made the object.
        files.other_arguments.pop("dataloader_pin_memory", None)
        for name in trainer.OTHERS & files.other_arguments.keys():
            if files.other_arguments[name] == usual.get(name):
                del files.other_arguments[name]
        return files

    def _sort(self, document: ConfigFile) -> None:
        values = by_key_name(document.values, document.source)
        if "model_type" in values and values.keys() & {"architectures", "transformers_version", "vocab_size"}:
            raise BadInput(f"--config {document.source} is a model's config; give it as MODEL instead")
        if accelerate.is_launcher(values):
            if self.launcher is not None:
                both = f"{self.launcher.source} and {document.source}"
                raise BadInput(f"{both} are both accelerate's configs; give one")
            checked(mapping, values.get("deepspeed_config", {}), "deepspeed_config", document.source)
            self.launcher = document
        elif is_deepspeed(values):
            self._set_deepspeed(document, ())
        elif model.is_adapter_config(values) and not values.keys() & trainer.MARKS:
            self.adapters.append(document)
        else:
            self.flat.append(document)

    def places(self, name: str, other_names: Mapping[str, str] = {}) -> Iterator[tuple[Keys, ConfigFile]]:
        """Where a key is written, in any spelling."""
        for document in self.flat:
            for keys, section in sections(document.values):
                for key in section:
                    if other_names.get(key_name(key), key_name(key)) == name:
                        yield (*keys, key), document

    def _follow(self, document: ConfigFile, keys: Keys) -> None:
        value = value_at(document.values, keys)
        if not is_on(value):
            return
        if not isinstance(value, str | Path) or str(value).lstrip().startswith("{"):
            self._set_deepspeed(document, keys)
            return
        named, folder = str(value).strip(), document.path.parent if document.path else Path()
        # Trainer looks in the working directory, which for a published example is some folder above it.
        folders = (folder, Path(), *folder.absolute().parents)
        places = [place / name for place in folders for name in (named, named.replace("\\", "/"))]
        self.deepspeed_named_at = document, keys
        if path := next(filter(os.path.isfile, places), None):
            self._set_deepspeed(ConfigFile.read(path, "the DeepSpeed config"), ())
        elif self.deepspeed is None:
            raise BadInput(
                f"{document.source}: {keys[-1]} names {named}, which is neither beside it nor in the working "
                "directory; correct the path, or give that file with another --config"
            )

    def _set_deepspeed(self, document: ConfigFile, keys: Keys) -> None:
        added = checked(mapping, value_at(document.values, keys), "deepspeed", document.source)
        if self.deepspeed is None:
            self.deepspeed = document, keys
        elif mapping(value_at(self.deepspeed[0].values, self.deepspeed[1])) != added:
            both = f"{self.deepspeed[0].source} and {document.source}"
            raise BadInput(f"{both} are different DeepSpeed configs; give one")


def value_at(values: Any, keys: Keys) -> Any:
    for key in keys:
        values = values[key]
    return values
