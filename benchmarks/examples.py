"""How many of the examples that Axolotl and LLaMA-Factory publish get a verdict, and whether each is read rightly.

    python benchmarks/examples.py SOURCE… [--commands ENVIRONMENTS]

A SOURCE is an unpacked source distribution of either. Every example that trains on text is estimated, with a small
model in place of its own, since most of theirs are gated and the settings decide whether there is a verdict.
With --commands, an example that gets none from its file is run by its framework, on the virtual card.
"""

import json
import random
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import example_commands
import frameworks
import needs
import yaml
from checks import Check, at_least, at_most, conclude, parser_for
from processes import shared_helpers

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
OUTCOMES = ("verdict", "verdict by command", "no verdict", "misread", "crashed")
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


def compared(recipe: dict[str, Any], length: int, wanted: dict[str, Any], outcome: str) -> tuple[str, str]:
    found = {
        "batch": recipe["batch_size"],
        "length": length,
        "method": recipe["method"],
        "zero": recipe["zero"],
        "fsdp": recipe.get("fsdp", "off") != "off",
    }
    return (outcome, str(found)) if found == wanted else ("misread", f"{found}, not {wanted}")


def judge(file: Path, values: dict[str, Any], source: Path, environments: Path | None) -> tuple[str, str]:
    is_sharded = any(values.get(key) for key in ("deepspeed", "fsdp", "fsdp_config"))
    kind = next((kind for word, kind in TYPES.items() if word in str(values)), "llama")
    config = MODEL | {"model_type": kind}
    with tempfile.TemporaryDirectory() as name:
        (model := Path(name, "config.json")).write_text(json.dumps(config))
        try:
            result = autofit.estimate(model, config=file, gpu="A100-80GB", gpus=2 if is_sharded else 1)
        except autofit.BadInput as error:
            return "no verdict", str(error)
        except Exception as error:
            return "crashed", repr(error)
        if result.outcome != "unsupported":
            return compared(result.recipe, result.workload.seq_len, expected(values, source), "verdict")
        if environments is None:
            return "no verdict", result.reason.partition(". This runs")[0]
        answer = example_commands.estimate(result.reason, file, source, config, Path(name), environments)
    if isinstance(answer, str):
        # The lines that autofit quotes from the command's own log are indented.
        return "crashed" if re.search("^Traceback", answer, re.MULTILINE) else "no verdict", answer
    if answer.get("outcome") not in ("fits", "gpu_oom", "host_oom"):
        return "no verdict", str(answer.get("reason") or answer)
    # A command has no length to compare, since its data decides that.
    wanted = expected(values, source)
    return compared(answer["recipe"], wanted["length"], wanted, "verdict by command")


def examples(source: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in sorted((source / "examples").rglob("*.y*ml")):
        values = yaml.safe_load(file.read_text())
        trains = values.get("do_train") or {"base_model", "micro_batch_size"} <= values.keys()
        if trains and not values.keys() & NOT_TEXT and "archived" not in file.parts:
            yield file, values


def main() -> Iterator[Check]:
    parser = parser_for(__doc__)
    parser.add_argument("sources", nargs="+", type=Path)
    parser.add_argument("--commands", type=Path, metavar="ENVIRONMENTS", help="the folder of frameworks.py")
    parser.add_argument("--sample", type=int, metavar="COUNT", help="only so many, drawn with a fixed seed")
    arguments = parser.parse_args()
    if arguments.commands:
        needs.virtual_gpu()
        needs.hub_model(needs.SMALL_MODEL)
        for framework in ("axolotl", "llamafactory"):
            frameworks.variables(arguments.commands, framework)
    found = [(source.absolute(), *one) for source in arguments.sources for one in examples(source.absolute())]
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    with shared_helpers():
        for source, file, values in random.Random(0).sample(found, len(found))[: arguments.sample]:
            if arguments.only.search(name := f"{source.name}/{file.relative_to(source / 'examples')}"):
                outcome, detail = judge(file, values, source, arguments.commands)
                print(f"{name}: {outcome}: {detail}", flush=True)
                counts[source.name][outcome] += 1
    for name, count in sorted(counts.items()):
        print(f"{name}:", ", ".join(f"{count[outcome]} {outcome}" for outcome in OUTCOMES))
    if total := sum(counts.values(), Counter()):
        yield at_most("examples that were misread", total["misread"], 0)
        yield at_most("examples on which autofit crashed", total["crashed"], 0)
        share = (total["verdict"] + total["verdict by command"]) / total.total()
        yield at_least("examples with a verdict", share, 0.45 if arguments.commands else 0.33, ".0%")


if __name__ == "__main__":
    conclude(main())
