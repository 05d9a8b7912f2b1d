"""`autofit doctor`: this machine, its libraries, and each strategy's options on it."""

from collections.abc import Iterator
from contextlib import closing

from rich.console import RenderableType

from autofit.api.card_test import CardTest, Peaks, run_card_test
from autofit.cache import LIBRARIES, library_versions
from autofit.cache_folder import cache_folder
from autofit.cli.invocation import Invocation
from autofit.devices.virtual import card
from autofit.facts import ModelFacts
from autofit.hardware.machine import probe
from autofit.hardware.resolve import resolve
from autofit.job import Job
from autofit.plugin import Context
from autofit.process.deadline import Deadline
from autofit.registry import registry
from autofit.report.live import showing_progress
from autofit.report.text import emit, indented, line, stdout, table_of
from autofit.result import SCHEMA
from autofit.sizes import format_size
from autofit.trial.launchers import ForkLauncher
from autofit.trial.runner import Runner

# A model that takes every technique, so that only the machine can be the reason for a refusal.
_WILLING = ModelFacts(
    supports_checkpointing=True,
    checkpointing_keywords=("every_n_layers", "offload"),
    attention_kernels=("eager", "sdpa", "flash"),
    task="causal-lm",
    peft_task="CAUSAL_LM",
    has_layers=True,
    grouped_heads=True,
    only_attends=True,
    model_type="llama",
    expert_share=0.9,
)
_CONSTANTS = {
    "context_bytes": "CUDA context",
    "half_tflops": "16-bit products, TFLOPS",
    "fp32_tflops": "fp32 products, TFLOPS",
    "tf32_tflops": "TF32 products, TFLOPS",
    "memory_gbs": "memory, GB/s",
    "pinned_gbs": "bus to pinned RAM, GB/s",
    "pageable_gbs": "bus to other RAM, GB/s",
    "workspace_share": "cuDNN's workspace, share",
}


def examine(invocation: Invocation, tests: bool = False) -> int:
    """Returns the exit status, which is 1 if a test has failed."""
    machine, job = probe(), Job(model="")
    target = resolve(job, machine, runs_trials=True)
    context = Context(job, target.budget, _WILLING)
    offered = [(one.key, option) for one in registry().strategies.values() for option in one.options(context)]
    needed = {"torch", "transformers", *(name for _, option in offered for name in option.needs)}
    with showing_progress() as progress, closing(Runner(ForkLauncher(target, Deadline()), 60)) as runner:
        progress.status("Importing the libraries")
        broken = runner.broken_modules(sorted(needed))
        failures = [runner.why_unusable(), broken.get("torch"), broken.get("transformers")]
    problems = [*filter(None, failures), *machine.dropped_gpus]
    problems += [f"strategy {name} does not load: {reason}" for name, reason in registry().broken.items()]
    strategies: dict[str, dict[str, str | None]] = {}
    for key, option in offered:
        reason = option.unavailable or next((broken[name] for name in option.needs if name in broken), None)
        strategies.setdefault(key, {})[str(option.value)] = reason
    versions, no_virtual_gpu = dict.fromkeys(LIBRARIES) | library_versions(), card.why_unavailable()
    with showing_progress() as progress:
        test = run_card_test(machine, progress) if tests else None
    status = int(test is not None and any(case.outcome == "failed" for case in test.cases))
    if invocation.as_json:
        # A test's report is sent to others, so it names no card by its id and nobody's processes.
        private = {"gpus": {"__all__": {"uuid", "other_users", "nvlinks", "no_p2p_with"}}} if test else None
        report = {
            "schema": SCHEMA,
            "machine": machine.model_dump(mode="json", exclude=private),
            "libraries": versions,
        }
        report |= {"test": test.model_dump(mode="json")} if test else {}
        report["virtual_gpu"] = {"available": no_virtual_gpu is None, "reason": no_virtual_gpu}
        invocation.document = {**report, "strategies": strategies, "problems": problems}
        return status
    gpus = [
        f"{gpu.name}, {format_size(gpu.free_bytes)} free of {format_size(gpu.total_bytes)}, "
        f"compute capability {gpu.capability[0]}.{gpu.capability[1]}"
        + ("; unified memory, shared with the CPU" if gpu.unified_memory else "")
        + "".join(f"; used by {user}" for user in gpu.other_users)
        for gpu in machine.gpus
    ]
    rows = [["GPU", text] for text in gpus or ["none: trials run on the CPU, and cards are predicted"]]
    rows += [
        ["CPU", f"{machine.cpu_name}, {machine.cores} cores, {'native' if machine.cpu_bf16 else 'no'} bf16"],
        ["RAM", f"{format_size(machine.ram_free_bytes)} free of {format_size(machine.ram_total_bytes)}"],
        ["virtual GPU", no_virtual_gpu or "available: --device virtual"],
        ["C++ compiler", "found" if machine.compiler else "none: no partial or NVMe offload"],
        ["libraries", ", ".join(f"{name} {version or 'missing'}" for name, version in versions.items())],
        ["cache", str(cache_folder(""))],
    ]
    emit(stdout(), table_of(["this machine", ""], rows, left=(0, 1)), "")
    rows, refused = [], []
    for key, reasons in strategies.items():
        rows.append([key, ", ".join(value for value, reason in reasons.items() if reason is None)])
        refused += [indented(f"{key}={value}: {reason}") for value, reason in reasons.items() if reason]
    emit(stdout(), table_of(["strategy", "can run here"], rows, left=(0, 1)))
    emit(stdout(), line("\nCannot run here:"), *refused)
    emit(stdout(), *(line(f"Problem: {problem}", "bold red") for problem in problems))
    emit(stdout(), *(_test_lines(test) if test else ()))
    return status


def _test_lines(test: CardTest) -> Iterator[RenderableType]:
    if test.skipped:
        yield line(f"\nNothing was tested, since {test.skipped}.")
        return

    def figure(name: str, value: float | None) -> str:
        return (
            "–"
            if value is None
            else format_size(int(value))
            if name.endswith("bytes")
            else f"{value:,.{int(value < 100)}f}"
        )

    def tensors(peaks: Peaks | None) -> str:
        return figure("bytes", peaks.allocated_bytes if peaks else None)

    rows = [
        [
            _CONSTANTS[one.name],
            figure(one.name, one.predicted),
            figure(one.name, one.measured),
            "yes" if one.kept else "no",
        ]
        for one in test.constants
    ]
    yield from ("", table_of([test.card or "", "predicted", "measured", "kept"], rows), "")
    rows = [
        [case.name, *map(tensors, (case.predicted, case.virtual, case.measured)), case.outcome]
        for case in test.cases
    ]
    yield table_of(["peak of tensors in", "dry run", "virtual GPU", "measured", ""], rows)
    yield ""
    for case in (case for case in test.cases if case.reason):
        yield line(
            f"{case.outcome.capitalize()}, {case.name}: {case.reason}.",
            "bold red" if case.outcome == "failed" else "",
        )
    yield from map(line, test.notes)
    if any(one.measured is not None and not one.kept for one in test.constants):
        yield line("No rate is kept, since some are far from this card's. It may be busy, or emulated.")
    yield line("Predictions on this machine now use the constants that were kept.")
    yield line("For a report to send in: autofit doctor --test --json > report.json")
