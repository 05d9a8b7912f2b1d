"""`verify` under torchrun, as two machines on loopback."""

import json
import os
import subprocess
import sys

import pytest

import autofit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def export(tiny_gpt2, tmp_path_factory):
    options = {
        "device": "cpu",
        "nodes": 2,
        "ram": "2GB",
        "seq_len": 16,
        "effective_batch": 4,
        "batch_size": 2,
    }
    result = autofit.find(tiny_gpt2, **options, method="full", precision="fp32", fsdp="shard")
    return result.export(tmp_path_factory.mktemp("export"))


def test_one_machine_alone_is_told_the_command(export):
    with pytest.raises(autofit.AutofitError, match=r"torchrun --nnodes 2 .* -m autofit verify"):
        autofit.verify(export)


def test_both_machines_give_one_verdict(export, tmp_path):
    # They meet on a file, since torchrun's own store would listen on every interface.
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--local-addr=127.0.0.1"]
    command += [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={tmp_path / 'agents'}",
    ]
    command += ["-m", "autofit", "verify", str(export), "--json"]
    env = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    machines = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for _ in range(2)]
    first, second = (json.loads(machine.communicate()[0]) for machine in machines)
    assert [machine.returncode for machine in machines] == [0, 0]
    assert first["verified"] and first["budget"]["nodes"] == 2
    assert {"training", "save", "resume"} <= first["phases"].keys()
    assert first["ram_bytes"] == second["ram_bytes"] < first["budget"]["ram_bytes"]
