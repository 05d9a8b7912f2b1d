"""Other estimators beside the dry run, on the published runs that each can answer.

    python benchmarks/alternatives.py DATA/measurements/runs.jsonl --models DATA

Each is compared with peak allocated bytes. One that is not installed is skipped.
"""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

from accuracy import predict_row
from checks import Check, Skipped, at_most, conclude
from published import PublishedRun
from scores import Pair, Row, chosen_rows, errors, measured, own_stdout, percentiles, row_parser, spread

from autofit.models import loading
from autofit.setup import Setup
from autofit.sizes import MIB

FITCHECK_OPTIMIZERS = {"adamw_torch": "adamw", "paged_adamw_8bit": "adam8bit", "adam_8bit": "adam8bit"}


def fp32_model(run: PublishedRun) -> Any:
    return loading.skeleton(run.workload, Setup(), run.config)


def is_full_adam(row: Row) -> bool:
    return row.get("method") == "full" and "adam" in row["optimizer"] and "8bit" not in row["optimizer"]


def by_accelerate(run: PublishedRun) -> float | None:
    """The "Training using Adam" column of `accelerate estimate-memory`."""
    from accelerate.commands.estimate import estimate_training_usage
    from accelerate.utils import calculate_maximum_sizes

    if not is_full_adam(run.row) or run.row["zero_stage"]:
        return None
    size_bytes, _ = calculate_maximum_sizes(fp32_model(run))
    dtype = "float32" if run.setup.model["dtype"] == "float32" else "float16"
    return max(estimate_training_usage(size_bytes, dtype).values())


def by_deepspeed(run: PublishedRun) -> float | None:
    """estimate_zero2_model_states_mem_needs and its stage 3 twin, which leave out activations."""
    from deepspeed.runtime.zero import stage3, stage_1_and_2

    row = run.row
    if not is_full_adam(row) or row["zero_stage"] < 2:
        return None
    # Its own count tells tensors apart by address, and on the meta device they all have the same.
    model = fp32_model(run)
    total = model.num_parameters()
    largest = max(sum(p.numel() for p in module.parameters(recurse=False)) for module in model.modules())
    shared = {"num_gpus_per_node": row["gpu_count"], "cpu_offload": "optimizer" in row["offload"]}
    if row["zero_stage"] == 2:
        return stage_1_and_2.estimate_zero2_model_states_mem_needs(total, **shared)[1]
    estimate = stage3.estimate_zero3_model_states_mem_needs
    return estimate(total, largest, cpu_offload_params="param" in row["offload"], **shared)[1]


def by_fitcheck(run: PublishedRun) -> float | None:
    """Its total less its overhead term, which stands for the CUDA context and fragmentation."""
    import fitcheck
    from fitcheck import config_parser

    row, lora = run.row, run.row.get("lora") or {}
    if row["task"] != "causal_lm" or row["zero_stage"] or row["optimizer"] not in FITCHECK_OPTIMIZERS:
        return None
    # It asks the Hub for the config and the number of parameters. Both are at hand.
    file, count = Path(run.workload.model, "config.json"), fp32_model(run).num_parameters()
    training = fitcheck.TrainingConfig(
        precision=row["weights_dtype"],
        quantization="none" if row["quantization"] == "none" else "nf4",
        double_quant=row["quantization"].endswith("double"),
        optimizer=FITCHECK_OPTIMIZERS[row["optimizer"]],
        optimizer_dtype="fp32" if lora else row["weights_dtype"],
        batch_size=row["batch_size"],
        seq_len=row["seq_len"],
        lora_rank=lora.get("r"),
        grad_checkpoint=row["checkpointing"],
        flash_attn=row.get("attention") != "eager",
        **({"lora_targets": lora["targets"]} if lora else {}),
    )
    with mock.patch.multiple(
        config_parser,
        hf_hub_download=lambda **_: file,
        _reported_param_count=lambda *_: count,
        _hub_token=lambda: None,
    ):
        try:
            model = fitcheck.fetch_model_config(file.parent.name)
            report = fitcheck.estimate(
                model, training, fitcheck.get_gpu(vram_mib=run.budget.vram_bytes // MIB)
            )
        except ValueError:  # It refuses models that are not shaped like Llama.
            return None
    return (report.total_mib - report.overhead_mib) * MIB


# By the name of the module that each needs.
ESTIMATORS: dict[str, tuple[str, Callable[[PublishedRun], float | None]]] = {
    "accelerate": ("accelerate", by_accelerate),
    "deepspeed": ("deepspeed", by_deepspeed),
    "fitcheck": ("fitcheck-llm", by_fitcheck),
}


def main() -> Iterator[Check | Skipped]:
    options = row_parser(__doc__).parse_args()
    rows = [
        row for row in chosen_rows(options) if measured(row, "allocated_bytes") and row.get("quality") != "C"
    ]
    print(f"{'rows, median error, 90th percentile':40}{'the estimator':>22}{'autofit':>22}", flush=True)
    for module, (package, estimate) in ESTIMATORS.items():
        if find_spec(module) is None:
            yield Skipped(f"{package} is not installed (pip install {package})")
            continue
        other: list[Pair] = []
        ours: list[Pair] = []
        with own_stdout():
            for row in rows:
                if (answer := estimate(PublishedRun(row, options.models))) is not None:
                    other.append((row, {"run": row["run"], "allocated_bytes": answer}))
                    ours.append((row, {"run": row["run"], **predict_row(row, options.models, options.cache)}))
        for source in [None, *sorted({str(row.get("source_name")) for row, _ in ours})]:
            sides = (
                [pair for pair in side if source in (None, str(pair[0].get("source_name")))]
                for side in (other, ours)
            )
            columns = "".join(f"{spread(errors(side, 'allocated_bytes')):>22}" for side in sides)
            print(f"{f'  {source}' if source else package:40}{columns}", flush=True)
        if ours:
            own, others = (percentiles(errors(side, "allocated_bytes")) for side in (ours, other))
            yield at_most(f"autofit's median error, held to that of {package}", own[0], others[0], ".2%")
            yield at_most(f"autofit's 90th percentile, held to that of {package}", own[1], others[1], ".2%")


if __name__ == "__main__":
    conclude(main())
