"""A ResolvedJob for tests of the search's parts."""

from autofit.hardware.machine import probe
from autofit.job import make_job
from autofit.predict.predictor import Predictor
from autofit.process.deadline import Deadline
from autofit.search.resolved import ResolvedJob, Session
from autofit.setup import Workload
from autofit.source import locate


def resolved_job(model, **options):
    source = locate(str(model))
    workload = Workload(model=source.name, task="", seq_len=0, has_weights=source.has_weights)
    session = Session(Predictor(source, Deadline()), probe(), workload)
    return ResolvedJob.of(session, make_job(str(model), {"effective_batch": 32, **options}))
