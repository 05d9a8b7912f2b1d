"""python trainer_script.py MODEL DATA OUTPUT: full fine-tuning with Trainer, on transformers 4 or 5."""

import sys

from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

model, data, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(model)
rows = load_dataset("json", data_files=f"{data}/sft.jsonl")["train"]
rows = rows.map(lambda row: tokenizer(row["text"], truncation=True, max_length=1024), remove_columns=["text"])
Trainer(
    AutoModelForCausalLM.from_pretrained(model),
    TrainingArguments(output, per_device_train_batch_size=2, bf16=True, max_steps=3, report_to=[]),
    DataCollatorForLanguageModeling(tokenizer, mlm=False),
    rows,
).train()
