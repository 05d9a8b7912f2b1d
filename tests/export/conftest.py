import runpy
import sys
from pathlib import Path

import pytest
import tiny_models

from autofit.export.folder import EXPORT_FILES, recipe_files
from autofit.export.writing import write_files
from autofit.hardware.budget import Budget
from autofit.result import Candidate, SearchResult
from autofit.setup import Setup, Workload


@pytest.fixture
def train(tmp_path, monkeypatch, capsys):
    """Runs the script of an export that was fitted with no data. Returns its exit status and its output."""
    monkeypatch.chdir(tmp_path)

    def run(*flags, task="causal-lm", peft=None, data=None, model_arguments=None, ram_bytes=None, **settings):
        if not Path("out").exists():
            if not (model := tmp_path / "model").exists():
                tiny_models.save(task, model)
            training = {
                "use_cpu": True,
                "per_device_train_batch_size": 4,
                "learning_rate": 0.01,
                "report_to": [],
                **settings,
            }
            result = SearchResult(
                budget=Budget(ram_bytes=ram_bytes),
                workload=Workload(model=str(model), task=task, seq_len=16, loss_on="assistant"),
                best=Candidate(recipe={}),
                candidates=[],
                parameters=30_000,
                setup=Setup(training=training, peft=peft, model=model_arguments or {}),
            )
            write_files(Path("out"), recipe_files(result), EXPORT_FILES)
        data = data or tiny_models.write_data(task, tmp_path)
        monkeypatch.setattr(sys, "argv", ["train.py", "--data", str(data), *map(str, flags)])
        status = 0
        try:
            runpy.run_path("out/train.py", run_name="__main__")
        except SystemExit as ended:
            status = ended.code
        return status, " ".join("".join(capsys.readouterr()).split())

    return run
