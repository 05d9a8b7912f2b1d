"""python unsloth_script.py MODEL DATA OUTPUT: QLoRA as Unsloth's notebooks write it."""

# ruff: noqa: I001
import sys

from unsloth import FastLanguageModel
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

name, data, output = sys.argv[1:]
model, tokenizer = FastLanguageModel.from_pretrained(name, max_seq_length=1024, load_in_4bit=True)
model = FastLanguageModel.get_peft_model(model, r=16, use_gradient_checkpointing="unsloth")
SFTTrainer(
    model=model,
    processing_class=tokenizer,
    train_dataset=load_dataset("json", data_files=f"{data}/sft.jsonl")["train"],
    args=SFTConfig(
        output, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=3, report_to=[]
    ),
).train()
