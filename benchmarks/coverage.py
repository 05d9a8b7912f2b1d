"""Dry-run the default config of every image-text, causal-lm, masked-lm and seq2seq architecture in transformers.

python benchmarks/coverage.py [--only PATTERN] [--seq-len 128] [--layers N] [--limit-s 120]
"""

import argparse
import gc
import multiprocessing
import os
import re
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stdout
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

os.environ.update(DS_ACCELERATOR="cpu", TORCHDYNAMO_DISABLE="1", HF_HUB_OFFLINE="1")

import peft  # noqa: F401  Imported once here, rather than in every child.
import torch
import transformers
from transformers.models.auto import modeling_auto

from autofit.errors import Unsupported, first_line
from autofit.hardware.budget import Budget
from autofit.hardware.cards import find_card
from autofit.job import Job
from autofit.predict import jobs
from autofit.programs import image_sizing, loading, trainer  # noqa: F401
from autofit.programs.base import program_of
from autofit.programs.model_config import config_at_depth, load_config, position_limit
from autofit.programs.tasks import get_task, takes_images
from autofit.setup import Setup, Workload
from autofit.sizes import GIB, format_size

ARCHITECTURES = {
    "image-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "causal-lm": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked-lm": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
TARGET_SHARE = 0.95
_REFUSALS = ("BadInput: transformers has no",)
MAX_PIXELS = 224 * 224
LONGEST_OWN_LENGTH = 4096
SETUP = Setup(training={"per_device_train_batch_size": 1, "per_device_eval_batch_size": 1})
# A child that really allocated a model's weights fails, rather than taking the machine with it.
ADDRESS_SPACE_BYTES = 12 * GIB


class Outcome(NamedTuple):
    # estimate; text where images cannot be sized, so that it is one for text alone; failed; or
    # unbuilt where transformers itself cannot build the default config.
    status: str
    detail: str
    ram_bytes: int = 0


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
) -> Outcome:
    if layers:  # Some configs tie other keys to their depth. Those run whole.
        outcome = attempt_at(task, model_type, seq_len, layers, folder, verbose=False)
        if outcome.status in ("estimate", "text"):
            return outcome._replace(detail=f"{outcome.detail}, cut to {layers} layers")
        if outcome.detail.startswith(_REFUSALS):
            return outcome
    outcome = attempt_at(task, model_type, seq_len, None, folder, verbose)
    if outcome.status == "failed" and task == "masked-lm":  # Some train only at their config's own length.
        return attempt_at(task, model_type, LONGEST_OWN_LENGTH, None, folder, verbose)
    return outcome


def attempt_at(
    task: str, model_type: str, seq_len: int, layers: int | None, folder: str, verbose: bool
) -> Outcome:
    workload = Workload(model=folder, task=task, seq_len=seq_len, has_weights=False)
    try:
        config = completed(transformers.AutoConfig.for_model(model_type))
        config = shallow(config, layers) if layers else config
        config.save_pretrained(folder)
        with torch.device("meta"):
            model = getattr(transformers, get_task(task).auto_class).from_config(config)
        if with_fitting_rope(config, model):
            config.save_pretrained(folder)
    except Exception as error:
        return Outcome("unbuilt", first_line(error))
    card, status = find_card("A100 80GB"), "estimate"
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
            workload = program_of(workload).describe(job, None).workload
        except Unsupported:  # As the command does, where no flag asks for images.
            if verbose:
                traceback.print_exc(limit=-7)
            task, status = "causal-lm", "text"
            workload = program_of(workload).describe(job.replace(task=task, max_pixels=None), None).workload
        figures = jobs.exact(workload, SETUP, Budget(card=card, gpu=card.name))["figures"]
    except Exception as error:
        if verbose:
            traceback.print_exc(limit=-7)
        return Outcome("failed", first_line(error))
    return Outcome(status, f"{format_size(figures['vram_bytes'])} as {task}")


def _child(pipe: Connection, *arguments: object) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE_BYTES, ADDRESS_SPACE_BYTES))
    with redirect_stdout(None):  # Trainer prints its metrics.
        outcome = attempt(*arguments)
    pipe.send(outcome._replace(ram_bytes=1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


def in_child(task: str, model_type: str, options: argparse.Namespace) -> Outcome:
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (theirs, task, model_type, options.seq_len, options.layers, folder, options.verbose)
        child = context.Process(target=_child, args=arguments)
        child.start()
        theirs.close()
        try:
            if ours.poll(options.limit_s):
                return ours.recv()
            return Outcome("failed", f"the dry run took more than {options.limit_s:g} s")
        except EOFError:
            child.join()
            return Outcome("failed", f"the process died with code {child.exitcode}")
        finally:
            child.kill()
            child.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a regular expression, searched for in task/model_type")
    parser.add_argument("--seq-len", type=int, default=128)
    parser.add_argument(
        "--layers", type=int, help="cut each model to this depth, which is several times quicker"
    )
    parser.add_argument("--limit-s", type=float, default=120, help="for each architecture")
    parser.add_argument("--verbose", action="store_true", help="show the tracebacks of failures")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        # What a first dry run imports, no child has to.
        attempt("causal-lm", "llama", options.seq_len, 1, folder, options.verbose)
    gc.freeze()
    counts: dict[str, Counter[str]] = {task: Counter() for task in ARCHITECTURES}
    for task, names in ARCHITECTURES.items():
        for name in (name for name in names if re.search(options.only, f"{task}/{name}")):
            start = time.monotonic()
            status, detail, ram_bytes = in_child(task, name, options)
            counts[task][status] += 1
            cost = f"{time.monotonic() - start:5.1f} s {ram_bytes / GIB:4.1f} GiB RAM"
            print(f"{task + '/' + name:42} {status:8} {cost}  {detail}", flush=True)
    counts["all"] = total = sum(counts.values(), Counter())
    print(f"\ntransformers {transformers.__version__}, {options.seq_len} tokens, fp32, batch size 1")
    for task, count in counts.items():
        if built := count.total() - count["unbuilt"]:
            share = f"{built - count['failed']} of {built} ({1 - count['failed'] / built:.1%})"
            print(
                f"{task:10} {share} give an estimate, {count['text']} for text alone; {count['unbuilt']} more do not build"
            )
    return int(total["failed"] > (1 - TARGET_SHARE) * (total.total() - total["unbuilt"]))


if __name__ == "__main__":
    sys.exit(main())
