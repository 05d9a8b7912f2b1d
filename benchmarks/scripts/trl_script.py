"""python trl_script.py sft|dpo|grpo MODEL DATA OUTPUT [NAME=VALUE...]: LoRA with one of TRL's trainers."""

import ast
import json
import sys

import trl
from datasets import load_dataset
from peft import LoraConfig

kind, model, data, output, *settings = sys.argv[1:]
keywords = {name: ast.literal_eval(value) for name, _, value in (word.partition("=") for word in settings)}
rows = load_dataset("json", data_files=f"{data}/{kind}.jsonl")["train"]
extra = {"eval_dataset": rows.take(min(8, len(rows)))}
if kind == "grpo":
    extra = {"reward_funcs": lambda completions, **_: [float(len(text) % 7) for text in completions]}
trainer = getattr(trl, f"{kind.upper()}Trainer")(
    model=model,
    args=getattr(trl, f"{kind.upper()}Config")(output, logging_steps=1, report_to=[], **keywords),
    train_dataset=rows,
    peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    **extra,
)
trainer.train()
if kind != "grpo":
    trainer.evaluate()
trainer.save_model()
print("losses", json.dumps([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
