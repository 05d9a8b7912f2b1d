"""Read a result.json or a sweep.json back as the document that was written."""

import json
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from autofit.data.limits import TOO_DEEP, nests_too_deeply
from autofit.errors import BadInput
from autofit.export.migration import migrated
from autofit.export.writing import finish_pending
from autofit.result import SCHEMA, Document

Stored = TypeVar("Stored", bound=Document)


def read_stored(path: Path, kind: type[Stored]) -> Stored:
    folder = path.parent
    try:
        finish_pending(folder)
    except OSError as error:
        raise BadInput(f"{folder} was left half replaced, and cannot be written: {error.strerror}") from None
    if not path.is_file():
        raise BadInput(f"{folder} is not an export: it has no {path.name}")
    try:
        stored = dict(json.loads(path.read_bytes()))
        if nests_too_deeply(stored):
            raise RecursionError
    except RecursionError:
        raise BadInput(f"{path}: {TOO_DEEP}") from None
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"{path} cannot be read: {error}") from None
    if not isinstance(schema := stored.get("schema"), int) or schema > SCHEMA:
        raise BadInput(f"{path} has schema {schema}, and this autofit reads up to {SCHEMA}; upgrade it")
    try:
        document = kind.model_validate(migrated(stored))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise BadInput(f"{path} is damaged at {place}: {problem['msg']}") from None
    # Only whoever opens the export can allow the model's own code.
    return document.replace(workload=document.workload.replace(trust_remote_code=False))
