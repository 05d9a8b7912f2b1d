import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import model_configs
import pytest

from autofit.explain import advice
from autofit.hardware.machine import Gpu, probe
from autofit.hardware.resolve import resolve
from autofit.job import Job
from autofit.result import Candidate
from autofit.search.program import ResolvedJob
from autofit.sizes import GIB

pytestmark = pytest.mark.slow

JOBS = {
    "too long": (
        ["--gpu", "t4", "--vram", "2.5GB", "--seq-len", 4096, "--zero", 0],
        {"--seq-len", "--vram"},
    ),
    "method": (["--gpu", "3090", "--vram", "1.5GB", "--seq-len", 128, "--zero", 0], {"--method", "--vram"}),
    "ram": (["--gpu", "3090", "--ram", "2GB", "--seq-len", 128], {"--ram"}),
}


@pytest.mark.parametrize(("flags", "expected"), JOBS.values(), ids=JOBS)
def test_each_piece_of_advice_fits_as_typed(command, tmp_path_factory, flags, expected):
    model = model_configs.write("deep", tmp_path_factory.getbasetemp())
    job = [model, "--job", "job.yaml", "--json", *flags]
    pins = {
        "method": "full",
        "precision": "fp32",
        "checkpointing": "full",
        "optimizer": "adamw",
        "loss": "standard",
    }
    Path("job.yaml").write_text(json.dumps({**pins, "offload": "none", "set": {"num_hidden_layers": 2}}))
    refused = command(*job)
    first, *advice = json.loads(refused.out)["advice"]
    assert refused.status == 1
    assert "over the limit" in first
    assert expected <= {line.split()[0] for line in advice}
    for line in advice:
        assert command(*job, *shlex.split(line.partition(":")[0])).status == 0, line


@pytest.mark.parametrize(("needs_gib", "is_named"), [(8, True), (20, False)])
def test_a_process_is_named_where_it_alone_keeps_a_recipe_from_fitting(needs_gib, is_named):
    sizes = {"total_bytes": 15 * GIB, "free_bytes": 3 * GIB}
    gpu = Gpu(uuid="GPU-0", name="Tesla T4", capability=(7, 5), other_users=("ollama (pid 7)",), **sizes)
    job, machine = Job(model="m"), probe().replace(gpus=(gpu,))
    target = resolve(job, machine, runs_trials=True)
    resolved = ResolvedJob(SimpleNamespace(machine=machine), job, target, None, None)
    held = advice._held_by_others(resolved, Candidate(recipe={}, vram_bytes=needs_gib * GIB, ram_bytes=1))
    assert held == ("the 12.0 GB of VRAM held by ollama (pid 7)" if is_named else None)
