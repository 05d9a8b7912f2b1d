"""The config files that a search answers with: copies of the user's own, and new ones for `--emit`."""

import stat
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from autofit.configs import writing
from autofit.configs.data_source import DataSource
from autofit.configs.files import FRAMEWORKS, ConfigFile, Files
from autofit.configs.framework import Framework
from autofit.configs.redaction import redacted, secret_keys
from autofit.configs.values import key_name
from autofit.errors import BadInput
from autofit.export.folder import EXPORT_FILES
from autofit.job import Job
from autofit.programs.model import ModelProgram
from autofit.programs.user_settings import checking_command
from autofit.result import FOLDER, Candidate, FittedConfig, SearchResult
from autofit.search.program import ResolvedJob
from autofit.search.recipes import RATE
from autofit.setup import Setup

_HUB_TOKENS = ("hub_token", "hf_token", "hf_hub_token", "token", "use_auth_token", "push_to_hub_token")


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


def copy_names(files: Files | None) -> dict[ConfigFile, str]:
    """The name in the export of each file that a search may change."""
    names: dict[ConfigFile, str] = {}
    others = [files.launcher, files.deepspeed and files.deepspeed[0]] if files else []
    for document in [*files.flat, *others] if files else ():
        if document and document.path and document not in names:
            name = document.path.name
            while name in (*EXPORT_FILES, *names.values(), *new_names(FRAMEWORKS.values())):
                name = f"fitted-{name}"
            names[document] = name
    return names


def new_names(frameworks: Iterable[Framework]) -> list[str]:
    return [name for framework in frameworks for name in (framework.file_name, *framework.data_files)]


def check_expressible(resolved: ResolvedJob) -> None:
    """Refuse, before the search, a job that the framework's file could not hold."""
    if not isinstance(resolved.program, ModelProgram):
        return
    settings = resolved.program.settings
    framework, adapter = settings.framework, resolved.workload.adapter
    if settings.emit is not None:
        framework.data_keys(_data_source(framework, resolved), Path())
    if not (adapter and framework.name and (settings.emit or copy_names(settings.files))):
        return
    if framework.adapter_key is None:
        raise BadInput(
            f"a config of {framework.title} cannot go on from the adapter {adapter}, and would start a new one; "
            "train it with autofit's train.py, use --emit axolotl or llamafactory, or merge the adapter first"
        )


def _data_source(framework: Framework, resolved: ResolvedJob) -> DataSource | None:
    data, profile = resolved.program.data, resolved.description.data
    if profile is None:
        return None
    source = DataSource.of(data, profile.column, framework.title, scores_all=resolved.job.loss_on == "all")
    if profile.split and resolved.job.seq_len is None:
        length = resolved.workload.seq_len
        raise source.refusal(f"it may cut the texts of over {length} tokens, which autofit splits")
    return source


def _key_in(files: Files, keys: tuple[str, ...]) -> str:
    return next((key for key in keys if key in files.keys), keys[0])


def with_fitted(asked: Job, resolved: ResolvedJob, result: SearchResult) -> SearchResult:
    """With the files that train with the winner of this search, and those for each other row."""
    own = _fitted(asked, resolved, result.setup, result.best)
    rows = [row.replace(config=_fitted(asked, resolved, row.setup, None)) for row in result.rows]
    return result.replace(configs=[own] if own else [], rows=rows)


def _fitted(
    asked: Job, resolved: ResolvedJob, setup: Setup | None, best: Candidate | None
) -> FittedConfig | None:
    """None where the settings came as an object."""
    if not isinstance(resolved.program, ModelProgram):
        return None
    settings = resolved.program.settings
    job, workload, framework = resolved.job, resolved.workload, settings.framework
    names = copy_names(settings.files)
    if settings.emit is None and not names:
        return None
    if setup is None:
        return FittedConfig(framework=framework.name)
    # What flags have changed of the job goes into the file too.
    job_keys: dict[str, Any] = {}
    if framework.adapter_key and workload.adapter:
        job_keys[framework.adapter_key] = workload.adapter
    config = settings.config(resolved.space.context)
    if settings.emit is not None:
        values = writing.new_values(framework, setup, workload.model, workload.seq_len) | job_keys
        if config and settings.files and settings.files.flat:
            values |= framework.schedule_keys(
                settings.files.other_arguments | config.setup.training | {RATE: values[RATE]}
            )
        source = _data_source(framework, resolved)
        texts = partial(writing.new_files, framework, values, resolved.budget.describe(), source)
        command, changes = f"{framework.commands({})[0]} {FOLDER}/{framework.file_name}", {}
        files, to_do = list(texts(Path())), [] if source else ["Name your data at the end of the file."]
    else:
        assert settings.files is not None and config is not None
        if config.adapter and job.adapter == config.adapter:
            job_keys.clear()
        if asked.seq_len != config.seq_len or config.is_uncut:
            job_keys[_key_in(settings.files, framework.length_keys)] = asked.seq_len
        if asked.target_len and asked.target_len != config.target_len:
            job_keys["max_target_length"] = asked.target_len
        if config.model != job.model and (config.model or framework.name):
            job_keys[_key_in(settings.files, framework.model_keys)] = workload.model
        edits = writing.edits(settings.files, config, setup, job_keys, resolved.budget.world_size)
        changes = {
            ".".join(keys): redacted(value) for found in edits.values() for keys, value in found.items()
        }
        command = writing.command(settings.files, FOLDER, names)
        files, texts = list(names.values()), partial(writing.copies, settings.files, edits, names)
        to_do = list(_secrets_to_pass(names))
    is_launched = resolved.budget.world_size > 1 or (settings.files and settings.files.launcher)
    if setup.deepspeed is not None and not is_launched:
        command = framework.alone_with_deepspeed.format(command)
    paths = {name: document.path for document, name in names.items() if document.path and name in files}
    return FittedConfig(
        framework=framework.name,
        best=best,
        files=files,
        changes=changes,
        command=command,
        check=checking_command(job, command),
        to_do=to_do,
        texts=texts,
        modes={name: stat.S_IMODE(path.stat().st_mode) for name, path in paths.items()},
    )


def _secrets_to_pass(documents: Iterable[ConfigFile]) -> Iterator[str]:
    for key in dict.fromkeys(key for document in documents for key in secret_keys(document.values)):
        name = key.rpartition(".")[2]
        if key_name(name) in _HUB_TOKENS:
            how = "Run `hf auth login`, or set HF_TOKEN"
        elif key.startswith("env."):
            how = f"Set {name} in your shell"
        else:
            how = "Pass it on the command line or in the environment, or put it back in the copy"
        yield f"{key} holds a secret, and is left out. {how}."
