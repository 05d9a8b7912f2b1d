"""The dry run, under the CPU's rules, against real Trainer runs: the peak bytes of live tensors.

Each run loads, takes two optimizer steps, evaluates and saves. The profiler's memory events give its peak.
"""

import os
import statistics
import tempfile
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from checks import Check, at_most, conclude, parser_for
from processes import in_a_fork

from autofit.description import Description
from autofit.hardware.budget import Budget
from autofit.job import assignments, make_job
from autofit.plugin import Context
from autofit.process.server import import_all
from autofit.search.space import Space
from autofit.setup import Setup, Workload

SEQ_LEN, BATCH_SIZE, ACCUMULATION = 64, 2, 2
ENV = {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}

_SIZES = {"hidden_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 2000}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("causal-lm", {**_SIZES, "intermediate_size": 512, "num_key_value_heads": 2}),
    "gpt2": ("causal-lm", {**_SIZES, "max_position_embeddings": 128, "bos_token_id": 0, "eos_token_id": 0}),
    "bert": ("sequence-classification", {**_SIZES, "intermediate_size": 768}),
    "t5": ("seq2seq", {**_SIZES, "d_ff": 512, "d_kv": 48, "num_decoder_layers": 2}),
}
# A model, and the choices that differ from plain training.
CASES = (
    *MODELS,
    *(f"llama method={method}" for method in ("lora", "qlora", "prompt", "head")),
    "llama precision=bf16",
    "llama precision=pure-bf16",
    "llama precision=bf16 checkpointing=full autocast_cache=off",
    "llama batch_size=4",
    "llama optimizer=adamw-8bit",
    "llama optimizer=adafactor",
    "llama attention=eager",
    "llama loss=chunked",
    "gpt2 checkpointing=full",
    "gpt2 checkpointing=partial",
    "gpt2 method=lora checkpointing=full loss=chunked",
    "bert method=qlora",
    *(f"llama zero={stage}" for stage in (1, 2, 3)),
    *(f"llama zero={stage} offload=optimizer" for stage in (1, 2, 3)),
    "llama zero=3 offload=all",
    "llama zero=3 sub_group=large",
    "llama zero=2 offload=optimizer precision=bf16",
    "llama zero=3 precision=bf16",
    "gpt2 zero=3 method=lora checkpointing=full",
    "gpt2 zero=3 loss=chunked",
)


class Peaks(NamedTuple):
    real_bytes: int
    predicted_bytes: int

    @property
    def error(self) -> float:
        return self.predicted_bytes / self.real_bytes - 1


def settle(case: str, folder: Path) -> tuple[Workload, Setup]:
    from transformers import AutoConfig

    from autofit.predict.jobs import describe

    name, *pins = case.split()
    task, sizes = MODELS[name]
    AutoConfig.for_model(name, **sizes).save_pretrained(folder)
    options = {"task": task, "seq_len": SEQ_LEN, "effective_batch": BATCH_SIZE * ACCUMULATION}
    job = make_job(name, options | {"pin": {"batch_size": BATCH_SIZE} | assignments(pins, "case")})
    workload = Workload(model=str(folder), task=task, seq_len=0, has_weights=False)
    description = Description.model_validate(describe(job, workload, None))
    space = Space(Context(job, Budget(), description.facts, SEQ_LEN))
    return description.workload, space.setup(space.plain())


def predicted_peak(workload: Workload, setup: Setup) -> int:
    from autofit.predict.jobs import exact

    return int(exact(workload, setup, Budget())["figures"]["allocated_bytes"])


def real_peak(workload: Workload, setup: Setup, folder: Path) -> int:
    from torch import distributed
    from torch.profiler import ProfilerActivity, profile
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from autofit.builtin.assembly import Assembly
    from autofit.builtin.base import trainable_of
    from autofit.builtin.worst_case import for_steps, trainer_of
    from autofit.devices.cpu import Cpu

    if setup.deepspeed is not None:
        # gloo frees tensors on threads of its own, which the profiler misses. One rank has nothing to send.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    run = Assembly(trainable_of(workload), setup, Cpu(Budget()))
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        keywords: dict[str, Any] = {
            "most_micro_steps": None,
            "evaluation_batches": 1,
            "processing_class": None,
        }
        trainer_of(run, str(folder), [], lambda *_: None, **keywords, **for_steps(2, saves=True)).train()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(accumulate(event.nbytes() for event in events)))


def compare(case: str) -> Peaks:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        workload, setup = in_a_fork(settle, case, folder)
        return Peaks(
            in_a_fork(real_peak, workload, setup, folder), in_a_fork(predicted_peak, workload, setup)
        )


def main() -> Iterator[Check]:
    only = parser_for(__doc__).parse_args().only
    os.environ.update(ENV)
    models = [f"transformers.models.{name}.modeling_{name}" for name in MODELS]
    import_all(["deepspeed", "bitsandbytes", "peft", "transformers.trainer", "autofit.predict.jobs", *models])
    errors = []
    print(f"{'case':60} {'real bytes':>11} {'predicted':>11} {'error':>7}")
    for case in CASES:
        if only.search(case):
            peaks = compare(case)
            errors.append(abs(peaks.error))
            print(
                f"{case:60} {peaks.real_bytes:11,} {peaks.predicted_bytes:11,} {peaks.error:+7.2%}",
                flush=True,
            )
    if errors:
        yield at_most(f"median error of {len(errors)} cases", statistics.median(errors), 0.0005, ".3%")
        yield at_most("the worst error", max(errors), 0.005, ".3%")


if __name__ == "__main__":
    conclude(main())
