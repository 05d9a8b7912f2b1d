import errno
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest

from autofit import cache


@pytest.fixture(autouse=True)
def empty(monkeypatch, tmp_path):
    monkeypatch.setenv("AUTOFIT_CACHE", str(tmp_path))


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-3], lambda text: text.replace(b"123", b"124"), lambda _: b"\xff\0"]
)
def test_a_damaged_entry_is_a_miss(tmp_path, damage):
    cache.remember("key", {"bytes": 123})
    assert cache.recall("key") == {"bytes": 123}
    entry = tmp_path / "dry-runs" / "key"
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.recall("key") is None


def test_readers_see_whole_entries_while_others_write():
    values = [[number] * 5000 for number in range(4)]
    cache.remember("key", values[0])
    with ThreadPoolExecutor(4) as pool:
        seen = list(
            pool.map(lambda n: cache.remember("key", values[n % 4]) or cache.recall("key"), range(60))
        )
    assert all(value in values for value in seen)


def test_a_cache_that_cannot_be_written_still_works(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("AUTOFIT_CACHE", str(tmp_path / "file"))
    cache.remember("other", 1)
    assert cache.recall("other") == 1


def test_another_library_version_is_another_key(monkeypatch):
    before = cache.key_of("job")
    monkeypatch.setattr(cache, "library_versions", lambda: {"torch": "99"})
    monkeypatch.setattr(cache, "_software", cache._software.__wrapped__)
    assert cache.key_of("job") != before


def test_on_a_full_disk_entries_are_still_read_and_work_goes_elsewhere(monkeypatch, tmp_path):
    cache.remember("old", 1)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=0))
    monkeypatch.setattr("os.fdopen", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    cache.remember("new", 2)
    assert (cache.recall("old"), cache.recall("new")) == (1, None)
    assert [path.name for path in (tmp_path / "dry-runs").iterdir()] == ["old"]
    assert not cache.cache_folder("virtual-gpu").is_relative_to(tmp_path)
