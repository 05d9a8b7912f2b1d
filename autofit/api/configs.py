"""The config files that a search answers with: copies of the user's own, and new ones for `--emit`."""

from functools import partial
from pathlib import Path
from typing import Any

from autofit.errors import BadInput
from autofit.export.folder import EXPORT_FILES
from autofit.formats import writing
from autofit.formats.files import FRAMEWORKS, Document, Files
from autofit.formats.framework import Framework
from autofit.result import FOLDER, FittedConfig, SearchResult
from autofit.search.resolved import ResolvedJob
from autofit.search.user_settings import Start, checking_command


def files_of(config: Any, arguments: Any) -> Files | None:
    if config and arguments is not None:
        raise BadInput("give config= or args=, not both")
    if arguments is not None:
        return Files.of(arguments)
    paths = config if isinstance(config, list | tuple) else [config]
    return Files.at([Path(str(path)) for path in paths]) if config else None


def frameworks_of(emit: Any) -> list[Framework]:
    names = emit if isinstance(emit, list | tuple) else str(emit or "").split(",")
    words = dict.fromkeys(filter(None, (str(name).strip().lower().replace("-", "") for name in names)))
    if unknown := words.keys() - FRAMEWORKS.keys():
        raise BadInput(f"--emit {min(unknown)} is unknown; it takes {', '.join(sorted(FRAMEWORKS))}")
    return [FRAMEWORKS[word] for word in words]


def copy_names(files: Files | None) -> dict[Document, str]:
    """The name in the export of each file that a search may change."""
    names: dict[Document, str] = {}
    others = [files.launcher, files.deepspeed and files.deepspeed[0]] if files else []
    for document in [*files.flat, *others] if files else ():
        if document and document.path and document not in names:
            name = document.path.name
            while name in (*EXPORT_FILES, *names.values(), *map(new_name, FRAMEWORKS.values())):
                name = f"fitted-{name}"
            names[document] = name
    return names


def new_name(framework: Framework) -> str:
    return f"{framework.name}.yaml"


def _key_in(files: Files, keys: tuple[str, ...]) -> str:
    return next((key for key in keys if key in files.keys), keys[0])


def fitted_config(start: Start, resolved: ResolvedJob, result: SearchResult) -> FittedConfig | None:
    """The files that train with the winner of this search. None where the settings came as an object."""
    setup, job, workload, framework = result.setup, resolved.job, resolved.workload, start.framework
    names = copy_names(start.files)
    if start.emit is None and not names:
        return None
    if setup is None or result.best is None:
        return FittedConfig(framework=framework.name)
    if start.emit is not None:
        values = writing.new_values(framework, setup, workload.model, workload.seq_len)
        text, name = writing.new_text(framework, values, resolved.budget.describe()), new_name(framework)
        command, changes = f"{framework.commands({})[0]} {FOLDER}/{name}", {}
        files, texts = [name], partial(lambda texts, _: texts, {name: text})
    else:
        config = start.config(resolved.space.context)
        assert start.files is not None and config is not None
        # What flags have changed of the job goes into the copy too.
        job_keys: dict[str, Any] = {}
        if job.seq_len != config.seq_len or config.is_uncut:
            job_keys[_key_in(start.files, framework.length_keys)] = job.seq_len
        if config.model != job.model and (config.model or framework.name):
            job_keys[_key_in(start.files, framework.model_keys)] = workload.model
        edits = writing.edits(start.files, config, setup, job_keys, resolved.budget.world_size)
        changes = {".".join(keys): value for found in edits.values() for keys, value in found.items()}
        command = writing.command(start.files, FOLDER, names)
        files, texts = list(names.values()), partial(writing.copies, start.files, edits, names)
    if (
        setup.deepspeed is not None
        and resolved.budget.world_size == 1
        and not (start.files and start.files.launcher)
    ):
        command = framework.alone_with_deepspeed.format(command)
    check = checking_command(job, command)
    return FittedConfig(
        framework=framework.name,
        best=result.best,
        files=files,
        changes=changes,
        command=command,
        check=check,
        texts=texts,
    )
