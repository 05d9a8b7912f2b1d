"""How a user's own script gets the winning recipe."""

from collections.abc import Iterator
from pathlib import Path

from autofit.devices.base import MMAP_THRESHOLD_BYTES
from autofit.export.folder import RESULT
from autofit.report.stock_script import needs_launcher, stock_script
from autofit.result import SearchResult
from autofit.search.space import code_of
from autofit.setup import Setup
from autofit.tasks import get_task


def heading(result: SearchResult) -> str:
    workload = result.workload
    has_length = get_task(workload.task).has_length
    cuts = [f"samples cut to {workload.seq_len} tokens"] if has_length else []
    if workload.target_len:
        cuts.append(f"targets {'' if cuts else 'cut '}to {workload.target_len}")
    whose = "TRL's DPOTrainer in " if workload.task == "dpo" else ""
    return f"For {whose}a script of your own" + (f", with {' and '.join(cuts)}" if cuts else "")


def own_script(result: SearchResult, folder: str) -> list[str]:
    """Lines of Python that make `model` and `args`, from the working directory."""
    if result.setup is not None and result.setup.stock:
        return list(stock_script(result, folder))
    if result.workload.task == "embedding":  # No stock Trainer has its loss.
        return ["import autofit", f"trainer = autofit.load({folder!r}).best.trainer(train_dataset=data)"]
    if folder == "." or Path(folder).resolve() == Path.cwd():
        first = "import recipe"
    else:
        first = f"import sys; sys.path.insert(0, {folder!r}); import recipe"
    # An export of an earlier release has no recipe.py. The page's folder is ".", wherever it is written.
    if folder != "." and Path(folder, RESULT).exists() and not Path(folder, "recipe.py").exists():
        first = f"import autofit; recipe = autofit.load({folder!r}).best"
    return [first, "model, args = recipe.load_model(), recipe.training_arguments()"]


def remarks(result: SearchResult) -> Iterator[str]:
    """The sentences that follow those lines."""
    setup, budget = result.setup or Setup(), result.budget
    launcher = f"torchrun --standalone --nproc-per-node {budget.gpus}"
    if budget.nodes > 1:
        launcher = f"torchrun --nnodes {budget.nodes} --nproc-per-node {budget.gpus}"
    if not setup.stock:
        *others, last = _lacking(result, setup)
        yield f"The JSON files alone lack {', '.join(others)}{' and ' if others else ''}{last}."
    elif get_task(result.workload.task).has_length:
        yield "Pad each batch to its longest sample, as a stock collator does."
    if setup.stock:
        yield from (f"{hint[:1].upper()}{hint[1:]}." for hint in result.by_hand)
    if budget.world_size > 1 or (setup.stock and needs_launcher(result)):
        yield f"Start it with `{launcher}`."
    if setup.stock and not budget.on_gpu:
        yield f"Set MALLOC_MMAP_THRESHOLD_={MMAP_THRESHOLD_BYTES} before Python starts."


def _lacking(result: SearchResult, setup: Setup) -> Iterator[str]:
    yield "the dtype"
    if quantization := setup.model.get("quantization_config"):
        yield f"{8 if quantization.get('load_in_8bit') else 4}-bit loading"
    if setup.model.get("attn_implementation", "sdpa") != "sdpa":
        yield "the attention kernel"
    if result.workload.adapter:
        yield "the adapter's weights"
    yield from code_of(setup)
    if result.workload.task == "embedding":
        yield "the contrastive loss"
    elif not setup.counts_labels and setup.grad_accum > 1 and result.workload.task != "dpo":
        yield "the averaging of micro-batches"
    if setup.deepspeed is not None and result.budget.world_size == 1:
        yield "a launcher for DeepSpeed"
