import io
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny_models
import virtual_card

from autofit.process.fork_server import ForkServer

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")


@pytest.fixture
def gpu():
    """The options that put a test on this machine's card, or else on a virtual one."""
    from autofit.hardware.machine import probe

    if probe().gpus:
        return {"device": "cuda"}
    virtual_card.require()
    return {"device": "virtual", "gpu": "t4"}


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    """One empty cache for the whole session, so that tests share dry runs and never touch the user's."""
    os.environ["AUTOFIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def shared_servers():
    """Importing torch takes longer than most tests, so in-process calls share their helper processes."""
    servers = {}

    class Lasting(ForkServer):
        def close(self):
            if self.busy:  # A reply is still on its way, so it is of no use to the next test.
                ForkServer.close(self)

        def call(self, function, *args):
            self.busy = True
            reply = super().call(function, *args)
            self.busy = False
            return reply

    def lasting(env, preload, deadline):
        if not preload:  # That of a command imports nothing.
            return ForkServer(env, preload, deadline)
        key = repr((env, preload, os.environ.get("PYTHONPATH")))
        if key not in servers or not servers[key].folder.exists():
            servers[key] = Lasting(env, preload, deadline)
        servers[key].busy, servers[key].deadline = False, deadline
        return servers[key]

    with pytest.MonkeyPatch.context() as patch:
        for module in ("autofit.predict.helper", "autofit.trial.launchers"):
            patch.setattr(f"{module}.ForkServer", lasting)
        yield
    for server in servers.values():
        ForkServer.close(server)


@pytest.fixture(autouse=True)
def own_environment():
    """Training sets variables, as it would in a user's process."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def forked_whole_run(monkeypatch):
    """A new interpreter takes ten seconds to import torch, and matters only where its RAM does."""
    monkeypatch.setattr("autofit.trial.launchers.ForkLauncher.fresh_modes", ())


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
    return tiny_models.save("causal-lm", tmp_path_factory.mktemp("models") / "tiny-gpt2")


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Run the command line in this process, from an empty folder."""
    import signal

    from autofit.cli.main import main

    def run(*arguments):
        out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
        monkeypatch.setattr(sys, "argv", ["autofit", *map(str, arguments)])
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
            main()
        out, err = (stream.buffer.getvalue().decode() for stream in (out, err))
        return SimpleNamespace(status=ended.value.code, out=out, err=err, words=" ".join(out.split()))

    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("AUTOFIT_DEBUG", raising=False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return run


@pytest.fixture
def benchmark_module(monkeypatch, repository):
    """Imports a module of benchmarks/, where the scripts import each other by their bare names."""
    monkeypatch.syspath_prepend(repository / "benchmarks")
    return import_module


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parent.parent
