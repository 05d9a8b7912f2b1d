"""Models with random weights that take tens of milliseconds a step on a CPU, and hundreds of MB."""

from pathlib import Path
from typing import Any

import transformers

from autofit.tasks import get_task

_ENCODER = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 512}
_SPEECH = {
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
}
MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "gpt2": ("causal-lm", "gpt2", {"n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 32000}),
    "llama": ("causal-lm", "llama", {**_ENCODER, "vocab_size": 8000}),
    "bert-mlm": ("masked-lm", "bert", {**_ENCODER, "vocab_size": 8000}),
    "bert-sequences": ("sequence-classification", "bert", {**_ENCODER, "vocab_size": 8000}),
    "bert-tokens": ("token-classification", "bert", {**_ENCODER, "vocab_size": 8000}),
    "t5": (
        "seq2seq",
        "t5",
        {
            "d_model": 128,
            "d_kv": 32,
            "d_ff": 512,
            "num_layers": 2,
            "num_heads": 4,
            "vocab_size": 8000,
            "decoder_start_token_id": 0,
        },
    ),
    "vit": ("image-classification", "vit", _ENCODER),
    "whisper": (
        "speech-seq2seq",
        "whisper",
        {
            **_SPEECH,
            "d_model": 64,
            "encoder_ffn_dim": 256,
            "decoder_ffn_dim": 256,
            "max_source_positions": 200,
        },
    ),
}


def save(name: str, folder: Path, **changes: Any) -> Path:
    task, model_type, sizes = MODELS[name]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
    getattr(transformers, get_task(task).auto_class).from_config(config).save_pretrained(folder / name)
    return folder / name
