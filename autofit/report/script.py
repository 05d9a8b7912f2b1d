"""How a user's own script gets the winning recipe."""

from collections.abc import Iterator
from pathlib import Path

from autofit.devices.base import MMAP_THRESHOLD_BYTES
from autofit.export.folder import RESULT
from autofit.report.stock_script import needs_launcher, stock_script
from autofit.result import SearchResult
from autofit.search.recipes import code_of
from autofit.setup import Setup, Workload
from autofit.tasks import get_task


def heading(result: SearchResult) -> str:
    text = "For TRL's DPOTrainer" if result.workload.task == "dpo" else "For a script of your own"
    if _is_stock(result):
        return text
    *others, last = _lacking(result, result.setup or Setup())
    return f"{text} (the JSON lacks {', '.join(others)}{' and ' if others else ''}{last})"


def _cuts(workload: Workload) -> str:
    cuts = [f"samples to {workload.seq_len}"] if get_task(workload.task).has_length else []
    if workload.target_len:
        cuts.append(f"targets to {workload.target_len}")
    return f"Cut {' and '.join(cuts)} tokens." if cuts else ""


def _is_stock(result: SearchResult) -> bool:
    """A model that is loaded already gets its dtype from recipe.py."""
    return result.setup is not None and result.setup.stock and not result.workload.in_memory


def own_script(result: SearchResult, folder: str) -> list[str]:
    """Lines of Python that make `model` and `args`, from the working directory."""
    if _is_stock(result):
        return list(stock_script(result, folder))
    given = "model" if result.workload.in_memory else ""
    if result.workload.task == "embedding":  # No stock Trainer has its loss.
        loaded = f"autofit.load({folder!r}{given and ', model'})"
        return ["import autofit", f"trainer = {loaded}.best.trainer(train_dataset=data)"]
    if folder == "." or Path(folder).resolve() == Path.cwd():
        first = "import recipe"
    else:
        first = f"import sys; sys.path.insert(0, {folder!r}); import recipe"
    # An export of an earlier release has no recipe.py. The page's folder is ".", wherever it is written.
    if folder != "." and Path(folder, RESULT).exists() and not Path(folder, "recipe.py").exists():
        first = f"import autofit; recipe = autofit.load({folder!r}).best"
    if cuts := _cuts(result.workload):
        first += f"  # {cuts}"
    return [first, f"model, args = recipe.load_model({given}), recipe.training_arguments()"]


def remarks(result: SearchResult) -> Iterator[str]:
    """The sentences that follow those lines."""
    budget = result.budget
    machines = "--standalone" if budget.nodes == 1 else f"--nnodes {budget.nodes}"
    start = f"Start it with `torchrun {machines} --nproc-per-node {budget.gpus}`."
    if ((result.setup and result.setup.peft) or {}).get("modules_to_save"):
        # transformers would load the adapter with the base model's config, and so with its number of classes.
        yield "For `pipeline`, save it with model.merge_and_unload().save_pretrained(DIR)."
    if not _is_stock(result):
        if budget.nodes > 1:  # On one machine recipe.py starts the processes itself.
            yield start
        return
    if cuts := _cuts(result.workload):
        yield f"{cuts} Pad each batch only to its longest sample."
    yield from (f"{hint[:1].upper()}{hint[1:]}." for hint in result.by_hand)
    if needs_launcher(result):
        yield start
    if not budget.on_gpu:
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
    if result.budget.on_gpu and result.budget.world_size == 1:
        yield "the limit to one card"
    if needs_launcher(result):
        yield "a launcher for DeepSpeed" if setup.deepspeed is not None else "a launcher"
