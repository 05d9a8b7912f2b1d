"""One job for each task, kind of checkpoint and strategy that the seeded cases do not draw."""

from typing import Any

from cases import Case

_TEXT = {"hidden_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 8, "intermediate_size": 2816}
_TEXT |= {
    "num_key_value_heads": 2,
    "vocab_size": 40000,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA = {"model_type": "llama", **_TEXT}
BERT = {"model_type": "bert", "num_hidden_layers": 3}
QWEN_VL = {
    "model_type": "qwen2_5_vl",
    "text_config": _TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}},
    "vision_config": {"depth": 2, "hidden_size": 1280, "out_hidden_size": 1024, "fullatt_block_indexes": [1]},
    "image_token_id": 39999,
}
GEMMA = {
    "model_type": "gemma3",
    "text_config": _TEXT,
    "vision_config": {"num_hidden_layers": 2, "image_size": 448, "patch_size": 14, "vision_use_head": False},
    "image_token_index": 39999,
}
EXPERTS = LLAMA | {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2}


def _stored(config: dict[str, Any], method: str, **settings: Any) -> dict[str, Any]:
    return config | {"quantization_config": {"quant_method": method, **settings}}


_LORA, _IMAGES = {"method": "lora"}, {"task": "image-text", "max_pixels": "448x448"}
_CASES = {
    "dpo-full": (LLAMA, {"task": "dpo"}),
    "dpo-lora": (LLAMA, {"task": "dpo", "checkpointing": "partial", **_LORA}),
    "dpo-zero3": (LLAMA, {"task": "dpo", "zero": 3, "gpus": 2}),
    "embedding-full": (BERT, {"task": "embedding"}),
    "embedding-ranks": (LLAMA, {"task": "embedding", "gpus": 2, **_LORA}),
    "qwen-vl-lora": (QWEN_VL, _IMAGES | _LORA),
    "gemma-3-tower": (GEMMA, _IMAGES | {"vision_tower": "trained"}),
    "8-bit": (_stored(LLAMA, "bitsandbytes", load_in_8bit=True), _LORA),
    "4-bit": (_stored(LLAMA, "bitsandbytes", load_in_4bit=True, bnb_4bit_quant_type="nf4"), {}),
    "fp8": (_stored(LLAMA, "fp8"), _LORA),
    "mxfp4": (_stored(EXPERTS, "mxfp4"), _LORA),
    "fsdp-full": (LLAMA, {"fsdp": "shard", "gpus": 4}),
    "fsdp-lora": (LLAMA, {"fsdp": "shard", "gpus": 2, "checkpointing": "full", **_LORA}),
    "fsdp-qlora": (LLAMA, {"fsdp": "shard", "gpus": 2, "method": "qlora", "loss": "chunked"}),
    "fsdp-offload": (LLAMA, {"fsdp": "offload", "gpus": 2, "method": "qlora"}),
    "liger": (LLAMA, {"kernels": "liger"}),
    "packing": (LLAMA, {"packing": "on"}),
    "paged": (LLAMA, {"optimizer": "paged-adamw-8bit"}),
    "repeat-kv": (LLAMA, {"gpu": "t4", "precision": "fp16", "pin": {"repeat_kv": "on"}, **_LORA}),
}
_SHARED = {"gpu": "a100", "precision": "bf16", "seq_len": 512, "batch_size": 4, "effective_batch": 16}
CASES = [Case(name, config, _SHARED | options) for name, (config, options) in _CASES.items()]
