"""How many of the examples that Axolotl and LLaMA-Factory publish get a verdict, and whether each is read rightly.

    python benchmarks/examples.py SOURCE…

A SOURCE is an unpacked source distribution of either. Every example that trains on text is estimated, with a small
model in place of its own, since most of theirs are gated and the settings decide whether there is a verdict.
"""

import argparse
import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import yaml

import autofit

MODEL = {
    "dtype": "bfloat16",
    **{"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64},
    **{
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": 512,
        "max_position_embeddings": 2**20,
    },
}
# A file with one of these words needs a model of that type. Any other gets a Llama.
TYPES = {"output_router_logits": "mixtral", "Gemma3DecoderLayer": "gemma3_text", "Qwen2DecoderLayer": "qwen2"}
NOT_SUPERVISED = {"rl", "reward_model", "process_reward_model"}
NOT_TEXT = {"processor_type", "image_max_pixels"}


def expected(values: dict[str, Any], source: Path) -> dict[str, Any]:
    """The batch, the length, the method and the sharding, read from the file without autofit's readers."""
    zero = (
        json.loads((source / values["deepspeed"]).read_text())["zero_optimization"]["stage"]
        if values.get("deepspeed")
        else 0
    )
    if "base_model" in values:
        batch, length, method = (
            values["micro_batch_size"],
            values["sequence_len"],
            values.get("adapter") or "full",
        )
    else:
        batch, length = values.get("per_device_train_batch_size", 8), values["cutoff_len"]
        method = values["finetuning_type"]
        method = "qlora" if method == "lora" and values.get("quantization_bit") == 4 else method
    fsdp = bool(values.get("fsdp") or values.get("fsdp_config"))
    return {"batch": batch, "length": length, "method": method, "zero": zero, "fsdp": fsdp}


def judge(file: Path, values: dict[str, Any], source: Path, model: Path) -> tuple[str, str]:
    is_sharded = any(values.get(key) for key in ("deepspeed", "fsdp", "fsdp_config"))
    try:
        result = autofit.estimate(model, config=file, gpu="A100-80GB", gpus=2 if is_sharded else 1)
    except autofit.BadInput as error:
        return "no verdict", str(error)
    except Exception as error:
        return "crashed", repr(error)
    if result.outcome == "unsupported":
        return "no verdict", result.reason.partition(". This runs")[0]
    recipe, wanted = result.recipe, expected(values, source)
    found = {
        "batch": recipe["batch_size"],
        "length": result.workload.seq_len,
        "method": recipe["method"],
        "zero": recipe["zero"],
        "fsdp": recipe.get("fsdp", "off") != "off",
    }
    return ("verdict", result.label) if found == wanted else ("misread", f"{found}, not {wanted}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="+", type=Path)
    counts: Counter[tuple[str, str]] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "config.json")
        for source in parser.parse_args().sources:
            for file in sorted((source / "examples").rglob("*.y*ml")):
                values = yaml.safe_load(file.read_text())
                trains = values.get("do_train") or {"base_model", "micro_batch_size"} <= values.keys()
                if trains and not values.keys() & NOT_TEXT and "archived" not in file.parts:
                    name = str(file.relative_to(source / "examples"))
                    kind = next((kind for word, kind in TYPES.items() if word in str(values)), "llama")
                    model.write_text(json.dumps(MODEL | {"model_type": kind}))
                    outcome, detail = judge(file, values, source, model)
                    print(f"{source.name}/{name}: {outcome}: {detail[:200]}", flush=True)
                    is_sft = values.get("stage", "sft") in ("sft", "pt") and not any(
                        map(values.get, NOT_SUPERVISED)
                    )
                    counts.update((group, outcome) for group in (source.name, *["supervised"] * is_sft))
    for group in dict.fromkeys(group for group, _ in counts):
        print(
            f"{group}:",
            ", ".join(
                f"{counts[group, outcome]} {outcome}"
                for outcome in ("verdict", "no verdict", "misread", "crashed")
            ),
        )


if __name__ == "__main__":
    main()
