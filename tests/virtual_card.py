"""Call a function in a process that is on the virtual GPU, and takes it for a real one."""

import atexit
import functools
import os
import tempfile
from pathlib import Path

import pytest

from autofit.devices.virtual import card
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.process.payload import pack
from autofit.process.pool import Failure


def require():
    """Every test that needs the virtual GPU comes through here. .ci/run sets the variable, so none skips in CI."""
    if reason := card.why_unavailable():
        if os.environ.get("REQUIRE_VIRTUAL_GPU"):
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)


@functools.cache
def server():
    env = card.startup_environment() | card.card_environment(Budget(card=find_card("t4")))
    env["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent)
    started = ForkServer(env, ["torch", "torch._dynamo"], Deadline())
    atexit.register(started.close)
    return started


def on_card(function, name="t4", gpus=1, **env):
    require()
    folder = Path(tempfile.mkdtemp(dir=server().folder))
    env = card.card_environment(Budget(card=find_card(name), gpus=gpus), folder) | env
    answer = server().call("autofit.process.pool:run_once", pack(("virtual_card:call", (env, function))))
    assert not isinstance(answer, Failure), answer.reason
    return answer


def call(env, function):
    os.environ.update(env)
    return function()
