"""A virtual GPU that does not build skips its tests, but fails them in CI."""

import shutil
import subprocess
import sys

import pytest
import virtual_card


@pytest.mark.skipif(sys.platform != "linux", reason="the virtual GPU and .ci/run need Linux")
@pytest.mark.parametrize(("in_ci", "ending"), [(False, pytest.skip), (True, pytest.fail)], ids=["here", "ci"])
def test_the_reason_is_given(in_ci, ending, repository, monkeypatch, tmp_path):
    monkeypatch.delenv("REQUIRE_VIRTUAL_GPU", raising=False)
    if in_ci:
        shutil.copytree(repository / ".ci", tmp_path / ".ci")
        (tmp_path / "check").write_text('printf %s "$REQUIRE_VIRTUAL_GPU"')
        monkeypatch.setenv(
            "REQUIRE_VIRTUAL_GPU", subprocess.check_output(["bash", tmp_path / ".ci/run"], text=True)
        )
    monkeypatch.setattr(virtual_card.card, "why_unavailable", lambda: "it does not build")
    # Both are caught, since a skip that got out would pass for this test's own.
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="it does not build") as ended:
        virtual_card.require()
    assert ended.type is ending.Exception
