"""A Case for tests of the search's parts."""

from autofit.dryrun.predictor import Predictor
from autofit.hardware.machine import probe
from autofit.job import make_job
from autofit.process.deadline import Deadline
from autofit.search.case import Case, Subject
from autofit.setup import Workload
from autofit.workload.source import locate


def case_of(model, **options):
    source = locate(str(model))
    workload = Workload(model=source.name, task="", seq_len=0, has_weights=source.has_weights)
    subject = Subject(Predictor(source, Deadline()), probe(), workload)
    return Case.of(subject, make_job(str(model), {"effective_batch": 32, **options}))
