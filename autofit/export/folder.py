"""The files of an export, and how they are read again."""

import json
from importlib.resources import files
from pathlib import Path
from typing import Any

from autofit.configs.documents import read_document
from autofit.export.edits import ARGUMENTS as ARGUMENTS
from autofit.export.edits import DEEPSPEED as DEEPSPEED
from autofit.export.edits import PEFT as PEFT
from autofit.export.edits import with_edits
from autofit.export.recipe import loop_recipe_source, recipe_source, requirements
from autofit.export.stored import read_stored
from autofit.export.trust import check_trusted
from autofit.result import SearchResult
from autofit.setup import COMMAND_TASK

RESULT, SCRIPT, REPORT, ACCELERATE = "result.json", "train.py", "report.html", "accelerate_config.yaml"
RECIPE, REQUIREMENTS = "recipe.py", "requirements.txt"
EXPORT_FILES = (RESULT, ARGUMENTS, DEEPSPEED, PEFT, SCRIPT, RECIPE, REQUIREMENTS, REPORT, ACCELERATE)
SWEEP_FILES = ("sweep.json", "sweep.csv", "sweep.png")
COMPARISON_FILES = ("compare.json", "compare.csv", "compare.png")


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2) + "\n"


def recipe_files(result: SearchResult) -> dict[str, str]:
    """Every file of an export but the report."""
    texts = {RESULT: as_json(result.to_dict())}
    setup, budget = result.setup, result.budget
    if setup is None:
        return texts
    # DeepSpeed's config is inline, since a path would be looked up in the working directory.
    inline = {} if setup.deepspeed is None else {"deepspeed": setup.deepspeed}
    is_command = result.workload.task == COMMAND_TASK  # Then the files hold only what changes.
    output = {} if is_command else {"output_dir": "trained"}
    texts[ARGUMENTS] = as_json({**output, **setup.training, **inline})
    if not is_command:
        texts[SCRIPT] = files("autofit.export").joinpath("train.py.template").read_text("utf-8")
        texts[RECIPE], texts[REQUIREMENTS] = recipe_source(result), requirements(result)
    if setup.script and setup.hooks:
        texts[RECIPE] = loop_recipe_source(setup)
    if setup.deepspeed:
        texts[DEEPSPEED] = as_json(setup.deepspeed)
    if setup.peft:
        texts[PEFT] = as_json(setup.peft)
    if budget.world_size > 1 and not is_command:
        launch = {
            "compute_environment": "LOCAL_MACHINE",
            "distributed_type": "MULTI_GPU" if budget.on_gpu else "MULTI_CPU",
            "num_machines": budget.nodes,
            "num_processes": budget.world_size,
        }
        texts[ACCELERATE] = "".join(f"{key}: {value}\n" for key, value in launch.items())
    return texts


def read_export(folder: Path) -> SearchResult:
    """The stored result, with the Setup that the config files now describe, so that edits count."""
    result = read_stored(folder / RESULT, SearchResult)
    if (setup := result.setup) is None:
        return result
    result = result.replace(setup=with_edits(setup, folder, lambda file: read_document(file, "the export")))
    check_trusted(result, folder)
    return result
