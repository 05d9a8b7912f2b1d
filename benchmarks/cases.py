"""Jobs of one recipe each, over many architectures, tasks, strategies, cards and numbers of ranks."""

import random
from typing import Any, NamedTuple


class Case(NamedTuple):
    name: str
    config: dict[str, Any]
    options: dict[str, Any]


# Wide enough that a percent is many megabytes, and shallow enough to run in seconds.
_BODY = {"hidden_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 8, "intermediate_size": 2816}
_WORDS = {"vocab_size": 32000, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _BODY | _WORDS | {"num_key_value_heads": 2, "max_position_embeddings": 4096}
_PLAIN = _BODY | _WORDS | {"max_position_embeddings": 2048}
_GPT = _WORDS | {"n_embd": 1024, "n_layer": 3, "n_head": 16}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 512}
_ENCODER = {"num_hidden_layers": 3}
_BOTH = {"encoder_layers": 2, "decoder_layers": 2}
_T5 = {"num_layers": 2, "num_decoder_layers": 2, "decoder_start_token_id": 0}

ARCHITECTURES: dict[str, dict[str, dict[str, Any]]] = {
    "causal-lm": {
        **dict.fromkeys(("llama", "qwen2", "phi3", "olmo2", "granite", "stablelm", "starcoder2"), _DECODER),
        **dict.fromkeys(("qwen3", "gemma", "gemma2", "cohere"), _DECODER | {"head_dim": 128}),
        "mistral": _DECODER | {"sliding_window": 256},
        "gemma3_text": _DECODER | {"head_dim": 256, "sliding_window": 256},
        "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
        "qwen3_moe": _DECODER | _EXPERTS | {"num_experts": 8},
        **dict.fromkeys(("gpt_neox", "phi", "biogpt"), _PLAIN),
        **dict.fromkeys(("gpt2", "gpt_bigcode", "gptj"), _GPT),
        "gpt_neo": _WORDS
        | {"hidden_size": 1024, "num_layers": 2, "attention_types": [[["global", "local"], 1]]},
        "opt": _ENCODER,
        "bloom": _WORDS | {"hidden_size": 1024, "n_layer": 3, "n_head": 16},
        "falcon": _WORDS | {"hidden_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 16},
    },
    "masked-lm": {"bert": _ENCODER, "modernbert": _ENCODER, "distilbert": {"n_layers": 3}},
    "sequence-classification": {"roberta": _ENCODER, "deberta-v2": _ENCODER, "llama": _DECODER},
    "token-classification": {"electra": _ENCODER, "bert": _ENCODER},
    "seq2seq": {"t5": _T5, "bart": _BOTH, "pegasus": _BOTH},
    "image-classification": {"vit": _ENCODER, "dinov2": _ENCODER, "swin": {"depths": [2, 2, 2, 2]}},
    "speech-seq2seq": {"whisper": _BOTH},
}
CARDS = ("t4", "v100", "a100", "4090", "h100")


def draw(count: int, seed: int = 0) -> list[Case]:
    """Some combine options that a model does not have. Whoever runs them leaves those out."""
    chance = random.Random(seed)
    models = [(task, kind) for task, kinds in ARCHITECTURES.items() for kind in kinds]
    cases = []
    for number in range(count):
        task, kind = models[number % len(models)]
        config = {"model_type": kind, **ARCHITECTURES[task][kind]}
        cases.append(Case(f"{number}-{kind}", config, _options(task, chance)))
    return cases


def draw_offloaded(count: int, seed: int = 0) -> list[Case]:
    """Each keeps its optimizer in RAM. Lengths are short too, and a part has DeepSpeed's own defaults."""
    chance, cases = random.Random(seed), []
    models = [(task, kind) for task in ("causal-lm", "masked-lm", "seq2seq") for kind in ARCHITECTURES[task]]
    for number in range(count):
        (task, kind), card = chance.choice(models), chance.choice(CARDS)
        zero, ranks, size = (
            (0, 2, 3, 3, 1, 2, 3)[number % 7],
            chance.choice((1, 1, 1, 2, 4)),
            chance.choice((1, 2, 4)),
        )
        has_defaults = chance.random() < 0.5
        pin = {
            "method": chance.choice(("full", "full", "full", "lora")),
            "precision": chance.choice(("fp32", *["fp16" if card in ("t4", "v100") else "bf16"] * 3)),
            "batch_size": size,
            "checkpointing": chance.choice(("off", "full")),
            "zero": zero,
            "offload": chance.choice(("optimizer", "optimizer", "all")) if zero == 3 else "optimizer",
            "pin_memory": "on" if has_defaults else "off",
            "sub_group": "large" if has_defaults and zero == 3 else "fitted",
        }
        options = {
            "task": task,
            "gpu": card,
            "gpus": ranks,
            "seq_len": chance.choice((16, 32, 128, 512)),
            "pin": pin,
        }
        options |= {"effective_batch": size * ranks * chance.choice((1, 2, 4))}
        options |= (
            {"stock": True}
            if zero and has_defaults and pin["method"] == "full" and chance.random() < 0.5
            else {}
        )
        cases.append(
            Case(f"offload-{number}-{kind}", {"model_type": kind, **ARCHITECTURES[task][kind]}, options)
        )
    return cases


def _options(task: str, chance: random.Random) -> dict[str, Any]:
    def pick(**weights: int) -> str:
        return chance.choices(list(weights), list(weights.values()))[0].replace("_", "-")

    card, ranks = chance.choice(CARDS), chance.choice((1, 1, 1, 1, 2, 2, 3, 4, 8))
    has_bf16, is_causal = card not in ("t4", "v100"), task == "causal-lm"
    method = pick(full=10, lora=5, qlora=4, head=1, prompt=is_causal)
    zero = chance.choice((0, 0, 0, 0, 1, 2, 2, 3, 3)) if method in ("full", "lora") else 0
    precision = pick(
        fp32=2, fp16=1 if has_bf16 else 5, bf16=5 if has_bf16 else 0, pure_bf16=has_bf16 and not zero
    )
    offload = pick(none=4, optimizer=3, all=2 if zero == 3 else 0, nvme=zero == 3) if zero else "none"
    size = chance.choice((1, 2, 3, 4, 8))
    pin = {
        "method": method,
        "precision": precision,
        "batch_size": size,
        "checkpointing": "off" if method == "head" else pick(off=5, full=3, partial=1, offload=1),
        "optimizer": "adamw" if zero else pick(adamw=4, adamw_8bit=2, adafactor=1),
        "zero": zero,
        "offload": offload,
        "pin_memory": "off" if offload == "none" else pick(on=1, off=1),
        "offload_percent": chance.choice((100, 50)) if (zero, offload) == (3, "optimizer") else 100,
        "sub_group": pick(fitted=2, large=zero == 3),
        "loss": pick(standard=3, chunked=is_causal),
        "tf32": pick(off=1, on=has_bf16 and precision == "fp32"),
        "autocast_cache": pick(on=4, off=precision in ("fp16", "bf16") and not zero),
        "allocator": pick(default=4, expandable=1),
    }
    if chance.random() < 0.2:
        pin["attention"] = "eager"
    lengths = (200, 512, 1000) if is_causal else (128, 384, 500)
    return {
        "task": task,
        "gpu": card,
        "gpus": ranks,
        "seq_len": chance.choice(lengths) if "image" not in task and "speech" not in task else None,
        "effective_batch": size * ranks * chance.choice((1, 2, 4)),
        "pin": pin,
    }
