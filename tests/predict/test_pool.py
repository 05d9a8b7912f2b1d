"""Workers that a call leaves free start on what will be asked next."""

from contextlib import closing

from autofit.process.deadline import Deadline
from autofit.process.fork_server import ForkServer
from autofit.process.payload import pack
from autofit.process.pool import Failure


def test_spare_work_is_not_waited_for_and_is_done_once(tmp_path):
    gate, log = tmp_path / "gate", tmp_path / "log"
    slow = pack(("os:system", (f"echo started >> {log}; until [ -e {gate} ]; do sleep 0.01; done",)))
    with closing(ForkServer({}, [], Deadline())) as server:

        def run(needed, spare):
            return server.call("autofit.process.pool:run_all", needed, 2, spare)

        assert run({"sum": pack(("operator:add", (1, 2)))}, {"slow": slow}) == {"sum": 3}
        assert run({"bad": pack(("builtins:int", ("x",)))}, {"slow": slow}).keys() == {"bad"}
        gate.touch()
        assert run({"slow": slow}, {}) == {"slow": 0}
        assert isinstance(run({"exit": pack(("os:_exit", (3,)))}, {})["exit"], Failure)
    assert log.read_text() == "started\n"
