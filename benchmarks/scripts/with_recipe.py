"""with_recipe.py EXPORT TASK [LINES]: a plain Trainer script, with stock collators and metrics.

It takes its model and its arguments from the export's recipe.py, or from the Python in the file LINES.
"""

import builtins
import json
import os
import sys
from pathlib import Path

export, task, *lines = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
real_import = builtins.__import__


def without_autofit(name, globals=None, *args, **kwargs):
    """The virtual GPU is part of autofit, so only its own modules may import it."""
    if name.startswith("autofit") and not (globals or {}).get("__name__", "").startswith("autofit"):
        raise ModuleNotFoundError(f"No module named {name!r}")
    return real_import(name, globals, *args, **kwargs)


builtins.__import__ = without_autofit
RUN = {"max_steps": 3, "output_dir": "out", "save_steps": 2, "eval_steps": 2, "disable_tqdm": True}
if lines:
    exec(Path(lines[0]).read_text(), made := {})
    model, args = made["model"], made["args"]
    vars(args).update(RUN)
else:
    sys.path.insert(0, export)
    import recipe

    model, args = recipe.load_model(), recipe.training_arguments(**RUN)

import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

workload = json.loads(Path(export, "result.json").read_text())["workload"]
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, unk_token="<pad>"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


def sample(index):
    """Two in three are as long as the recipe allows."""
    ids = torch.randint(5, 1000, (workload["seq_len"] - 7 * (index % 3 == 1),)).tolist()
    row = {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids}
    if task == "image-classification":
        return {"pixel_values": torch.rand(3, model.config.image_size, model.config.image_size), "labels": 1}
    if task == "seq2seq":
        return row | {"labels": [5] * (workload["target_len"] or len(ids))}
    return row | {
        "sequence-classification": {"labels": 1},
        "token-classification": {"labels": [1] * len(ids)},
    }.get(task, {})


def likeliest(outputs, labels):
    return (outputs[0] if isinstance(outputs, tuple) else outputs).argmax(-1)


def metrics(evaluation):
    return {"predicted": len(evaluation.predictions)}


collators = {
    "sequence-classification": transformers.DataCollatorWithPadding(tokenizer),
    "image-classification": transformers.default_data_collator,
}
args.eval_strategy = transformers.IntervalStrategy.STEPS
batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
scoring = {"compute_metrics": metrics, "preprocess_logits_for_metrics": likeliest}
trainer = transformers.Trainer(
    model=model,
    args=args,
    train_dataset=[sample(index) for index in range(3 * batch)],
    eval_dataset=[sample(index) for index in range(2 * args.eval_batch_size * args.world_size)],
    data_collator=collators.get(task) or transformers.DataCollatorForSeq2Seq(tokenizer),
    **({} if args.use_liger_kernel else scoring),
)
trainer.train()
seen = {"steps": trainer.state.global_step, "effective_batch": trainer.get_total_train_batch_size(args)}
if torch.cuda.is_initialized():
    seen |= {"allocated": torch.cuda.max_memory_allocated(), "reserved": torch.cuda.max_memory_reserved()}
Path(f"seen-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(seen))
