"""Dry-run the default config of every image-text, causal-lm, masked-lm and seq2seq architecture in transformers.

python benchmarks/coverage.py [--only REGEX] [--seq-len 128] [--layers N] [--limit-s 120] [--models FOLDER]

Each that gives an estimate also gets the search's coarse estimate, from its whole config.
With --models, each model in that folder gets a whole search by dry runs instead.
"""

import argparse
import gc
import os
import re
import resource
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1")

import peft  # noqa: F401  Imported once here, rather than in every child.
import torch
import transformers
from checks import Check, at_least, at_most, conclude, parser_for
from processes import in_a_fork, shared_helpers
from transformers.models.auto import modeling_auto

import autofit
from autofit.builtin.base import trainable_of
from autofit.errors import Unsupported, first_line
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.job import Job
from autofit.models.config import config_at_depth, load_config, position_limit
from autofit.predict import coarse, jobs
from autofit.samples import image_sizing  # noqa: F401
from autofit.setup import Setup, Workload
from autofit.sizes import GIB, format_size
from autofit.tasks import get_task, takes_images

ARCHITECTURES = {
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "causal-lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked-lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
_REFUSALS = ("BadInput: transformers has no",)
MAX_PIXELS = 224 * 224
LONGEST_OWN_LENGTH = 4096
SETUP = Setup(training={"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1})
BUDGET = Budget(card=find_card("A100 80GB"), gpu="A100 80GB")
# One method on a card that holds every model, which keeps a search short.
SEARCH_OPTIONS = {"gpu": "B200", "method": "lora", "precision": "bf16", "effective_batch": 2}
# A child that really allocated a model's weights fails, rather than taking the machine with it.
ADDRESS_SPACE_BYTES = 12 * GIB


class Outcome(NamedTuple):
    # estimate; text where images cannot be sized, so that it is one for text alone; failed; or
    # unbuilt where transformers itself cannot build the default config.
    status: str
    detail: str
    # Where the coarse estimate comes from: shallow models; the full depth, since its layers do not repeat;
    # the full depth as a fallback, since a shallow model failed; one sample, since a larger batch failed; or failed.
    coarse: str = ""


def completed(config: Any) -> Any:
    """Many default configs lack a value, or are of parts that do not fit together, unlike any checkpoint's."""
    text, vision = config.get_text_config(), getattr(config, "vision_config", None)
    usual = {"num_experts_per_tok": 2, "default_language": next(iter(getattr(text, "languages", ())), None)}
    usual |= (
        {"sliding_window": 512} if "sliding_attention" in (getattr(text, "layer_types", None) or ()) else {}
    )
    usual |= {"pad_token_id": 0} if config.is_encoder_decoder else {}
    for key, value in usual.items():
        owner = config if key == "pad_token_id" else text
        if getattr(owner, key, ...) is None:
            setattr(owner, key, value)
    if vision is None or text is config:
        return config
    if hasattr(vision, "out_hidden_size") and not hasattr(config, "projector_hidden_act"):
        vision.out_hidden_size = text.hidden_size
    for key, value in list(vars(config).items()):
        if re.fullmatch(r"image_token_(id|index)", key) and not (
            value is not None and 0 <= value < text.vocab_size
        ):
            setattr(config, key, text.vocab_size - 1)
    return config


def with_fitting_rope(config: Any, model: Any) -> bool:
    """Whether a default config's sections of the rotary frequencies had to be cut to their number."""
    for module in model.modules():
        sections, count = getattr(module, "mrope_section", None), len(getattr(module, "inv_freq", ()))
        if sections and count and sum(sections) != count:
            config.get_text_config().rope_parameters["mrope_section"] = [
                count - 2 * (count // 3),
                *[count // 3] * 2,
            ]
            return True
    return False


def shallow(config: Any, layers: int) -> Any:
    """The config with at most so many layers, in its text model and in its vision tower."""
    text = config if config.is_encoder_decoder else config.get_text_config()
    if (getattr(text, "num_hidden_layers", None) or 0) > layers:
        config = config_at_depth(config, text.num_hidden_layers, layers)
    vision = getattr(config, "vision_config", None)
    for key in ("num_hidden_layers", "depth"):
        if isinstance(getattr(vision, key, None), int):
            setattr(vision, key, min(getattr(vision, key), layers))
    return config


def attempt(
    task: str, model_type: str, seq_len: int, layers: int | None, folder: str, verbose: bool
) -> tuple[Outcome, Job | None]:
    if layers:  # Some configs tie other keys to their depth. Those run whole.
        outcome, job = attempt_at(task, model_type, seq_len, layers, folder, verbose=False)
        if job is not None:
            return outcome._replace(detail=f"{outcome.detail}, cut to {layers} layers"), job
        if outcome.detail.startswith(_REFUSALS):
            return outcome, job
    outcome, job = attempt_at(task, model_type, seq_len, None, folder, verbose)
    if outcome.status == "failed" and task == "masked-lm":  # Some train only at their config's own length.
        return attempt_at(task, model_type, LONGEST_OWN_LENGTH, None, folder, verbose)
    return outcome, job


def save_config(task: str, model_type: str, layers: int | None, folder: str) -> Any:
    config = completed(transformers.AutoConfig.for_model(model_type))
    config = shallow(config, layers) if layers else config
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, get_task(task).auto_class).from_config(config)
    if with_fitting_rope(config, model):
        config.save_pretrained(folder)
    return config


def attempt_at(
    task: str, model_type: str, seq_len: int, layers: int | None, folder: str, verbose: bool
) -> tuple[Outcome, Job | None]:
    """With the job that gave an estimate, if one did."""
    workload = Workload(model=folder, task=task, seq_len=seq_len, has_weights=False)
    try:
        config = save_config(task, model_type, layers, folder)
    except Exception as error:
        return Outcome("unbuilt", first_line(error)), None
    status = "estimate"
    try:
        limit, _ = position_limit(load_config(workload)) or (seq_len, "")
        # Both lists also have decoders that take audio or proteins, or only text. They train on text.
        is_text_only = task == "seq2seq" or (task == "image-text" and not takes_images(config))
        task = "causal-lm" if is_text_only and not config.is_encoder_decoder else task
        if task == "image-text" and config.is_encoder_decoder:  # As the command does.
            task, status = "seq2seq", "text"
        job = Job(model=folder, task=task, seq_len=min(seq_len, limit))
        job = job.replace(max_pixels=MAX_PIXELS if task == "image-text" else None)
        try:
            workload = trainable_of(workload).describe(job, None).workload
        except Unsupported:  # As the command does, where no flag asks for images.
            if verbose:
                traceback.print_exc(limit=-7)
            status, job = "text", job.replace(task="causal-lm", max_pixels=None)
            workload = trainable_of(workload).describe(job, None).workload
        figures = jobs.exact(workload, SETUP, BUDGET)["figures"]
    except Exception as error:
        if verbose:
            traceback.print_exc(limit=-7)
        return Outcome("failed", first_line(error)), None
    return Outcome(status, f"{format_size(figures['vram_bytes'])} as {job.task}"), job


def coarse_source(task: str, model_type: str, job: Job, verbose: bool) -> tuple[str, str]:
    """Outcome.coarse for the whole config, and the error behind it."""
    try:
        save_config(task, model_type, None, job.model)
        workload = Workload(model=job.model, task=task, seq_len=job.seq_len, has_weights=False)
        description = trainable_of(workload).describe(job, None)
        workload, facts = description.workload, description.facts
        with mock.patch.object(coarse, "estimate", wraps=coarse.estimate) as estimate:
            jobs.coarse_estimate(workload, SETUP, BUDGET, facts, [(1, 2), (2, 1)])
    except Exception as error:
        if verbose:
            traceback.print_exc(limit=-7)
        return "failed", f"; {first_line(error)}"
    if estimate.call_args.kwargs.get("one_sample"):
        return "one sample", ""
    if estimate.call_count > 1:
        return "fallback", ""
    return "shallow" if facts.coarse_depths else "full depth", ""


def _with_capped_memory(function: Callable[..., Any], *args: Any) -> Any:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
    return function(*args)


def outcome_of(task: str, model_type: str, options: argparse.Namespace) -> Outcome:
    def run(function: Callable[..., Any], *args: Any) -> Any:
        arguments = task, model_type, *args, options.verbose
        return in_a_fork(_with_capped_memory, function, *arguments, limit_s=options.limit_s)

    with tempfile.TemporaryDirectory() as folder:
        try:
            outcome, job = run(attempt, options.seq_len, options.layers, folder)
        except ChildProcessError as error:
            return Outcome("failed", str(error))
        if job is None:
            return outcome
        try:
            source, detail = run(coarse_source, job)
        except ChildProcessError as error:
            source, detail = "failed", f"; {error}"
    return Outcome(outcome.status, outcome.detail + detail, source)


def search_models(options: argparse.Namespace) -> Iterator[Check]:
    folders = (file.parent for file in sorted(options.models.glob("*/config.json")))
    models, failures = [folder for folder in folders if options.only.search(folder.name)], 0
    with shared_helpers():
        for model in models:
            start = time.monotonic()
            try:
                answer = autofit.find(
                    model, predict=True, seq_len=options.seq_len, **SEARCH_OPTIONS
                ).best.label
            except autofit.AutofitError as error:
                answer, failures = first_line(error), failures + 1
            print(f"{model.name:32} {time.monotonic() - start:5.1f} s  {answer}", flush=True)
    if models:
        yield at_most(f"of {len(models)} models, those with no winner", failures, 0)


def estimate_architectures(options: argparse.Namespace) -> Iterator[Check]:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        # What a first dry run imports, no child has to.
        attempt("causal-lm", "llama", options.seq_len, 1, folder, options.verbose)
    gc.freeze()
    counts: dict[str, Counter[str]] = {task: Counter() for task in ARCHITECTURES}
    sources: Counter[str] = Counter()
    for task, names in ARCHITECTURES.items():
        for name in (name for name in names if options.only.search(f"{task}/{name}")):
            start = time.monotonic()
            status, detail, source = outcome_of(task, name, options)
            counts[task][status] += 1
            sources[source] += 1
            print(
                f"{task + '/' + name:42} {status:8} {source:10} {time.monotonic() - start:5.1f} s  {detail}",
                flush=True,
            )
    counts["all"] = total = sum(counts.values(), Counter())
    print(f"\ntransformers {transformers.__version__}, {options.seq_len} tokens, fp32, batch size 1")
    for task, count in counts.items():
        if built := count.total() - count["unbuilt"]:
            share = f"{built - count['failed']} of {built} ({1 - count['failed'] / built:.1%})"
            print(
                f"{task:10} {share} give an estimate, {count['text']} for text alone; {count['unbuilt']} more do not build"
            )
    print(
        f"Coarse estimates: {sources['shallow']} by shallow models, {sources['full depth']} at full depth, "
        f"{sources['fallback']} at full depth after a shallow model failed, "
        f"and {sources['one sample']} with one sample after a larger batch failed"
    )
    if built := total.total() - total["unbuilt"]:
        yield at_least("architectures that give an estimate", 1 - total["failed"] / built, 0.95, ".1%")
        yield at_most("those of them that cannot be searched", sources["failed"], 0)


def main() -> Iterator[Check]:
    parser = parser_for(__doc__)
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument(
        "--layers", type=int, help="cut each model to this depth, which is several times quicker"
    )
    parser.add_argument("--limit-s", type=float, default=120, help="for each architecture")
    parser.add_argument("--verbose", action="store_true", help="show the tracebacks of failures")
    parser.add_argument("--models", type=Path, help="a folder of models, each with its config.json")
    options = parser.parse_args()
    return search_models(options) if options.models else estimate_architectures(options)


if __name__ == "__main__":
    conclude(main())
