"""The shapes of some well-known models, from their configs on the Hub. A prediction needs nothing else."""

import json
from pathlib import Path
from typing import Any

_LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_key_value_heads": 8}
CONFIGS: dict[str, dict[str, Any]] = {
    "gpt2-large": {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    | {"n_embd": 1280, "n_head": 20, "n_layer": 36},
    "Llama-3.2-1B": _LLAMA
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    | {
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
    },
    "Llama-3.1-8B": _LLAMA
    | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    | {"vocab_size": 128256, "max_position_embeddings": 131072, "dtype": "bfloat16"},
    "Llama-2-70b": _LLAMA
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
    | {"vocab_size": 32000, "max_position_embeddings": 4096, "dtype": "float16", "pad_token_id": 0},
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "dtype": "bfloat16",
    }
    | {"hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4}
    | {"head_dim": 128, "num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    | {"vocab_size": 151936},
}


def save(name: str, folder: Path) -> Path:
    (folder / name).mkdir(exist_ok=True)
    (folder / name / "config.json").write_text(json.dumps(CONFIGS[name]))
    return folder / name
