"""How a text's hidden states become one embedding, as the files of sentence-transformers say."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from autofit.configs.documents import read_document
from autofit.errors import BadInput, Unsupported
from autofit.setup import Workload
from autofit.source import optional_file

MODULES = "modules.json"
_SETTINGS = ("sentence_bert_config.json", "config_sentence_transformers.json")
# Each mode, with the switch that older files have for it.
_MODES = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU")


def modules_of(workload: Workload) -> list[tuple[str, str]]:
    """The kind and the folder of each of the model's modules. Empty for any other model."""
    if (file := optional_file(workload.model, MODULES, workload.revision)) is None:
        return []
    try:
        listed = json.loads(file.read_text("utf-8-sig"))
        modules = [(entry["type"].rpartition(".")[2], str(entry["path"])) for entry in listed]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise BadInput(f"{file} is not a list of modules; copy it again, or remove it") from None
    if outside := [path for _, path in modules if Path(path).name != path or path == ".."]:
        raise BadInput(f"{file} names {outside[0]}, which is not a folder beside it; correct it")
    return modules


class Pooling:
    def __init__(self, workload: Workload, config: Any) -> None:
        self._workload, self._modules = workload, modules_of(workload)
        self._width = getattr(config.get_text_config(), "hidden_size", None)
        if other := {kind for kind, _ in self._modules} - {"Transformer", "Pooling", "Dense", "Normalize"}:
            raise Unsupported(
                f"{workload.model} has a {min(other)} module, which autofit does not run; "
                "judge your sentence-transformers script with `autofit estimate -- COMMAND`"
            )
        from transformers.models.auto import modeling_auto

        # Only a decoder's last token has seen the whole text.
        is_decoder = config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        is_decoder &= config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        self.modes = ["lasttoken" if is_decoder else "mean"]
        for folder in self._folders("Pooling"):
            settings = read_document(self._file(f"{folder}/config.json"), "pooling config")
            switched_on = [mode for mode, key in _MODES.items() if settings.get(key)]
            named = settings.get("pooling_mode") or switched_on
            self.modes = [named] if isinstance(named, str) else list(named)
            if not self.modes or not _MODES.keys() >= set(self.modes):
                raise Unsupported(f"{workload.model} pools by {named!r}; autofit knows {', '.join(_MODES)}")
        self._dense: list[tuple[dict[str, torch.Tensor], Any]] = []

    @property
    def note(self) -> str:
        dense = " Its dense layers after the pooling stay frozen." if self._folders("Dense") else ""
        return (
            f"Trains with {' and '.join(self.modes)} pooling. "
            f"A sample's negatives are the whole effective batch, at any micro-batch.{dense}"
        )

    def load_dense(self, device: Any) -> None:
        from safetensors.torch import load_file

        for folder in self._folders("Dense"):
            settings = read_document(self._file(f"{folder}/config.json"), "dense layer's config")
            name = str(settings.get("activation_function", "Tanh")).rpartition(".")[2]
            if name not in _ACTIVATIONS:
                raise Unsupported(f"{folder} of {self._workload.model} has the unknown activation {name}")
            weights = load_file(self._file(f"{folder}/model.safetensors"))
            weights = {key: value.to(device, torch.float32) for key, value in weights.items()}
            self._dense.append((weights, getattr(torch.nn, name)()))

    def __call__(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """Embeddings of length 1, in fp32, of texts that are padded on the right."""
        pooled = torch.cat([_pooled(mode, hidden.float(), mask) for mode in self.modes], dim=-1)
        for dense, activation in self._dense:
            pooled = activation(functional.linear(pooled, dense["linear.weight"], dense.get("linear.bias")))
        return functional.normalize(pooled, dim=-1)

    def save(self, folder: Path) -> None:
        """The files with which SentenceTransformer loads the trained model, and pools as training did."""
        if not self._modules:
            kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
            modules = [
                {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
                for at, (kind, path) in enumerate(kinds.items())
            ]
            switches = {key: mode in self.modes for mode, key in _MODES.items()}
            settings = {"word_embedding_dimension": self._width, **switches}
            (folder / "1_Pooling").mkdir(exist_ok=True)
            (folder / "1_Pooling/config.json").write_text(json.dumps(settings, indent=2))
            (folder / MODULES).write_text(json.dumps(modules, indent=2))
            return
        configs = [f"{path}/config.json" for path in (*self._folders("Pooling"), *self._folders("Dense"))]
        weights = [f"{path}/model.safetensors" for path in self._folders("Dense")]
        for name in (MODULES, *_SETTINGS, *configs, *weights):
            file = optional_file(self._workload.model, name, self._workload.revision)
            if file is not None and file != (folder / name).absolute():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, folder / name)

    def _folders(self, wanted: str) -> list[str]:
        return [path for kind, path in self._modules if kind == wanted]

    def _file(self, name: str) -> Path:
        if (file := optional_file(self._workload.model, name, self._workload.revision)) is None:
            raise BadInput(f"{self._workload.model} lacks {name}, which its {MODULES} needs; copy all of it")
        return file


def _pooled(mode: str, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mode == "cls":
        return hidden[:, 0]
    if mode == "lasttoken":
        last = (mask.sum(dim=1) - 1)[:, None, None].expand(-1, 1, hidden.shape[-1])
        return hidden.gather(1, last)[:, 0]
    if mode == "max":
        return hidden.masked_fill(mask[..., None] == 0, -torch.inf).amax(dim=1)
    weights = (mask * mask.cumsum(dim=1) if mode == "weightedmean" else mask).float()
    total = weights.sum(dim=1, keepdim=True)
    return (weights[:, None] @ hidden)[:, 0] / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
