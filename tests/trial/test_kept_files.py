"""What trials leave in the cache: logs, and the virtual GPU's library."""

import os
import shutil

import pytest
import virtual_card

from autofit.cache_folder import cache_folder
from autofit.devices.virtual import library
from autofit.trial import log


def test_only_the_latest_logs_are_kept(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOFIT_CACHE", str(tmp_path))
    monkeypatch.setattr(log, "KEPT_LOGS", 3)
    for number in range(5):
        os.utime(log.keep(f"error {number}"), (number, number))
    assert sorted(kept.read_text() for kept in (tmp_path / "logs").iterdir()) == [
        "error 2",
        "error 3",
        "error 4",
    ]


def flip(path):
    path.write_bytes(bytes([path.read_bytes()[0] ^ 1]) + path.read_bytes()[1:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / library.CUDA, 5000),
        lambda folder: flip(folder / library.NVML),
        lambda folder: (folder / "libcuda.so").unlink(),
        lambda folder: (folder / library.NVML).unlink() or (folder / library.NVML).mkdir(),
        lambda folder: shutil.rmtree(folder) or folder.touch(),
    ],
)
def test_a_damaged_library_is_made_again(monkeypatch, tmp_path, damage):
    virtual_card.require()
    whole, builds = library.build(cache_folder("virtual-gpu")), []

    def compiled(_, staging):
        builds.append(shutil.copytree(whole, staging, symlinks=True, dirs_exist_ok=True))

    monkeypatch.setattr(library, "_compile", compiled)
    damage(library.build(tmp_path))
    folder = library.build(tmp_path)
    assert (library.build(tmp_path), len(builds)) == (folder, 2)
    for name in (library.CUDA, library.NVML, "libcuda.so"):
        assert (folder / name).read_bytes() == (whole / name).read_bytes()
