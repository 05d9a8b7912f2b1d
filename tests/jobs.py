"""A ResolvedJob for tests of the search's parts."""

from contextlib import ExitStack

from autofit.api import calls
from autofit.api.call import Call
from autofit.search.program import Progress

# The helper processes are the session's, so nothing has to be closed.
_OPEN = ExitStack()


def resolved_job(model, **options):
    call = Call.of(model, {"effective_batch": 32, **options}, takes=("config",))
    return _OPEN.enter_context(calls.opened(call, Progress(), searches=True)).settle(call.job)
