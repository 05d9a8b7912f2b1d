"""Each file that --emit writes, trained by its own framework on the virtual card, beside the figure stated for it.

    python benchmarks/emitted.py ENVIRONMENTS MODELS [--only REGEX]

ENVIRONMENTS is the folder of frameworks.py. MODELS has a folder with a config.json for each model below.
DeepSpeed is left out, since the frameworks do not install it.
"""

import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import frameworks
import needs
import on_card
import yaml
from checks import Check, Skipped, at_least, at_most, conclude, parser_for

import autofit
from autofit.result import FOLDER
from autofit.sizes import GIB

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "lora": ("Qwen2.5-1.5B", {"method": "lora", "seq_len": 2048, "vram": "12GB"}),
    "full": ("Llama-3.2-1B", {"method": "full", "seq_len": 1024}),
    "qlora": ("Llama-3.2-3B", {"method": "qlora", "seq_len": 2048, "vram": "12GB"}),
}


def data_keys(framework: str, folder: Path, seq_len: int, samples: int) -> dict[str, Any]:
    """Samples a few tokens short of the length, and unequal, so that batches are padded."""
    file = folder / "train.jsonl"
    rows = [{"prompt_text": " a", "text": " a" * (seq_len - 4 - index % 2)} for index in range(samples)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    columns = {"prompt": "prompt_text", "response": "text", "query": None}
    (folder / "dataset_info.json").write_text(
        json.dumps({"own": {"file_name": file.name, "columns": columns}})
    )
    return {
        "trl": {"dataset_name": None, "datasets": [{"path": "json", "data_files": str(file)}]},
        "axolotl": {"datasets": [{"path": str(file), "type": "completion"}], "dataset_num_proc": 1},
        "llamafactory": {"dataset": "own", "dataset_dir": str(folder), "template": "empty"},
    }[framework]


def checks(
    name: str, framework: str, env: dict[str, str], config: Path, options: dict[str, Any]
) -> Iterator[Check]:
    with tempfile.TemporaryDirectory() as temporary:
        folder, model = Path(temporary), Path(temporary, "model")
        needs.hub_tokenizer(model)  # Any tokenizer does, since the virtual card computes nothing.
        shutil.copy(config, model / "config.json")
        (model / "model.safetensors").touch()
        result = autofit.find(
            model, gpu="4090", effective_batch=8, zero=0, emit=framework, out=folder / "out", **options
        )
        best, (emitted,) = result.best, result.configs
        file = folder / "out" / emitted.files[0]
        keys = data_keys(framework, folder, result.workload.seq_len, 24) | {"max_steps": 2}
        file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | keys))
        command = emitted.command.replace(FOLDER, "out").split()
        run = on_card.train(command, folder, env | {"HF_HUB_OFFLINE": "1"}, result.budget)
    vram_bytes = run.reserved_bytes + best.context_bytes
    print(
        f"{name}: {best.label}, batch {best.recipe['batch_size']}: stated {best.vram_bytes / GIB:.2f} GB, took {vram_bytes / GIB:.2f}"
    )
    yield at_most(
        f"{name}: error in allocated bytes", abs(best.allocated_bytes / run.allocated_bytes - 1), 0.01, ".1%"
    )
    yield at_least(f"{name}: stated VRAM over what it took", best.vram_bytes / vram_bytes, 0.99, ".1%")
    yield at_most(f"{name}: stated VRAM over what it took", best.vram_bytes / vram_bytes, 1.07, ".1%")


def main() -> Iterator[Check | Skipped]:
    parser = parser_for(__doc__)
    parser.add_argument("environments", type=Path)
    parser.add_argument("models", type=Path)
    arguments = parser.parse_args()
    needs.virtual_gpu()
    for case, (model, options) in CASES.items():
        for framework in ("trl", "axolotl", "llamafactory"):
            if arguments.only.search(name := f"{framework} {case}"):
                try:
                    env = frameworks.variables(arguments.environments, framework)
                    yield from checks(name, framework, env, arguments.models / model / "config.json", options)
                except Skipped as skipped:
                    yield skipped


if __name__ == "__main__":
    conclude(main())
