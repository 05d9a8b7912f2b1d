"""An example that gets no verdict from its file, under the `-- COMMAND` line that the message gives for it.

Only the model, the tokenizer and the data are replaced, with the keys that name parts of them.
"""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

import frameworks
import needs
import yaml
from meter import metered

TEXT = "the cat sat on a warm red door " * 12
TURNS = [{"role": "user", "content": TEXT}, {"role": "assistant", "content": TEXT}]
PAIR = {"system": "", "prompt": TEXT, "input": TEXT, "chosen": TEXT, "rejected": TEXT[:40]}
# By Axolotl's key and value: its `type` of data, and a row of that.
AXOLOTL_DATA: dict[tuple[str, Any], tuple[str, dict[str, Any]]] = {
    ("rl", "dpo"): ("chatml.prompt_pairs", PAIR),
    ("rl", "kto"): ("llama3.ultra", {"prompt": TEXT, "completion": TEXT, "label": True}),
    ("rl", "orpo"): ("chat_template.argilla", {"prompt": TEXT, "chosen": TURNS, "rejected": TURNS}),
    ("reward_model", True): ("bradley_terry.chat_template", PAIR),
    ("process_reward_model", True): (
        "stepwise_supervised",
        {"prompt": TEXT, "completions": [TEXT], "labels": [True]},
    ),
}
LLAMAFACTORY_DATA = {"dpo": "dpo_en_demo", "rm": "dpo_en_demo", "kto": "kto_en_demo"}
OF_THEIR_MODEL = """model_type tokenizer_type tokenizer_config tokenizer_use_mistral_common revision_of_model tokens
    special_tokens eot_tokens cls_model_config trust_remote_code pretraining_dataset test_datasets streaming"""


def adapted(values: dict[str, Any], source: Path, folder: Path, layer: str) -> dict[str, Any]:
    values = {key: value for key, value in values.items() if key not in OF_THEIR_MODEL.split()}
    if values.get("deepspeed"):
        values["deepspeed"] = str(source / values["deepspeed"])
    for key in values.get("fsdp_config") or ():
        if key.endswith("layer_cls_to_wrap"):
            values["fsdp_config"][key] = layer
    if "base_model" not in values:
        data = LLAMAFACTORY_DATA.get(values.get("stage", ""), "alpaca_en_demo")
        data_keys = {"dataset": data, "dataset_dir": str(source / "data"), "template": "default"}
        return values | data_keys | {"model_name_or_path": "./model", "preprocessing_num_workers": 1}
    plain = "completion", {"text": TEXT * 2}
    kind, row = next((data for (key, word), data in AXOLOTL_DATA.items() if values.get(key) == word), plain)
    (folder / "rows.jsonl").write_text((json.dumps(row) + "\n") * 2000)
    data_keys = {"datasets": [{"path": "rows.jsonl", "type": kind, "split": "train"}], "dataset_num_proc": 1}
    return values | data_keys | {"base_model": "./model", "chat_template": "chatml"}


def estimate(
    reason: str, file: Path, source: Path, config: dict[str, Any], folder: Path, environments: Path
) -> dict[str, Any] | str:
    """The candidate as JSON, or the end of the error."""
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    values = yaml.safe_load(file.read_text())
    if values.keys() & {"use_ray", "ray_num_workers"}:
        return "not run, since Ray listens beyond loopback"
    if any("moe" in key or "expert" in key for key in values):
        config = config | {"model_type": "qwen3_moe", "num_experts": 8, "moe_intermediate_size": 128}
    kind = AutoModelForCausalLM._model_mapping[CONFIG_MAPPING[config["model_type"]]]
    more = {
        "vocab_size": needs.hub_tokenizer(folder / "model"),
        "architectures": [kind.__name__],
        "num_hidden_layers": 4,
    }
    (folder / "model/config.json").write_text(json.dumps(config | more))
    copy = folder / file.name
    copy.write_text(yaml.safe_dump(adapted(values, source, folder, kind._no_split_modules[0])))
    words = shlex.split(reason.split("`")[-2].replace(str(file), str(copy)))
    env = frameworks.variables(environments, "axolotl" if "base_model" in values else "llamafactory")
    ended = metered([sys.executable, "-m", *words[:2], "--json", *words[2:]], env, folder, poll_s=0.2)
    return json.loads(ended.output) if ended.output else ended.errors
