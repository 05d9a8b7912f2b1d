"""Configs with the published sizes of well-known models, so that no test needs the Hub."""

import json
from pathlib import Path

_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 4096}
CONFIGS = {
    "gpt2-large": {"model_type": "gpt2", "n_embd": 1280, "n_layer": 36, "n_head": 20},
    "distilgpt2": {"model_type": "gpt2", "n_layer": 6},
    "bert-base-uncased": {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
    # Deep enough to be estimated, and small enough to be searched exhaustively.
    "deep": {**_LLAMA, "hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 8}
    | {"num_attention_heads": 8, "vocab_size": 32000},
    # Its logits take 100 MB a sample at 512 tokens, while it computes next to nothing.
    "wordy": {"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 512},
}


def write(name, folder):
    path = Path(folder, name)
    path.mkdir(parents=True, exist_ok=True)
    (path / "config.json").write_text(json.dumps(CONFIGS[name]))
    return path
