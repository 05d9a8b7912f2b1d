"""The heavy libraries' classes, for annotations in modules that must not import those libraries."""

from typing import TYPE_CHECKING

__all__ = ["Model", "ModelConfig", "Tensor", "Tokenizer", "Trainer"]

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig as ModelConfig
    from transformers import PreTrainedModel as Model
    from transformers import PreTrainedTokenizerBase as Tokenizer
    from transformers import Trainer
else:
    Model = ModelConfig = Tensor = Tokenizer = Trainer = object
