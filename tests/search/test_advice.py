import json
import shlex
from pathlib import Path

import model_configs
import pytest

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
