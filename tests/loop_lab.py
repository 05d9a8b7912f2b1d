"""Trials of a script in forks of one process on the virtual GPU, which saves each its imports and its sandbox."""

import atexit
import os
import runpy
import sys
import time
from pathlib import Path
from unittest import mock

import virtual_card

from autofit.hooks import startup
from autofit.inject import intercept
from autofit.inject.plan import Plan
from autofit.inject.sandbox.seal import Seal
from autofit.trial.launchers import CommandLauncher


def main(_):
    from autofit.inject.observe import loops, rest
    from autofit.inject.observe.settings import SettingsFinder

    startup.mark(os.environ[startup.MARK_VARIABLE])
    rest._STEPS_S = 0.3
    plan, endings = Plan.read(), []
    folder, *sys.orig_argv = os.environ["LAB_COMMAND"].split("\n")
    os.chdir(folder)
    sys.argv = sys.orig_argv[1:]
    with mock.patch.object(atexit, "register", endings.append):
        loops.install(plan, SettingsFinder(), Seal(plan), time.monotonic())
    intercept.install(plan.changes)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
    for ending in endings:
        ending()
    sys.exit(hasattr(sys, "last_value"))


class _Lasting:
    def __init__(self, server):
        self.pid, self.folder, self.call = server.pid, server.folder, server.call

    def close(self):
        pass


class ForkedLauncher(CommandLauncher):
    """It counts its starts."""

    starts = 0

    def __init__(self, workload, deadline):
        virtual_card.require()
        self._workload, self.server = workload, _Lasting(virtual_card.server())

    def _start(self, sandbox, command, env, log):
        ForkedLauncher.starts += 1
        env = {name: value for name, value in env.items() if value is not None}
        env["LAB_COMMAND"] = "\n".join([str(Path.cwd()), *command])
        return self.server.call("autofit.process.children:fork", "loop_lab:main", "", env, log)


def judged(function, script, *words, **options):
    """What `autofit.find` or `autofit.estimate` says of the script, which is written to the working folder."""
    Path("train.py").write_text(script)
    ForkedLauncher.starts = 0
    with mock.patch("autofit.api.calls.CommandLauncher", ForkedLauncher):
        options = {"gpu": "t4", "device": "virtual", "verbose": False} | options
        return function(command=[sys.executable, "train.py", *words], **options)
